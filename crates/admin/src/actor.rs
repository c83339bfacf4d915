//! The identity on whose behalf an operation runs.

use std::fmt;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Actor {
    /// An authenticated client of the HTTP API.
    User { name: String },
    /// A client of an HTTP listener that requires no authentication.
    Anonymous,
    /// A `tidemill` command, which accesses the store directly.
    CommandLine,
    /// The stream-writer's background task, which stores the configured policy and applies its retention.
    MaintenanceTask,
}

impl fmt::Display for Actor {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Actor::User { name } => write!(formatter, "user:{name}"),
            Actor::Anonymous => formatter.write_str("anonymous"),
            Actor::CommandLine => formatter.write_str("command-line"),
            Actor::MaintenanceTask => formatter.write_str("maintenance-task"),
        }
    }
}
