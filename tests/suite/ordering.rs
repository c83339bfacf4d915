//! Query results equal those of a reference computation, regardless of how records are reordered,
//! duplicated and batched, and of when they are compacted.

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tidemill_core::{
    DurationMs, Event, EventState, HOUR, MINUTE, Point, SECOND, SeriesName, TimeRange, Timestamp,
    VALID_TIME_RANGE, boundaries::BinBoundaries,
};
use tidemill_query::SeriesReader;
use tidemill_tests::Topology;

use crate::support::{
    assertions::assert_stream_queries,
    data::{EVALUATION_TIME, parse_series_name},
    random_data::{deliver_randomly, generate_points, generate_ranges},
    reference_model::ReferenceModel,
    storage_fixture::{compact_all_partitions, run_with_storage},
};

on_both_stores!(
    stream_queries_are_independent_of_delivery_order,
    counter_increase_is_independent_of_delivery_order,
    event_queries_are_independent_of_delivery_order,
);

const SEED_COUNT: u64 = 24;

/// The number of additional streams whose hold timeout needs a confirmation.
const CHANGE_ONLY_SEED_COUNT: u64 = 6;

fn build_series_name(seed: u64) -> SeriesName {
    parse_series_name(&format!("a/seed{seed}/c"))
}

fn stream_queries_are_independent_of_delivery_order(topology: Topology) {
    run_with_storage(topology, async |fixture| {
        let compactor = fixture.storage.block_compactor();
        let mut aggregated_block_count = 0;
        for seed in 0..SEED_COUNT + CHANGE_ONLY_SEED_COUNT {
            let series = build_series_name(seed);
            let rng = &mut StdRng::seed_from_u64(seed);
            let mut points = generate_points(rng);
            for point in points.iter_mut().filter(|point| seed >= SEED_COUNT && point.value().is_some()) {
                point.hold_timeout = 26 * HOUR as u32;
            }
            let model = ReferenceModel::new(&points, EVALUATION_TIME);
            deliver_randomly(fixture, &compactor, &series, &points, rng).await;

            // Query before, during and after the final compaction.
            let range = generate_ranges(&points, rng)[seed as usize % 2];
            assert_stream_queries(fixture, &series, &model, range, rng).await;
            let [full_range, _] = generate_ranges(&points, rng);
            tokio::join!(
                compact_all_partitions(&compactor),
                assert_stream_queries(fixture, &series, &model, full_range, rng)
            );
            for range in generate_ranges(&points, rng) {
                assert_stream_queries(fixture, &series, &model, range, rng).await;
            }

            let blocks = fixture.list_blocks(&series).await;
            aggregated_block_count +=
                blocks.iter().filter(|block| block.decode_aggregates().unwrap().is_some()).count();
        }
        assert!(aggregated_block_count > 10, "only {aggregated_block_count} tested blocks had aggregates");
    });
}

/// Returns the points of a counter with resets and spurious zeros, and its true increase by bin start.
fn generate_counter(bin_width: DurationMs, rng: &mut StdRng) -> (Vec<Point>, BTreeMap<Timestamp, f64>) {
    let mut counter = 5000.0;
    let mut points = Vec::from_iter(Point::sample(Timestamp::from_millis(-1), counter, 0));
    let mut increases = BTreeMap::new();
    let mut previous_time = points[0].time;
    for time in (0..600).map(|index| Timestamp::from_millis(index * 20 * SECOND)) {
        let increment = f64::from(rng.random_range(1..9));
        let is_glitch = counter > 500.0 && time.is_aligned_to(MINUTE) && rng.random_ratio(1, 10);
        if !is_glitch {
            let is_reset =
                counter > 500.0 && time.offset_within(MINUTE) == 40 * SECOND && rng.random_ratio(1, 40);
            counter = if is_reset { increment } else { counter + increment };
            // A rise spans 20 s, or 40 s around a glitch, so each half of it lies within one bin.
            for half_start in [previous_time, previous_time + (time - previous_time) / 2] {
                *increases.entry(half_start.floor_to(bin_width)).or_insert(0.0) += increment / 2.0;
            }
            previous_time = time;
        }
        points.extend(Point::sample(time, if is_glitch { 0.0 } else { counter }, 0));
    }
    (points, increases)
}

fn counter_increase_is_independent_of_delivery_order(topology: Topology) {
    const BIN_WIDTH: DurationMs = 10 * MINUTE;
    run_with_storage(topology, async |fixture| {
        let compactor = fixture.storage.block_compactor();
        let boundaries = BinBoundaries::with_fixed_width(TimeRange::from_millis(HOUR, 3 * HOUR), BIN_WIDTH);
        for seed in 0..SEED_COUNT / 3 {
            let series = build_series_name(seed);
            let rng = &mut StdRng::seed_from_u64(seed);
            let (points, expected_increases) = generate_counter(BIN_WIDTH, rng);
            deliver_randomly(fixture, &compactor, &series, &points, rng).await;
            // The second pass reads fully compacted data.
            for _ in 0..2 {
                let reader = fixture.open_series::<Point>(&series).await;
                for bin in reader.read_increases(&boundaries, EVALUATION_TIME).await.unwrap() {
                    assert_eq!(
                        (bin.increase, bin.coverage),
                        (Some(expected_increases[&bin.start]), 1.0),
                        "increase and coverage of {series} in the bin at {}",
                        bin.start
                    );
                }
                compact_all_partitions(&compactor).await;
            }
        }
    });
}

/// Returns three updates for each event, and the final state of the events by start time.
fn generate_event_updates(rng: &mut StdRng) -> (Vec<Event>, BTreeMap<Timestamp, Event>) {
    const HOLD_TIMEOUT_MS: u32 = 50;
    let mut updates = Vec::new();
    let mut final_events = BTreeMap::new();
    let mut start = Timestamp::UNIX_EPOCH;
    for _ in 0..rng.random_range(1..300) {
        start += rng.random_range(1..1000);
        let mut event =
            Event { start, end: start, state: EventState::Open, hold_timeout: HOLD_TIMEOUT_MS, revision: 0 };
        updates.push(event);
        let last_state = *[EventState::Closed, EventState::Lost, EventState::Open].choose(rng).unwrap();
        for state in [EventState::Open, last_state] {
            let end = event.end + rng.random_range(0..3) * 400;
            let hold_timeout = if state == EventState::Open { HOLD_TIMEOUT_MS } else { 0 };
            event = Event { start, end, state, hold_timeout, revision: 0 };
            updates.push(event);
        }
        // The hold timeout of an open event has expired by `EVALUATION_TIME`.
        final_events.insert(start, if event.state == EventState::Open { event.into_lost() } else { event });
    }
    (updates, final_events)
}

async fn assert_event_queries(
    reader: &SeriesReader<Event>,
    expected_events: &BTreeMap<Timestamp, Event>,
    query_range: TimeRange,
) {
    const MAX_EVENT_DURATION: DurationMs = 2000;
    let series = &reader.series.name;
    let boundaries = BinBoundaries::with_fixed_width(query_range, 700);
    let bins = reader.read_event_bins(&boundaries, EVALUATION_TIME).await.unwrap();
    for (index, bin) in bins.into_iter().enumerate() {
        let TimeRange { from, to } = boundaries.bin_range(index);
        let candidates = Vec::from_iter(expected_events.range(from - MAX_EVENT_DURATION..to));
        let is_active =
            |time: &Timestamp| candidates.iter().any(|(_, event)| (event.start..event.end).contains(time));
        assert_eq!(
            (bin.count, bin.duration),
            (
                expected_events.range(from..to).count() as u64,
                TimeRange { from, to }.step_by(1).filter(is_active).count() as DurationMs
            ),
            "event count and duration of {series} in {from}..{to}"
        );
    }
    for range in [VALID_TIME_RANGE, query_range] {
        let overlaps_range = |event: &Event| {
            range.contains(event.start) || (event.start < range.from && event.end > range.from)
        };
        assert_eq!(
            reader.read_events(range, EVALUATION_TIME).await.unwrap(),
            Vec::from_iter(expected_events.values().copied().filter(overlaps_range)),
            "events of {series} in {range:?}"
        );
    }
}

fn event_queries_are_independent_of_delivery_order(topology: Topology) {
    run_with_storage(topology, async |fixture| {
        for seed in 0..SEED_COUNT {
            let series = build_series_name(seed);
            let rng = &mut StdRng::seed_from_u64(seed);
            let (updates, expected_events) = generate_event_updates(rng);
            let last_start = *expected_events.keys().next_back().unwrap();
            let compactor = fixture.storage.bucket_compactor(*[3, 100].choose(rng).unwrap());
            deliver_randomly(fixture, &compactor, &series, &updates, rng).await;
            // The second pass reads fully compacted data.
            for _ in 0..2 {
                let from = Timestamp::from_millis(rng.random_range(0..last_start.as_millis()));
                let reader = fixture.open_series(&series).await;
                assert_event_queries(&reader, &expected_events, TimeRange { from, to: from + 5000 }).await;
                compact_all_partitions(&compactor).await;
            }
            assert_eq!(fixture.count_compacted_events(&series).await, expected_events.len(), "{series}");
        }
    });
}
