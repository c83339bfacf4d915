"""Validation of the [[alert]], [notify] and [[report]] tables."""

import pytest
from alerting import REPORT_CONFIG, AlertHarness
from pipeline import Pipeline

RULE = '[[alert]]\nname = "x"\nmatch = "lab"\n'
# The test replaces this comment with a valid [notify] table.
NOTIFY_PLACEHOLDER = "# [notify]\n"
REPORT = NOTIFY_PLACEHOLDER + REPORT_CONFIG

# Each case has a configuration and a part of the expected error message.
INVALID_CONFIGS = {
    "no_condition": (RULE, '[[alert]] "x": exactly one condition is required'),
    "two_conditions": (RULE + 'above = 1\nsilent = "1m"', "or one of silent, open and backlog"),
    "inverted_thresholds": (RULE + "above = 1\nbelow = 2", "below must not be greater than above"),
    "excessive_hysteresis": (
        RULE + "below = 1\nabove = 2\nhysteresis = 0.6",
        "hysteresis must be between 0 and",
    ),
    "for_without_threshold": (RULE + 'open = "1m"\nfor = "1m"', "requires below or above"),
    "invalid_duration": (RULE + 'silent = "soon"', "is not a duration"),
    "unknown_key": (RULE + "abvoe = 1", "abvoe"),
    "unconfigured_channel": (RULE + 'above = 1\nnotify = ["email"]', "is not configured in [notify]"),
    "slash_in_name": (RULE.replace('"x"', '"a/b"') + "above = 1", '[[alert]] "a/b"'),
    "duplicate_name": (f"{RULE}above = 1\n" * 2, "name must be unique"),
    "webhook_without_scheme": ('[notify]\nwebhook = "127.0.0.1/secret-token"', "http:// or https://"),
    "smtp_without_scheme": ('[notify]\nsmtp = "user:secret-token@127.0.0.1"', "smtp must look like"),
    "smtp_without_sender": ('[notify]\nsmtp = "smtp://127.0.0.1"', "needs a from address"),
    "report_without_smtp": (REPORT_CONFIG, "needs smtp"),
    "unknown_time_zone": (REPORT.replace("Berlin", "Bonn"), "Europe/Bonn"),
    "incomplete_period": (REPORT + 'period = "today"', "period must be yesterday"),
    "invalid_recipient": (REPORT + 'to = ["nobody"]', 'the address "nobody"'),
}


@pytest.mark.parametrize(("config", "expected_error"), INVALID_CONFIGS.values(), ids=INVALID_CONFIGS.keys())
def test_invalid_config_fails_startup_with_its_cause_and_no_secret(
    offline_harness: AlertHarness, pipeline: Pipeline, config: str, expected_error: str
) -> None:
    pipeline.config_path.write_text(config.replace(NOTIFY_PLACEHOLDER, offline_harness.build_config()))
    output = pipeline.run_command(*pipeline.up_arguments, expect_success=False)
    assert expected_error in output
    assert "secret-token" not in output
