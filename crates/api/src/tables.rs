//! The columns of each tabular response. They define its JSON, its CSV and its OpenAPI schema.

use tidemill_alerts::AlertInstance;
use tidemill_core::{
    Event, SeriesName,
    bins::{Aggregate, Bin},
    event_bins::EventBin,
    thresholds::Excursion,
};
use tidemill_query::{
    ActivityCell, AnomalySummary, Correlation, HeldValue, Increase, LatestValue, SelectedSeries,
};
use tidemill_storage::{Loss, Rejection};

use crate::encoding::table::{Accessor::*, JsonLayout, Table};

const SERIES_KINDS: &[&str] = &["stream", "event"];

pub(crate) static SERIES: Table<SelectedSeries> = Table {
    name: "Series",
    layout: JsonLayout::Rows,
    columns: &[
        ("name", Text(|series| series.metadata.name.as_str())),
        ("kind", Enum(SERIES_KINDS, |series| series.metadata.kind.as_str())),
        ("unit", Text(|series| &series.metadata.unit)),
        ("labels", Labels(|series| &series.labels)),
        (
            "samples_from",
            NullableTime(|series| {
                Some(series.metadata.mutations.downsample_watermark.as_ref()?.min_sample_time)
            }),
        ),
    ],
};

pub(crate) static LATEST: Table<(SelectedSeries, LatestValue)> = Table {
    name: "Latest",
    layout: JsonLayout::Rows,
    columns: &[
        ("series", Text(|(series, _)| series.metadata.name.as_str())),
        ("kind", Enum(SERIES_KINDS, |(series, _)| series.metadata.kind.as_str())),
        ("unit", Text(|(series, _)| &series.metadata.unit)),
        ("labels", Labels(|(series, _)| &series.labels)),
        ("time", NullableTime(|(_, latest)| latest.time)),
        ("value", NullableNumber(|(_, latest)| latest.value)),
        ("live", Boolean(|(_, latest)| latest.is_live)),
    ],
};

pub(crate) static GROUP_LATEST: Table<Aggregate> = Table {
    name: "GroupLatest",
    layout: JsonLayout::Rows,
    columns: &[
        ("count", Integer(|aggregate| aggregate.count as i64)),
        ("min", NullableNumber(Aggregate::min)),
        ("max", NullableNumber(Aggregate::max)),
        ("mean", NullableNumber(Aggregate::mean)),
    ],
};

pub(crate) static BINS: Table<Bin> = Table {
    name: "Bin",
    layout: JsonLayout::Columns,
    columns: &[
        ("start", Time(|bin| bin.start)),
        ("count", Integer(|bin| bin.aggregate.count as i64)),
        ("min", NullableNumber(|bin| bin.aggregate.min())),
        ("max", NullableNumber(|bin| bin.aggregate.max())),
        ("mean", NullableNumber(|bin| bin.aggregate.mean())),
        ("time_mean", NullableNumber(|bin| bin.aggregate.time_mean())),
        ("coverage", Number(|bin| bin.coverage)),
    ],
};

/// The aggregate of a single series contains at most one value.
pub(crate) static HELD_VALUES: Table<HeldValue> = Table {
    name: "HeldValue",
    layout: JsonLayout::Columns,
    columns: &[("time", Time(|row| row.time)), ("value", NullableNumber(|row| row.aggregate.min()))],
};

pub(crate) static GROUP_HELD_VALUES: Table<HeldValue> = Table {
    name: "GroupHeldValue",
    layout: JsonLayout::Columns,
    columns: &[
        ("time", Time(|row| row.time)),
        ("count", Integer(|row| row.aggregate.count as i64)),
        ("min", NullableNumber(|row| row.aggregate.min())),
        ("max", NullableNumber(|row| row.aggregate.max())),
        ("mean", NullableNumber(|row| row.aggregate.mean())),
    ],
};

pub(crate) static INCREASES: Table<Increase> = Table {
    name: "Increase",
    layout: JsonLayout::Columns,
    columns: &[
        ("start", Time(|bin| bin.start)),
        ("increase", NullableNumber(|bin| bin.increase)),
        ("coverage", Number(|bin| bin.coverage)),
    ],
};

pub(crate) static ANOMALIES: Table<AnomalySummary> = Table {
    name: "Anomaly",
    layout: JsonLayout::Rows,
    columns: &[
        ("bins", Integer(|summary| summary.bin_count as i64)),
        ("readings", NullableInteger(|summary| summary.sample_count.map(|count| count as i64))),
        ("coverage", Number(|summary| summary.coverage)),
    ],
};

pub(crate) static EXCURSIONS: Table<Excursion> = Table {
    name: "Excursion",
    layout: JsonLayout::Rows,
    columns: &[
        ("start", Time(|excursion| excursion.range.from)),
        ("end", Time(|excursion| excursion.range.to)),
        ("length", Integer(|excursion| excursion.range.duration())),
        ("state", Enum(&["above", "below", "unwatched"], |excursion| excursion.kind.as_str())),
        ("peak", NullableNumber(|excursion| excursion.peak)),
    ],
};

pub(crate) static EVENTS: Table<Event> = Table {
    name: "Event",
    layout: JsonLayout::Columns,
    columns: &[
        ("start", Time(|event| event.start)),
        ("end", Time(|event| event.end)),
        ("state", Enum(&["closed", "lost", "open"], |event| event.state.as_str())),
    ],
};

pub(crate) static EVENT_BINS: Table<EventBin> = Table {
    name: "EventBin",
    layout: JsonLayout::Columns,
    columns: &[
        ("start", Time(|bin| bin.start)),
        ("count", Integer(|bin| bin.count as i64)),
        ("duration", Integer(|bin| bin.duration)),
        ("watched", Integer(|bin| bin.covered_ms)),
        ("share", NullableNumber(EventBin::active_fraction)),
    ],
};

pub(crate) static CORRELATIONS: Table<Correlation> = Table {
    name: "Correlation",
    layout: JsonLayout::Rows,
    columns: &[
        ("a", Text(|pair| pair.left.as_str())),
        ("b", Text(|pair| pair.right.as_str())),
        ("r", NullableNumber(|pair| pair.coefficient)),
        ("bins", Integer(|pair| pair.bin_count as i64)),
    ],
};

pub(crate) static ACTIVITY: Table<ActivityCell> = Table {
    name: "Activity",
    layout: JsonLayout::Columns,
    columns: &[
        ("weekday", Integer(|cell| cell.weekday)),
        ("hour", Integer(|cell| cell.hour)),
        ("value", NullableNumber(|cell| cell.value)),
        ("watched", Integer(|cell| cell.covered_ms)),
    ],
};

pub(crate) static ALERTS: Table<AlertInstance> = Table {
    name: "Alert",
    layout: JsonLayout::Rows,
    columns: &[
        ("rule", Text(|alert| &alert.rule)),
        ("subject", Text(|alert| &alert.subject)),
        ("start", Time(|alert| alert.started_at)),
        ("fired", Time(|alert| alert.fired_at)),
        ("end", NullableTime(|alert| alert.ended_at)),
        ("message", Text(|alert| &alert.message)),
    ],
};

pub(crate) static REJECTIONS: Table<Rejection> = Table {
    name: "Rejection",
    layout: JsonLayout::Rows,
    columns: &[
        ("time", Time(|rejection| rejection.time)),
        ("topic", Text(|rejection| &rejection.topic)),
        ("series", Text(|rejection| &rejection.series)),
        ("reason", Text(|rejection| &rejection.reason)),
        ("payload", Text(|rejection| &rejection.payload)),
        ("count", Integer(|rejection| rejection.count)),
    ],
};

pub(crate) static LOSSES: Table<(SeriesName, Loss)> = Table {
    name: "Loss",
    layout: JsonLayout::Rows,
    columns: &[
        ("series", Text(|(series, _)| series.as_str())),
        ("from", Time(|(_, loss)| loss.range.from)),
        ("to", Time(|(_, loss)| loss.range.to)),
        ("time", Time(|(_, loss)| loss.recorded_at)),
        ("cause", Text(|(_, loss)| &loss.cause)),
    ],
};
