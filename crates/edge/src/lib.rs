//! The edge service, which records Tinkerforge bricklets into an outbox.
//!
//! One thread per brickd polls its bricklets and passes their values to the [`Recorder`]. A separate task commits
//! the recorded readings to the outbox, so that a slow disk never delays a timestamp. The bus's outbox publisher
//! then delivers them to the writers.

pub mod bricklets;
mod channel;
mod command;
mod connection;
mod discovery;
mod edge_clock;
mod flusher;
mod monotonic_clock;
mod poller;
mod recorder;
mod series_state;
mod service;
mod session;
mod setting_keeper;
mod settings;
mod site_config;
mod warm_up;

pub use channel::ReadingOrigin;
pub use command::EdgeCommand;
pub use connection::BrickdAddress;
pub use recorder::Recorder;
pub use service::Edge;
pub use session::LIVENESS_CHECK_INTERVAL;
pub use settings::{DEFAULT_OUTBOX_LIMIT, EdgeArgs, EdgeSettings};
pub use site_config::{DeviceSettings, SiteConfig};
