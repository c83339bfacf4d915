//! Deletes and downsamples the data that is older than the policy's retention periods.

use std::collections::HashMap;

use tidemill_core::{
    DAY, DurationMs, Event, HOUR, MINUTE, Point, SeriesKind, SeriesName, TimeRange, Timestamp,
    VALID_TIME_RANGE, format_rfc3339, rollup::MinuteRollup,
};
use tidemill_policy::{Policy, RetentionPeriod};
use tidemill_query::{QueryEngine, QueryError, SeriesReader};
use tidemill_storage::SeriesMetadata;

use crate::{
    error::AdminError,
    executor::{Context, Operation, format_series_list},
};

/// Downsampling ends with a series' last point if its cutoff is further than this from that point.
const MAX_EMPTY_DOWNSAMPLED_DURATION: DurationMs = 31 * DAY;

/// Replaces the samples before each series' cutoff with minute rollups. Each cutoff must be a whole minute.
pub struct Downsample {
    pub cutoffs: HashMap<SeriesName, Timestamp>,
}

impl Operation for Downsample {
    type Output = ();

    async fn apply(self, context: &Context<'_>) -> Result<(), AdminError> {
        if !self.cutoffs.is_empty() {
            context.log_mutation("downsample", format_series_list(self.cutoffs.keys()));
            context.storage.mutator().downsample(&self.cutoffs).await?;
        }
        Ok(())
    }
}

/// Declares this process's clock to be right. Retention then counts from it, however far ahead it is.
pub struct ConfirmClock;

impl Operation for ConfirmClock {
    /// The time that was confirmed.
    type Output = Timestamp;

    async fn apply(self, context: &Context<'_>) -> Result<Timestamp, AdminError> {
        context.log_mutation("confirm-clock", format_rfc3339(context.clock.now()));
        let reading = context.storage.clock().confirm().await?;
        // This makes a maintenance cycle due.
        context.storage.mutator().invalidate_catalog_caches().await?;
        Ok(reading.wall_time)
    }
}

/// Applies the `keep` and `keep_samples` periods of `policy` to `series`. A series without expired data is
/// not mutated, so its epoch does not change. Age is counted only by time that is known to have passed.
pub struct ApplyRetention<'a> {
    pub policy: &'a Policy,
    pub series: &'a [SeriesMetadata],
}

impl Operation for ApplyRetention<'_> {
    type Output = ();

    async fn apply(self, context: &Context<'_>) -> Result<(), AdminError> {
        let engine = QueryEngine::new(context.storage.reader(), context.clock.clone());
        let now = context.storage.clock().read().await?.retention_time();
        let get_expired = |series: &SeriesMetadata| ExpiredRanges::new(self.policy, series, now);
        let select_candidates = |kind| {
            Vec::from_iter(self.series.iter().filter(|series| {
                series.kind == kind && !series.mutations.is_deleted && !get_expired(series).is_empty()
            }))
        };
        let mut delete_ranges = HashMap::new();
        let mut downsample_cutoffs = HashMap::new();

        let streams = select_candidates(SeriesKind::Stream);
        let inspect_stream =
            |reader: SeriesReader<Point>| find_expired_samples(get_expired(&reader.series), reader);
        let collect_stream = |index: usize, expired: ExpiredRanges| {
            let name = &streams[index].name;
            delete_ranges.extend(expired.delete.map(|range| (name.clone(), range)));
            downsample_cutoffs.extend(expired.downsample.map(|range| (name.clone(), range.to)));
            Ok(())
        };
        engine.for_each_series(&streams, inspect_stream, collect_stream).await?;

        let event_series = select_candidates(SeriesKind::Event);
        let inspect_events =
            |reader: SeriesReader<Event>| find_expired_events(get_expired(&reader.series), reader, now);
        let collect_events = |index: usize, range: Option<TimeRange>| {
            delete_ranges.extend(range.map(|range| (event_series[index].name.clone(), range)));
            Ok(())
        };
        engine.for_each_series(&event_series, inspect_events, collect_events).await?;

        if !delete_ranges.is_empty() {
            context.log_mutation("expire", format_series_list(delete_ranges.keys()));
            context.storage.mutator().delete_ranges(&delete_ranges).await?;
        }
        Downsample { cutoffs: downsample_cutoffs }.apply(context).await
    }
}

/// The parts of a series that are older than its retention periods.
struct ExpiredRanges {
    /// Older than `keep`.
    delete: Option<TimeRange>,
    /// Older than `keep_samples`. `None` if that range is already downsampled, or will be deleted entirely.
    downsample: Option<TimeRange>,
}

impl ExpiredRanges {
    fn new(policy: &Policy, series: &SeriesMetadata, now: Timestamp) -> ExpiredRanges {
        let effective = policy.resolve(&series.name, series.kind, &series.labels);
        let downsample = compute_expired_range(effective.sample_retention, now).filter(|range| {
            effective.sample_retention < effective.retention && range.to > series.mutations.min_sample_time()
        });
        ExpiredRanges { delete: compute_expired_range(effective.retention, now), downsample }
    }

    fn is_empty(&self) -> bool {
        self.delete.is_none() && self.downsample.is_none()
    }
}

/// The cutoff advances in steps of a day, an hour or a minute, so a long period causes few mutations.
fn compute_expired_range(period: RetentionPeriod, now: Timestamp) -> Option<TimeRange> {
    let granularity = if period >= RetentionPeriod::For(7 * DAY) {
        DAY
    } else if period >= RetentionPeriod::For(6 * HOUR) {
        HOUR
    } else {
        MINUTE
    };
    period.cutoff(now, granularity).map(|to| TimeRange { to, ..VALID_TIME_RANGE })
}

/// Keeps only the ranges of `expired` in which the stream has data.
async fn find_expired_samples(
    mut expired: ExpiredRanges,
    reader: SeriesReader<Point>,
) -> Result<ExpiredRanges, QueryError> {
    if let Some(range) = expired.delete {
        let (rollups, _) = reader.snapshot().read_rollups(range).await?;
        let has_rollups = rollups.iter().flat_map(MinuteRollup::iter).any(|(start, _)| start < range.to);
        if !has_rollups && !has_points(&reader, range).await? {
            expired.delete = None;
        }
    }
    if let Some(range) = expired.downsample
        && !has_points(&reader, range).await?
    {
        expired.downsample = None;
    }
    // A downsampled range accepts no samples. If a store's first clock was years ahead, the cutoff is too.
    if let Some(range) = &mut expired.downsample
        && let Some(last_point) = reader.read_points_before(range.to).await?.last()
        && range.to - last_point.time > MAX_EMPTY_DOWNSAMPLED_DURATION
    {
        range.to = (last_point.time + 1).ceil_to(MINUTE);
    }
    Ok(expired)
}

async fn has_points(reader: &SeriesReader<Point>, range: TimeRange) -> Result<bool, QueryError> {
    Ok(reader.find_first_timestamp(reader.clamp_to_samples(range)).await?.is_some())
}

/// Returns the range of start times to delete, or `None` if no compacted event has expired.
async fn find_expired_events(
    expired: ExpiredRanges,
    reader: SeriesReader<Event>,
    now: Timestamp,
) -> Result<Option<TimeRange>, QueryError> {
    let Some(range) = expired.delete else { return Ok(None) };
    let (buckets, _) = reader.snapshot().read_buckets(range).await?;
    let starts = buckets.iter().flat_map(|bucket| &bucket.events).map(|event| event.start);
    let Some(first_start) = starts.min().filter(|start| range.contains(*start)) else { return Ok(None) };
    // Events are deleted whole, so the range must end before any event that overlaps the retained time.
    let overlapping_events = reader.read_events(TimeRange { from: range.to, to: range.to + 1 }, now).await?;
    let to = overlapping_events.iter().map(|event| event.start).fold(range.to, Timestamp::min);
    Ok((first_start < to).then_some(TimeRange { to, ..range }))
}
