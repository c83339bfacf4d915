"""When the rules of docs/alerts.md fire and recover."""

from alerting import BACKLOG_RULE, DOOR_RULE, RANGE_RULE, SILENT_RULE, AlertHarness
from pipeline import Pipeline
from support import MINUTE_MS, get_now_ms, wait_until

FRIDGE = "lab/fridge/temperature"
FREEZER = "lab/freezer/temperature"
ZIGBEE_SILENT_RULE = SILENT_RULE.replace('"lab"', '"zigbee"')


def test_range_rule_fires_after_its_duration_and_recovers_with_hysteresis(
    harness: AlertHarness, pipeline: Pipeline
) -> None:
    harness.start_pipeline(RANGE_RULE)
    started_at = get_now_ms()
    harness.publish_readings("fridge", temperature=9.5)
    # None of these may fire: a value equal to the threshold, a short spike, and invalid values.
    harness.publish_readings("at the limit", temperature=8)
    spike = [{"time": started_at - 3000, "temperature": 20}, {"time": started_at - 2000, "temperature": 5}]
    harness.mqtt.publish("tidemill/in/lab/spike", spike)
    for value in [4.0, 85, 4.2, -127]:
        harness.mqtt.publish("probe/faulty", {"temperature": value})
    firing = harness.wait_for_notification("out of range", FRIDGE, "firing")
    assert "above 8" in firing["text"] and "9.5" in firing["text"]
    assert firing["time"] >= started_at + 2000
    [email] = harness.smtp.emails
    assert email["Subject"] == firing["text"]
    assert email["Envelope-To"] == "engineer@example.com"

    # 7.8 is below the threshold, but within the hysteresis.
    harness.publish_readings("fridge", temperature=7.8)
    harness.wait_for_evaluation()
    [alert] = harness.get_alerts().values()
    assert started_at <= alert["start"] < alert["fired"] == firing["time"]
    assert alert["end"] is None
    assert "alerts_firing 2" in pipeline.get_text("/metrics"), "expected the range alert and the marker alert"

    harness.publish_readings("fridge", temperature=7.5)
    harness.publish_readings("freezer", temperature=-3)
    recovery = harness.wait_for_notification("out of range", FRIDGE, "recovered")
    assert "below 2" in harness.wait_for_notification("out of range", FREEZER, "firing")["text"]
    harness.wait_for_evaluation()
    harness.assert_notification_count(3)
    assert harness.get_alerts()[FRIDGE] == alert | {"end": recovery["time"]}
    assert list(harness.get_alerts({"from": recovery["time"] + 1})) == [FREEZER]
    assert harness.get_alerts({"to": started_at}) == {}
    assert FRIDGE in pipeline.run_command("query", "alerts", *pipeline.api_flags)

    harness.publish_readings("fridge", temperature=12)
    wait_until("the fridge's second alert", lambda: len(harness.webhook.accepted) == 4)
    assert harness.webhook.accepted[3]["state"] == "firing"
    assert harness.webhook.accepted[3]["id"] != firing["id"]


def test_open_rule_reports_late_events_and_events_with_an_unknown_end(harness: AlertHarness) -> None:
    harness.start_pipeline(DOOR_RULE)
    now = get_now_ms()
    late_event = [{"time": now - 40_000, "door": "open"}, {"time": now - 10_000, "door": "closed"}]
    harness.mqtt.publish("tidemill/in/lab/cut off", late_event)
    harness.publish_readings("fridge", door="open")
    firing = harness.wait_for_notification("door open", "lab/cut off/door", "firing")
    assert "was open for 30s" in firing["text"]
    harness.wait_for_notification("door open", "lab/cut off/door", "recovered")

    harness.wait_for_notification("door open", "lab/fridge/door", "firing")
    harness.publish_readings("fridge", online=False)
    harness.publish_readings("fridge", online=True)
    recovery = harness.wait_for_notification("door open", "lab/fridge/door", "recovered")
    assert "may still be open" in recovery["text"]
    harness.wait_for_evaluation()
    harness.assert_notification_count(4)


def test_backlog_rule_fires_until_a_writer_starts(harness: AlertHarness, pipeline: Pipeline) -> None:
    pipeline.config_path.write_text(harness.build_config(BACKLOG_RULE))
    pipeline.spawn_service("broker", *pipeline.mqtt_listen_flags)
    pipeline.spawn_service("api", *pipeline.http_listen_flags, *pipeline.broker_flags)
    harness.connect_to_gateway()
    harness.publish_readings("fridge", temperature=5)
    source = wait_until("the backlog alert", lambda: list(harness.get_alerts()))[0]
    assert "waited" in harness.wait_for_notification("backlog", source, "firing")["text"]

    pipeline.spawn_service("stream-writer", *pipeline.broker_flags)
    harness.wait_for_notification("backlog", source, "recovered")
    status = pipeline.get_json("status")
    assert status["disk"]["used"] > 0 and status["disk"]["free"] > 0
    [source_status] = status["sources"]
    assert abs(source_status["skew"]) < 30_000


def test_historical_readings_cause_no_notification(harness: AlertHarness, pipeline: Pipeline) -> None:
    backlog_rule = BACKLOG_RULE.replace('"2s"', '"4s"').replace('"*"', '"lab"')
    harness.start_pipeline(RANGE_RULE, DOOR_RULE, SILENT_RULE, backlog_rule)
    harness.wait_for_evaluation()
    start = get_now_ms() - 90 * MINUTE_MS
    rows = [(start + minute * MINUTE_MS, "on" if minute < 30 else "off") for minute in range(60)]
    csv_text = "time,temperature,door\n" + "".join(f"{time},20,{door}\n" for time, door in rows)
    pipeline.import_csv(csv_text, "lab", "imported")
    harness.publish_readings("replayed", temperature=5)
    harness.mqtt.publish("tidemill/in/lab/replayed", [{"time": time, "temperature": 20} for time, _ in rows])
    # The backlog rule's duration exceeds that of one marker.
    harness.wait_for_evaluation()
    harness.wait_for_evaluation()
    assert len(pipeline.get_json("samples", {"series": "lab/replayed/temperature"})["time"]) == 61
    assert {alert["rule"] for alert in harness.get_alerts().values()} <= {"dead sensor"}
    harness.assert_notification_count(0)


def test_range_rule_fires_for_devices_with_skewed_clocks(harness: AlertHarness, pipeline: Pipeline) -> None:
    harness.start_pipeline(RANGE_RULE, SILENT_RULE)
    skew_minutes = {"slow": -10, "slower": -60, "fast": 60}

    def publish_and_check() -> bool:
        for device, minutes in skew_minutes.items():
            harness.publish_readings(device, time=get_now_ms() + minutes * MINUTE_MS, temperature=30)
        return len(pipeline.get_json("alerts")) >= len(skew_minutes)

    wait_until("an alert for each device", publish_and_check)
    rules = {subject: alert["rule"] for subject, alert in harness.get_alerts().items()}
    assert rules == {f"lab/{device}/temperature": "out of range" for device in skew_minutes}
    notices = ["lab/slow is 10m behind", "lab/slower is 1h behind", "lab/fast is 1h ahead"]
    wait_until(
        "a notice for each device",
        lambda: all(notice in str(pipeline.get_json("status")) for notice in notices),
    )


def test_silent_rule_ignores_an_idle_device_until_it_is_offline(harness: AlertHarness) -> None:
    harness.start_pipeline(ZIGBEE_SILENT_RULE)
    for contact in [False, True]:
        harness.mqtt.publish("zigbee2mqtt/window", {"temperature": 19, "contact": contact})
    harness.wait_for_evaluation()
    assert harness.get_alerts() == {}

    harness.mqtt.publish("zigbee2mqtt/window/availability", "offline")
    for metric in ["temperature", "open"]:
        harness.wait_for_notification("dead sensor", f"zigbee/window/{metric}", "firing")

    harness.mqtt.publish("zigbee2mqtt/window/availability", "online")
    harness.mqtt.publish("zigbee2mqtt/window", {"temperature": 19, "contact": True})
    for metric in ["temperature", "open"]:
        harness.wait_for_notification("dead sensor", f"zigbee/window/{metric}", "recovered")
    harness.assert_notification_count(4)


def test_silent_rule_ignores_pipeline_downtime(harness: AlertHarness, pipeline: Pipeline) -> None:
    harness.start_pipeline(ZIGBEE_SILENT_RULE)
    harness.mqtt.publish("zigbee2mqtt/desk", {"temperature": 21})
    for device in ["window", "probe"]:
        harness.mqtt.publish(f"zigbee2mqtt/{device}/availability", "online")
        harness.mqtt.publish(f"zigbee2mqtt/{device}", {"temperature": 19, "contact": True})
    harness.mqtt.publish("zigbee2mqtt/probe", '{"temperature": nan}')
    harness.wait_for_notification("dead sensor", "zigbee/probe/temperature", "firing")
    harness.wait_for_evaluation()
    pipeline.kill_processes()

    harness.start_pipeline(ZIGBEE_SILENT_RULE)
    harness.wait_for_evaluation()
    harness.wait_for_evaluation()
    assert list(harness.get_alerts()) == ["zigbee/probe/temperature"]
    harness.mqtt.publish("zigbee2mqtt/window/availability", "offline")
    for metric in ["temperature", "open"]:
        harness.wait_for_notification("dead sensor", f"zigbee/window/{metric}", "firing")
    harness.assert_notification_count(3)


def test_silent_rule_ignores_a_stopped_gateway(harness: AlertHarness, pipeline: Pipeline) -> None:
    pipeline.config_path.write_text(harness.build_config(ZIGBEE_SILENT_RULE))
    for writer in ["stream-writer", "bucket-writer"]:
        pipeline.spawn_service(writer, *pipeline.broker_flags)
    pipeline.spawn_service("api", *pipeline.http_listen_flags, *pipeline.broker_flags)
    broker = pipeline.spawn_service("broker", *pipeline.mqtt_listen_flags)
    harness.connect_to_gateway()
    harness.mqtt.publish("zigbee2mqtt/window", {"temperature": 19, "contact": True})
    harness.wait_for_evaluation()

    # This marker fires after the broker process, which hosts the gateway, has stopped.
    harness.mqtt.publish("tidemill/in/marker/last/door", "open")
    broker.terminate()
    broker.wait()
    wait_until("the last marker's alert", lambda: harness.has_alert("marker/last/door"))
    assert harness.get_alerts() == {}
    assert pipeline.get_json("samples", {"series": "zigbee/window/online"})["gaps"] == []


def test_range_rule_fires_and_warns_when_units_differ(harness: AlertHarness) -> None:
    harness.start_pipeline(RANGE_RULE)
    harness.publish_readings("unitless", temperature=5)
    harness.mqtt.publish(f"tidemill/in/{FRIDGE}", {"value": 12, "unit": "°C"})
    harness.wait_for_evaluation()
    assert list(harness.get_alerts()) == [FRIDGE], "a series with another unit must not disable the rule"
    wait_until("a warning about the units", lambda: "unit" in harness.get_warnings())


def test_rule_without_matching_series_warns_until_one_exists(
    harness: AlertHarness, pipeline: Pipeline
) -> None:
    harness.start_pipeline(RANGE_RULE, DOOR_RULE)
    harness.publish_readings("fridge", temperature=5)
    for _ in range(3):
        harness.wait_for_evaluation()
    assert "match nothing" not in pipeline.read_log(), "a new installation has a grace period of one minute"
    pipeline.kill_processes()

    harness.start_pipeline(RANGE_RULE, DOOR_RULE)
    warning = 'these alerts match nothing, and cannot fire: "door open"'
    wait_until("the warning", lambda: warning in pipeline.run_command("status", *pipeline.api_flags))
    assert pipeline.read_log().count(warning) == 1
    assert "out of range" not in harness.get_warnings()
    harness.publish_readings("fridge", door="closed")
    wait_until("the warning to be cleared", lambda: "match nothing" not in harness.get_warnings())
