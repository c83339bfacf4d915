//! Verifies the database after the outboxes are drained and the journal is compacted.

use std::collections::BTreeMap;

use bson::{Document, doc};
use tidemill_core::{Event, SeriesName, VALID_TIME_RANGE, bucket::Bucket};
use tidemill_storage::{DEFAULT_BUCKET_SIZE, Reader, SeriesSnapshot, StorageError};

use super::{
    invalid_batches::{REJECTION_REASONS, publish_invalid_batches},
    response_checks::verify_all_series,
    workload::{EVENT_SERIES_COUNT, Workload, format_event_series_name},
};
use crate::{Database, Pipeline, RUNTIME, Topology, database::connect_directly, wait_until, wait_until_ok};

pub fn verify_final_state(pipeline: &Pipeline, workload: Workload, commit_counts: &[u64]) {
    wait_until("/api/v1/rejects lists each kind of invalid batch", || {
        publish_invalid_batches(pipeline.mqtt_port, workload.seed);
        let (_, rejections) = pipeline.api.request("/api/v1/rejects", &[]).unwrap_or_default();
        REJECTION_REASONS.iter().all(|reason| rejections.contains(reason))
    });
    verify_all_series(&pipeline.api, workload, commit_counts);
    verify_buckets(&pipeline.database, workload, commit_counts);
    if pipeline.database.topology == Topology::Sharded {
        verify_both_shards_have_data(&pipeline.database);
    }
}

/// The API deduplicates an event that is stored in two buckets, but users also read the buckets directly.
fn verify_buckets(database: &Database, workload: Workload, commit_counts: &[u64]) {
    let reader = database.open_storage().reader();
    for series_index in 0..EVENT_SERIES_COUNT {
        let series: SeriesName = format_event_series_name(series_index).parse().unwrap();
        let buckets = wait_until_ok(|| {
            RUNTIME.block_on(read_all_buckets(&reader, &series)).map_err(|error| error.to_string())
        });
        assert!(
            buckets
                .iter()
                .rev()
                .skip(1)
                .all(|bucket| bucket.events.len() == usize::from(DEFAULT_BUCKET_SIZE)),
            "{series} has a bucket that is neither full nor the last one"
        );
        let mut stored_events: Vec<_> = buckets.into_iter().flat_map(|bucket| bucket.events).collect();
        stored_events.sort();
        assert!(
            stored_events == workload.build_expected_events(series_index, commit_counts),
            "the buckets of {series} differ from the ledgers"
        );
    }
}

/// Returns the buckets of `series`, ordered by sequence number.
async fn read_all_buckets(reader: &Reader, series: &SeriesName) -> Result<Vec<Bucket>, StorageError> {
    let metadata = reader.catalog().get_series(series).await?.expect("the workload has created the series");
    let read_pages = async |snapshot: SeriesSnapshot<Event>| {
        // A bucket that spans a page boundary is in both pages.
        let mut buckets_by_sequence = BTreeMap::new();
        let mut remaining_range = VALID_TIME_RANGE;
        while remaining_range.from < remaining_range.to {
            let (page, complete_until) = snapshot.read_buckets(remaining_range).await?;
            buckets_by_sequence.extend(page.into_iter().map(|bucket| (bucket.sequence, bucket)));
            remaining_range.from = complete_until;
        }
        Ok(buckets_by_sequence.into_values().collect())
    };
    reader.read_series(metadata, read_pages).await
}

fn verify_both_shards_have_data(database: &Database) {
    for (_, port) in &database.servers[..2] {
        for collection_name in ["blocks", "buckets"] {
            let collection =
                connect_directly(*port).database("tidemill").collection::<Document>(collection_name);
            let document = RUNTIME.block_on(collection.find_one(doc! {}).into_future()).unwrap();
            assert!(document.is_some(), "collection {collection_name} is empty on the shard at port {port}");
        }
    }
}
