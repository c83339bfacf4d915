"""Constants and polling that the Python tests share."""

import os
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import TypeVar
from urllib.request import ProxyHandler, build_opener

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
TIMEOUT_SECONDS = 90
POLL_INTERVAL_SECONDS = 0.1
MINUTE_MS = 60_000
HOUR_MS = 60 * MINUTE_MS
# The environment of child processes. The developer's Tidemill and proxy settings must not affect a test.
CLEAN_ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith("TIDEMILL_") and not name.lower().endswith("_proxy")
}
# Ignores the proxy variables, because every server under test is local.
URL_OPENER = build_opener(ProxyHandler({}))

T = TypeVar("T")


def wait_until(description: str, condition: Callable[[], T]) -> T:
    """Polls `condition` and returns its first truthy result. `description` is for the timeout message."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {TIMEOUT_SECONDS} s waiting for {description}"
        time.sleep(POLL_INTERVAL_SECONDS)
    return result


def get_now_ms() -> int:
    return time.time_ns() // 1_000_000


def to_epoch_ms(timestamp: datetime) -> int:
    return int(timestamp.timestamp() * 1000)
