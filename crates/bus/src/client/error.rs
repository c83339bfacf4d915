//! The reasons why a connection to the broker fails or ends.

use std::io;

use rumqttc::{ConnectReturnCode, ConnectionError, StateError, TlsError};

/// A failed connection attempt, or the end of an established connection.
#[derive(Debug, thiserror::Error)]
#[error("{} the broker at {broker}: {reason}", if *.was_connected { "lost" } else { "cannot reach" })]
pub struct DisconnectError {
    /// The broker's URL, without credentials.
    pub broker: String,
    pub was_connected: bool,
    pub reason: DisconnectReason,
}

#[derive(Debug, thiserror::Error)]
pub enum DisconnectReason {
    #[error("{0}")]
    Io(io::Error),
    #[error("TLS failed: {0}; a private CA needs --ca-file")]
    Tls(io::Error),
    #[error("the broker closed the connection")]
    ClosedByBroker,
    #[error("the connection timed out")]
    Timeout,
    #[error("it needs a login, as in mqtt://USER:PASSWORD@HOST")]
    CredentialsRequired,
    #[error("it refuses the name or the password")]
    InvalidCredentials,
    /// Mosquitto also returns this code for a wrong password.
    #[error(
        "it refuses the name or the password, or the user's role, site and name do not permit this service"
    )]
    NotAuthorized,
    #[error("{filter:?} is not a valid topic filter")]
    InvalidFilter { filter: String },
    #[error("the broker refused the subscription to {filter}")]
    SubscriptionRefused { filter: String },
    #[error("the MQTT client's request channel is closed")]
    RequestChannelClosed,
    /// Any other error of the client library, as text.
    #[error("{0}")]
    Protocol(String),
}

impl DisconnectReason {
    pub(super) fn from_client_error(error: ConnectionError, has_credentials: bool) -> DisconnectReason {
        match error {
            ConnectionError::Io(error)
            | ConnectionError::MqttState(
                StateError::Io(error) | StateError::Deserialization(rumqttc::Error::Io(error)),
            ) => DisconnectReason::Io(error),
            ConnectionError::Tls(TlsError::Io(error)) => DisconnectReason::Tls(error),
            ConnectionError::MqttState(StateError::ConnectionAborted) => DisconnectReason::ClosedByBroker,
            ConnectionError::MqttState(StateError::AwaitPingResp)
            | ConnectionError::NetworkTimeout
            | ConnectionError::FlushTimeout => DisconnectReason::Timeout,
            ConnectionError::ConnectionRefused(ConnectReturnCode::BadUserNamePassword) => {
                DisconnectReason::InvalidCredentials
            }
            ConnectionError::ConnectionRefused(ConnectReturnCode::NotAuthorized) => {
                if has_credentials {
                    DisconnectReason::NotAuthorized
                } else {
                    DisconnectReason::CredentialsRequired
                }
            }
            error => DisconnectReason::Protocol(error.to_string()),
        }
    }
}
