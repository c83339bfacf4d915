//! One client connection: forwards the client's packets to the dispatcher, and its session's messages to the
//! client.

mod context;
mod handshake;
mod packets;
mod receipts;
mod socket;

pub(crate) use context::{ConnectionContext, ConnectionMetrics};
pub(crate) use socket::serve_client;
