//! Reads the members of a group to build its `fleet` documents.

use tidemill_core::{DurationMs, Point, TimeRange, Timestamp, VALID_TIME_RANGE, boundaries::BinBoundaries};
use tidemill_policy::{EnabledViews, FleetGroup};
use tidemill_query::{QueryEngine, QueryError, SeriesReader};
use tidemill_storage::{SeriesMetadata, StorageError, ViewDocument};

use crate::{builder::ViewOutput, layout::fleet::build_pages};

/// Limits the number of members times the number of windows that one call builds.
const MAX_AGGREGATES: usize = 100_000;

/// A fleet group with its current members.
pub struct FleetMembers {
    pub group: FleetGroup,
    pub members: Vec<SeriesMetadata>,
}

/// Returns `None` if the stored policy does not define the group `name`.
pub async fn list_group_members(
    engine: &QueryEngine,
    name: &str,
) -> Result<Option<FleetMembers>, StorageError> {
    let policy = engine.catalog().get_policy().await?;
    let Some((pattern, group)) = policy.find_group(name) else { return Ok(None) };
    let mut members = engine.catalog().list_series(pattern).await?;
    members.retain(|series| series.resolve_views(&policy).fleet.is_some_and(|group| group.name == name));
    Ok(Some(FleetMembers { group, members }))
}

/// Builds the documents of the closed windows that overlap `invalidated_range`. Windows that end after
/// `stop_time` (except the first), or that exceed a size limit, are deferred to [`ViewOutput::remaining_range`].
pub async fn build_fleet_documents(
    engine: &QueryEngine,
    FleetMembers { group, members }: &FleetMembers,
    invalidated_range: TimeRange,
    stop_time: Timestamp,
    now: Timestamp,
) -> Result<ViewOutput, QueryError> {
    let window = group.fleet.window.width();
    let watermark = EnabledViews::watermark(window, now);
    let from = invalidated_range.from.floor_to(window);
    let closed_end = ((invalidated_range.to - 1).floor_to(window) + window).min(watermark);
    // An unbounded range is cut off at `now`, because later samples create their own invalidations.
    let open_end = if invalidated_range.to < VALID_TIME_RANGE.to { invalidated_range.to } else { now + 1 };
    let open_range = invalidated_range.intersect(TimeRange { from: watermark, to: open_end });
    let mut output = ViewOutput { open_range, ..ViewOutput::default() };
    if from >= closed_end {
        return Ok(output);
    }

    let members = Vec::from_iter(members);
    let max_duration = (MAX_AGGREGATES / members.len().max(1)).max(1) as DurationMs * window;
    let mut first_start = group.fleet.retention.cutoff(now, window).unwrap_or(from).max(from);
    if closed_end - first_start > max_duration {
        // Skip a long prefix without samples in one step.
        let search_range = TimeRange { from: first_start, to: closed_end };
        first_start = find_first_sample_time(engine, &members, search_range).await?.floor_to(window);
    }
    let to = (first_start + max_duration).min(closed_end).min(stop_time.floor_to(window).max(from + window));
    output.range = Some(TimeRange { from, to });
    if to < closed_end {
        output.remaining_range = Some(TimeRange { from: to, ..invalidated_range });
        output.open_range = None;
    }
    if first_start < to {
        output.documents =
            build_windows(engine, group, &members, TimeRange { from: first_start, to }, now).await?;
    }
    Ok(output)
}

/// Returns the time of the first point of any member within `range`, or `range.to` if there is none.
async fn find_first_sample_time(
    engine: &QueryEngine,
    members: &[&SeriesMetadata],
    range: TimeRange,
) -> Result<Timestamp, QueryError> {
    let mut earliest_time = range.to;
    let query = |reader: SeriesReader<Point>| async move {
        Ok(reader.find_first_timestamp(reader.clamp_to_samples(range)).await?)
    };
    let on_result = |_, time: Option<Timestamp>| {
        earliest_time = earliest_time.min(time.unwrap_or(range.to));
        Ok(())
    };
    engine.for_each_series(members, query, on_result).await?;
    Ok(earliest_time)
}

async fn build_windows(
    engine: &QueryEngine,
    group: &FleetGroup,
    members: &[&SeriesMetadata],
    range: TimeRange,
    now: Timestamp,
) -> Result<Vec<ViewDocument>, QueryError> {
    let boundaries = &BinBoundaries::with_fixed_width(range, group.fleet.window.width());
    let mut aggregates_by_member = Vec::new();
    let query = |reader: SeriesReader<Point>| async move {
        Ok(reader.read_sample_bins(boundaries, now).await?.into_aggregates())
    };
    let on_result = |_, aggregates| {
        aggregates_by_member.push(aggregates);
        Ok(())
    };
    engine.for_each_series(members, query, on_result).await?;
    let mut documents = Vec::new();
    for (index, start) in boundaries.starts().iter().enumerate() {
        let entries = members
            .iter()
            .zip(&aggregates_by_member)
            .map(|(series, aggregates)| (&series.name, series.unit.as_str(), &aggregates[index]));
        documents.extend(build_pages(group, *start, entries));
    }
    Ok(documents)
}
