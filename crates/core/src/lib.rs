//! Data types, encodings and aggregation. This crate has no I/O and no clock: callers pass the current time.

mod aggregate;
pub mod analytics;
mod bin_set;
pub mod bins;
pub mod block;
pub mod block_aggregates;
pub mod boundaries;
pub mod bucket;
mod column;
pub mod confirmation;
pub mod counter;
mod csv_formula;
mod decimal;
mod encoding;
mod event;
pub mod event_bins;
mod event_tracker;
pub mod gaps;
pub mod hold;
mod labels;
pub mod mutations;
mod packed;
mod point;
mod publisher;
pub mod reject;
pub mod rollup;
mod segment;
mod series;
pub mod sparse_rollup;
pub mod stored_rollup;
pub mod thresholds;
mod time;
mod timestamp;
pub mod tombstone_time;

pub use column::{Column, Record};
pub use csv_formula::{escape_csv_formula, unescape_csv_formula};
pub use encoding::{CorruptData, append_postcard};
pub use event::{Event, EventState};
pub use event_tracker::EventTracker;
pub use labels::{LabelError, Labels, validate_labels};
pub use packed::{PackedColumn, PackedColumns};
pub use point::Point;
pub use publisher::{Attribution, Publisher, get_device_key};
pub use series::{
    NameError, ONLINE_METRIC, SeriesKind, SeriesName, SeriesNameRef, SeriesPattern, is_forbidden_in_names,
    validate_name_segment,
};
pub use time::{
    DAY, HOUR, MINUTE, SECOND, TimeRange, VALID_TIME_RANGE, format_duration, format_rfc3339, parse_rfc3339,
};
pub use timestamp::{DurationMs, Timestamp};
