"""Fixtures of the pytest tests. Usage: pytest tests/python [--tidemill=BINARY]"""

from collections.abc import Iterator
from pathlib import Path

import pytest

pytest.register_assert_rewrite("alerting", "check_openapi", "pipeline")

from alerting import AlertHarness  # noqa: E402
from pipeline import Pipeline  # noqa: E402
from receivers import SmtpServer, WebhookServer  # noqa: E402
from support import REPOSITORY_ROOT  # noqa: E402


def pytest_addoption(parser: pytest.Parser) -> None:
    default_binary = REPOSITORY_ROOT / "target/debug/tidemill"
    parser.addoption("--tidemill", type=Path, default=default_binary, help="the binary under test")


@pytest.fixture
def pipeline(request: pytest.FixtureRequest, tmp_path: Path) -> Iterator[Pipeline]:
    """A pipeline with no running process."""
    with Pipeline(request.config.getoption("tidemill").resolve(), tmp_path) as pipeline:
        yield pipeline
        # pytest shows this output only if the test has failed.
        print(pipeline.read_log()[-3000:])


@pytest.fixture
def webhook() -> Iterator[WebhookServer]:
    with WebhookServer() as server:
        yield server


@pytest.fixture
def smtp() -> Iterator[SmtpServer]:
    with SmtpServer() as server:
        yield server


@pytest.fixture
def offline_harness(pipeline: Pipeline, webhook: WebhookServer, smtp: SmtpServer) -> AlertHarness:
    """A harness whose webhook and SMTP servers refuse connections until the test starts them."""
    return AlertHarness(pipeline, webhook, smtp)


@pytest.fixture
def harness(offline_harness: AlertHarness) -> AlertHarness:
    """A harness whose webhook and SMTP servers accept every notification."""
    offline_harness.start_receivers()
    return offline_harness
