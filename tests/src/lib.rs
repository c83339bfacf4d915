//! The test harness. It runs the workspace's binaries and real third-party servers as child processes on
//! loopback.

mod api;
pub mod bench;
mod clock;
pub mod compose;
mod database;
mod disk;
pub mod faults;
pub mod load;
mod mqtt;
mod pipeline;
mod ports;
mod process;
mod producer;
mod proxy;
pub mod raw;
mod raw_store;
mod simulated_stack;
mod time;

pub use api::ApiClient;
pub use clock::FakeSystemClock;
pub use database::{Database, Topology};
pub use disk::Disk;
pub use mqtt::{MqttClient, start_mosquitto};
pub use pipeline::Pipeline;
pub use ports::{allocate_port, format_loopback_address};
pub use process::{ChildProcess, find_binary, run_browser_scenario, run_python_script};
pub use producer::{TestProducer, build_events, build_samples};
pub use proxy::{Proxy, ProxyMode};
pub use raw_store::RawStore;
pub use simulated_stack::SimulatedStack;
pub use time::{RUNTIME, TIMEOUT, now, parse_time, wait_until, wait_until_ok};
