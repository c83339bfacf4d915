//! An MQTT session: a client's queued and unacknowledged messages. A session can outlive its connection.

mod changes;
mod state;

pub(crate) use changes::{QueueChanges, SessionProgress};
pub(crate) use state::{ConnectionHandle, Session};
