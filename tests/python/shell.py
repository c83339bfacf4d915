"""Runs the manual's shell commands, in the foreground or as background jobs."""

import signal
import socket
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from support import CLEAN_ENVIRONMENT, TIMEOUT_SECONDS, URL_OPENER, wait_until


class BackgroundJob:
    """A long-running command whose output goes to a log file."""

    def __init__(self, shell: "Shell", command: str) -> None:
        self.log = shell.home / f"job-{len(shell.jobs)}.log"
        with self.log.open("w") as log:
            print(f"$ {command}", file=log, flush=True)
            self.process = shell.spawn(f"exec {command}", log)
        shell.jobs.append(self)

    def has_output(self, text: str) -> bool:
        return text in self.log.read_text().partition("\n")[2]

    def stop(self) -> None:
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(TIMEOUT_SECONDS) == 0, self.log.read_text()


class Shell:
    """Runs commands as a new user would: in an empty home directory, with Tidemill's binaries on PATH."""

    def __init__(self, home: Path, binary_directory: Path) -> None:
        self.home = home
        self.binary_directory = binary_directory
        self.jobs: list[BackgroundJob] = []
        self.environment = {
            name: value for name, value in CLEAN_ENVIRONMENT.items() if not name.startswith("XDG_")
        }
        self.environment |= {
            "HOME": str(home),
            "PATH": f"{binary_directory}:{CLEAN_ENVIRONMENT['PATH']}",
            "TZ": "UTC",
        }

    def spawn(self, command: str, output: Any) -> subprocess.Popen[str]:
        return subprocess.Popen(
            ["bash", "-e", "-o", "pipefail", "-c", command],
            cwd=self.home,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run_command(self, command: str, expect_success: bool = True) -> str:
        process = self.spawn(command, subprocess.PIPE)
        output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
        assert (process.returncode == 0) == expect_success, f"$ {command}\n{output}"
        return output

    def start_job(self, command: str) -> BackgroundJob:
        return BackgroundJob(self, command)

    def start_http_server(self, command: str, port: int = 8080) -> BackgroundJob:
        job = self.start_job(command)
        self.wait_until(f"`{command}` to be ready", lambda: try_get_text("/readyz", port) is not None)
        return job

    def start_tcp_server(self, command: str, port: int) -> None:
        self.start_job(command)
        self.wait_until(f"`{command}` to listen", lambda: is_listening("127.0.0.1", port))

    def wait_until(self, description: str, condition: Callable[[], object]) -> None:
        def poll_condition() -> object:
            failed_jobs = [job.log.name for job in self.jobs if job.process.poll()]
            assert not failed_jobs, f"the jobs with the logs {failed_jobs} exited with an error"
            return condition()

        wait_until(description, poll_condition)

    def wait_for_output(self, command: str, text: str) -> None:
        """Repeats `command` until it prints `text`. It may fail at first, if a series does not exist yet."""
        self.wait_until(f"{text} from {command}", lambda: text in self.run_command(f"{command} || true"))


def is_listening(address: str, port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((address, port)) == 0


def try_get_text(path: str, port: int = 8080) -> str | None:
    try:
        with URL_OPENER.open(f"http://127.0.0.1:{port}{path}", timeout=TIMEOUT_SECONDS) as response:
            return response.read().decode()
    except OSError:
        return None
