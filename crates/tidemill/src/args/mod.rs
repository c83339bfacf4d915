//! Groups of flags that several commands share. A flag takes precedence over the configuration file.

mod api;
mod limits;
mod mqtt;
mod selection;
mod storage;

pub use api::{ApiClientArgs, ApiUrlArgs};
pub use limits::RequestLimitArgs;
pub use mqtt::MqttListenArgs;
pub use selection::{SelectionArgs, collect_present_parameters};
pub use storage::{BucketArgs, CompactionArgs, StorageArgs};
