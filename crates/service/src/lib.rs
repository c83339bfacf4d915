//! The infrastructure of a service: configuration, logging, authentication, TLS, telemetry and shutdown.

pub mod address;
mod auth;
pub mod config;
pub mod config_error;
mod duration;
pub mod flags;
pub mod host_clock;
mod listener;
mod memory;
mod program;
mod readiness;
pub mod secrets;
mod security;
mod server;
mod status_report;
mod supervisor;
mod telemetry;
pub mod tls;
pub mod users;
mod write_timeout;

pub use auth::AuthenticatedUser;
pub use duration::PositiveDuration;
pub use listener::{Listener, bind_tcp_listener, get_local_connect_address};
pub use memory::read_memory_limit;
pub use program::run_program;
pub use prometheus_client::metrics::{counter::Counter, gauge::Gauge, histogram::Histogram};
pub use readiness::ReadinessCheck;
pub use security::SecurityContext;
pub use server::HttpConfig;
pub use status_report::{STATUS_REPORT_INTERVAL, StatusReport, get_instance_name};
pub use supervisor::{ShutdownStage, Supervisor};
pub use telemetry::Telemetry;
pub use tokio_util::sync::CancellationToken;
