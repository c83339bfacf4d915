//! No flipped bit in a stored row changes what is read from it.

use std::assert_matches;

use bson::{Document, RawDocumentBuf, doc};
use rusqlite::types::Value;
use serde::de::IgnoredAny;
use tidemill_core::{MINUTE, SECOND, SeriesKind, Timestamp};

use super::{
    fixture::*,
    raw_rows::{connect, modify_heads, remove_checksum},
};
use crate::{
    backend::{Collection, DocumentQuery, Projection, Revision},
    checksum::verify_document,
    document::{Stored, encode_write},
    error::StorageError,
    rejection::Rejection,
};

/// Returns each value that differs from `value` in one bit.
fn list_bit_flips(value: &Value) -> Vec<Value> {
    let flip_bit = |bytes: &[u8], index: usize| {
        let mut bytes = bytes.to_vec();
        bytes[index / 8] ^= 1 << (index % 8);
        bytes
    };
    match value {
        Value::Integer(number) => (0..64).map(|index| Value::Integer(number ^ 1 << index)).collect(),
        Value::Blob(bytes) => (0..bytes.len() * 8).map(|index| Value::Blob(flip_bit(bytes, index))).collect(),
        Value::Text(text) => (0..text.len() * 8)
            .filter_map(|index| String::from_utf8(flip_bit(text.as_bytes(), index)).ok().map(Value::Text))
            .collect(),
        Value::Null | Value::Real(_) => Vec::new(),
    }
}

fn decode_without_revision(document: &RawDocumentBuf) -> Document {
    let mut document = Document::try_from(document).unwrap();
    document.remove("revision");
    document
}

async fn create_store_with_each_document_type() -> Fixture {
    let fixture = Fixture::new();
    fixture.append(STREAM, &build_points([SECOND, 2 * MINUTE])).await;
    fixture.append(EVENTS, &build_events([1])).await;
    fixture.compact_all().await.unwrap();
    let watermarks = [(parse_name(STREAM), Timestamp::from_millis(MINUTE))].into();
    fixture.storage.mutator().downsample(&watermarks).await.unwrap();
    fixture.append(STREAM, &build_points([3 * MINUTE])).await;
    fixture.storage.leases().try_acquire("job", MINUTE).await.unwrap();
    fixture.storage.appender().record_rejections(&[Rejection::default()]).await.unwrap();
    fixture
}

#[tokio::test(start_paused = true)]
async fn flipped_bit_of_a_row_is_corrupt_or_changes_only_the_revision() {
    let fixture = create_store_with_each_document_type().await;
    let stream = SeriesKind::Stream;
    for collection in [
        Collection::Blocks,
        Collection::Rollups,
        Collection::Buckets,
        Collection::Series,
        Collection::Journal(stream),
        Collection::Leases(stream),
        Collection::Rejections,
    ] {
        let table = collection.name();
        let connection = connect(fixture.path(), collection);
        let delete_other_rows = format!("DELETE FROM {table} WHERE rowid > (SELECT min(rowid) FROM {table})");
        connection.execute_batch(&delete_other_rows).unwrap();
        let read_document = async || {
            let query = DocumentQuery::for_prefix("");
            fixture.storage.database.find_raw(collection, query, Projection::Full).await.unwrap().remove(0)
        };
        let expected = decode_without_revision(&read_document().await);
        for column in ["key", "revision", "series", "start", "end", "head", "data"] {
            let original: Value =
                connection.query_row(&format!("SELECT {column} FROM {table}"), [], |row| row.get(0)).unwrap();
            let mut update = connection.prepare(&format!("UPDATE {table} SET {column} = ?")).unwrap();
            // All types of document share one envelope, so a sample of the bits suffices for the others.
            let step = if collection == Collection::Blocks { 1 } else { 11 };
            for flipped in list_bit_flips(&original).into_iter().step_by(step) {
                update.execute([&flipped]).unwrap();
                let document = read_document().await;
                match Stored::<IgnoredAny>::decode(&document) {
                    Err(StorageError::Corrupt { .. }) => {}
                    Err(error) => panic!("{table}.{column} = {flipped:?}: {error}"),
                    Ok(_) => assert_eq!(decode_without_revision(&document), expected, "{table}.{column}"),
                }
            }
            update.execute([&original]).unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn flipped_bit_in_block_aggregates_fails_a_read_without_the_data() {
    let fixture = Fixture::new();
    fixture.append(STREAM, &build_points(0..1000)).await;
    fixture.compact_all().await.unwrap();
    modify_heads(fixture.path(), Collection::Blocks, |head| {
        *head.get_binary_generic_mut("summary").unwrap().last_mut().unwrap() ^= 1;
    });
    let query = DocumentQuery::for_prefix("");
    let result =
        fixture.storage.database.find::<IgnoredAny>(Collection::Blocks, query, Projection::WithoutData).await;
    assert_matches!(result.map(drop), Err(StorageError::Corrupt { cause, .. }) if cause.contains("checksum"));
}

#[tokio::test(start_paused = true)]
async fn row_with_a_damaged_revision_column_is_still_compacted() {
    let fixture = Fixture::new();
    fixture.append(STREAM, &build_points([1])).await;
    fixture.compact_all().await.unwrap();
    let connection = connect(fixture.path(), Collection::Blocks);
    connection.execute_batch("UPDATE blocks SET revision = revision + 4096").unwrap();
    fixture.append(STREAM, &build_points([2])).await;
    fixture.compact_all().await.unwrap();
    assert_eq!(fixture.read_times(STREAM).await, [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn format_1_entry_that_is_appended_after_the_migration_is_readable() {
    let fixture = Fixture::new();
    fixture.append(STREAM, &build_points([1])).await;
    modify_heads(fixture.path(), Collection::Journal(SeriesKind::Stream), remove_checksum);
    assert_eq!(fixture.read_times(STREAM).await, [1]);
}

fn verify_modified_document(modify: impl FnOnce(&mut Document)) -> Result<(), StorageError> {
    let data = bson::Binary { subtype: bson::spec::BinarySubtype::Generic, bytes: vec![1, 2] };
    let write = encode_write("key".to_owned(), Revision::ABSENT, &doc! { "a": 1, "b": 2, "data": data });
    let mut document = Document::try_from(&write.document).unwrap();
    modify(&mut document);
    verify_document(&RawDocumentBuf::try_from(&document).unwrap())
}

#[test]
fn checksum_ignores_the_revision_and_the_order_of_fields() {
    verify_modified_document(|document| {
        let value = document.remove("a").unwrap();
        document.extend(doc! { "a": value, "revision": 7_i64 });
    })
    .unwrap();
}

#[test]
fn checksum_detects_swapped_values_and_missing_fields() {
    let result = verify_modified_document(|document| document.extend(doc! { "a": 2, "b": 1 }));
    assert_matches!(result, Err(StorageError::Corrupt { .. }));
    for name in ["a", "data", "checksum", "format"] {
        let result = verify_modified_document(|document| drop(document.remove(name)));
        assert_matches!(result, Err(StorageError::Corrupt { .. }), "{name}");
    }
}

#[test]
fn next_format_version_with_its_own_checksum_is_reported_as_newer() {
    let result =
        verify_modified_document(|document| document.extend(doc! { "format": 3, "checksum": 5_i64 }));
    assert_matches!(result, Err(StorageError::UnsupportedVersion { found: 3, supported: 2, .. }));
}

/// The algorithm is part of the format. The value was computed as `docs/formats.md` describes.
#[test]
fn checksum_value_is_stable() {
    let assert_checksum = |document: &mut Document| {
        assert_eq!(document.get_i64("checksum").unwrap(), -8_724_052_099_146_114_465)
    };
    verify_modified_document(assert_checksum).unwrap();
}
