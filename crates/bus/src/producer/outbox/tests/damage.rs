//! Damages the files of an outbox. Each batch must be delivered unchanged or be in a reported range.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tidemill_sqlite::append_suffix;

use super::*;

const PAGE_BYTES: usize = 4096;
const START_MS: i64 = 1_700_000_000_000;

fn open_outbox(path: &Path, is_low_memory: bool) -> Outbox {
    Outbox::open_with_limit(path, is_low_memory.then_some(OutboxLimit::Bytes(u64::MAX))).unwrap()
}

/// Returns the corrected payload of each pending batch, by sequence number.
fn read_payloads(outbox: &Outbox) -> BTreeMap<u64, Vec<u8>> {
    let batches =
        SeriesKind::ALL.into_iter().flat_map(|kind| outbox.read_batches(kind, 0, |_| true).unwrap());
    batches.map(|batch| (batch.sequence, batch.payload)).collect()
}

fn count_samples(payload: &[u8]) -> u64 {
    let columns = Batch::<Point>::decode(payload).unwrap().columns.to_columns();
    let points = columns.iter().flat_map(|column| &column.records);
    points.filter(|point| **point != Point::gap(point.time)).count() as u64
}

/// Commits one batch with `sample_count` samples, and a note.
fn commit_batch(outbox: &Outbox, index: i64, sample_count: i64) {
    let time = Timestamp::from_millis(START_MS + index * 1000);
    let points = (0..sample_count).filter_map(|offset| Point::sample(time - offset, index as f64 + 0.5, 0));
    let readings = Readings {
        streams: build_columns(points.collect()),
        state_updates: vec![(format!("note {}", index % 5), Some(vec![(index % 5) as u8; 40]))],
        ..Readings::default()
    };
    outbox.commit(&readings, time, Priority::Live).unwrap();
}

/// Copies the files, as a crash would leave them if their outbox is open.
fn copy_outbox(source: &Path) -> (TempDir, PathBuf) {
    let (directory, target) = create_outbox_path();
    for extension in ["sqlite", "sqlite-wal", "manifest"] {
        let _ = fs::copy(source.with_extension(extension), target.with_extension(extension));
    }
    (directory, target)
}

fn edit_file(path: &Path, edit: impl FnOnce(&mut Vec<u8>)) {
    let mut content = fs::read(path).unwrap();
    edit(&mut content);
    fs::write(path, content).unwrap();
}

/// Asserts that `outbox` has each of `expected_payloads` or reports its loss. Returns the lost sample count.
#[track_caller]
fn assert_salvaged(outbox: &Outbox, expected_payloads: &BTreeMap<u64, Vec<u8>>, case: &str) -> u64 {
    let payloads = read_payloads(outbox);
    let ranges = Vec::from_iter(outbox.list_losses().into_iter().flat_map(|loss| loss.ranges));
    let mut lost_sample_count = 0;
    for (sequence, expected) in expected_payloads {
        if payloads.get(sequence) == Some(expected) {
            continue;
        }
        let accepted_at = Batch::<Point>::decode(expected).unwrap().accepted_at;
        let is_reported = ranges.iter().any(|range| {
            (range.first_sequence..=range.last_sequence).contains(sequence)
                && (range.accepted_from.unwrap()..=range.accepted_to.unwrap()).contains(&accepted_at)
        });
        assert!(is_reported, "{case}: batch {sequence} is not in {ranges:?}");
        assert!(payloads.get(sequence).is_none_or(|markers| count_samples(markers) == 0), "{case}");
        lost_sample_count += count_samples(expected);
    }
    lost_sample_count
}

#[test]
fn random_damage_loses_only_reported_batches_and_changes_no_value() {
    let mut rng = StdRng::seed_from_u64(6);
    for (is_low_memory, is_crashed) in [(false, false), (false, true), (true, false), (true, true)] {
        let (_directory, path) = create_outbox_path();
        let outbox = open_outbox(&path, is_low_memory);
        let mut all_payloads = BTreeMap::new();
        for index in 0..60 {
            if index % 25 == 0 {
                outbox.make_times_provisional().unwrap();
                outbox.finalize_times(index * 7).unwrap();
            }
            commit_batch(&outbox, index, if index % 20 == 7 { 700 } else { rng.random_range(1..30) });
            all_payloads.extend(read_payloads(&outbox));
            if rng.random_ratio(1, 4) {
                let ack = build_ack(outbox.producer_id, rng.random_range(1..=index as u64 + 1));
                outbox.delete_acknowledged(&ack).unwrap();
            }
        }
        let pending_payloads = read_payloads(&outbox);
        let notes = outbox.read_source_state().unwrap();
        let _open_outbox = is_crashed.then_some(outbox);

        for iteration in 0..24 {
            let (_directory, path) = copy_outbox(&path);
            let damaged_path = match rng.random_range(0..10) {
                0 => path.with_extension("manifest"),
                1..6 if is_crashed => append_suffix(&path, "-wal"),
                _ => path.clone(),
            };
            let length = fs::metadata(&damaged_path).unwrap().len() as usize;
            // Most of the structure is near the start of a page.
            let mut offset = rng.random_range(0..length);
            if rng.random() {
                offset = (offset / PAGE_BYTES * PAGE_BYTES + rng.random_range(0..40)).min(length - 1);
            }
            edit_file(&damaged_path, |content| match iteration % 4 {
                0 => content.truncate(offset),
                1 => content[offset / 512 * 512..].iter_mut().take(PAGE_BYTES).for_each(|byte| *byte = 0),
                _ => content[offset] ^= 1 << rng.random_range(0..8),
            });
            let case = format!("{is_low_memory}, {is_crashed}, {iteration}, {damaged_path:?}, {offset}");

            let outbox = open_outbox(&path, is_low_memory);
            let lost_sample_count = assert_salvaged(&outbox, &pending_payloads, &case);
            for (sequence, payload) in read_payloads(&outbox) {
                assert!(all_payloads[&sequence] == payload || count_samples(&payload) == 0, "{case}");
            }
            assert!(outbox.read_source_state().unwrap().iter().all(|note| notes.contains(note)), "{case}");
            let dropped_count = outbox.read_backlog_stats().unwrap().dropped_reading_count;
            let is_count_exact = outbox.list_losses().iter().all(|loss| loss.is_count_exact);
            assert!(
                dropped_count == lost_sample_count || (!is_count_exact && dropped_count > 0),
                "{case}: counted {dropped_count} of {lost_sample_count}"
            );
            commit_batch(&outbox, 60, 1);
            assert_eq!(outbox.last_sequence(), 61, "{case}");
            let losses = outbox.list_losses();
            drop(outbox);
            assert_eq!(open_outbox(&path, is_low_memory).list_losses(), losses, "{case}");
        }
    }
}

#[test]
fn zeroed_page_loses_only_its_own_batches_which_are_counted_exactly() {
    let (_directory, path) = create_outbox_path();
    let outbox = open_outbox(&path, false);
    (0..200).for_each(|index| commit_batch(&outbox, index, 10));
    let expected_payloads = read_payloads(&outbox);
    drop(outbox);

    let mut total_lost_count = 0;
    for page_index in 0..fs::metadata(&path).unwrap().len() as usize / PAGE_BYTES {
        let (_directory, path) = copy_outbox(&path);
        edit_file(&path, |content| content[page_index * PAGE_BYTES..][..PAGE_BYTES].fill(0));
        let outbox = open_outbox(&path, false);
        let lost_count = assert_salvaged(&outbox, &expected_payloads, &format!("page {page_index}"));
        assert_eq!(outbox.read_backlog_stats().unwrap().dropped_reading_count, lost_count);
        let [loss] = &outbox.list_losses()[..] else { panic!("expected one loss for page {page_index}") };
        assert!(loss.quarantined_path.is_file());
        if let Some(range) = loss.ranges.first() {
            assert_eq!((range.last_sequence - range.first_sequence + 1) * 10, lost_count);
            assert!(read_pending_points(&outbox).contains(&Point::gap(range.accepted_from.unwrap() + 1)));
            assert_eq!(outbox.read_source_state().unwrap().len(), 5);
        }
        total_lost_count += lost_count;
    }
    assert_eq!(total_lost_count, 2000, "each batch is on exactly one page");
}

#[test]
fn empty_or_missing_file_is_reported_as_the_loss_of_all_pending_batches() {
    let (_directory, path) = create_outbox_path();
    let outbox = open_outbox(&path, false);
    (0..3).for_each(|index| commit_batch(&outbox, index, 10));
    let expected_payloads = read_payloads(&outbox);
    let source_name = outbox.default_source_name("test");
    drop(outbox);
    for is_missing in [false, true] {
        let (_directory, path) = copy_outbox(&path);
        if is_missing { fs::remove_file(&path) } else { fs::write(&path, "") }.unwrap();
        let outbox = open_outbox(&path, false);
        assert_eq!(assert_salvaged(&outbox, &expected_payloads, "empty"), 30);
        assert_eq!(outbox.list_losses()[0].reading_count, Some(30));
        assert_eq!(outbox.default_source_name("test"), source_name);
    }
}

#[test]
fn damage_to_an_open_outbox_is_contained() {
    let cases = [
        ("UPDATE batches SET payload = zeroblob(9) WHERE sequence = 2", 10),
        ("UPDATE batches SET sequence = 66 WHERE sequence = 2", 0),
        ("UPDATE batches SET kind = 'streal' WHERE sequence = 1", 0),
        ("UPDATE notes SET value = x'01' WHERE key = 'note 0'", 0),
        ("DELETE FROM batches", 30),
    ];
    for (statement, expected_lost_count) in cases {
        let (_directory, path) = create_outbox_path();
        let outbox = open_outbox(&path, false);
        (0..3).for_each(|index| commit_batch(&outbox, index, 10));
        let expected_payloads = read_payloads(&outbox);
        outbox.lock_database().connection.execute_batch(statement).unwrap();

        outbox.read_backlog_stats().unwrap();
        assert!(outbox.read_source_state().unwrap().iter().all(|(_, value)| value.len() == 40));
        assert_eq!(assert_salvaged(&outbox, &expected_payloads, statement), expected_lost_count);
        commit_batch(&outbox, 3, 1);
        drop(outbox);
        let outbox = open_outbox(&path, false);
        assert_eq!(outbox.read_backlog_stats().unwrap().dropped_reading_count, expected_lost_count);
        assert_eq!(outbox.list_losses().len(), 1, "{statement}");
    }
}

#[test]
fn format_1_outbox_is_migrated_whole_or_salvaged_without_its_header() {
    let fixture_path =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/0.1.0/data/edge/outbox.sqlite");
    let (_directory, path) = copy_outbox(&fixture_path);
    let outbox = open_outbox(&path, true);
    let payloads = read_payloads(&outbox);
    assert_eq!((payloads.len(), outbox.list_losses()), (2, Vec::new()));
    let open_events = outbox.read_open_events().unwrap();
    drop(outbox);
    assert_eq!(open_outbox(&path, true).list_losses(), []);

    let (_directory, path) = copy_outbox(&fixture_path);
    edit_file(&path, |content| content[..512].fill(0));
    let outbox = open_outbox(&path, true);
    assert_eq!((read_payloads(&outbox), outbox.read_open_events().unwrap()), (payloads, open_events));
    assert_eq!(outbox.list_losses()[0].ranges, []);
}
