//! Group commit: decodes many messages, stores them together, and publishes their acknowledgements.

use std::{collections::HashMap, time::Duration};

use rumqttc::{AsyncClient, QoS};
use tidemill_wire::{
    Batch, BatchId, ColumnRejection, Message as _, Source, WireRecord,
    proto::{Ack, WriterReject},
    topic::{self, Topic},
};
use tokio::time::timeout;

use crate::client::Message;

const MAX_REJECTIONS_PER_ACK: usize = 2000;
const ACK_PUBLISH_TIMEOUT: Duration = Duration::from_secs(1);

/// The messages that arrived since the previous commit.
#[derive(Debug)]
pub struct CommitGroup<R> {
    pub batches: Vec<(Source, Batch<R>)>,
    /// The topic and the rejection reason of each message that did not decode. These are not acknowledged.
    pub invalid_messages: Vec<(String, String)>,
}

pub trait CommitSink<R> {
    /// Durably stores every reading of `group`, either in its series or as a rejection, and then returns the
    /// rejections of each batch, in the order of `group.batches`.
    ///
    /// Returns `None` on failure. No batch is then acknowledged, so the sources retransmit them.
    fn store_group(
        &mut self,
        group: &CommitGroup<R>,
    ) -> impl Future<Output = Option<Vec<Vec<ColumnRejection>>>> + Send;
}

pub(super) fn decode_messages<R: WireRecord>(messages: Vec<Message>) -> CommitGroup<R> {
    let mut group = CommitGroup { batches: Vec::new(), invalid_messages: Vec::new() };
    for message in messages {
        let result = match Topic::parse(&message.topic) {
            Some(Topic::Batch(_, source)) => Batch::decode(&message.payload)
                .map(|batch| (source, batch))
                .map_err(|error| error.to_string()),
            _ => Err(format!("the topic is not tidemill/v1/{}/<site>/<source>", R::KIND)),
        };
        match result {
            Ok(batch) => group.batches.push(batch),
            Err(reason) => group.invalid_messages.push((message.topic, reason)),
        }
    }
    group
}

/// Returns the number of acknowledged batches, which is 0 if storing or publishing fails.
pub(super) async fn store_and_acknowledge<R>(
    group: CommitGroup<R>,
    sink: &mut impl CommitSink<R>,
    client: &AsyncClient,
) -> u64 {
    let batch_count = group.batches.len() as u64;
    let Some(rejections_by_batch) = sink.store_group(&group).await else { return 0 };
    let acks = build_acks(&group, rejections_by_batch);
    let publish_acks = async {
        for ((source, _), ack) in acks {
            let ack_topic = topic::format_ack_topic(source);
            client.publish(ack_topic, QoS::AtLeastOnce, false, ack.encode_to_vec()).await.ok()?;
        }
        Some(batch_count)
    };
    timeout(ACK_PUBLISH_TIMEOUT, publish_acks).await.ok().flatten().unwrap_or(0)
}

/// Returns one `Ack` for each source and producer ID. A duplicate batch is listed once.
fn build_acks<R>(
    group: &CommitGroup<R>,
    rejections_by_batch: Vec<Vec<ColumnRejection>>,
) -> HashMap<(&Source, u64), Ack> {
    let mut acks = HashMap::new();
    for ((source, batch), rejections) in group.batches.iter().zip(rejections_by_batch) {
        let BatchId { producer_id, sequence } = batch.id;
        let ack = acks
            .entry((source, producer_id))
            .or_insert_with(|| Ack { outbox: producer_id, ..Ack::default() });
        if ack.sequences.contains(&sequence) {
            continue;
        }
        ack.sequences.push(sequence);
        let remaining_capacity = MAX_REJECTIONS_PER_ACK.saturating_sub(ack.rejects.len());
        ack.rejects.extend(rejections.into_iter().take(remaining_capacity).map(
            |ColumnRejection { series, reason, reading_count }| WriterReject {
                sequence,
                series,
                reason,
                readings: reading_count as u64,
            },
        ));
    }
    acks
}
