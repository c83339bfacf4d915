//! Tests of the outbox across restarts, limits and corruption.

mod damage;

use std::path::PathBuf;

use tempfile::TempDir;
use tidemill_core::{Column, Event, EventState, Point, SeriesKind, Timestamp};
use tidemill_wire::{Batch, proto::Ack};

use super::{BacklogStats, Outbox, OutboxError, OutboxLimit, Priority, Readings, batch::MAX_PAYLOAD_BYTES};

const SAMPLE_VALUE: f64 = 0.123_456;

fn create_outbox_path() -> (TempDir, PathBuf) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("outbox.sqlite");
    (directory, path)
}

fn build_columns<R>(records: Vec<R>) -> Vec<Column<R>> {
    vec![Column::new("a/b/c".parse().unwrap(), "", records)]
}

fn build_ack(producer_id: u64, sequence: u64) -> Ack {
    Ack { outbox: producer_id, sequences: vec![sequence], ..Ack::default() }
}

fn commit_sample(outbox: &Outbox, epoch_ms: i64) {
    let time = Timestamp::from_millis(epoch_ms);
    let streams = build_columns(Vec::from_iter(Point::sample(time, SAMPLE_VALUE, 0)));
    outbox.commit(&Readings { streams, ..Readings::default() }, time, Priority::Live).unwrap();
}

fn read_pending_points(outbox: &Outbox) -> Vec<Point> {
    let batches = outbox.read_batches(SeriesKind::Stream, 0, |_| true).unwrap();
    let columns =
        batches.iter().flat_map(|batch| Batch::<Point>::decode(&batch.payload).unwrap().columns.to_columns());
    columns.flat_map(|column| column.records).collect()
}

#[test]
fn schema_keeps_its_released_names() {
    let (_directory, path) = create_outbox_path();
    let outbox = Outbox::open(&path).unwrap();
    let query = "SELECT tables.name || '(' || group_concat(columns.name, ', ' ORDER BY columns.cid) || ')'
        FROM sqlite_schema AS tables, pragma_table_info(tables.name) AS columns
        GROUP BY tables.name ORDER BY tables.name";
    let tables: Vec<String> = outbox
        .run_with_recovery(|database| {
            database.connection.prepare(query)?.query_map([], |row| row.get(0))?.collect()
        })
        .unwrap();
    assert_eq!(
        tables,
        [
            "batches(sequence, run, kind, accepted, readings, checksum, payload)",
            "metadata(id, value, checksum)",
            "notes(key, value, checksum)",
            "open_events(series, start, end, hold, checksum)",
            "outbox(id, last_sequence, last_accepted, batches, readings, dropped, first_sequence, first_accepted, digest, revision, checksum)",
        ]
    );
}

#[test]
fn batches_and_open_events_survive_a_restart_and_batch_ids_stay_unique() {
    let (_directory, path) = create_outbox_path();
    let open_event = Event {
        start: Timestamp::from_millis(1),
        end: Timestamp::from_millis(2),
        state: EventState::Open,
        hold_timeout: 9,
        revision: 0,
    };
    let build_readings = |event| Readings { events: build_columns(vec![event]), ..Readings::default() };
    let outbox = Outbox::open(&path).unwrap();
    outbox.commit(&build_readings(open_event), Timestamp::from_millis(50), Priority::Live).unwrap();
    assert!(matches!(Outbox::open(&path), Err(OutboxError::InUse(_))));
    let outbox_id = outbox.lock_database().state.counters.outbox_id;
    let first_producer_id = outbox.producer_id;
    drop(outbox);

    let outbox = Outbox::open(&path).unwrap();
    assert_eq!(outbox.lock_database().state.counters.outbox_id, outbox_id);
    assert_eq!(
        outbox.read_backlog_stats().unwrap(),
        BacklogStats {
            batch_count: 1,
            reading_count: 1,
            dropped_reading_count: 0,
            oldest_accepted_at: Some(Timestamp::from_millis(50))
        }
    );
    assert_eq!(outbox.read_open_events().unwrap()[0].1, open_event);
    assert_eq!(outbox.delete_acknowledged(&build_ack(first_producer_id, 1)).unwrap(), [1]);
    outbox
        .commit(&build_readings(open_event.into_lost()), Timestamp::from_millis(60), Priority::Live)
        .unwrap();
    assert_eq!(outbox.read_batches(SeriesKind::Event, 0, |_| true).unwrap()[0].sequence, 2);
    assert_eq!(outbox.read_open_events().unwrap(), []);
    let ack_for_cloned_file = build_ack(first_producer_id, 2);
    assert!(outbox.delete_acknowledged(&ack_for_cloned_file).unwrap().is_empty());
}

#[test]
fn large_commit_is_split_into_bounded_batches_without_loss() {
    let (_directory, path) = create_outbox_path();
    let outbox = Outbox::open(&path).unwrap();
    let points: Vec<_> = (0..45_000)
        .filter_map(|index| {
            Point::sample(Timestamp::from_millis(index * 99_999_999 % 7_000_000_000_000), 0.5, 0)
        })
        .collect();
    let readings = Readings { streams: build_columns(points.clone()), ..Readings::default() };
    outbox.commit(&readings, Timestamp::UNIX_EPOCH, Priority::Backlog).unwrap();

    let batches = outbox.read_batches(SeriesKind::Stream, 0, |_| true).unwrap();
    assert!(batches.iter().all(|batch| batch.payload.len() <= MAX_PAYLOAD_BYTES));
    assert_eq!(read_pending_points(&outbox), points);
}

#[test]
fn low_memory_outbox_hides_an_acknowledged_batch_and_deletes_it_with_the_next_commit() {
    let (_directory, path) = create_outbox_path();
    let open_outbox = || Outbox::open_with_limit(&path, Some(OutboxLimit::Readings(100))).unwrap();
    let outbox = open_outbox();
    commit_sample(&outbox, 1);
    assert_eq!(outbox.delete_acknowledged(&build_ack(outbox.producer_id, 1)).unwrap(), [1]);
    assert_eq!(outbox.read_backlog_stats().unwrap(), BacklogStats::default());
    assert_eq!(read_pending_points(&outbox), []);
    commit_sample(&outbox, 2);
    drop(outbox);
    assert_eq!(
        open_outbox().read_backlog_stats().unwrap(),
        BacklogStats {
            batch_count: 1,
            reading_count: 1,
            dropped_reading_count: 0,
            oldest_accepted_at: Some(Timestamp::from_millis(2))
        }
    );
}

#[test]
fn full_outbox_evicts_its_oldest_readings_and_leaves_a_gap_marker() {
    let (_directory, path) = create_outbox_path();
    let outbox = Outbox::open_with_limit(&path, Some(OutboxLimit::Readings(100))).unwrap();
    (1..=130).for_each(|epoch_ms| commit_sample(&outbox, epoch_ms));
    assert_eq!(
        outbox.read_backlog_stats().unwrap(),
        BacklogStats {
            batch_count: 101,
            reading_count: 100,
            dropped_reading_count: 30,
            oldest_accepted_at: Some(Timestamp::from_millis(31))
        }
    );
    let points = read_pending_points(&outbox);
    assert_eq!(
        (points[0], points[1].time, points.len()),
        (Point::gap(Timestamp::from_millis(1)), Timestamp::from_millis(31), 101)
    );
}

#[test]
fn provisional_batches_are_withheld_until_their_clock_correction_is_final() {
    let (_directory, path) = create_outbox_path();
    let read_times = |outbox: &Outbox| {
        Vec::from_iter(read_pending_points(outbox).iter().map(|point| point.time.as_millis()))
    };
    let outbox = Outbox::open(&path).unwrap();
    commit_sample(&outbox, 1);
    outbox.make_times_provisional().unwrap();
    commit_sample(&outbox, 2);
    assert_eq!(read_times(&outbox), [1]);
    outbox.finalize_times(100).unwrap();
    outbox.finalize_times(999).unwrap();
    commit_sample(&outbox, 3);
    outbox.make_times_provisional().unwrap();
    commit_sample(&outbox, 4);
    drop(outbox);
    assert_eq!(read_times(&Outbox::open(&path).unwrap()), [1, 102, 103]);
}
