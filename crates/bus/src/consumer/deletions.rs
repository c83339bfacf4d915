//! A source's request for its deleted series, which the writer answers outside the ingest loop.

use rumqttc::{AsyncClient, QoS};
use tidemill_wire::{
    Message as _, Source, decode_deletion_request,
    proto::{Ack, DeletionList, DeletionRequest},
    topic::{self, Topic},
};

use crate::client::Message;

pub struct DeletionQuery {
    pub source: Source,
    pub request: DeletionRequest,
    client: AsyncClient,
}

impl DeletionQuery {
    /// Returns `None` if `message` is not a deletion request.
    pub(super) fn decode(message: &Message, client: Option<&AsyncClient>) -> Option<DeletionQuery> {
        let request = decode_deletion_request(&message.payload)?;
        let Topic::Batch(_, source) = Topic::parse(&message.topic)? else { return None };
        Some(DeletionQuery { source, request, client: client?.clone() })
    }

    /// The response may be lost, because the source repeats its request.
    pub fn send_response(self, deletions: DeletionList) {
        let payload = Ack { deletions: Some(deletions), ..Ack::default() }.encode_to_vec();
        let _ =
            self.client.try_publish(topic::format_ack_topic(&self.source), QoS::AtMostOnce, false, payload);
    }
}
