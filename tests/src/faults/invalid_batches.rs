//! Payloads that the writers must reject.

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tidemill_core::{SeriesKind, Timestamp};
use tidemill_wire::{BatchId, MAX_BATCH_BYTES, Message, encode_batch, proto};

use super::workload::{START_TIME, format_stream_series_name};
use crate::{MqttClient, build_samples};

/// Substrings of the rejection reasons that [`publish_invalid_batches`] causes.
pub const REJECTION_REASONS: [&str; 3] = ["not a tidemill.v1.Batch", "has version 3", "larger than"];

/// Publishes random bytes, a truncated batch, a batch of an unsupported version and an oversized batch. The
/// batches name a series of the workload, so storing any of their samples fails the response checks.
pub fn publish_invalid_batches(mqtt_port: u16, seed: u64) {
    let mut rng = StdRng::seed_from_u64(seed);
    let valid_batch = encode_unexpected_samples(20);
    let random_bytes: Vec<u8> = (0..200).map(|_| rng.random()).collect();
    let truncated_batch = valid_batch[..rng.random_range(0..valid_batch.len())].to_vec();
    let version_3_batch =
        proto::Batch { version: 3, ..proto::Batch::decode(&valid_batch[..]).unwrap() }.encode_to_vec();
    let client = MqttClient::connect(mqtt_port);
    let oversized_batch = encode_unexpected_samples(MAX_BATCH_BYTES as i64 / 8);
    for payload in [random_bytes, truncated_batch, version_3_batch, oversized_batch] {
        for kind in SeriesKind::ALL {
            client.publish(&format!("tidemill/v1/{kind}/test/source0"), payload.clone());
        }
    }
}

/// Encodes a batch of samples whose value is outside the range that the workload generates.
fn encode_unexpected_samples(sample_count: i64) -> Vec<u8> {
    let samples = (0..sample_count).map(|index| (START_TIME + index, 666.0));
    let columns = build_samples(&format_stream_series_name(0), samples).streams;
    encode_batch(BatchId { producer_id: 666, sequence: 1 }, Timestamp::UNIX_EPOCH, &columns)
}
