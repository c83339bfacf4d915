//! The state of one device, and the conversion of its updates to samples, gap markers and events.

mod availability;
mod event_series;
mod events;
mod readings;
mod state;
mod state_log;
mod writer;

pub(crate) use readings::{ReadingError, SeriesCapacity, SeriesLimit};
pub(crate) use state::DeviceState;
pub(crate) use writer::{DeviceWriter, PendingRecords};
