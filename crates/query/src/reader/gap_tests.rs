//! Tests that unknown time is a gap: deleted ranges, unconfirmed values and estimated counter increases.

use tempfile::TempDir;
use tidemill_core::{
    DAY, DurationMs, Event, EventState, HOUR, MINUTE, PackedColumns, Point, Record, SECOND, SeriesName,
    SeriesNameRef, TimeRange, Timestamp, VALID_TIME_RANGE, boundaries::BinBoundaries, hold::MAX_HOLD_TIMEOUT,
    thresholds::Thresholds,
};
use tidemill_runtime::Clock;
use tidemill_storage::{SourceBatch, Storage};

use crate::{engine::QueryEngine, reader::SeriesReader};

const START: Timestamp = Timestamp::from_millis(20_000 * DAY);
const NOW: Timestamp = START.saturating_add(40 * DAY);
const BATTERY_TIMEOUT: u32 = 26 * HOUR as u32;
const STREAM: &str = "lab/fridge/temperature";
const DOOR: &str = "lab/fridge/door";
const ONLINE: &str = "lab/fridge/online";

/// Times are offsets from [`START`].
struct Fixture {
    storage: Storage,
    clock: Clock,
    _directory: TempDir,
}

fn create_range(from: DurationMs, to: DurationMs) -> TimeRange {
    TimeRange { from: START + from, to: START + to }
}

fn parse_name(text: &str) -> SeriesName {
    text.parse().unwrap()
}

impl Fixture {
    fn new() -> Fixture {
        let directory = TempDir::new().unwrap();
        let clock = Clock::simulated(NOW);
        let storage = Storage::open_sqlite(directory.path(), clock.clone()).unwrap();
        Fixture { storage, clock, _directory: directory }
    }

    /// 5, 5, 25, 5 and 5, five minutes apart.
    async fn with_excursion() -> Fixture {
        let fixture = Fixture::new();
        let samples = (0..).zip([5.0, 5.0, 25.0, 5.0, 5.0]).map(|(index, value)| (index * 5 * MINUTE, value));
        fixture.append_samples(STREAM, 0, samples).await;
        fixture
    }

    /// The clock steps before and after, so that the batch is ordered against mutations.
    async fn append_records<R: Record>(&self, series: &str, records: &[R]) {
        self.clock.step(10);
        let mut columns = PackedColumns::with_batch_capacity(0);
        columns.push(SeriesNameRef::new(series).unwrap(), "", None, records);
        let batch = SourceBatch { source: "test", accepted_at: self.clock.now(), columns: &columns };
        assert_eq!(self.storage.appender().append(&[batch]).await.unwrap().record_count, records.len());
        self.clock.step(10);
    }

    async fn append_samples(
        &self,
        series: &str,
        hold_timeout: u32,
        samples: impl IntoIterator<Item = (DurationMs, f64)>,
    ) {
        let to_point =
            |(offset, value): (DurationMs, f64)| Point::sample(START + offset, value, hold_timeout);
        self.append_records(series, &Vec::from_iter(samples.into_iter().filter_map(to_point))).await;
    }

    async fn append_event(&self, range: TimeRange, state: EventState, hold_timeout: u32) {
        self.append_records(
            DOOR,
            &[Event { start: range.from, end: range.to, state, hold_timeout, revision: 0 }],
        )
        .await;
    }

    async fn compact_streams(&self) {
        let compactor = self.storage.block_compactor();
        for (partition, _) in compactor.list_partitions().await.unwrap() {
            compactor.compact_until_empty(&partition).await.unwrap();
        }
    }

    async fn delete_range(&self, series: &str, range: TimeRange) {
        self.storage.mutator().delete_ranges(&[(parse_name(series), range)].into()).await.unwrap();
    }

    async fn downsample_stream(&self, offset: DurationMs) {
        self.storage.mutator().downsample(&[(parse_name(STREAM), START + offset)].into()).await.unwrap();
    }

    async fn open_series<R: Record>(&self, series: &str) -> SeriesReader<R> {
        let engine = QueryEngine::new(self.storage.reader(), self.clock.clone());
        engine.open_series(&parse_name(series)).await.unwrap()
    }

    /// Returns the gaps in `range`, and asserts that the covered time agrees with them.
    async fn read_gaps(&self, series: &str, range: TimeRange) -> Vec<TimeRange> {
        let reader = self.open_series::<Point>(series).await;
        let excursions = reader.read_excursions(range, Thresholds::UNBOUNDED, NOW).await.unwrap();
        let gaps = Vec::from_iter(excursions.iter().map(|excursion| excursion.range));
        let bins = reader.read_bins(&BinBoundaries::single_bin(range), NOW).await.unwrap();
        let gap_duration: DurationMs = gaps.iter().map(|gap| gap.duration()).sum();
        assert_eq!(bins.into_aggregates()[0].covered_ms(), range.duration() - gap_duration);
        gaps
    }

    async fn read_watched_minutes(&self, range: TimeRange) -> Vec<i64> {
        let boundaries = BinBoundaries::with_fixed_width(range, HOUR);
        let bins = self.open_series::<Event>(DOOR).await.read_event_bins(&boundaries, NOW).await.unwrap();
        bins.iter().map(|bin| bin.covered_ms / MINUTE).collect()
    }

    async fn is_live(&self, offset: DurationMs) -> bool {
        self.open_series::<Point>(STREAM).await.read_latest(START + offset).await.unwrap().is_live
    }

    async fn read_daily_increases(&self, range: TimeRange) -> Vec<(Option<f64>, f64)> {
        let boundaries = BinBoundaries::with_fixed_width(range, DAY);
        let bins = self.open_series::<Point>(STREAM).await.read_increases(&boundaries, NOW).await.unwrap();
        bins.iter().map(|bin| (bin.increase, bin.coverage)).collect()
    }
}

#[tokio::test]
async fn deleted_range_is_a_gap_through_purge_rename_and_downsampling() {
    let fixture = Fixture::with_excursion().await;
    let mutator = fixture.storage.mutator();
    let range = create_range(0, 20 * MINUTE);
    let expected = [create_range(9 * MINUTE, 15 * MINUTE)];
    fixture.compact_streams().await;
    mutator
        .add_tombstones(&[(parse_name(STREAM), create_range(9 * MINUTE, 11 * MINUTE))].into())
        .await
        .unwrap();
    assert_eq!(fixture.read_gaps(STREAM, range).await, expected);
    mutator.purge_tombstones(&parse_name(STREAM)).await.unwrap();
    assert_eq!(fixture.read_gaps(STREAM, range).await, expected);

    let target = parse_name("lab/cooler/temperature");
    mutator.rename_series(&parse_name(STREAM), &target).await.unwrap();
    mutator.purge_tombstones(&parse_name(STREAM)).await.unwrap();
    assert_eq!(fixture.read_gaps(target.as_str(), range).await, expected);
    mutator.downsample(&[(target.clone(), START + HOUR)].into()).await.unwrap();
    assert_eq!(fixture.read_gaps(target.as_str(), range).await, expected);
}

#[tokio::test]
async fn deleted_value_does_not_remain_in_the_following_rollups() {
    let fixture = Fixture::with_excursion().await;
    fixture.downsample_stream(HOUR).await;
    fixture.delete_range(STREAM, create_range(10 * MINUTE, 11 * MINUTE)).await;
    for from in [0, 12 * MINUTE] {
        let gaps = fixture.read_gaps(STREAM, create_range(from, 20 * MINUTE)).await;
        assert_eq!(gaps, [create_range(from.max(10 * MINUTE), 15 * MINUTE)]);
    }
}

#[tokio::test]
async fn deleted_range_within_a_block_with_aggregates_is_a_gap() {
    let fixture = Fixture::new();
    fixture.append_samples(STREAM, 0, (0..3600).map(|index| (index * SECOND, 5.0))).await;
    fixture.compact_streams().await;
    let deleted_range = create_range(10 * MINUTE, 11 * MINUTE);
    fixture.delete_range(STREAM, deleted_range).await;
    assert_eq!(fixture.read_gaps(STREAM, create_range(0, HOUR)).await, [deleted_range]);
}

#[tokio::test]
async fn readings_that_are_stored_in_a_deleted_range_count_again() {
    let fixture = Fixture::with_excursion().await;
    let range = create_range(0, 20 * MINUTE);
    fixture.delete_range(STREAM, create_range(9 * MINUTE, 11 * MINUTE)).await;
    fixture.append_samples(STREAM, 0, [(10 * MINUTE, 4.5)]).await;
    assert_eq!(fixture.read_gaps(STREAM, range).await, [create_range(9 * MINUTE, 10 * MINUTE)]);

    let replaced_ranges = [(parse_name(STREAM), create_range(8 * MINUTE, 12 * MINUTE))].into();
    fixture.storage.mutator().replace_ranges(&replaced_ranges).await.unwrap();
    fixture.append_samples(STREAM, 0, [(10 * MINUTE, 4.0)]).await;
    assert_eq!(fixture.read_gaps(STREAM, range).await, []);
}

#[tokio::test]
async fn expiry_of_old_samples_leaves_no_gap_marker() {
    let fixture = Fixture::with_excursion().await;
    fixture.delete_range(STREAM, create_range(9 * MINUTE, 16 * MINUTE)).await;
    fixture.delete_range(STREAM, TimeRange { to: START + 12 * MINUTE, ..VALID_TIME_RANGE }).await;
    let reader = fixture.open_series::<Point>(STREAM).await;
    assert_eq!(reader.find_first_timestamp(VALID_TIME_RANGE).await.unwrap(), Some(START + 20 * MINUTE));
}

#[tokio::test]
async fn deleted_range_of_an_event_series_is_not_watched() {
    let fixture = Fixture::new();
    let range = create_range(0, 3 * HOUR);
    fixture.append_event(create_range(HOUR, HOUR + MINUTE), EventState::Closed, 0).await;
    fixture.delete_range(DOOR, create_range(30 * MINUTE, 2 * HOUR)).await;
    assert_eq!(fixture.read_watched_minutes(range).await, [30, 0, 60]);
    fixture.append_samples(ONLINE, DAY as u32, [(0, 1.0), (20 * MINUTE, 0.0), (40 * MINUTE, 1.0)]).await;
    assert_eq!(fixture.read_watched_minutes(range).await, [20, 0, 60]);
    fixture.append_event(create_range(90 * MINUTE, 91 * MINUTE), EventState::Closed, 0).await;
    assert_eq!(fixture.read_watched_minutes(range).await, [20, 30, 60]);
}

#[tokio::test]
async fn unconfirmed_value_holds_for_three_usual_intervals() {
    let fixture = Fixture::new();
    fixture.append_samples(STREAM, BATTERY_TIMEOUT, (0..=6).map(|index| (index * 10 * MINUTE, -18.0))).await;
    let expected = [create_range(90 * MINUTE, DAY)];
    assert_eq!(fixture.read_gaps(STREAM, create_range(0, DAY)).await, expected);
    assert_eq!([fixture.is_live(89 * MINUTE).await, fixture.is_live(91 * MINUTE).await], [true, false]);

    // Neither a late offline message nor a reading after the hold timeout confirms the value.
    fixture.append_samples(STREAM, BATTERY_TIMEOUT, [(3 * DAY, -18.0)]).await;
    assert_eq!(fixture.read_gaps(STREAM, create_range(0, DAY)).await, expected);
    fixture.append_records(STREAM, &[Point::gap(START + 26 * HOUR)]).await;
    fixture.append_samples(ONLINE, BATTERY_TIMEOUT, [(0, 1.0), (26 * HOUR, 0.0)]).await;
    assert_eq!(fixture.read_gaps(STREAM, create_range(0, DAY)).await, expected);
    fixture.downsample_stream(2 * DAY).await;
    assert_eq!(fixture.read_gaps(STREAM, create_range(0, DAY)).await, expected);
}

#[tokio::test]
async fn later_reading_confirms_a_value_also_beyond_the_range_and_the_watermark() {
    let fixture = Fixture::new();
    fixture.append_samples(STREAM, BATTERY_TIMEOUT, [(0, 4.0), (MINUTE, 5.0)]).await;
    fixture.downsample_stream(2 * MINUTE).await;
    fixture.append_samples(STREAM, BATTERY_TIMEOUT, [(20 * HOUR, 6.0)]).await;
    assert_eq!(fixture.read_gaps(STREAM, create_range(0, 10 * HOUR)).await, []);
}

#[tokio::test]
async fn value_holds_while_its_device_is_known_to_be_online() {
    let fixture = Fixture::new();
    let range = create_range(0, 40 * DAY);
    fixture.append_samples(STREAM, MAX_HOLD_TIMEOUT, [(0, 2000.0)]).await;
    fixture.append_samples(ONLINE, MAX_HOLD_TIMEOUT, [(0, 1.0)]).await;
    assert_eq!(fixture.read_gaps(STREAM, range).await, [create_range(HOUR, 40 * DAY)]);
    fixture.append_samples(ONLINE, MAX_HOLD_TIMEOUT, (1..=240).map(|index| (index * HOUR, 1.0))).await;
    assert_eq!(fixture.read_gaps(STREAM, range).await, [create_range(10 * DAY + 3 * HOUR, 40 * DAY)]);
    assert_eq!(fixture.read_gaps(STREAM, create_range(DAY, 2 * DAY)).await, []);
}

#[tokio::test]
async fn block_aggregates_do_not_cover_an_unconfirmed_value() {
    let fixture = Fixture::new();
    let offsets =
        (0..3600).map(|index| index * SECOND).chain((0..3600).map(|index| 3 * DAY + index * SECOND));
    fixture.append_samples(STREAM, BATTERY_TIMEOUT, offsets.map(|offset| (offset, 5.0))).await;
    fixture
        .append_samples("lab/plug/power", BATTERY_TIMEOUT, (0..3600).map(|index| (index * SECOND, 5.0)))
        .await;
    fixture.compact_streams().await;
    let expiry = HOUR - SECOND + 5 * MINUTE;
    for series in [STREAM, "lab/plug/power"] {
        let gaps = fixture.read_gaps(series, create_range(0, 4 * DAY)).await;
        assert_eq!(gaps[0].from, START + expiry, "{series}");
    }
}

#[tokio::test]
async fn timeout_of_up_to_a_day_needs_no_confirmation() {
    let fixture = Fixture::new();
    fixture.append_samples(STREAM, DAY as u32, [(0, 4.0), (MINUTE, 5.0)]).await;
    assert_eq!(fixture.read_gaps(STREAM, create_range(0, DAY)).await, []);
}

#[tokio::test]
async fn open_event_is_lost_a_day_after_the_last_sign_of_life() {
    let fixture = Fixture::new();
    fixture.append_event(create_range(0, 0), EventState::Open, MAX_HOLD_TIMEOUT).await;
    fixture.append_samples(ONLINE, MAX_HOLD_TIMEOUT, [(0, 1.0), (2 * MINUTE, 1.0), (4 * MINUTE, 1.0)]).await;
    let reader = fixture.open_series::<Event>(DOOR).await;
    assert!(reader.read_latest(START + 25 * HOUR).await.unwrap().is_live);
    assert!(!reader.read_latest(NOW).await.unwrap().is_live);
    let events = reader.read_events(VALID_TIME_RANGE, NOW).await.unwrap();
    assert_eq!((events[0].state, events[0].end), (EventState::Lost, START + 4 * MINUTE));
    assert_eq!(fixture.read_watched_minutes(create_range(0, 2 * HOUR)).await, [4, 0]);
    assert_eq!(fixture.read_watched_minutes(create_range(2 * DAY, 2 * DAY + HOUR)).await, [0]);

    fixture.append_samples(ONLINE, MAX_HOLD_TIMEOUT, [(40 * DAY - HOUR, 1.0)]).await;
    let events = fixture.open_series::<Event>(DOOR).await.read_events(VALID_TIME_RANGE, NOW).await.unwrap();
    assert_eq!(events[0].state, EventState::Open);
}

#[tokio::test]
async fn increase_is_spread_over_an_outage_and_adds_up_over_adjacent_ranges() {
    let fixture = Fixture::new();
    let samples = (0..=24).chain(72..=96).map(|hour| (hour * HOUR, 500.0 + hour as f64));
    fixture.append_samples(STREAM, 0, samples).await;
    let expected = [(Some(24.0), 1.0), (Some(24.0), 0.0), (Some(24.0), 0.0), (Some(24.0), 1.0)];
    assert_eq!(fixture.read_daily_increases(create_range(0, 4 * DAY)).await, expected);
    for (day, expected_bin) in (0..).zip(expected) {
        assert_eq!(
            fixture.read_daily_increases(create_range(day * DAY, (day + 1) * DAY)).await,
            [expected_bin]
        );
    }
    assert_eq!(fixture.read_daily_increases(create_range(5 * DAY, 6 * DAY)).await, [(None, 0.0)]);
}

#[tokio::test]
async fn latest_sample_is_found_before_many_gap_markers() {
    let fixture = Fixture::with_excursion().await;
    fixture.append_records(STREAM, &Vec::from_iter((1..20).map(|day| Point::gap(START + day * DAY)))).await;
    let latest = fixture.open_series::<Point>(STREAM).await.read_latest(NOW).await.unwrap();
    assert_eq!((latest.time, latest.is_live), (Some(START + 20 * MINUTE), false));
}
