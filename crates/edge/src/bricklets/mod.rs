//! The supported bricklet types: the metrics of each, and the getters and callbacks that provide them.

mod settings;
mod spec;
mod table;
mod unsupported;

pub(crate) use settings::{SettingGroup, THERMOCOUPLE_TYPE_KEY, THERMOCOUPLE_TYPES};
pub(crate) use spec::{BrickletChannels, ONLINE_METRIC};
pub use spec::{BrickletSpec, Metric, MetricKind};
pub use table::{BRICKLETS, find_by_identifier};
pub(crate) use unsupported::describe_unsupported_device;
