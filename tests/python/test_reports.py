"""Compliance reports, from the API and from `tidemill report`."""

import json
from datetime import datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from html_text import ParsedHtml
from pipeline import Pipeline
from support import HOUR_MS, MINUTE_MS, to_epoch_ms

BERLIN = ZoneInfo("Europe/Berlin")
# This day has 25 hours, because daylight saving time ends.
DAY_START = to_epoch_ms(datetime(2025, 10, 26, tzinfo=BERLIN))
QUERY = {"match": "lab", "below": 2, "above": 8, "period": "2025-10-26", "tz": BERLIN.key}


@pytest.fixture(autouse=True)
def import_fridge_readings(pipeline: Pipeline) -> None:
    pipeline.start_services()
    minutes = range(-10, 25 * 60 + 10)
    temperatures_by_device = {
        "good": {minute: 2 + 6 * (minute % 2) for minute in minutes},
        "gappy": {minute: 5 for minute in minutes if not 300 < minute < 305},
        "warm": {minute: {60: 9, 61: 11, 1499: 1, 1500: 99}.get(minute, 5) for minute in minutes},
        "dead": {-600: 5},
    }
    temperature_rows = [
        f"{DAY_START + minute * MINUTE_MS},{device},{value}\n"
        for device, temperatures in temperatures_by_device.items()
        for minute, value in temperatures.items()
    ]
    path = pipeline.directory / "fridges.csv"
    path.write_text("time,device,temperature (°C)\n" + "".join(temperature_rows))
    pipeline.run_command("import", path, "--site=lab", "--hold=2m", *pipeline.broker_flags)
    door_rows = [
        f"{DAY_START + minute * MINUTE_MS},{'on' if 55 <= minute < 60 else 'off'}\n"
        for minute in minutes
        if minute <= 1400
    ]
    pipeline.import_csv("time,door\n" + "".join(door_rows), "lab", "warm", "--hold=2m")


def summarize_section(section: Any) -> tuple[object, ...]:
    """Returns the compared fields of one series, with times in minutes from DAY_START."""
    entries = [
        (
            entry["state"],
            (entry["start"] - DAY_START) / MINUTE_MS,
            (entry["end"] - DAY_START) / MINUTE_MS,
            entry["peak"],
        )
        for entry in section["entries"]
    ]
    return section["series"], section["verdict"], section["duration"] / MINUTE_MS, entries


def test_report_lists_excursions_gaps_and_aggregates(pipeline: Pipeline) -> None:
    report = pipeline.get_json("report", QUERY)
    assert (report["from"], report["to"]) == (DAY_START, DAY_START + 25 * HOUR_MS)
    assert [summarize_section(section) for section in report["series"]] == [
        ("lab/warm/temperature", "outside", 3, [("above", 60, 62, 11), ("below", 1499, 1500, 1)]),
        ("lab/dead/temperature", "unknown", 0, [("unwatched", 0, 1500, None)]),
        ("lab/gappy/temperature", "unknown", 0, [("unwatched", 302, 305, None)]),
        ("lab/good/temperature", "within", 0, []),
        ("lab/warm/door", None, 5, [("closed", 55, 60, None), ("unwatched", 1402, 1500, None)]),
    ]
    aggregates = [report["series"][0][field] for field in ["min", "time_mean", "max"]]
    np.testing.assert_allclose(aggregates, [1, 5 + 6 / 1500, 11])
    coverages = [section["coverage"] for section in report["series"]]
    np.testing.assert_allclose(coverages, [1, 0, 0.998, 1, 1402 / 1500])


def test_gap_within_the_tolerance_is_compliant(pipeline: Pipeline) -> None:
    for tolerance, expected_verdict in [("2m", "unknown"), ("3m", "within"), ("2d", "within")]:
        sections = pipeline.get_json("report", QUERY | {"tolerance": tolerance})["series"]
        verdicts = [section["verdict"] for section in sections]
        assert verdicts == ["outside", "unknown", expected_verdict, "within", None], tolerance


def test_report_command_writes_json_csv_and_html(pipeline: Pipeline) -> None:
    def write_report(extension: str) -> str:
        path = pipeline.directory / f"report.{extension}"
        flags = ["--below=2", "--above=8", "--period=2025-10-26", *pipeline.api_flags]
        pipeline.run_command("report", "lab", *flags, "-o", path, TZ=BERLIN.key)
        return path.read_text()

    assert json.loads(write_report("json"))["series"] == pipeline.get_json("report", QUERY)["series"]
    csv_text = write_report("csv")
    assert csv_text == pipeline.get_text("/api/v1/report", QUERY | {"format": "csv"})
    assert csv_text.splitlines()[2:4] == [
        "lab/warm/temperature,excursion,above,2025-10-26T01:00:00.000+02:00,2025-10-26T01:02:00.000+02:00,120.0,°C,,,11.0,",
        "lab/warm/temperature,excursion,below,2025-10-26T23:59:00.000+01:00,2025-10-27T00:00:00.000+01:00,60.0,°C,1.0,,,",
    ]
    text_nodes = ParsedHtml(write_report("html")).text_nodes
    assert "1 outside, 2 unknown, 1 within" in text_nodes
    assert "2025-10-26 00:00:00 CEST to 2025-10-27 00:00:00 CET" in text_nodes


def test_period_follows_the_calendar_of_the_time_zone(pipeline: Pipeline) -> None:
    for period, expected_hours in [("2025-03-30", 23), ("2025-10", 31 * 24 + 1)]:
        report = pipeline.get_json("report", QUERY | {"period": period})
        assert report["to"] - report["from"] == expected_hours * HOUR_MS
    for zone in map(ZoneInfo, ["Pacific/Kiritimati", "America/St_Johns"]):
        output = pipeline.run_command("report", "lab", "--tz", zone.key, "--format=json", *pipeline.api_flags)
        report = json.loads(output)
        created_at = datetime.fromtimestamp(report["made"] / 1000, zone)
        midnight = created_at.replace(hour=0, minute=0, second=0, microsecond=0)
        assert report["from"] == to_epoch_ms(midnight - timedelta(days=1))
        assert report["to"] == to_epoch_ms(midnight)
    report = pipeline.get_json("report", QUERY | {"period": "today"})
    assert report["to"] == report["made"]


def test_invalid_report_parameters_are_rejected(pipeline: Pipeline) -> None:
    for parameters, expected_error in [
        ({"period": "someday"}, "someday"),
        ({"period": "2190-01-01"}, "has not begun"),
        ({"from": "-1h"}, "not both"),
        ({"below": 9}, "below must not be greater"),
    ]:
        assert expected_error in pipeline.get_client_error("report", QUERY | parameters)
