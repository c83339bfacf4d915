//! The stored names of format 2. If one of these tests fails, existing stores no longer decode.

use bson::{Bson, Document};
use tidemill_core::{
    Event, EventState, Labels, MINUTE, PackedColumns, SeriesKind, SeriesNameRef, TimeRange, Timestamp,
};
use tidemill_policy::ViewKind;

use super::fixture::*;
use crate::{
    backend::Collection,
    ingest::SourceBatch,
    invalidation::{InvalidatedRange, RefreshJob},
    metadata::set_incomplete_copy_marker,
    rejection::Rejection,
};

/// Lists the field names in order. Those of a nested document, or of an array's first one, are in braces.
fn format_field_names(document: &Document) -> String {
    let format_field = |(name, value): (&String, &Bson)| {
        let first_value = value.as_array().and_then(|array| array.first()).unwrap_or(value);
        match first_value.as_document() {
            Some(nested) => format!("{name}{{{}}}", format_field_names(nested)),
            None => name.clone(),
        }
    };
    Vec::from_iter(document.iter().map(format_field)).join(" ")
}

/// Asserts the fields that follow the envelope, in the first document whose key starts with `key_prefix`.
async fn assert_fields(fixture: &Fixture, collection: Collection, key_prefix: &str, expected_fields: &str) {
    let documents = fixture.read_documents(collection).await;
    let document = documents.iter().find(|document| document.get_str("_id").unwrap().starts_with(key_prefix));
    let document = document.unwrap_or_else(|| panic!("no key in {collection:?} starts with {key_prefix}"));
    let mut document = document.clone();
    assert!(document.remove("checksum").is_some(), "{document}");
    assert_eq!(format_field_names(&document), format!("_id format revision {expected_fields}").trim_end());
    assert_eq!(document.get_i32("format").unwrap(), 2);
}

#[test]
fn collection_names() {
    assert_eq!(
        Vec::from_iter(Collection::all().map(Collection::name)).join(" "),
        "kept_rejects stream_journal event_journal blocks summaries buckets series sources sources owners rejects \
         alerts quarantine meta \
         leases leases marks adopted_models hours bins fleet changes"
    );
}

#[tokio::test(start_paused = true)]
async fn catalog_entry_and_rollup_fields() {
    let fixture = Fixture::new();
    fixture.append(STREAM, &build_points([1, 2])).await;
    assert_fields(&fixture, Collection::Series, STREAM, "kind unit lanes labelled").await;

    let mut columns = PackedColumns::with_batch_capacity(0);
    let labels = Labels::from([("floor".to_owned(), "2".to_owned())]);
    columns.push(SeriesNameRef::new(STREAM).unwrap(), "", Some(&labels), &build_points([3]));
    fixture
        .storage
        .appender()
        .append(&[SourceBatch { source: SOURCE, accepted_at: Timestamp::UNIX_EPOCH, columns: &columns }])
        .await
        .unwrap();
    let mutator = fixture.storage.mutator();
    mutator.delete_ranges(&[(parse_name(STREAM), TimeRange::from_millis(1, 2))].into()).await.unwrap();
    mutator.downsample(&[(parse_name(STREAM), Timestamp::from_millis(MINUTE))].into()).await.unwrap();
    let expected_fields = "kind unit lanes labels{floor} labelled edits{epoch tidied is_gone \
                           tombstones{epoch range{from to} time moved_to} \
                           closed_before seal{epoch before carried}}";
    assert_fields(&fixture, Collection::Series, STREAM, expected_fields).await;
    assert_fields(
        &fixture,
        Collection::Rollups,
        &format!("{STREAM}#0"),
        "series start end epoch encoding data",
    )
    .await;
}

#[tokio::test(start_paused = true)]
async fn journal_block_and_bucket_fields() {
    let fixture = Fixture::new();
    fixture.append(STREAM, &build_points([5])).await;
    fixture
        .append(
            EVENTS,
            &[Event {
                start: Timestamp::from_millis(1),
                end: Timestamp::from_millis(2),
                state: EventState::Open,
                hold_timeout: 9,
                revision: 0,
            }],
        )
        .await;
    for kind in SeriesKind::ALL {
        let key_prefix = format!("site/edge/0#{:011x}", START_TIME.as_millis());
        assert_fields(&fixture, Collection::Journal(kind), &key_prefix, "lane written data").await;
    }
    assert_fields(&fixture, Collection::Sources(SeriesKind::Stream), "stream#site/edge", "places").await;
    assert_fields(&fixture, Collection::Sources(SeriesKind::Event), "event#site/edge", "places").await;

    fixture.compact_all().await.unwrap();
    let block_fields = "series start end sequence epoch points segments min max summary data";
    assert_fields(&fixture, Collection::Blocks, &format!("{STREAM}#5#0"), block_fields).await;
    let bucket_fields =
        "series type sequence capacity epoch start end values{start end length state hold_ms}";
    assert_fields(&fixture, Collection::Buckets, &format!("{EVENTS}#0000000000"), bucket_fields).await;
}

#[tokio::test(start_paused = true)]
async fn lease_rejection_and_metadata_fields() {
    let fixture = Fixture::new();
    fixture.storage.leases().try_acquire(crate::lease::MAINTENANCE_LEASE, MINUTE).await.unwrap();
    let lease_fields = "held_until folded delivered rhythm_ms holder{owner boot uptime_ms duration_ms}";
    assert_fields(&fixture, Collection::Leases(SeriesKind::Stream), "stream#upkeep", lease_fields).await;

    let rejection =
        Rejection { topic: "a".into(), series: "b".into(), reason: "c".into(), ..Rejection::default() };
    fixture.storage.appender().record_rejections(&[rejection]).await.unwrap();
    assert_fields(&fixture, Collection::Rejections, "a#b#c", "topic series reason payload count time").await;

    fixture.publish_rule("{ match = '*' }").await;
    fixture.storage.diagnostics().get_store_id().await.unwrap();
    set_incomplete_copy_marker(&fixture.storage.database).await.unwrap();
    fixture.storage.clock().advance(false).await.unwrap();
    for (key, fields) in [
        (
            "clock",
            "timeline elapsed_ms boot uptime_ms known_origin steady_origin agreed_ms difference stepped_ms corrected",
        ),
        ("catalogue_generation", "value"),
        ("store_id", "value"),
        ("policy", "data"),
        ("unfinished_copy", ""),
    ] {
        assert_fields(&fixture, Collection::Metadata, key, fields).await;
    }
}

#[tokio::test(start_paused = true)]
async fn invalidation_and_applied_settings_fields() {
    let fixture = Fixture::new();
    fixture.publish_rule("{ match = '*', hours = true, bins = true, fleet = true, changes = true }").await;
    fixture.append(STREAM, &build_points([1])).await;
    fixture.compact_all().await.unwrap();
    let invalidation_fields = "job{is_history is_group owner} due data";
    assert_fields(&fixture, Collection::Invalidations, "current:lane:site/edge/0#", invalidation_fields)
        .await;
    assert_eq!(RefreshJob::for_group("all", true).key_prefix(), "history:group:all#");
    let settings_fields = "models{hours{slot fill keep} bins{window keep} \
                           fleet{name fleet{window by page keep}} changes{keep}}";
    assert_fields(&fixture, Collection::AppliedViewSettings, STREAM, settings_fields).await;
}

#[test]
fn invalidated_range_encoding() {
    let range = InvalidatedRange {
        first_document_start: Some(Timestamp::from_millis(3)),
        ..InvalidatedRange::new("a", ViewKind::Bins, TimeRange::from_millis(1, 2))
    };
    assert_eq!(postcard::to_vec(&range).unwrap(), [1, b'a', 1, 2, 4, 1, 6]);
}
