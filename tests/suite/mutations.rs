//! Deletions, renames and downsampling, interleaved at random with appends, compactions and view refreshes.
//! Afterwards, every query result and view document must equal a recomputation from the remaining records.

use std::{collections::BTreeMap, time::Duration};

use bson::{Document, doc};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tempfile::TempDir;
use tidemill_core::{
    DAY, DurationMs, Event, HOUR, MINUTE, Point, Record, SECOND, SeriesName, TimeRange, Timestamp,
    VALID_TIME_RANGE, boundaries::BinBoundaries,
};
use tidemill_policy::{Policy, Rule, ViewKind};
use tidemill_storage::{Compactor, ViewDocument};
use tidemill_tests::{Database, RUNTIME, Topology, wait_until_ok};
use tidemill_views::{ViewRefresher, build_fleet_documents, build_view_documents, list_group_members};

use crate::support::{
    assertions::{assert_bins, assert_stream_queries},
    comparison::compare_documents,
    data::{EVALUATION_TIME, build_closed_event, parse_series_name},
    random_data::{deliver_randomly, generate_points, generate_ranges},
    reference_model::{ReferenceModel, insert_deletion_gap},
    reference_views,
    storage_fixture::{StorageFixture, compact_all_partitions, run_with_storage},
};

on_both_stores!(
    stream_queries_and_views_match_the_reference_after_random_mutations,
    events_match_the_reference_after_random_mutations,
    rollups_survive_a_merge_of_downsampled_series,
    rollups_reflect_mutations_made_before_a_rename_is_purged,
);

const SEED_COUNT: u64 = 12;

/// Mutations are ordered against batches by millisecond timestamps, so the clock steps after each one.
const CLOCK_STEP: DurationMs = 8;

const REFRESH_POLL_INTERVAL: Duration = Duration::from_millis(100);

const POLICY_RULES: &str = "series = [
    { match = '*', hours = { slot = '10s' }, bins = { window = '1h' }, changes = true, fleet = { window = '6h', page = 3 } },
    { match = '*/*/filled', hours = { slot = '10s', fill = true } },
]";

/// Whether the series of `seed` have `fill = true` in [`POLICY_RULES`].
fn is_filled(seed: u64) -> bool {
    seed % 2 == 1
}

fn build_series_name(seed: u64, device: &str) -> SeriesName {
    let metric = if is_filled(seed) { "filled" } else { "plain" };
    parse_series_name(&format!("{seed:02}/{device}/{metric}"))
}

/// Appends part of `records` to the device `old`, deletes `deleted_range`, renames the device to `new`, and
/// appends the other part. After each mutation, a batch that was accepted before it arrives.
///
/// Returns the records that the renamed series must contain.
async fn mutate_randomly<R: Record>(
    fixture: &StorageFixture,
    compactor: &Compactor,
    seed: u64,
    records: &[R],
    deleted_range: TimeRange,
    rng: &mut StdRng,
) -> Vec<R> {
    let mutator = fixture.storage.mutator();
    let [old_series, new_series] = ["old", "new"].map(|device| build_series_name(seed, device));
    let (old_records, new_records) = records.split_at(rng.random_range(2..records.len()));
    let (sent_records, delayed_records) = old_records.split_at(old_records.len() / 2);
    let purge_during_compaction = async || {
        tokio::join!(compact_all_partitions(compactor), mutator.purge_tombstones(&old_series)).1.unwrap();
    };

    let accepted_at = fixture.clock.now();
    deliver_randomly(fixture, compactor, &old_series, sent_records, rng).await;
    mutator.add_tombstones(&[(old_series.clone(), deleted_range)].into()).await.unwrap();
    if rng.random() {
        purge_during_compaction().await;
    }
    fixture.clock.step(CLOCK_STEP);
    // The tombstone applies to a retransmission, but not to corrections that are accepted after it.
    fixture.append_accepted_at("a/x", &old_series, accepted_at, sent_records).await;
    let corrections: Vec<_> = sent_records
        .iter()
        .filter(|record| deleted_range.contains(record.time()))
        .step_by(50)
        .copied()
        .collect();
    fixture.append("a/y", &old_series, &corrections).await;

    let is_merge = rng.random();
    if is_merge {
        deliver_randomly(fixture, compactor, &new_series, new_records, rng).await;
    }
    tokio::join!(compact_all_partitions(compactor), mutator.rename_series(&old_series, &new_series))
        .1
        .unwrap();
    fixture.clock.step(CLOCK_STEP);
    fixture.append_accepted_at("a/z", &old_series, accepted_at, delayed_records).await;
    if !is_merge {
        deliver_randomly(fixture, compactor, &new_series, new_records, rng).await;
    }
    purge_during_compaction().await;
    compact_all_partitions(compactor).await;
    assert_eq!(fixture.storage.catalog().get_series(&old_series).await.unwrap(), None);

    let mut expected_records: Vec<_> = old_records
        .iter()
        .filter(|record| !deleted_range.contains(record.time()))
        .chain(&corrections)
        .chain(new_records)
        .copied()
        .collect();
    R::normalize(&mut expected_records);
    expected_records
}

async fn downsample_series(fixture: &StorageFixture, series: &SeriesName, watermark: Timestamp) {
    fixture.storage.mutator().downsample(&[(series.clone(), watermark)].into()).await.unwrap();
}

async fn delete_range(fixture: &StorageFixture, series: &SeriesName, range: TimeRange) {
    fixture.storage.mutator().delete_ranges(&[(series.clone(), range)].into()).await.unwrap();
}

/// Mutates the stream of `seed`, downsamples it for two seeds in three, and checks its queries.
/// Returns the model from which its views must be computable.
async fn mutate_and_check_stream(fixture: &StorageFixture, seed: u64) -> ReferenceModel {
    let compactor = fixture.storage.block_compactor();
    let series = build_series_name(seed, "new");
    let rng = &mut StdRng::seed_from_u64(seed);
    let mut points = generate_points(rng);
    points.truncate(20_000);
    let [_, deleted_range] = generate_ranges(&points, rng);
    let points = mutate_randomly(fixture, &compactor, seed, &points, deleted_range, rng).await;
    let mut points_with_gap = points.clone();
    insert_deletion_gap(&mut points_with_gap, deleted_range.from);
    let mut model = ReferenceModel::new(&points_with_gap, EVALUATION_TIME);
    for range in generate_ranges(&points, rng) {
        assert_stream_queries(fixture, &series, &model, range, rng).await;
    }
    if seed.is_multiple_of(3) {
        model.truncate_before(VALID_TIME_RANGE.from);
        return model;
    }

    let [full_range, _] = generate_ranges(&points, rng);
    let final_watermark = points.choose(rng).unwrap().time.floor_to(MINUTE);
    for watermark in [final_watermark - 7 * MINUTE, final_watermark] {
        fixture.append("a/x", &series, &points[..points.len() / 3]).await;
        downsample_series(fixture, &series, watermark).await;
    }
    compact_all_partitions(&compactor).await;
    let reader = fixture.open_series(&series).await;
    let aligned_range = TimeRange { from: full_range.from.floor_to(MINUTE), ..full_range };
    for width in [MINUTE, HOUR].into_iter().filter(|width| full_range.duration() / width < 20_000) {
        assert_bins(&reader, &model, &BinBoundaries::with_fixed_width(aligned_range, width)).await;
    }
    let retained_range = TimeRange { from: final_watermark, ..full_range };
    assert_stream_queries(fixture, &series, &model, retained_range, rng).await;
    assert!(
        fixture.list_blocks(&series).await.iter().all(|block| block.bounds.last_time >= final_watermark),
        "{series} has a block that ends before its downsampling watermark {final_watermark}"
    );
    model.truncate_before(final_watermark);
    model
}

async fn run_view_refresher(StorageFixture { storage, engine, .. }: StorageFixture) {
    let mut refresher = ViewRefresher::new(engine, storage.views(), storage.leases(), storage.clock());
    loop {
        match refresher.run_once(|_| {}).await {
            Ok(true) => {}
            Ok(false) => tokio::time::sleep(REFRESH_POLL_INTERVAL).await,
            Err(error) => assert!(error.is_retryable(), "view refresh failed: {error}"),
        }
    }
}

fn decode_document(document: &ViewDocument) -> Document {
    Document::try_from(&document.body).unwrap()
}

/// Builds the documents of `view` as an export does, with a size limit that forces several pages.
async fn compute_view(fixture: &StorageFixture, series: &SeriesName, view: ViewKind) -> Vec<Document> {
    const MAX_PAGE_BYTES: usize = 200_000;
    let reader = fixture.open_series::<Point>(series).await;
    let policy = fixture.storage.catalog().get_policy().await.unwrap();
    let settings = reader.series.resolve_views(&policy).get_settings(view).unwrap();
    let mut documents = Vec::new();
    let mut remaining_range = Some(VALID_TIME_RANGE);
    while let Some(range) = remaining_range {
        let page =
            build_view_documents(&reader, settings, range, Timestamp::MAX, EVALUATION_TIME, MAX_PAGE_BYTES)
                .await
                .unwrap();
        documents.extend(
            page.documents.iter().filter(|document| document.start >= range.from).map(decode_document),
        );
        remaining_range = page.remaining_range;
    }
    documents
}

async fn compute_fleet_view(StorageFixture { engine, .. }: &StorageFixture, group: &str) -> Vec<Document> {
    let members = list_group_members(engine, group).await.unwrap().unwrap();
    let output = build_fleet_documents(engine, &members, VALID_TIME_RANGE, Timestamp::MAX, EVALUATION_TIME)
        .await
        .unwrap();
    output.documents.iter().map(decode_document).collect()
}

/// `target` is a series name, or a group name for [`ViewKind::Fleet`].
fn wait_for_stored_view(database: &Database, view: ViewKind, target: &str, expected: &[Document]) {
    let target_field = if view == ViewKind::Fleet { "group" } else { "series" };
    wait_until_ok(|| {
        compare_documents(&database.find_documents(view.as_str(), doc! { target_field: target }), expected)
            .map_err(|difference| format!("stored {view} view of {target}: {difference}"))
    });
}

fn stream_queries_and_views_match_the_reference_after_random_mutations(topology: Topology) {
    let directory = TempDir::new().unwrap();
    let database = Database::start(topology, directory.path());
    let fixture = &StorageFixture::open(&database);
    let refresher_count = if fixture.storage.materializes_views() { 2 } else { 0 };
    let refreshers =
        Vec::from_iter((0..refresher_count).map(|_| RUNTIME.spawn(run_view_refresher(fixture.clone()))));
    let rules =
        toml::from_str::<BTreeMap<String, Vec<Rule>>>(POLICY_RULES).unwrap().remove("series").unwrap();
    RUNTIME
        .block_on(fixture.storage.mutator().publish_policy(&Policy::new(rules, Vec::new()).unwrap()))
        .unwrap();
    let members = Vec::from_iter((0..SEED_COUNT).map(|seed| {
        (build_series_name(seed, "new").to_string(), RUNTIME.block_on(mutate_and_check_stream(fixture, seed)))
    }));

    for (seed, (series, model)) in (0..).zip(&members) {
        for (view, expected) in [
            (ViewKind::Hours, reference_views::build_hours(model, is_filled(seed))),
            (ViewKind::Bins, reference_views::build_bins(model, HOUR)),
            (ViewKind::Changes, reference_views::build_changes(model)),
        ] {
            let computed = RUNTIME.block_on(compute_view(fixture, &parse_series_name(series), view));
            compare_documents(&computed, &expected)
                .unwrap_or_else(|difference| panic!("computed {view} view of {series}: {difference}"));
            if fixture.storage.materializes_views() {
                wait_for_stored_view(&database, view, series, &expected);
                wait_for_stored_view(&database, view, build_series_name(seed, "old").as_str(), &[]);
            }
        }
    }
    let expected_fleet = reference_views::build_fleet(&members, 6 * HOUR, 3);
    compare_documents(&RUNTIME.block_on(compute_fleet_view(fixture, "*")), &expected_fleet).unwrap();
    if fixture.storage.materializes_views() {
        wait_for_stored_view(&database, ViewKind::Fleet, "*", &expected_fleet);
    }
    for refresher in refreshers {
        assert!(!refresher.is_finished(), "a view refresher panicked");
        refresher.abort();
    }
}

fn events_match_the_reference_after_random_mutations(topology: Topology) {
    run_with_storage(topology, async |fixture| {
        let compactor = fixture.storage.bucket_compactor(7);
        let events = Vec::from_iter(
            (0..300).map(|index| build_closed_event(Timestamp::from_millis(index * SECOND), 1500)),
        );
        for seed in 0..SEED_COUNT {
            let series = build_series_name(seed, "new");
            let rng = &mut StdRng::seed_from_u64(seed);
            let from = Timestamp::from_millis(rng.random_range(0..100_000));
            let deleted_range = TimeRange { from, to: from + rng.random_range(1..100_000) };
            let expected_events =
                mutate_randomly(fixture, &compactor, seed, &events, deleted_range, rng).await;

            let reader = fixture.open_series::<Event>(&series).await;
            assert_eq!(reader.read_events(VALID_TIME_RANGE, EVALUATION_TIME).await.unwrap(), expected_events);
            assert_eq!(fixture.count_compacted_events(&series).await, expected_events.len());
        }
    });
}

fn rollups_survive_a_merge_of_downsampled_series(topology: Topology) {
    run_with_storage(topology, async |fixture| {
        let mutator = fixture.storage.mutator();
        let [old_series, new_series] = ["old", "new"].map(|device| build_series_name(0, device));
        let full_range = TimeRange::from_millis(0, 3 * DAY);
        let mut points: Vec<_> = full_range
            .step_by(20_000)
            .filter_map(|time| Point::sample(time, time.offset_within(77) as f64, 20_000))
            .collect();
        let (old_points, new_points) = points.split_at(points.len() / 2 + 1);
        fixture.append("a/x", &old_series, old_points).await;
        fixture.append("a/x", &new_series, new_points).await;
        downsample_series(fixture, &old_series, Timestamp::from_millis(2 * DAY)).await;
        let error = mutator.rename_series(&old_series, &new_series).await.unwrap_err().to_string();
        assert!(error.contains("give both the same keep_samples"), "{error}");

        downsample_series(fixture, &new_series, Timestamp::from_millis(2 * DAY)).await;
        mutator.rename_series(&old_series, &new_series).await.unwrap();
        mutator.purge_tombstones(&old_series).await.unwrap();
        let deleted_range = TimeRange::from_millis(HOUR, 2 * HOUR);
        delete_range(fixture, &new_series, deleted_range).await;
        points.retain(|point| !deleted_range.contains(point.time));
        insert_deletion_gap(&mut points, deleted_range.from);

        let reader = fixture.open_series(&new_series).await;
        let model = ReferenceModel::new(&points, EVALUATION_TIME);
        assert_bins(&reader, &model, &BinBoundaries::with_fixed_width(full_range, MINUTE)).await;
        let sub_minute_bins = BinBoundaries::with_fixed_width(full_range, SECOND);
        let error = reader.read_bins(&sub_minute_bins, EVALUATION_TIME).await.unwrap_err().to_string();
        assert!(error.contains("only summaries of minutes before 1970-01-03T00:00:00Z"), "{error}");
    });
}

fn rollups_reflect_mutations_made_before_a_rename_is_purged(topology: Topology) {
    run_with_storage(topology, async |fixture| {
        let mutator = fixture.storage.mutator();
        let [original, intermediate, target, overlapping] =
            ["original", "intermediate", "target", "overlapping"].map(|device| build_series_name(0, device));
        for (series, value) in [(&original, 1.0), (&overlapping, 3.0)] {
            let points = (0..30).filter_map(|minute| {
                Point::sample(Timestamp::from_millis(minute * MINUTE), value, MINUTE as u32)
            });
            fixture.append("a/x", series, &Vec::from_iter(points)).await;
            downsample_series(fixture, series, Timestamp::from_millis(DAY)).await;
        }
        let read_count_and_covered_minutes = async || {
            let reader = fixture.open_series::<Point>(&target).await;
            let first_hour = BinBoundaries::single_bin(TimeRange::from_millis(0, HOUR));
            let aggregate =
                reader.read_bins(&first_hour, EVALUATION_TIME).await.unwrap().into_aggregates()[0];
            (aggregate.count, aggregate.covered_ms() / MINUTE)
        };

        mutator.rename_series(&original, &intermediate).await.unwrap();
        delete_range(fixture, &intermediate, TimeRange::from_millis(0, 10 * MINUTE)).await;
        mutator.rename_series(&intermediate, &target).await.unwrap();
        mutator.purge_tombstones(&intermediate).await.unwrap();
        mutator.purge_tombstones(&original).await.unwrap();
        assert_eq!(read_count_and_covered_minutes().await, (20, 20));

        mutator.rename_series(&overlapping, &target).await.unwrap();
        mutator.purge_tombstones(&overlapping).await.unwrap();
        assert_eq!(
            read_count_and_covered_minutes().await,
            (50, 30),
            "time that both series cover counts once"
        );
    });
}
