"""Runs Tidemill's processes for a test, and provides HTTP and MQTT clients for them."""

import json
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode

import paho.mqtt.client as mqtt
from paho.mqtt.enums import CallbackAPIVersion
from support import CLEAN_ENVIRONMENT, TIMEOUT_SECONDS, URL_OPENER, wait_until


def reserve_port() -> socket.socket:
    """Binds a free loopback port, which refuses connections until a server with SO_REUSEADDR listens."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation


class MqttClient:
    """Publishes as a device does, and records the messages on the alert topics."""

    def __init__(self, port: int) -> None:
        self.alert_messages: list[mqtt.MQTTMessage] = []
        subacks: list[object] = []
        self.paho = mqtt.Client(CallbackAPIVersion.VERSION2, reconnect_on_failure=False)
        self.paho.on_message = lambda _client, _userdata, message: self.alert_messages.append(message)
        self.paho.on_subscribe = lambda *suback: subacks.append(suback)
        self.paho.connect("127.0.0.1", port)
        self.paho.subscribe("tidemill/alert/#", 1)
        self.paho.loop_start()
        wait_until("the SUBACK", lambda: subacks)

    def publish(self, topic: str, payload: object) -> None:
        """Waits for the PUBACK. A `payload` that is not a string is encoded as JSON."""
        text = payload if isinstance(payload, str) else json.dumps(payload)
        self.paho.publish(topic, text, 1).wait_for_publish(TIMEOUT_SECONDS)

    def disconnect(self) -> None:
        # Disconnecting also ends Paho's network thread, and `loop_stop` would race with that.
        self.paho.disconnect()


class Pipeline(ExitStack):
    """A data directory, its ports, and the processes that use them. Exiting the context kills them."""

    def __init__(self, binary: Path, directory: Path) -> None:
        super().__init__()
        self.binary = binary
        self.directory = directory
        self.data_directory = directory / "data"
        self.config_path = directory / "tidemill.toml"
        self.log_path = directory / "log"
        self.mqtt_port = self.enter_context(reserve_port()).getsockname()[1]
        self.http_port = self.enter_context(reserve_port()).getsockname()[1]
        self.mqtt_listen_flags = ["--mqtt-listen", f"127.0.0.1:{self.mqtt_port}"]
        self.http_listen_flags = ["--http-listen", f"127.0.0.1:{self.http_port}"]
        self.broker_flags = ["--broker", f"mqtt://127.0.0.1:{self.mqtt_port}"]
        self.api_url = f"http://127.0.0.1:{self.http_port}"
        self.api_flags = ["--api", self.api_url]
        self.up_arguments = ["up", *self.mqtt_listen_flags, *self.http_listen_flags]
        self.processes: list[subprocess.Popen[bytes]] = []
        self.config_path.touch()
        self.log_path.touch()
        self.callback(self.kill_processes)

    def build_command(self, *arguments: object) -> list[str]:
        global_flags = ["--config", self.config_path, "--data-dir", self.data_directory]
        return [str(argument) for argument in [self.binary, *arguments, *global_flags]]

    def spawn_service(self, *arguments: object) -> subprocess.Popen[bytes]:
        with self.log_path.open("a") as log:
            command = self.build_command(*arguments)
            process = subprocess.Popen(command, stdout=log, stderr=log, env=CLEAN_ENVIRONMENT)
        self.processes.append(process)
        return process

    def start_services(self, config: str = "") -> None:
        """Runs `tidemill up` with the TOML text `config`, and waits until it is ready."""
        self.config_path.write_text(config)
        self.spawn_service(*self.up_arguments)
        wait_until("/readyz to succeed", self.is_ready)

    def is_ready(self) -> bool:
        for process in self.processes:
            assert process.poll() is None, f"{process.args} exited with status {process.returncode}"
        try:
            self.get_text("/readyz")
        except OSError:
            return False
        return True

    def kill_processes(self) -> None:
        while self.processes:
            process = self.processes.pop()
            process.kill()
            process.wait()

    def read_log(self) -> str:
        return self.log_path.read_text()

    def run_command(self, *arguments: object, expect_success: bool = True, **environment: str) -> str:
        """Returns the command's stdout, followed by its stderr if `expect_success` is false."""
        result = subprocess.run(
            self.build_command(*arguments),
            capture_output=True,
            text=True,
            env=CLEAN_ENVIRONMENT | environment,
            timeout=TIMEOUT_SECONDS,
        )
        assert (result.returncode == 0) == expect_success, result
        return result.stdout if expect_success else result.stdout + result.stderr

    def import_csv(self, csv_text: str, site: str, device: str, *flags: str) -> None:
        path = self.directory / "import.csv"
        path.write_text(csv_text)
        self.run_command("import", path, "--site", site, f"--device={device}", *self.broker_flags, *flags)

    def get_text(self, path: str, query: Any = ()) -> str:
        url = f"{self.api_url}{path}?{urlencode(query, doseq=True)}"
        with URL_OPENER.open(url, timeout=TIMEOUT_SECONDS) as response:
            return response.read().decode()

    def get_json(self, route: str, query: Any = ()) -> Any:
        try:
            return json.loads(self.get_text(f"/api/v1/{route}", query))
        except HTTPError as error:
            raise AssertionError(f"GET {route} with {query} failed: {error.read().decode()}") from None

    def get_client_error(self, route: str, query: Any) -> str:
        """Returns the error message of a request that must fail with a 4xx status."""
        try:
            body = self.get_text(f"/api/v1/{route}", query)
        except HTTPError as error:
            assert 400 <= error.code < 500, error
            return json.load(error)["error"]
        raise AssertionError(f"GET {route} with {query}: expected a 4xx status, got the response {body}")

    def connect_mqtt_client(self) -> MqttClient:
        client = MqttClient(self.mqtt_port)
        self.callback(client.disconnect)
        return client
