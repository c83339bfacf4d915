"""Compares the correlation and activity routes with pandas."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from pipeline import Pipeline
from support import to_epoch_ms

HOLD_SECONDS = 90


def resample_to_seconds(readings: pd.DataFrame, event_columns: list[str]) -> pd.DataFrame:
    """Returns the held value of each column in each second, and NaN where there is no coverage."""
    hold = pd.Timedelta(seconds=HOLD_SECONDS)
    seconds = pd.date_range(readings.index[0], readings.index[-1] + hold, freq="s")
    # An event that is open at the start of a gap ends at its last reading.
    has_next_reading = readings.index.to_series().diff().shift(-1) <= hold
    readings = readings.assign(**{name: readings[name] * has_next_reading for name in event_columns})
    return readings.reindex(seconds).ffill(limit=HOLD_SECONDS - 1)


def import_readings(pipeline: Pipeline, readings: pd.DataFrame, event_columns: list[str]) -> None:
    pipeline.start_services()
    flags = ["--hold", f"{HOLD_SECONDS}s", *(f"--events={name}" for name in event_columns)]
    # The `online` column is explicit, because the one that an import derives has a resolution of a minute.
    pipeline.import_csv(readings.assign(online=1).to_csv(index_label="time"), "lab", "room", *flags)


def build_query(held_values: pd.DataFrame, columns: list[str]) -> dict[str, object]:
    """Selects the series of `columns`, over the whole UTC days that `held_values` spans."""
    return {
        "series": [f"lab/room/{name}" for name in columns],
        "from": to_epoch_ms(held_values.index[0].floor("D")),
        "to": to_epoch_ms(held_values.index[-1].ceil("D")),
    }


def assert_correlation_matches(pipeline: Pipeline, held_values: pd.DataFrame) -> None:
    query = build_query(held_values, list(held_values))
    for step, frequency in [("1m", "min"), ("1h", "h")]:
        pairs = pd.DataFrame(pipeline.get_json("correlation", query | {"step": step}))
        means = held_values.resample(frequency).mean().add_prefix("lab/room/").sort_index(axis=1)
        is_covered = means.notna().astype(int)
        assert len(pairs) == len(held_values.columns) ** 2
        np.testing.assert_array_equal(
            pairs.pivot(index="a", columns="b", values="bins"), is_covered.T @ is_covered
        )
        np.testing.assert_allclose(pairs.pivot(index="a", columns="b", values="r"), means.corr(), atol=1e-7)


def assert_activity_matches(
    pipeline: Pipeline, held_values: pd.DataFrame, column_sets: list[list[str]]
) -> None:
    week_hours = pd.MultiIndex.from_product([range(1, 8), range(24)])
    for zone in ["Europe/Berlin", "Asia/Kathmandu"]:
        local_times = held_values.index.tz_convert(zone)
        groups = held_values.groupby([local_times.day_of_week + 1, local_times.hour])
        sums = groups.sum().reindex(week_hours, fill_value=0)
        counts = groups.count().reindex(week_hours, fill_value=0)
        for columns in column_sets:
            activity = pd.DataFrame(
                pipeline.get_json("activity", build_query(held_values, columns) | {"tz": zone})
            )
            covered_seconds = counts[columns].sum(axis=1)
            assert list(zip(activity.weekday, activity.hour, strict=True)) == list(week_hours)
            np.testing.assert_array_equal(activity.watched, covered_seconds * 1000)
            np.testing.assert_allclose(activity.value, sums[columns].sum(axis=1) / covered_seconds, atol=1e-9)


def assert_analytics_match(
    pipeline: Pipeline, readings: pd.DataFrame, event_columns: list[str], stream_columns: list[str]
) -> None:
    """Compares the correlation of all columns, and the activity of single and of merged columns."""
    import_readings(pipeline, readings, event_columns)
    held_values = resample_to_seconds(readings, event_columns)
    assert_correlation_matches(pipeline, held_values)
    column_sets = [stream_columns[:1], stream_columns, event_columns[:1], event_columns]
    assert_activity_matches(pipeline, held_values, column_sets)


def generate_irregular_readings() -> pd.DataFrame:
    """Returns irregular readings with gaps, over the weekend in which daylight saving time ends in Berlin."""
    rng = np.random.default_rng(8)
    row_count = 8000
    intervals = np.where(
        rng.random(row_count) < 0.002, rng.integers(200, 9000, row_count), rng.integers(5, 80, row_count)
    )
    times = pd.Timestamp("2025-10-23T09:00:07Z") + pd.to_timedelta(intervals.cumsum(), unit="s")
    occupancy = np.sin(np.arange(row_count) / 90) + rng.normal(0, 0.4, row_count)
    columns = {
        "desk": (21 + occupancy).round(2),
        "window": (15 - occupancy + rng.normal(0, 1, row_count)).round(2),
        "meter": 1e6 + rng.random(row_count).round(3),
        "constant": 0.5,
        "motion": (occupancy > 0.5).astype(int),
        "door": (rng.random(row_count) < 0.1).astype(int),
    }
    return pd.DataFrame(columns, times)


def generate_occupancy_readings() -> pd.DataFrame:
    """Returns readings with the columns, size and sampling of room-occupancy.csv, and long gaps."""
    rng = np.random.default_rng(17)
    row_count = 10_129
    intervals = rng.choice([30, 31, 61], row_count, p=[0.35, 0.64, 0.01])
    intervals[[2000, 5300, 8000]] = [2 * 3600, 24 * 3600, 15 * 24 * 3600]
    times = pd.Timestamp("2017-12-22T10:49:10Z") + pd.to_timedelta(intervals.cumsum(), unit="s")
    is_working_hour = (times.hour >= 10) & (times.hour < 19)
    occupant_count = rng.integers(0, 4, row_count // 100 + 1).repeat(100)[:row_count] * is_working_hour
    smoothed_count = pd.Series(occupant_count).ewm(span=120).mean().to_numpy()
    columns = {}
    for sensor in range(1, 5):
        columns[f"s{sensor}_temp"] = (25 + smoothed_count / sensor + rng.normal(0, 0.04, row_count)).round(2)
        columns[f"s{sensor}_light"] = occupant_count * rng.integers(30, 60, row_count)
        columns[f"s{sensor}_sound"] = (0.06 + occupant_count * rng.exponential(0.2, row_count)).round(2)
    columns["s5_co2"] = (70 + 60 * smoothed_count).round() * 5
    columns["s5_co2_slope"] = np.gradient(columns["s5_co2"])
    for name in ["s6_pir", "s7_pir"]:
        columns[name] = (rng.random(row_count) < 0.2 * occupant_count).astype(int)
    columns["room_occupancy_count"] = occupant_count
    return pd.DataFrame(columns, times)


def load_occupancy_readings() -> pd.DataFrame:
    """Reads room-occupancy.csv from TIDEMILL_DATASETS, or generates an equivalent if that is not set."""
    if not (dataset_directory := os.environ.get("TIDEMILL_DATASETS")):
        return generate_occupancy_readings()
    readings = pd.read_csv(Path(dataset_directory) / "room-occupancy.csv").rename(columns=str.lower)
    readings.index = pd.to_datetime(readings.pop("date") + " " + readings.pop("time"), utc=True)
    return readings


def test_analytics_match_pandas_across_gaps_and_a_dst_transition(pipeline: Pipeline) -> None:
    assert_analytics_match(pipeline, generate_irregular_readings(), ["motion", "door"], ["desk", "window"])


def test_analytics_match_pandas_on_room_occupancy_data(pipeline: Pipeline) -> None:
    assert_analytics_match(pipeline, load_occupancy_readings(), ["s6_pir", "s7_pir"], ["s1_temp", "s2_temp"])


def test_mixed_series_kinds_are_rejected_by_activity_but_not_by_correlation(pipeline: Pipeline) -> None:
    import_readings(pipeline, generate_irregular_readings()[["desk", "door"]], ["door"])
    series = ["lab/room/desk", "lab/room/door"]
    assert "only streams or only events" in pipeline.get_client_error("activity", {"series": series})
    flags = ["--from=2025-10-24", "--to=2025-10-25", "--tz=UTC", "--format=csv", *pipeline.api_flags]
    output = pipeline.run_command("query", "correlation", *series, *flags)
    assert output.startswith("a,b,r,bins\nlab/room/desk,lab/room/desk,")
