"""The examples of docs/alerts.md, and a harness that runs them with real notification receivers."""

import json
import re
import sqlite3
from collections.abc import Iterable
from contextlib import closing
from typing import Any

from pipeline import MqttClient, Pipeline
from receivers import SmtpServer, WebhookServer
from support import REPOSITORY_ROOT, get_now_ms, wait_until

MANUAL = (REPOSITORY_ROOT / "docs/alerts.md").read_text()
RULES_CONFIG, NOTIFY_CONFIG, REPORT_CONFIG = re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL)
EXAMPLE_NOTIFICATION = json.loads(re.findall(r"```json\n(.*?)```", MANUAL, re.DOTALL)[0])
# The documented rules, with each duration shortened to 2 s.
RANGE_RULE, SILENT_RULE, DOOR_RULE, BACKLOG_RULE = re.sub(r'"\d+m"', '"2s"', RULES_CONFIG).split("\n\n")

# The marker rule has a longer duration than the documented rules. When it fires, they have therefore
# been evaluated on all readings that were published before the marker.
BASE_CONFIG = """
[[alert]]
name = "marker"
match = "marker"
open = "3s"
notify = []

[[mapping]]
topic = "brief/{device}"
site = "lab"
hold = "1s"

[[mapping]]
topic = "probe/{device}"
site = "lab"
fields = [{ path = "temperature", valid = [-30, 60] }]
"""

# In a lease's BSON document, these bytes precede the expiry time: a little-endian int64 of milliseconds.
LEASE_EXPIRY_PREFIX = b"\x09held_until\x00"


class AlertHarness:
    """A pipeline whose notifications go to a webhook server, an SMTP server and an MQTT client."""

    mqtt: MqttClient

    def __init__(self, pipeline: Pipeline, webhook: WebhookServer, smtp: SmtpServer) -> None:
        self.pipeline = pipeline
        self.webhook = webhook
        self.smtp = smtp
        self.marker_count = 0

    def build_config(self, *sections: str) -> str:
        """Returns the documented [notify] table with the receivers' URLs, followed by `sections`."""
        notify_config = NOTIFY_CONFIG
        for key, url in [("webhook", self.webhook.url), ("smtp", self.smtp.url)]:
            notify_config, match_count = re.subn(rf'(?m)^{key} = ".*"', f'{key} = "{url}"', notify_config)
            assert match_count == 1, f"docs/alerts.md sets {key} {match_count} times, expected once"
        return "\n".join([notify_config, *sections, BASE_CONFIG])

    def start_receivers(self) -> None:
        self.webhook.listen()
        self.smtp.listen()

    def start_pipeline(self, *sections: str) -> None:
        self.pipeline.start_services(self.build_config(*sections))
        self.mqtt = self.pipeline.connect_mqtt_client()

    def connect_to_gateway(self) -> None:
        """Waits for services that were spawned separately, and connects the MQTT client."""
        wait_until(
            "the gateway's status",
            lambda: self.pipeline.is_ready() and self.pipeline.get_json("status")["sources"],
        )
        self.mqtt = self.pipeline.connect_mqtt_client()

    def publish_readings(self, device: str, **readings: object) -> None:
        self.mqtt.publish(f"tidemill/in/lab/{device}", readings)

    def wait_for_notification(self, rule: str, subject: str, state: str) -> Any:
        """Returns the notification once it has arrived by webhook, MQTT and email."""

        def filter_matching(notifications: Iterable[Any]) -> list[Any]:
            return [
                candidate
                for candidate in notifications
                if (candidate["rule"], candidate["subject"], candidate["state"]) == (rule, subject, state)
            ]

        def list_mqtt_notifications() -> list[Any]:
            topic = f"tidemill/alert/{rule}/{subject}"
            messages = self.mqtt.alert_messages
            return filter_matching(
                json.loads(message.payload) for message in messages if message.topic == topic
            )

        description = f"the {state} notification of rule {rule!r} for {subject}"
        [notification] = wait_until(
            f"{description} by webhook", lambda: filter_matching(self.webhook.accepted)
        )
        assert notification.keys() == EXAMPLE_NOTIFICATION.keys()
        assert wait_until(f"{description} by MQTT", list_mqtt_notifications) == [notification]
        wait_until(
            f"{description} by email", lambda: notification["text"] in self.smtp.list_notification_texts()
        )
        return notification

    def wait_for_evaluation(self) -> None:
        """Waits until the rules have been evaluated on all published readings, and that cycle has ended."""
        self.marker_count += 1
        marker = f"marker/{self.marker_count}/door"
        self.mqtt.publish(f"tidemill/in/{marker}", "open")
        wait_until(f"an alert for {marker}", lambda: self.has_alert(marker))
        # A cycle releases the lease after it has sent its notifications and stored their delivery. If the
        # process were killed before that, its successor would have to wait for the lease to expire.
        wait_until("the release of the alerts lease", self.is_lease_released)

    def is_lease_released(self) -> bool:
        """Reads the SQLite store, because the API does not expose leases."""
        uri = (self.pipeline.data_directory / "store/streams.sqlite").as_uri()
        with closing(sqlite3.connect(f"{uri}?mode=ro", uri=True)) as database:
            [(document,)] = database.execute("SELECT head FROM leases WHERE key = 'stream#alerts'")
        expires_at_ms = int.from_bytes(document.split(LEASE_EXPIRY_PREFIX)[1][:8], "little")
        return expires_at_ms <= get_now_ms()

    def has_alert(self, subject: str) -> bool:
        return any(alert["subject"] == subject for alert in self.pipeline.get_json("alerts"))

    def get_alerts(self, query: Any = ()) -> dict[str, Any]:
        """Returns the alerts by subject, without those of the marker rule."""
        alerts = [alert for alert in self.pipeline.get_json("alerts", query) if alert["rule"] != "marker"]
        alerts_by_subject = {alert["subject"]: alert for alert in alerts}
        assert len(alerts_by_subject) == len(alerts), f"a subject has more than one alert: {alerts}"
        return alerts_by_subject

    def assert_notification_count(self, expected_count: int) -> None:
        """Also asserts that the webhook and the SMTP server received the same notifications."""
        texts = [notification["text"] for notification in self.webhook.accepted]
        assert len(texts) == expected_count, self.webhook.accepted
        assert sorted(texts) == sorted(self.smtp.list_notification_texts())

    def get_warnings(self) -> str:
        services = self.pipeline.get_json("status")["services"]
        return "\n".join(warning for service in services for warning in service["notices"])
