//! Keeps the views of a series current whose values need a [confirmation](tidemill_core::confirmation).
//!
//! A confirmation changes the time before it, and can come from the device's `online` series, whose compaction
//! invalidates nothing of this one.

use tidemill_core::{
    DurationMs, MINUTE, Point, TimeRange, Timestamp, VALID_TIME_RANGE,
    confirmation::{estimate_unconfirmed_timeout, needs_confirmation},
};
use tidemill_query::SeriesReader;
use tidemill_storage::{InvalidatedRange, StorageError};

/// The interval at which an expired last value is checked for a confirmation.
const CHECK_INTERVAL: DurationMs = 5 * MINUTE;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct ConfirmationPlan {
    /// The ranges to invalidate, each with its due time.
    pub follow_ups: Vec<(Timestamp, TimeRange)>,
    /// True if the invalidation was only a check, and has found no confirmation.
    pub is_unchanged: bool,
}

pub(crate) async fn plan_confirmation(
    reader: &SeriesReader<Point>,
    invalidated: &InvalidatedRange,
    now: Timestamp,
) -> Result<ConfirmationPlan, StorageError> {
    let range = invalidated.range;
    let mut plan = ConfirmationPlan::default();
    let previous_points = reader.snapshot().read_stated_points_before(range.from).await?;
    if !previous_points.is_empty() && !previous_points.iter().any(needs_confirmation) {
        return Ok(plan);
    }

    // A later page of a backfill has a `first_document_start`, and the previous page has covered this.
    if let Some(point) = previous_points.last().filter(|point| needs_confirmation(point))
        && invalidated.first_document_start.is_none()
        && range.from <= get_hold_end(point)
        && let from = point.time + estimate_unconfirmed_timeout(&previous_points)
        && from < range.from
        && reader.find_first_timestamp(TimeRange { from: range.from, ..VALID_TIME_RANGE }).await?.is_some()
    {
        plan.follow_ups.push((now, TimeRange { from, to: range.from }));
    }

    if let Some(point) = reader.snapshot().read_stated_points_before(now + 1).await?.pop()
        && needs_confirmation(&point)
        && point.time < range.to
        && let Some(resolved_point) = reader.read_points_before(now + 1).await?.pop()
    {
        let expires_at = get_hold_end(&resolved_point);
        let check_range = TimeRange { from: expires_at, to: expires_at + 1 };
        plan.is_unchanged = range == check_range && plan.follow_ups.is_empty();
        if expires_at.max(now) < get_hold_end(&point) {
            plan.follow_ups.push((expires_at.max(now) + CHECK_INTERVAL, check_range));
        }
    }
    Ok(plan)
}

fn get_hold_end(point: &Point) -> Timestamp {
    point.time + DurationMs::from(point.hold_timeout)
}
