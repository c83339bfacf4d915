//! The commands that connections send to the dispatcher.

use std::{sync::Arc, time::Duration};

use tidemill_service::users::Login;
use tokio::sync::oneshot;

use crate::{
    adapter::packet::{SubscribeFilter, SubscribeReasonCode},
    message::Message,
    session::{ConnectionHandle, Session},
    subscriptions::ClientKey,
};

pub(crate) enum Command {
    Connect {
        request: Box<ConnectRequest>,
        reply: oneshot::Sender<ConnectResponse>,
    },
    Publish {
        client_key: ClientKey,
        messages: Vec<Message>,
    },
    /// Carries one filter, so that a SUBSCRIBE with many filters does not delay other clients.
    Subscribe {
        client_key: ClientKey,
        filter: SubscribeFilter,
        subscription_id: Option<usize>,
        reply: oneshot::Sender<SubscribeReasonCode>,
    },
    Unsubscribe {
        client_key: ClientKey,
        filters: Vec<String>,
        /// Receives, for each filter, whether the subscription existed.
        reply: oneshot::Sender<Vec<bool>>,
    },
    Disconnect {
        client_key: ClientKey,
        request: DisconnectRequest,
    },
}

pub(crate) struct Will {
    pub message: Message,
    /// The time from the loss of the connection until the will is published.
    pub delay: Duration,
}

pub(crate) struct ConnectRequest {
    pub client_id: String,
    /// `None` for an anonymous client.
    pub owner: Option<Arc<Login>>,
    pub clean_start: bool,
    /// How long the session is kept after its connection closes.
    pub session_expiry: Duration,
    pub will: Option<Will>,
    pub connection: Arc<ConnectionHandle>,
}

pub(crate) struct ConnectResponse {
    pub client_key: ClientKey,
    pub session: Arc<Session>,
    /// Whether an existing session was resumed.
    pub session_present: bool,
}

pub(crate) struct DisconnectRequest {
    pub connection: Arc<ConnectionHandle>,
    pub publish_will: bool,
    /// Overrides [`ConnectRequest::session_expiry`].
    pub session_expiry: Option<Duration>,
}
