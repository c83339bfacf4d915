//! Short descriptions of the MongoDB driver's errors.

use std::{
    io,
    sync::{Arc, Mutex},
};

use mongodb::{
    error::{Error, ErrorKind},
    event::{EventHandler, sdam::SdamEvent},
};
use tidemill_runtime::lock_mutex;

/// Records why a client cannot reach its servers.
///
/// A server selection error carries that cause only inside a text dump of the whole topology. The
/// driver's monitoring events carry it as a typed error.
#[derive(Clone, Default)]
pub(super) struct TopologyMonitor {
    server_error: Arc<Mutex<Option<Error>>>,
}

impl TopologyMonitor {
    pub fn create_event_handler(&self) -> EventHandler<SdamEvent> {
        let server_error = Arc::clone(&self.server_error);
        EventHandler::callback(move |event| {
            if let SdamEvent::TopologyDescriptionChanged(change) = event {
                let servers = change.new_description.servers();
                *lock_mutex(&server_error) = servers.values().find_map(|server| server.error()).cloned();
            }
        })
    }

    /// Whether a server refused or closed the monitoring connection, which a frozen server does not do.
    pub fn has_failure_other_than_timeout(&self) -> bool {
        lock_mutex(&self.server_error).as_ref().is_some_and(
            |error| !matches!(&*error.kind, ErrorKind::Io(cause) if cause.kind() == io::ErrorKind::TimedOut),
        )
    }

    /// As [`describe_error`], but explains a failed server selection by the error of a monitored server.
    pub fn explain_error(&self, error: &Error) -> String {
        match (&*error.kind, &*lock_mutex(&self.server_error)) {
            (ErrorKind::ServerSelection { .. }, Some(server_error)) => describe_error(server_error),
            _ => describe_error(error),
        }
    }
}

/// Returns the cause of `error` without the driver's labels and topology dump.
pub(super) fn describe_error(error: &Error) -> String {
    match &*error.kind {
        ErrorKind::ServerSelection { .. } => "no primary server is available".to_owned(),
        ErrorKind::Command(command_error) => command_error.message.clone(),
        ErrorKind::Io(io_error) => io_error.to_string(),
        ErrorKind::InvalidArgument { message, .. } => message.clone(),
        ErrorKind::ConnectionPoolCleared { .. } => "the connection was lost".to_owned(),
        other_kind => other_kind.to_string(),
    }
}

/// Returns the server's error code if it rejected a command, and `None` for any other failure.
pub(super) fn get_command_error_code(error: &Error) -> Option<i32> {
    match &*error.kind {
        ErrorKind::Command(command_error) => Some(command_error.code),
        _ => None,
    }
}
