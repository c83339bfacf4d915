//! Assertions that query results equal those of the [`ReferenceModel`].

use std::collections::BTreeSet;

use rand::{rngs::StdRng, seq::IndexedRandom};
use tidemill_core::{
    DAY, HOUR, MINUTE, Point, SECOND, SeriesName, TimeRange, VALID_TIME_RANGE, bins::Bin,
    boundaries::BinBoundaries, thresholds::Thresholds,
};
use tidemill_query::SeriesReader;

use super::{
    comparison::is_approximately_equal, data::EVALUATION_TIME, reference_model::ReferenceModel,
    storage_fixture::StorageFixture,
};

const MAX_BIN_COUNT: i64 = 5000;

pub async fn assert_bins(reader: &SeriesReader<Point>, model: &ReferenceModel, boundaries: &BinBoundaries) {
    let series = &reader.series.name;
    let bins = reader.read_bins(boundaries, EVALUATION_TIME).await.unwrap();
    for (index, Bin { start, coverage, aggregate }) in bins.iter().enumerate() {
        let bin_range = boundaries.bin_range(index);
        let expected = model.aggregate_range(bin_range);
        let expected_coverage = expected.covered_ms as f64 / bin_range.duration() as f64;
        assert_eq!(
            (aggregate.count, aggregate.min(), aggregate.max(), coverage),
            (expected.count as u64, expected.min, expected.max, expected_coverage),
            "count, min, max and coverage of {series} in the bin at {start}"
        );
        assert!(
            is_approximately_equal(aggregate.mean(), expected.mean)
                && is_approximately_equal(aggregate.time_mean(), expected.time_mean),
            "means of {series} in the bin at {start}: expected {expected:?}, but found {aggregate:?}"
        );
    }
}

/// Checks the samples, gaps, excursions, bins, held values, anomalies and latest value of `series` in `range`.
pub async fn assert_stream_queries(
    fixture: &StorageFixture,
    series: &SeriesName,
    model: &ReferenceModel,
    range: TimeRange,
    rng: &mut StdRng,
) {
    let reader = fixture.open_series::<Point>(series).await;
    let mut cursor = reader.read_samples(range).await.unwrap();
    let mut samples = Vec::new();
    while let Some(chunk) = cursor.next_samples().await.unwrap() {
        samples.extend(chunk);
    }
    assert!(samples == model.get_samples(range), "samples of {series} in {range:?}");
    assert_eq!(cursor.finish(EVALUATION_TIME), model.find_gaps(range), "gaps of {series}");

    // No value violates the widest thresholds, so with them the query can use block aggregates.
    let (below, above) = *[(0.0, 25.0), (-4.99, 30.9), (-9.0, 99.0)].choose(rng).unwrap();
    let thresholds = Thresholds { below, above };
    let excursions = reader.read_excursions(range, thresholds, EVALUATION_TIME).await.unwrap();
    assert!(
        (excursions.into_iter().map(|excursion| (excursion.range, excursion.peak)))
            .eq(model.find_excursions(range, below, above)),
        "excursions of {series} in {range:?}"
    );

    let bin_widths = [SECOND, 7 * SECOND, MINUTE, HOUR, DAY];
    for width in bin_widths.into_iter().filter(|width| range.duration() / width < MAX_BIN_COUNT) {
        let boundaries = BinBoundaries::with_fixed_width(range, width);
        assert_bins(&reader, model, &boundaries).await;

        let held_values = reader.read_held_values(&boundaries, EVALUATION_TIME).await.unwrap();
        let expected_values = boundaries
            .starts()
            .iter()
            .map(|start| model.get_held_value(*start).filter(|_| range.contains(*start)));
        assert!(held_values.into_iter().eq(expected_values), "held values of {series} in {range:?}");

        let outliers = model.get_samples(range).iter().filter(|(_, value)| *value < below || *value > above);
        let outlier_bins: BTreeSet<_> = outliers.clone().map(|(time, _)| time.floor_to(width)).collect();
        let anomalies = reader.count_anomalies(&boundaries, thresholds, EVALUATION_TIME).await.unwrap();
        assert_eq!(
            (anomalies.bin_count, anomalies.sample_count, anomalies.covered_ms),
            (
                outlier_bins.len() as u64,
                Some(outliers.count() as u64),
                model.aggregate_range(range).covered_ms
            ),
            "anomalies of {series} in {range:?}"
        );
    }

    let latest = reader.read_latest(range.to).await.unwrap();
    let last_sample = model.get_samples(TimeRange { to: range.to + 1, ..VALID_TIME_RANGE }).last();
    assert_eq!(
        (latest.time.zip(latest.value), latest.is_live),
        (last_sample.copied(), model.get_held_value(range.to).is_some()),
        "latest value of {series} at {}",
        range.to
    );
}
