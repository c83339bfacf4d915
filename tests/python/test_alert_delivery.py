"""Delivery of notifications and scheduled reports to a real webhook server, SMTP server and MQTT client."""

import csv
import ssl
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from alerting import DOOR_RULE, RANGE_RULE, REPORT_CONFIG, SILENT_RULE, AlertHarness
from pipeline import Pipeline
from receivers import SmtpServer, WebhookServer
from support import wait_until

# Takes the device's name from the payload, where it can contain any character.
NAMED_DEVICE_MAPPING = """
[[mapping]]
topic = "named"
site = "lab"
device = "{name}"
fields = [{ path = "door" }]
"""


def test_restart_keeps_alerts_and_repeats_no_notification(harness: AlertHarness, pipeline: Pipeline) -> None:
    rules = [RANGE_RULE, DOOR_RULE, SILENT_RULE.replace('"lab"', '"lab/*/humidity"')]
    harness.start_pipeline(*rules)
    harness.publish_readings("fridge", temperature=9, door="open")
    harness.mqtt.publish("brief/cellar", {"humidity": 60})
    subjects_by_rule = {
        "out of range": "lab/fridge/temperature",
        "door open": "lab/fridge/door",
        "dead sensor": "lab/cellar/humidity",
    }
    for rule, subject in subjects_by_rule.items():
        harness.wait_for_notification(rule, subject, "firing")
    harness.wait_for_evaluation()
    alerts_before_restart = harness.get_alerts()
    pipeline.kill_processes()

    harness.start_pipeline(*rules)
    harness.wait_for_evaluation()
    harness.assert_notification_count(3)
    assert harness.get_alerts() == alerts_before_restart
    assert harness.mqtt.alert_messages == []
    harness.publish_readings("fridge", temperature=5, door="closed")
    harness.publish_readings("cellar", humidity=61)
    for rule, subject in subjects_by_rule.items():
        harness.wait_for_notification(rule, subject, "recovered")
    harness.assert_notification_count(6)


def test_failed_notifications_are_retried_in_order_after_a_restart(
    offline_harness: AlertHarness, pipeline: Pipeline, webhook: WebhookServer, smtp: SmtpServer
) -> None:
    harness = offline_harness
    harness.start_pipeline(DOOR_RULE)
    output = pipeline.run_command("alert", "test", *pipeline.broker_flags, expect_success=False)
    for expected_line in ["Sent by MQTT", "Not sent by the webhook", "Not sent by email"]:
        assert expected_line in output

    harness.publish_readings("fridge", door="open")
    wait_until("the firing notification by MQTT", lambda: len(harness.mqtt.alert_messages) == 2)
    harness.publish_readings("fridge", door="closed")
    wait_until("the recovery notification by MQTT", lambda: len(harness.mqtt.alert_messages) == 3)
    wait_until(
        "a warning for each failed channel",
        lambda: all(channel in harness.get_warnings() for channel in ["webhook", "email"]),
    )
    assert "secret-token" not in output + harness.get_warnings() + pipeline.read_log()
    harness.wait_for_evaluation()
    pipeline.kill_processes()

    webhook.listen(failure_count=2)
    smtp.listen(failure_count=1)
    harness.start_pipeline(DOOR_RULE)
    wait_until(
        "the pending notifications", lambda: len(webhook.accepted) == len(smtp.list_notification_texts()) == 2
    )
    assert [notification["state"] for notification in webhook.accepted] == ["firing", "recovered"]
    assert webhook.rejected == [webhook.accepted[0]] * 2
    harness.assert_notification_count(2)

    output = pipeline.run_command("alert", "test", *pipeline.broker_flags)
    assert output.splitlines() == ["Sent by MQTT.", "Sent by the webhook.", "Sent by email."]
    harness.wait_for_notification("test", "test", "test")


def test_credentials_are_sent_only_over_trusted_tls_unless_opportunistic(
    offline_harness: AlertHarness, pipeline: Pipeline, webhook: WebhookServer, smtp: SmtpServer
) -> None:
    pipeline.start_services()
    pipeline.run_command("certs")
    security_directory = pipeline.data_directory / "security"
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(security_directory / "cert.pem", security_directory / "key.pem")
    tls_server, starttls_server, plaintext_server = (pipeline.enter_context(SmtpServer()) for _ in range(3))
    webhook.listen(tls=tls)
    tls_server.listen(tls=tls)
    starttls_server.listen(starttls=tls)
    plaintext_server.listen()

    def run_alert_test(server: SmtpServer, url_template: str, *, trust_ca: bool, expect_success: bool) -> str:
        url = url_template.format(server.url.replace("smtp://", "ada%40example.com:secret-token%23@"))
        config = offline_harness.build_config().replace(smtp.url, url).replace("http:", "https:")
        pipeline.config_path.write_text(config)
        environment = {"SSL_CERT_FILE": str(security_directory / "ca.pem")} if trust_ca else {}
        output = pipeline.run_command(
            "alert", "test", *pipeline.broker_flags, expect_success=expect_success, **environment
        )
        assert "secret-token" not in output
        return output

    for server, url_template in [(tls_server, "smtps://{}"), (starttls_server, "smtp://{}")]:
        output = run_alert_test(server, url_template, trust_ca=False, expect_success=False)
        assert output.count("UnknownIssuer") == 2
        assert server.logins == []
        run_alert_test(server, url_template, trust_ca=True, expect_success=True)
        assert server.logins == [("ada@example.com", "secret-token#")]
        assert len(server.emails) == 1
    assert len(webhook.accepted) == 2

    assert "STARTTLS" in run_alert_test(plaintext_server, "smtp://{}", trust_ca=True, expect_success=False)
    assert plaintext_server.logins == []
    run_alert_test(plaintext_server, "smtp://{}?tls=opportunistic", trust_ca=True, expect_success=True)
    assert len(plaintext_server.logins) == len(plaintext_server.emails) == 1


def test_notification_rejected_with_status_400_is_dropped_and_counted(
    offline_harness: AlertHarness, pipeline: Pipeline
) -> None:
    harness = offline_harness
    harness.webhook.listen(failure_count=1, failure_status=400)
    harness.smtp.listen()
    harness.start_pipeline(DOOR_RULE)
    harness.publish_readings("fridge", door="open")
    warning = "the notification was dropped"
    wait_until(f"the warning {warning!r}", lambda: warning in harness.get_warnings())
    harness.publish_readings("fridge", door="closed")
    harness.wait_for_notification("door open", "lab/fridge/door", "recovered")
    assert "abandoned_notices_total 1" in pipeline.get_text("/metrics")
    assert warning in harness.get_warnings()


def assert_emails_are_plain_text_to_one_recipient(smtp: SmtpServer) -> None:
    for email in smtp.emails:
        assert email["Bcc"] is None
        assert email["Envelope-To"] == "engineer@example.com"
        assert email.get_body("html") is None


def test_device_names_cannot_inject_email_headers_or_html(harness: AlertHarness, pipeline: Pipeline) -> None:
    harness.start_pipeline(DOOR_RULE, NAMED_DEVICE_MAPPING)
    device = "<img src=x> & Kühlschrank"
    harness.publish_readings(device, door="open")
    notification = harness.wait_for_notification("door open", f"lab/{device}/door", "firing")
    assert harness.smtp.emails[0]["Subject"] == notification["text"]

    harness.mqtt.publish("named", {"name": "x\r\nBcc: other@example.com\r\n\r\n.\r\n", "door": "open"})
    harness.wait_for_evaluation()
    harness.wait_for_evaluation()
    alert_count = len(harness.get_alerts())
    assert alert_count == 2 or pipeline.get_json("rejects"), "a name with CRLF must be sanitized or rejected"
    harness.assert_notification_count(alert_count)
    assert len(harness.mqtt.alert_messages) == alert_count
    assert_emails_are_plain_text_to_one_recipient(harness.smtp)


def test_simultaneous_notifications_are_batched_into_few_emails(harness: AlertHarness) -> None:
    room_count = 200
    harness.start_pipeline(DOOR_RULE, NAMED_DEVICE_MAPPING)
    harness.mqtt.publish("named", [{"name": f"room {index}", "door": "open"} for index in range(room_count)])
    wait_until(
        f"{room_count} notifications by webhook and email",
        lambda: len(harness.webhook.accepted) == len(harness.smtp.list_notification_texts()) == room_count,
    )
    wait_until(f"{room_count} notifications by MQTT", lambda: len(harness.mqtt.alert_messages) == room_count)
    assert len(harness.smtp.emails) < 8
    assert_emails_are_plain_text_to_one_recipient(harness.smtp)


def test_scheduled_report_is_emailed_once_when_due(
    harness: AlertHarness, pipeline: Pipeline, smtp: SmtpServer
) -> None:
    # In this zone it is about noon, so a report at 07:00 is due and one at 18:00 is not.
    zone = ZoneInfo(f"Etc/GMT{datetime.now(UTC).hour - 12:+}")
    morning_report = REPORT_CONFIG.replace("Europe/Berlin", zone.key)
    evening_report = morning_report.replace("Fridges", "Evening").replace("07:00", "18:00")
    audit_report = morning_report.replace("Fridges", "Audit") + 'to = ["auditor@example.com"]'
    yesterday = datetime.now(zone).replace(hour=0, minute=0, second=0, microsecond=0) - timedelta(days=1)
    rows = [
        f"{(yesterday + timedelta(minutes=minute)).isoformat()},{9 if minute == 600 else 5}\n"
        for minute in range(24 * 60)
    ]
    harness.start_pipeline()
    pipeline.import_csv("time,temperature\n" + "".join(rows), "lab", "<b>fridge")
    pipeline.kill_processes()

    smtp.remaining_failures = 1
    harness.start_pipeline(evening_report, morning_report)
    [email] = wait_until("the morning report", lambda: smtp.emails)
    assert email["Subject"] == f"Fridges, {yesterday.date()}: 1 outside"
    html = email.get_body("html").get_content()
    assert "lab/&lt;b&gt;fridge/temperature" in html and "<b>" not in html
    [attachment] = email.iter_attachments()
    report_rows = csv.DictReader(attachment.get_content().splitlines())
    assert [(row["row"], row["state"], row["seconds"]) for row in report_rows] == [
        ("verdict", "outside", "60.0"),
        ("excursion", "above", "60.0"),
    ]
    harness.wait_for_evaluation()
    pipeline.kill_processes()

    harness.start_pipeline(evening_report, morning_report, audit_report)
    wait_until("the audit report", lambda: len(smtp.emails) > 1)
    assert [(email["Subject"].split(",")[0], email["Envelope-To"]) for email in smtp.emails] == [
        ("Fridges", "engineer@example.com"),
        ("Audit", "auditor@example.com"),
    ]
