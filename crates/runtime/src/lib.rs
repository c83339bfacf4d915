//! The clock, blocking tasks and atomic files: what any crate with I/O needs from the process.

mod background;
mod clock;
pub mod files;
mod tasks;

pub use background::run_demotable;
pub use clock::{Clock, Uptime};
pub use tasks::{lock_mutex, run_blocking, spawn_abort_on_drop, spawn_detached};
