//! Decodes the CONNECT packet of either protocol version, and authenticates the client.

use std::{sync::Arc, time::Duration};

use bytes::BytesMut;
use tidemill_service::{
    CancellationToken,
    users::{Login, UserRegistry},
};
use tokio::{sync::Notify, time::timeout};

use crate::{
    access::{Permissions, format_session_namespace},
    adapter::{
        DecodeError, MAX_PACKET_BYTES, ProtocolVersion, detect_protocol_version,
        packet::{
            ConnAckProperties, ConnectReturnCode, Credentials, LastWill, LastWillProperties, Packet,
            PublishProperties,
        },
        peek_packet_length,
    },
    dispatcher::{ConnectRequest, Will},
    message::Message,
    session::ConnectionHandle,
    topics::{has_valid_strings, is_valid_topic},
};

const CONNECT_HEADER_BYTE: u8 = 0x10;
const MAX_CONNECT_BYTES: usize = 256 << 10;

/// The limit on unacknowledged messages to one client. An MQTT 5 client may request a lower one.
const MAX_IN_FLIGHT: u16 = 200;

/// Password hashing is slow by design. This timeout bounds the backlog that a flood of wrong passwords can
/// create.
const AUTHENTICATION_TIMEOUT: Duration = Duration::from_secs(5);

/// A decoded CONNECT packet.
pub(super) struct Handshake {
    pub request: ConnectRequest,
    /// Zero disables the keep-alive timeout.
    pub keep_alive: Duration,
    pub connack_properties: ConnAckProperties,
    credentials: Option<Credentials>,
}

pub(super) enum HandshakeError {
    /// The connection is closed without a response.
    Decode(DecodeError),
    /// The connection is closed after a CONNACK with this code.
    Refused(ProtocolVersion, ConnectReturnCode),
}

impl From<DecodeError> for HandshakeError {
    fn from(error: DecodeError) -> HandshakeError {
        HandshakeError::Decode(error)
    }
}

impl Handshake {
    /// Removes the CONNECT packet from `input` and decodes it. Returns `None` if the packet is incomplete.
    pub fn decode(input: &mut BytesMut) -> Result<Option<Handshake>, HandshakeError> {
        if input.first().is_some_and(|header_byte| *header_byte != CONNECT_HEADER_BYTE) {
            return Err(DecodeError::Malformed.into());
        }
        let Some(packet_length) = peek_packet_length(input, MAX_CONNECT_BYTES)? else { return Ok(None) };
        let version = detect_protocol_version(&input[..packet_length])?
            .ok_or(HandshakeError::Refused(ProtocolVersion::V3, ConnectReturnCode::RefusedProtocolVersion))?;
        let Some(Packet::Connect(connect, properties, will, will_properties, credentials)) =
            version.decode_packet(input)?
        else {
            return Err(DecodeError::Malformed.into());
        };
        let properties = properties.as_ref();
        if properties.is_some_and(|properties| properties.authentication_method.is_some()) {
            return Err(HandshakeError::Refused(version, ConnectReturnCode::BadAuthenticationMethod));
        }
        let is_persistent_v3_session = version == ProtocolVersion::V3 && !connect.clean_session;
        if connect.client_id.is_empty() && is_persistent_v3_session {
            return Err(HandshakeError::Refused(version, ConnectReturnCode::ClientIdentifierNotValid));
        }

        let assigned_client_id =
            connect.client_id.is_empty().then(|| format!("auto-{:032x}", rand::random::<u128>()));
        let session_expiry = if is_persistent_v3_session {
            Duration::MAX
        } else {
            Duration::from_secs(
                properties.and_then(|properties| properties.session_expiry_interval).unwrap_or(0).into(),
            )
        };
        let connection = ConnectionHandle {
            version,
            max_in_flight: properties
                .and_then(|properties| properties.receive_maximum)
                .map_or(MAX_IN_FLIGHT, |receive_maximum| receive_maximum.clamp(1, MAX_IN_FLIGHT))
                .into(),
            max_packet_bytes: properties
                .and_then(|properties| properties.max_packet_size)
                .map_or(usize::MAX, |max_packet_size| max_packet_size as usize),
            delivery_available: Notify::new(),
            detached: CancellationToken::new(),
            finished: CancellationToken::new(),
        };
        Ok(Some(Handshake {
            request: ConnectRequest {
                client_id: assigned_client_id.clone().unwrap_or(connect.client_id),
                owner: None,
                clean_start: connect.clean_session,
                session_expiry,
                will: will.map(|will| convert_will(will, will_properties)).transpose()?,
                connection: Arc::new(connection),
            },
            credentials,
            keep_alive: Duration::from_secs(connect.keep_alive.into()),
            connack_properties: ConnAckProperties {
                assigned_client_identifier: assigned_client_id,
                max_packet_size: Some(MAX_PACKET_BYTES as u32),
                ..ConnAckProperties::default()
            },
        }))
    }

    /// Verifies the credentials and the will's topic, and prefixes the client ID with the user's namespace.
    ///
    /// The returned login is `None` for an anonymous client on a loopback listener.
    pub async fn authenticate_client(
        &mut self,
        is_loopback: bool,
        users: &UserRegistry,
    ) -> Result<(Option<Login>, Permissions), HandshakeError> {
        let version = self.request.connection.version;
        let refuse_with = |code| HandshakeError::Refused(version, code);
        // Many devices always send credentials, so a loopback listener ignores them while no users exist.
        let login = match self.credentials.take().filter(|_| !is_loopback || !users.is_empty()) {
            Some(credentials) => {
                let busy_code = match version {
                    ProtocolVersion::V3 => ConnectReturnCode::ServiceUnavailable,
                    ProtocolVersion::V5 => ConnectReturnCode::ServerBusy,
                };
                let login = timeout(
                    AUTHENTICATION_TIMEOUT,
                    users.authenticate(&credentials.username, &credentials.password),
                )
                .await
                .map_err(|_| refuse_with(busy_code))?
                .ok_or_else(|| refuse_with(ConnectReturnCode::BadUserNamePassword))?;
                Some(login)
            }
            None if is_loopback => None,
            None => return Err(refuse_with(ConnectReturnCode::NotAuthorized)),
        };
        let permissions = login.as_ref().map_or(Permissions::Unrestricted, Permissions::from_login);
        if self.request.will.as_ref().is_some_and(|will| !permissions.can_publish(&will.message.topic)) {
            return Err(refuse_with(ConnectReturnCode::NotAuthorized));
        }
        if let Some(will) = &mut self.request.will {
            will.message.set_publisher(permissions.get_publisher());
        }
        self.request.client_id.insert_str(0, &format_session_namespace(login.as_ref()));
        self.request.owner = login.clone().map(Arc::new);
        Ok((login, permissions))
    }
}

/// Fails if the will has an invalid topic or an invalid string in its properties.
fn convert_will(will: LastWill, properties: Option<LastWillProperties>) -> Result<Will, DecodeError> {
    let topic = String::from_utf8(will.topic.into())
        .ok()
        .filter(|topic| is_valid_topic(topic))
        .ok_or(DecodeError::Malformed)?;
    let delay_seconds = properties.as_ref().and_then(|properties| properties.delay_interval).unwrap_or(0);
    let publish_properties = properties.map(|properties| PublishProperties {
        payload_format_indicator: properties.payload_format_indicator,
        message_expiry_interval: properties.message_expiry_interval,
        response_topic: properties.response_topic,
        correlation_data: properties.correlation_data,
        user_properties: properties.user_properties,
        content_type: properties.content_type,
        ..PublishProperties::default()
    });
    if !publish_properties.as_ref().is_none_or(has_valid_strings) {
        return Err(DecodeError::Malformed);
    }
    Ok(Will {
        message: Message::new(topic, will.message, will.qos, will.retain, publish_properties),
        delay: Duration::from_secs(delay_seconds.into()),
    })
}
