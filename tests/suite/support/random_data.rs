//! Generators of random points, time ranges and delivery orders.

use rand::{
    RngExt,
    rngs::StdRng,
    seq::{IndexedRandom, SliceRandom},
};
use tidemill_core::{DAY, HOUR, MINUTE, Point, Record, SECOND, SeriesName, TimeRange, Timestamp};
use tidemill_storage::Compactor;

use super::storage_fixture::{StorageFixture, compact_partition};

/// Appends every record at least once, from three sources, with random batch sizes, order and duplicates.
/// Compacts after about half of the batches.
pub async fn deliver_randomly<R: Record>(
    fixture: &StorageFixture,
    compactor: &Compactor,
    series: &SeriesName,
    records: &[R],
    rng: &mut StdRng,
) {
    let mut records = records.to_vec();
    if rng.random_ratio(1, 4) {
        records.shuffle(rng);
    }
    let mut batches = Vec::new();
    let mut remaining_records = &records[..];
    while !remaining_records.is_empty() {
        let max_batch_size = if rng.random() { 4 } else { records.len().div_ceil(3) };
        let batch_size = rng.random_range(1..=max_batch_size).min(remaining_records.len());
        let batch = remaining_records.split_off(..batch_size).unwrap();
        batches.extend(std::iter::repeat_n(batch, if rng.random_ratio(1, 4) { 2 } else { 1 }));
    }
    if rng.random() {
        batches.shuffle(rng);
    }
    for batch in batches {
        let partition = fixture.append(["a/x", "a/y", "a/z"].choose(rng).unwrap(), series, batch).await;
        if rng.random() {
            compact_partition(compactor, &partition).await;
        }
    }
}

/// Returns sorted points without duplicates. They include outages, gap markers and equal timestamps.
pub fn generate_points(rng: &mut StdRng) -> Vec<Point> {
    let mean_spacing = *[2, 100, 5 * SECOND, 4 * MINUTE].choose(rng).unwrap();
    let timestamp_count = *[8, 300, 9000, 40_000].choose(rng).unwrap();
    let hold_timeout = *[0, 0, 3 * mean_spacing as u32].choose(rng).unwrap();
    let mut time = Timestamp::from_millis(rng.random_range(-DAY..DAY));
    let mut value = 0.0;
    let mut points = Vec::new();
    for _ in 0..timestamp_count {
        let is_outage = rng.random_ratio(2, timestamp_count);
        time +=
            if is_outage { mean_spacing * 300 + 6 * MINUTE } else { rng.random_range(1..2 * mean_spacing) };
        if rng.random_ratio(2, 3) {
            value = f64::from(rng.random_range(-500..3000)) / 100.0;
        }
        points.extend(Point::sample(time, value, hold_timeout));
        points.extend(Point::sample(time, value + 1.0, hold_timeout).filter(|_| rng.random_ratio(1, 100)));
        points.extend(rng.random_ratio(1, 200).then_some(Point::gap(time)));
    }
    points
}

/// Returns a range that contains all of `points`, and a random range in or near them.
pub fn generate_ranges(points: &[Point], rng: &mut StdRng) -> [TimeRange; 2] {
    let (first_time, last_time) = (points[0].time, points[points.len() - 1].time);
    let margin = (last_time - first_time) / 2;
    let mut bounds = [(); 2].map(|()| {
        Timestamp::from_millis(
            rng.random_range(first_time.as_millis() - margin..=last_time.as_millis() + margin),
        )
    });
    bounds.sort_unstable();
    [
        TimeRange { from: first_time - HOUR, to: last_time + HOUR },
        TimeRange { from: bounds[0], to: bounds[1] + 1 },
    ]
}
