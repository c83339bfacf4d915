//! The MQTT packet types.

use std::mem::take;

use bytes::Bytes;
use rumqttd::protocol::Publish;
pub(crate) use rumqttd::protocol::qos as decode_qos;
pub(crate) use rumqttd::protocol::{
    ConnAck, ConnAckProperties, ConnectReturnCode, DisconnectReasonCode, Filter as SubscribeFilter, LastWill,
    LastWillProperties, Login as Credentials, Packet, PingResp, PubAck, PubAckReason, PubComp, PubCompReason,
    PubRec, PubRecReason, PubRel, PubRelReason, PublishProperties, QoS, RetainForwardRule, SubAck,
    SubscribeReasonCode, UnsubAck, UnsubAckReason,
};

/// A PUBLISH packet without its properties.
///
/// Workaround: in rumqttd 0.20.0, the fields `dup`, `qos` and `pkid` of `Publish` are private and have no
/// accessors. Only `Publish::serialize` and `Publish::deserialize` reach them, through a header that consists
/// of a flags byte, the packet ID and the topic length.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct PublishPacket {
    pub topic: Bytes,
    pub payload: Bytes,
    pub qos: QoS,
    pub retain: bool,
    pub is_duplicate: bool,
    /// Zero for QoS 0.
    pub packet_id: u16,
}

impl From<Publish> for PublishPacket {
    fn from(mut publish: Publish) -> PublishPacket {
        // Moving the topic and the payload out first keeps `serialize` from copying them.
        let topic = take(&mut publish.topic);
        let payload = take(&mut publish.payload);
        let header = publish.serialize();
        PublishPacket {
            topic,
            payload,
            qos: decode_qos(header[0] >> 1 & 3).unwrap_or(QoS::AtMostOnce),
            retain: publish.retain,
            is_duplicate: header[0] >> 3 & 1 == 1,
            packet_id: u16::from_be_bytes([header[1], header[2]]),
        }
    }
}

impl From<PublishPacket> for Publish {
    fn from(packet: PublishPacket) -> Publish {
        let flags = u8::from(packet.is_duplicate) << 3 | (packet.qos as u8) << 1 | u8::from(packet.retain);
        let [id_high, id_low] = packet.packet_id.to_be_bytes();
        let mut publish = Publish::deserialize(Bytes::copy_from_slice(&[flags, id_high, id_low, 0, 0]));
        publish.topic = packet.topic;
        publish.payload = packet.payload;
        publish
    }
}

/// Workaround: in rumqttd 0.20.0, `QoS` implements `PartialOrd` but not `Ord`, so it has no `min`.
pub(crate) fn min_qos(left: QoS, right: QoS) -> QoS {
    if left < right { left } else { right }
}

/// The counterpart of [`min_qos`].
pub(crate) fn max_qos(left: QoS, right: QoS) -> QoS {
    if left > right { left } else { right }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn private_publish_fields_round_trip() {
        let packet = PublishPacket {
            topic: "a/b".into(),
            payload: "21.5".into(),
            qos: QoS::ExactlyOnce,
            retain: true,
            is_duplicate: true,
            packet_id: 0x1234,
        };
        assert_eq!(PublishPacket::from(Publish::from(packet.clone())), packet);
    }
}
