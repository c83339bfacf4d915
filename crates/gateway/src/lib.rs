//! Converts the MQTT messages of third-party devices to readings, and commits them to an outbox.
//!
//! The `mapper` finds the mapping for a message and extracts device updates from it. The `recorder` converts
//! these to samples, gap markers and events. Neither does I/O or reads a clock. The `committer` writes each
//! batch of messages to disk before any of them is acknowledged. Messages come from Tidemill's broker
//! ([`EmbeddedGateway`]) or from an external one ([`start_standalone`]).

mod committer;
mod deletions;
mod device;
mod device_clocks;
mod discovery;
mod discovery_registry;
mod dry_run;
mod embedded;
mod extraction;
mod json;
mod login_recorders;
mod mapper;
mod mapping;
mod patterns;
mod processor;
mod quota;
mod receipts;
mod recorder;
mod restore;
mod retry;
mod server_clock;
mod settings;
mod skew;
mod standalone;
mod standby;
mod state_keys;
#[cfg(test)]
mod tests;
mod timestamps;
mod update;
mod values;

pub use dry_run::dry_run;
pub use embedded::{DeviceMessage, EmbeddedGateway};
pub use retry::RetryConverter;
pub use settings::Settings;
pub use standalone::start_standalone;
