//! The single task that owns the router, the sessions, the subscriptions and the retained messages.
//!
//! It handles commands in order and never waits for a client. A slow subscriber therefore delays no other
//! client, and all subscribers receive messages in publish order.

mod command;
mod lifecycle;
mod routing;
mod saved_sessions;
mod state;
mod task;

pub(crate) use command::{Command, ConnectRequest, ConnectResponse, DisconnectRequest, Will};
pub(crate) use state::BrokerState;
pub(crate) use task::Dispatcher;
