"""Runs the commands of README.md and docs/ as they are written, and checks the others against --help.

Usage: check_manual.py TIDEMILL_BINARY SCRATCH_DIRECTORY [SCENARIO...]

Each scenario runs in its own network, mount and PID namespaces. The default ports are therefore free, the
manual's host names resolve to the namespace's loopback interface, and no process outlives the scenario.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any
from urllib.parse import urlencode

from manual_text import find_command, list_block_commands, list_code_blocks
from manual_usage import check_commands_match_help, parse_invocation
from shell import Shell, is_listening, try_get_text
from support import REPOSITORY_ROOT

LAN_ADDRESS = "192.0.2.1"
HOSTS_FILE = f"127.0.0.1 localhost\n{LAN_ADDRESS} sensors.lan mosquitto.lan\n"
FRIDGE = "lab/fridge/temperature"
SOUND = "office/Snd/sound_intensity"


def import_spreadsheet(shell: Shell) -> None:
    location = "start#Import a spreadsheet"
    (shell.home / "log.csv").write_text(list_code_blocks(location, "csv")[0])
    assert "Stored 7 readings of 3 series" in shell.run_command(find_command(location, "tidemill import"))


def start_mongod(shell: Shell) -> None:
    shell.start_tcp_server(
        "mongod --dbpath $(mktemp -d -p .) --nounixsocket --wiredTigerCacheSizeGB 0.25", 27017
    )


def get_json(route: str, port: int = 8080, **query: str) -> Any:
    return json.loads(try_get_text(f"/api/v1/{route}?{urlencode(query)}", port) or "{}")


def get_sample_values(series: str, port: int = 8080) -> list[float]:
    return get_json("samples", port, series=series).get("value", [])


def check_demo(shell: Shell) -> None:
    shell.start_http_server(shlex.join(parse_invocation(find_command("README", "cargo run"))))
    assert "<html" in (try_get_text("/") or "")
    subscriber = shell.start_job(find_command("README", "mosquitto_sub"))
    shell.run_command(find_command("README", "mosquitto_pub"))
    shell.wait_until("the stored reading", lambda: get_sample_values("lab/bench/temperature") == [21.5])
    shell.wait_until("a live reading of the office", lambda: subscriber.has_output("tidemill/live/demo/"))

    def count_hours_with_a_mean() -> int:
        return len(re.findall(r"^\d+,[1-9]", shell.run_command(find_command("api", "curl")), re.MULTILINE))

    shell.wait_until("a day of history", lambda: count_hours_with_a_mean() >= 24)
    assert len(shell.run_command(find_command("api", "tidemill query bins")).splitlines()) > 24
    assert (shell.home / ".local/share/tidemill-demo/store").is_dir()


def check_bricklet_recording(shell: Shell) -> None:
    location = "start#Record bricklets"
    shell.start_tcp_server(find_command(location, "tidemill sim"), 4223)
    up = shell.start_http_server(find_command(location, "tidemill up"))
    shell.wait_until("a stored sound sample", lambda: get_sample_values(SOUND))
    shell.wait_for_output(find_command(location, "tidemill status"), "office/edge-")
    shell.wait_for_output(find_command(location, "tidemill query"), "office/Tmp/temperature")
    up.stop()

    discovered_config = shell.run_command(find_command("edge#Configuration", "tidemill edge discover"))
    (shell.home / "named.toml").write_text(discovered_config.replace('name = "Snd"', 'name = "door"'))
    shell.run_command("tidemill config check --config named.toml")
    shell.start_http_server("tidemill up --config named.toml")
    shell.wait_until(
        "a sample under the configured name", lambda: get_sample_values("office/door/sound_intensity")
    )


def check_external_mosquitto(shell: Shell) -> None:
    location = "start#Use your own Mosquitto"
    shell.run_command(
        "touch passwords; for name in tidemill device; do mosquitto_passwd -b passwords $name secret; done"
    )
    shutil.copy(REPOSITORY_ROOT / "deploy/mosquitto/acl", shell.home)
    (shell.home / "mosquitto.conf").write_text(
        "user root\nlistener 1883\npassword_file passwords\nacl_file acl\n"
    )
    shell.start_tcp_server("mosquitto -c mosquitto.conf", 1883)
    write, export, up, *service_commands = list_block_commands(location)
    shell.run_command(write)
    assert (shell.home / "tidemill.toml").stat().st_mode & 0o077 == 0
    shell.environment["TIDEMILL_CONFIG"] = shell.run_command(f"{export}; printenv TIDEMILL_CONFIG").strip()

    def publish_until_stored(value: int) -> None:
        """Mosquitto drops messages until the gateway has subscribed, so this publishes repeatedly."""
        publish = f"mosquitto_pub -u device -P secret -q 1 -t tidemill/in/lab/device/level -m {value}"
        shell.wait_until(
            "a reading",
            lambda: shell.run_command(publish) == "" and value in get_sample_values("lab/device/level"),
        )

    up_job = shell.start_http_server(up)
    publish_until_stored(1)
    import_spreadsheet(shell)
    assert get_sample_values(FRIDGE) == [4.5, 5.5, 9.5]
    shell.wait_until("the status of all 4 services", lambda: len(get_json("status").get("services", [])) == 4)
    up_job.stop()
    for command in service_commands:
        shell.start_job(command)
    shell.wait_until("the API to be ready", lambda: try_get_text("/readyz"))
    publish_until_stored(2)


def check_import_and_alerts(shell: Shell) -> None:
    location = "start#Get an alert"
    (shell.home / "tidemill.toml").write_text(list_code_blocks(location, "toml")[0])
    shell.start_http_server(find_command(location, "tidemill up"))
    shell.run_command(find_command("start#Record MQTT devices", "mosquitto_pub"))
    shell.wait_until("the stored reading", lambda: get_sample_values("home/desk/temperature") == [21.5])

    import_spreadsheet(shell)
    table = shell.run_command(find_command("start#Import a spreadsheet", "tidemill query"))
    assert re.search(r"2026-03-01T09:00:00\S* +4\.5", table), table
    shell.run_command(find_command("files", "tidemill import"))
    assert get_sample_values("lab/freezer/Temp") == [4.5, 5.5, 9.5]
    shell.run_command(find_command("files", "tidemill export"))
    assert (shell.home / "week.parquet").read_bytes().startswith(b"PAR1")
    for page in ["README", "gateway"]:
        shell.run_command(find_command(page, "mosquitto_pub"))
    shell.wait_until(
        "the readings of both examples", lambda: get_sample_values("lab/bench/temperature") == [21.5, 21.5]
    )
    shell.run_command(find_command("alerts#Reports", "tidemill report"))
    assert FRIDGE in (shell.home / "fridges.html").read_text()

    subscriber = shell.start_job(find_command(location, "mosquitto_sub"))
    test_command = find_command("alerts", "tidemill alert test")
    shell.wait_until(
        "the test notification",
        lambda: shell.run_command(test_command) and subscriber.has_output('"state":"test"'),
    )
    shell.run_command(find_command(location, "mosquitto_pub"))
    shell.wait_until("the alert", lambda: subscriber.has_output(f"tidemill/alert/too warm/{FRIDGE}"))
    shell.wait_for_output(find_command(location, "tidemill query alerts"), FRIDGE)


def check_network_access(shell: Shell) -> None:
    location = "security#Opening to the network"
    certs, admin, enroll, device, up, edge, publish, status = list_block_commands(location)
    shutil.copy(shell.run_command(certs).split()[-1], shell.home / "ca.pem")
    admin_password, device_password = (shell.run_command(command).split()[-1] for command in [admin, device])
    shell.run_command(enroll)
    assert (shell.home / "ca.pem").stat().st_mode & 0o777 == 0o644
    shell.start_http_server(up)
    assert not is_listening(LAN_ADDRESS, 1883) and not is_listening(LAN_ADDRESS, 8080)

    shell.start_tcp_server("tidemill sim office", 4223)
    shell.run_command("tidemill-edge discover >> pi.toml")
    shell.start_job(edge)
    shell.run_command(publish, expect_success=False)
    shell.run_command(publish.replace("PASSWORD", device_password))
    assert "401" in shell.run_command(status, expect_success=False)
    shell.wait_for_output(status.replace("PASSWORD", admin_password), "office/pi")

    assert "401" in shell.run_command("tidemill query series", expect_success=False)
    login = find_command(location, "TIDEMILL_API=").replace("PASSWORD", admin_password)
    shell.wait_for_output(f"{login} tidemill query samples lab/plug/power", " 40.0")
    shell.wait_for_output(f"{login} tidemill query samples office/Tmp/online", " 1.0")


def check_backup_and_migration(shell: Shell) -> None:
    backup, serve_backup, restore, restore_to_mongodb = list_block_commands("keeping#Backups")[:4]
    migrate, up_on_mongodb = list_block_commands("keeping#Moving to MongoDB")
    start_mongod(shell)
    up = shell.start_http_server("tidemill up")
    import_spreadsheet(shell)
    assert "verified" in shell.run_command(backup)
    assert "is running" in shell.run_command(migrate, expect_success=False)
    backup_api = shell.start_http_server(serve_backup, 8081)
    assert get_sample_values(FRIDGE, 8081) == [4.5, 5.5, 9.5]
    backup_api.stop()
    up.stop()

    for command in [restore, restore_to_mongodb]:
        shell.run_command(command)
        api = shell.start_http_server(shlex.join(["tidemill", "api", *shlex.split(command)[-2:]]))
        assert get_sample_values(FRIDGE) == [4.5, 5.5, 9.5]
        api.stop()

    shell.run_command(migrate)
    shell.start_http_server(up_on_mongodb)
    assert get_sample_values(FRIDGE) == [4.5, 5.5, 9.5]
    assert "has moved" in shell.run_command("tidemill backup stale", expect_success=False)


def check_delete_and_rename(shell: Shell) -> None:
    shell.start_http_server("tidemill up")
    shell.run_command(find_command("gateway", "mosquitto_pub"))
    shell.wait_until(
        "the open door event", lambda: get_json("events", series="lab/bench/door").get("state") == ["open"]
    )
    rows = [f"{device},2026-03-0{day}T12:00Z,{day}" for device in ["desks", "jS5"] for day in [1, 2]]
    (shell.home / "office.csv").write_text("\n".join(["device,time,temperature", *rows]))
    shell.run_command("tidemill import office.csv --site office")
    shell.run_command(find_command("keeping#Deleting", "tidemill delete") + " --yes")
    shell.wait_until(
        "the deletion of the first day", lambda: get_sample_values("office/desks/temperature") == [2]
    )
    shell.run_command(find_command("keeping#Renaming", "tidemill rename"))
    shell.wait_until("the renamed series", lambda: get_sample_values("office/kitchen/temperature") == [1, 2])


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in [
        check_demo,
        check_bricklet_recording,
        check_external_mosquitto,
        check_import_and_alerts,
        check_network_access,
        check_backup_and_migration,
        check_delete_and_rename,
        check_commands_match_help,
    ]
}


def run_scenario(binary: Path, scratch_directory: Path, name: str) -> None:
    shell = Shell(Path(mkdtemp(prefix=f"{name}-", dir=scratch_directory)).resolve(), binary.parent)
    (shell.home / "hosts").write_text(HOSTS_FILE)
    shell.run_command(
        f"mount --bind hosts /etc/hosts; ip link set lo up; ip address add {LAN_ADDRESS}/32 dev lo"
    )
    try:
        SCENARIOS[name](shell)
    except Exception:
        logs = "".join(f"{job.log.name}: {job.log.read_text()[-1500:]}\n" for job in shell.jobs)
        sys.exit(f"{name} failed:\n{traceback.format_exc()}{logs}")


def run_in_namespaces(binary: Path, scratch_directory: Path, name: str) -> bool:
    namespaces = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    if os.geteuid() != 0:
        namespaces.append("--map-root-user")
    started_at = time.monotonic()
    result = subprocess.run(
        [*namespaces, sys.executable, __file__, binary, scratch_directory, "--inside", name]
    )
    print(f"{name} took {time.monotonic() - started_at:.0f} s", flush=True)
    return result.returncode == 0


def main() -> None:
    binary = Path(sys.argv[1]).resolve()
    scratch_directory = Path(sys.argv[2])
    scratch_directory.mkdir(parents=True, exist_ok=True)
    if sys.argv[3:4] == ["--inside"]:
        return run_scenario(binary, scratch_directory, sys.argv[4])
    with ThreadPoolExecutor(len(SCENARIOS)) as pool:
        if not all(
            list(pool.map(partial(run_in_namespaces, binary, scratch_directory), sys.argv[3:] or SCENARIOS))
        ):
            sys.exit(1)
    print("all checks passed")


if __name__ == "__main__":
    main()
