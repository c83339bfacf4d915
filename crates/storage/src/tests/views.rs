use bson::rawdoc;
use tidemill_core::{Point, TimeRange, Timestamp, VALID_TIME_RANGE};
use tidemill_policy::ViewKind;

use super::{fixture::*, test_backend::Fault};
use crate::{
    backend::Collection,
    invalidation::{InvalidatedRange, Invalidation, RefreshJob},
    views::{Refresh, RefreshConflicts, SeriesRewriteRequest, ViewDocument, ViewRewrite, format_view_key},
};

const VIEW: ViewKind = ViewKind::Changes;

/// Returns a store in which a compaction has invalidated one range, and the job for that range.
async fn create_invalidated_store() -> (Fixture, RefreshJob) {
    let fixture = Fixture::new();
    fixture.publish_rule("{ match = '*', changes = true }").await;
    fixture.append(STREAM, &build_points([10, 20])).await;
    fixture.compact_all().await.unwrap();
    let job = RefreshJob::for_partition(&fixture.get_series(STREAM).await.partitions[0], false);
    (fixture, job)
}

/// Begins a refresh, and plans to replace all documents with one that begins at `start`.
async fn plan_refresh(fixture: &Fixture, job: &RefreshJob, start: Timestamp) -> (Refresh, ViewRewrite) {
    let (mut refresh, _) = fixture.storage.views().begin_refresh(job).await.unwrap();
    let series = fixture.get_series(STREAM).await;
    let request = SeriesRewriteRequest {
        series: &series,
        view: VIEW,
        required_range: TimeRange { from: Timestamp::UNIX_EPOCH, to: Timestamp::UNIX_EPOCH },
    };
    let (rewrite, snapshot) = refresh.open_series(vec![request], 1).await.unwrap().remove(0);
    assert_eq!(scan_times(snapshot.decode::<Point>().unwrap()).await.unwrap(), [10, 20]);
    let document =
        ViewDocument { key: format_view_key(STREAM, start, true), start, body: rawdoc! { "series": STREAM } };
    let mut rewrite = rewrite.unwrap();
    rewrite.plan_documents(Some(VALID_TIME_RANGE), &[document]);
    (refresh, rewrite)
}

async fn finish_refresh(refresh: Refresh) -> RefreshConflicts {
    let mut reported_conflicts = None;
    let record_conflicts = |conflicts| {
        reported_conflicts = Some(conflicts);
        Vec::new()
    };
    refresh.finish(record_conflicts).await.unwrap();
    reported_conflicts.unwrap()
}

#[tokio::test(start_paused = true)]
async fn refresh_replaces_documents_and_deletes_the_invalidations() {
    let (fixture, job) = create_invalidated_store().await;
    let views = fixture.storage.views();
    let expected_range = InvalidatedRange::new(STREAM, VIEW, TimeRange::from_millis(10, 21));
    assert_eq!(views.list_invalidated_ranges(&job).await.unwrap(), [(expected_range, START_TIME)]);
    for start in [10, 20].map(Timestamp::from_millis) {
        let (refresh, rewrite) = plan_refresh(&fixture, &job, start).await;
        assert_eq!(refresh.write_rewrites(vec![rewrite]).await.unwrap(), [true]);
        let conflicts = finish_refresh(refresh).await;
        assert!(!conflicts.is_superseded && conflicts.mutated_series.is_empty());
    }
    assert!(views.list_jobs().await.unwrap().is_empty());
    assert!(!views.has_documents_before(VIEW, STREAM, Timestamp::from_millis(20)).await.unwrap());
    let key = format!("{STREAM}#1970-01-01T00:00:00.020Z");
    assert!(fixture.storage.reader().get_view_document(VIEW, key).await.unwrap().is_some());
}

#[tokio::test(start_paused = true)]
async fn slow_refresh_does_not_overwrite_a_newer_result() {
    let (fixture, job) = create_invalidated_store().await;
    let (slow_refresh, slow_rewrite) = plan_refresh(&fixture, &job, Timestamp::from_millis(10)).await;
    let (fast_refresh, fast_rewrite) = plan_refresh(&fixture, &job, Timestamp::from_millis(10)).await;
    assert_eq!(fast_refresh.write_rewrites(vec![fast_rewrite]).await.unwrap(), [true]);
    finish_refresh(fast_refresh).await;
    assert_eq!(slow_refresh.write_rewrites(vec![slow_rewrite]).await.unwrap(), [false]);
    assert!(finish_refresh(slow_refresh).await.is_superseded);
}

#[tokio::test(start_paused = true)]
async fn refresh_reports_a_concurrent_mutation_and_policy_change() {
    let (fixture, job) = create_invalidated_store().await;
    let (refresh, _) = plan_refresh(&fixture, &job, Timestamp::from_millis(10)).await;
    fixture.storage.mutator().add_tombstones(&[(parse_name(STREAM), VALID_TIME_RANGE)].into()).await.unwrap();
    fixture.publish_rule("{ match = '*', changes = false }").await;
    let conflicts = finish_refresh(refresh).await;
    assert_eq!(conflicts.mutated_series, [parse_name(STREAM)]);
    assert!(conflicts.is_superseded);
}

#[tokio::test(start_paused = true)]
async fn invalidations_are_kept_if_their_replacement_cannot_be_stored() {
    let (fixture, job) = create_invalidated_store().await;
    let views = fixture.storage.views();
    let (refresh, ranges) = views.begin_refresh(&job).await.unwrap();
    let remaining =
        Invalidation { job: job.clone(), due_at: Timestamp::UNIX_EPOCH, ranges: vec![ranges[0].0.clone()] };
    fixture.inject_fault(Collection::Invalidations, Fault::AlwaysConflict);
    assert!(refresh.finish(|_| vec![remaining]).await.unwrap_err().is_conflict());
    assert_eq!(views.list_invalidated_ranges(&job).await.unwrap(), ranges);
}

#[tokio::test(start_paused = true)]
async fn changed_settings_schedule_one_backfill() {
    let (fixture, job) = create_invalidated_store().await;
    let views = fixture.storage.views();
    fixture.publish_rule("{ match = '*', changes = true, bins = true }").await;
    for _ in 0..2 {
        views.schedule_backfill(&[&fixture.get_series(STREAM).await]).await.unwrap();
    }
    let ranges = views.list_invalidated_ranges(&RefreshJob { is_backfill: true, ..job }).await.unwrap();
    assert_eq!(ranges, [(InvalidatedRange::new(STREAM, ViewKind::Bins, VALID_TIME_RANGE), START_TIME)]);
}
