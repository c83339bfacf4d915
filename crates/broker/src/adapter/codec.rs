//! rumqttd's codecs for MQTT 3.1.1 and 5 behind one interface.

use bytes::{Buf, BytesMut};
use rumqttd::protocol::{
    self, Disconnect, DisconnectProperties, DisconnectReasonCode, Packet, Protocol, PublishProperties,
    SubscribeReasonCode,
    v4::{self, V4},
    v5::V5,
};

use crate::adapter::packet::PublishPacket;

pub(crate) const MAX_PACKET_BYTES: usize = 16 << 20;

/// The packet types that only a server sends: CONNACK, SUBACK, UNSUBACK and PINGRESP.
const SERVER_PACKET_TYPES: [u8; 4] = [2, 9, 11, 13];

/// The fixed header of a DISCONNECT that has a reason code but no property length.
const REASON_ONLY_DISCONNECT_HEADER: [u8; 2] = [0xE0, 1];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ProtocolVersion {
    /// MQTT 3.1.1.
    V3,
    V5,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum DecodeError {
    TooLarge,
    Malformed,
}

/// Returns the length of the first packet in `input`, or `None` if that packet is incomplete.
pub(crate) fn peek_packet_length(input: &[u8], max_bytes: usize) -> Result<Option<usize>, DecodeError> {
    match v4::check(input.iter(), max_bytes) {
        Ok(header) => Ok(Some(header.frame_length())),
        Err(protocol::Error::InsufficientBytes(_)) => Ok(None),
        Err(protocol::Error::PayloadSizeLimitExceeded(_)) => Err(DecodeError::TooLarge),
        Err(_) => Err(DecodeError::Malformed),
    }
}

/// Returns the protocol version of a complete CONNECT packet, or `None` for an unsupported MQTT version.
///
/// Workaround: each codec of rumqttd 0.20.0 accepts only its own protocol level, so one port can serve both
/// versions only if the level is read first. The codecs also ignore the reserved bit of the connect flags,
/// which MQTT requires to be zero.
pub(crate) fn detect_protocol_version(connect_packet: &[u8]) -> Result<Option<ProtocolVersion>, DecodeError> {
    let varint_bytes = connect_packet[1..].iter().position(|byte| byte & 0x80 == 0).unwrap_or(0) + 1;
    match &connect_packet[1 + varint_bytes..] {
        [0, 4, b'M', b'Q', b'T', b'T', 4 | 5, flags, ..] if flags & 1 != 0 => Err(DecodeError::Malformed),
        [0, 4, b'M', b'Q', b'T', b'T', 4, ..] => Ok(Some(ProtocolVersion::V3)),
        [0, 4, b'M', b'Q', b'T', b'T', 5, ..] => Ok(Some(ProtocolVersion::V5)),
        [0, 4, b'M', b'Q', b'T', b'T', ..] | [0, 6, b'M', b'Q', b'I', b's', b'd', b'p', ..] => Ok(None),
        _ => Err(DecodeError::Malformed),
    }
}

/// Decodes an MQTT 5 PUBLISH that the broker encoded itself. No size limit applies.
pub(crate) fn decode_stored_publish(
    encoded_packet: &[u8],
) -> Result<(PublishPacket, Option<PublishProperties>), DecodeError> {
    match V5.read_mut(&mut BytesMut::from(encoded_packet), usize::MAX) {
        Ok(Packet::Publish(publish, properties)) => Ok((publish.into(), properties)),
        _ => Err(DecodeError::Malformed),
    }
}

impl ProtocolVersion {
    /// Removes the first packet from `input` and decodes it. Returns `None` if that packet is incomplete.
    pub fn decode_packet(self, input: &mut BytesMut) -> Result<Option<Packet>, DecodeError> {
        let Some(packet_length) = peek_packet_length(input, MAX_PACKET_BYTES)? else { return Ok(None) };
        // Workaround: the decoders of rumqttd 0.20.0 reach `unreachable!` on some server packets, such as an
        // MQTT 5 CONNACK.
        if SERVER_PACKET_TYPES.contains(&(input[0] >> 4)) {
            return Err(DecodeError::Malformed);
        }
        // Workaround: rumqttd 0.20.0 returns the payload as a slice of its input. Without this copy, a queued
        // or retained message would keep the whole read buffer allocated.
        let mut packet_bytes = BytesMut::from(&input[..packet_length]);
        input.advance(packet_length);
        if self == ProtocolVersion::V5 && packet_bytes.starts_with(&REASON_ONLY_DISCONNECT_HEADER) {
            // Workaround: MQTT 5 allows a DISCONNECT to omit the property length, but rumqttd 0.20.0 requires
            // it.
            packet_bytes = BytesMut::from(&[0xE0, 2, packet_bytes[2], 0][..]);
        }
        let result = match self {
            ProtocolVersion::V3 => V4.read_mut(&mut packet_bytes, MAX_PACKET_BYTES),
            ProtocolVersion::V5 => V5.read_mut(&mut packet_bytes, MAX_PACKET_BYTES),
        };
        result.map(Some).map_err(|_| DecodeError::Malformed)
    }

    /// Appends `packet` to `output`.
    ///
    /// # Panics
    ///
    /// If an MQTT 3.1.1 packet other than CONNACK has properties: rumqttd 0.20.0 reaches `unreachable!` then.
    pub fn encode_packet(self, packet: Packet, output: &mut BytesMut) {
        let result = match self {
            ProtocolVersion::V3 => V4.write(packet, output),
            ProtocolVersion::V5 => V5.write(packet, output),
        };
        result.expect("outgoing packets are within MQTT's size limit and have the required packet IDs");
    }

    /// Appends a PUBLISH to `output`. `build_properties` is called only for MQTT 5.
    pub fn encode_publish(
        self,
        publish: PublishPacket,
        build_properties: impl FnOnce() -> Option<PublishProperties>,
        output: &mut BytesMut,
    ) {
        let properties = if self == ProtocolVersion::V5 { build_properties() } else { None };
        self.encode_packet(Packet::Publish(publish.into(), properties), output);
    }

    /// Appends a DISCONNECT to `output`. Does nothing for MQTT 3.1.1, in which a server cannot send one.
    pub fn encode_disconnect(self, reason_code: DisconnectReasonCode, output: &mut BytesMut) {
        if self == ProtocolVersion::V5 {
            // Workaround: rumqttd 0.20.0 encodes a wrong remaining length for a DISCONNECT without
            // properties.
            let properties = DisconnectProperties {
                session_expiry_interval: None,
                reason_string: Some(format!("{reason_code:?}")),
                user_properties: Vec::new(),
                server_reference: None,
            };
            self.encode_packet(Packet::Disconnect(Disconnect { reason_code }, Some(properties)), output);
        }
    }

    /// Converts `code` to a SUBACK return code that this version defines.
    ///
    /// Workaround: MQTT 3.1.1 has the single failure code 0x80, but the 3.1.1 encoder of rumqttd 0.20.0
    /// writes the MQTT 5 reason codes unchanged.
    pub fn convert_subscribe_code(self, code: SubscribeReasonCode) -> SubscribeReasonCode {
        match (self, code) {
            (ProtocolVersion::V5, _) | (_, SubscribeReasonCode::Success(_)) => code,
            _ => SubscribeReasonCode::Failure,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode_v5(encoded_packet: &[u8]) -> Result<Option<Packet>, DecodeError> {
        ProtocolVersion::V5.decode_packet(&mut BytesMut::from(encoded_packet))
    }

    #[test]
    fn connack_from_a_client_is_malformed() {
        assert_eq!(decode_v5(b"\x20\x03\0\0\0"), Err(DecodeError::Malformed));
    }

    #[test]
    fn disconnect_without_property_length_decodes() {
        let reason_code = DisconnectReasonCode::DisconnectWithWillMessage;
        assert_eq!(
            decode_v5(b"\xE0\x01\x04"),
            Ok(Some(Packet::Disconnect(Disconnect { reason_code }, None)))
        );
    }

    #[test]
    fn encoded_disconnect_has_the_correct_remaining_length() {
        let mut output = BytesMut::new();
        ProtocolVersion::V5.encode_disconnect(DisconnectReasonCode::SessionTakenOver, &mut output);
        assert_eq!(peek_packet_length(&output, MAX_PACKET_BYTES), Ok(Some(output.len())));
    }
}
