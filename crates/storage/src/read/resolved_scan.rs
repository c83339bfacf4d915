//! The scan that all readers of values use. Deleted ranges are gaps in it, and each value that needs a
//! [confirmation](tidemill_core::confirmation) has the hold timeout for which it counts.

use tidemill_core::{
    DurationMs, ONLINE_METRIC, Point, Record, TimeRange, Timestamp,
    block_aggregates::BlockAggregates,
    confirmation::{
        MIN_ONLINE_TIMEOUT, MIN_REPORT_INTERVAL, estimate_unconfirmed_timeout, is_confirmed_by,
        needs_confirmation,
    },
    hold::LOOKBACK_POINTS,
};

use super::{gap_scan::GapScan, reader::SeriesSnapshot, scan::ScanItem};
use crate::error::StorageError;

/// A cursor over a stream series. Its hold timeouts are valid within its range.
pub struct ResolvedScan {
    scan: GapScan,
    snapshot: SeriesSnapshot<Point>,
    range: TimeRange,
    keeps_stated_timeouts: bool,
    /// The last points before the current item.
    recent_points: Vec<Point>,
    /// The item after the current one, if that has been read. The inner `None` is the end of the scan.
    peeked_item: Option<Option<ScanItem>>,
    /// The device's `online` series, once it has been looked up.
    online_snapshot: Option<Option<SeriesSnapshot<Point>>>,
}

impl ResolvedScan {
    pub(super) async fn start(
        snapshot: &SeriesSnapshot<Point>,
        range: TimeRange,
    ) -> Result<ResolvedScan, StorageError> {
        Ok(ResolvedScan {
            scan: GapScan::start(snapshot, range).await?,
            snapshot: snapshot.clone(),
            range,
            keeps_stated_timeouts: false,
            recent_points: Vec::new(),
            peeked_item: None,
            online_snapshot: None,
        })
    }

    /// Makes the scan return hold timeouts as the source stated them, for points that are stored again.
    pub fn keep_stated_timeouts(&mut self) {
        self.keeps_stated_timeouts = true;
    }

    /// Returns the next item, or `None` at the end. A block is returned as aggregates only if
    /// `can_use_aggregates` accepts them, and they give the same result as its points.
    pub async fn next_item(
        &mut self,
        can_use_aggregates: impl Fn(&BlockAggregates) -> bool,
    ) -> Result<Option<ScanItem>, StorageError> {
        let is_usable =
            |block: &BlockAggregates| can_use_aggregates(block) && !block.may_have_unconfirmed_point();
        let item = match self.peeked_item.take() {
            Some(item) => item,
            None => self.scan.next_item(&is_usable).await?,
        };
        let Some(mut item) = item else { return Ok(None) };
        if self.keeps_stated_timeouts {
            return Ok(Some(item));
        }
        let mut following_point = None;
        if item.known_points().last().is_some_and(needs_confirmation) {
            let following_item = self.scan.next_item(&is_usable).await?;
            following_point = following_item.as_ref().map(|item| get_first_points(item)[0]);
            self.peeked_item = Some(following_item);
        }
        match &mut item {
            ScanItem::Points(points) => self.resolve_points(points, following_point).await?,
            ScanItem::Aggregates(block) => self.resolve_points(block.tail_mut(), following_point).await?,
        }
        keep_last_points(&mut self.recent_points, item.known_points());
        Ok(Some(item))
    }

    /// Returns the last points of the scan: enough to determine the value that holds at its end.
    pub(crate) async fn into_last_points(mut self) -> Result<Vec<Point>, StorageError> {
        let mut last_points = Vec::new();
        while let Some(item) = self.next_item(|_| true).await? {
            keep_last_points(&mut last_points, item.known_points());
        }
        Ok(last_points)
    }

    /// Shortens the hold timeouts of the `points` that their successors do not confirm.
    async fn resolve_points(
        &mut self,
        points: &mut [Point],
        following_point: Option<Point>,
    ) -> Result<(), StorageError> {
        // Of the samples before the range, only the last can hold within it.
        let lookback_points = &points[..points.partition_point(|point| point.time < self.range.from)];
        let mut index = lookback_points.iter().rposition(|point| point.value().is_some()).unwrap_or(0);
        while let Some(offset) = points[index..].iter().position(needs_confirmation) {
            index += offset;
            let next_point = points.get(index + 1).copied().or(following_point);
            if !next_point.is_some_and(|next_point| is_confirmed_by(&points[index], &next_point)) {
                let mut recent_points = self.recent_points.clone();
                keep_last_points(&mut recent_points, &points[..=index]);
                let unconfirmed_timeout = estimate_unconfirmed_timeout(&recent_points);
                let timeout = self.resolve_timeout(points[index], next_point, unconfirmed_timeout).await?;
                points[index].hold_timeout = timeout.min(points[index].hold_timeout.into()) as u32;
            }
            index += 1;
        }
        Ok(())
    }

    /// Returns how long `point` can hold, if its stated timeout allows that. `next_point` does not confirm it,
    /// and is `None` if it lies beyond the range.
    async fn resolve_timeout(
        &mut self,
        point: Point,
        mut next_point: Option<Point>,
        mut unconfirmed_timeout: DurationMs,
    ) -> Result<DurationMs, StorageError> {
        let is_online_series = self.snapshot.series().name.metric() == ONLINE_METRIC;
        if is_online_series {
            unconfirmed_timeout = unconfirmed_timeout.max(MIN_ONLINE_TIMEOUT);
        }
        let stated_end = point.time + DurationMs::from(point.hold_timeout);
        let visible_end = next_point.map_or(self.range.to, |next_point| next_point.time).min(stated_end);
        if visible_end <= point.time + unconfirmed_timeout {
            return Ok(unconfirmed_timeout);
        }
        if next_point.is_none() && self.range.to <= stated_end {
            let later_range = TimeRange { from: self.range.to, to: stated_end + 1 };
            next_point = match find_first_point(&self.snapshot, later_range).await {
                // Damage beyond the range leaves the value unconfirmed.
                Err(error) if error.corrupt_key().is_some() => None,
                result => result?,
            };
        }
        if next_point.is_some_and(|next_point| is_confirmed_by(&point, &next_point)) {
            return Ok(point.hold_timeout.into());
        }
        if is_online_series {
            return Ok(unconfirmed_timeout);
        }
        let end = next_point.map_or(stated_end, |next_point| next_point.time.min(stated_end));
        let online_points = match self.read_online_points_before(end + 1).await {
            // Damage to the `online` series must not make the device's other series fail.
            Err(error) if error.corrupt_key().is_some() => Vec::new(),
            result => result?,
        };
        let confirmation_index = online_points.iter().rposition(|online_point| {
            online_point.value().is_some_and(|value| value != 0.0)
                && online_point.time - point.time >= MIN_REPORT_INTERVAL
        });
        Ok(confirmation_index.map_or(unconfirmed_timeout, |index| {
            let device_timeout = estimate_unconfirmed_timeout(&online_points[..=index]);
            online_points[index].time - point.time + unconfirmed_timeout.max(device_timeout)
        }))
    }

    async fn read_online_points_before(&mut self, time: Timestamp) -> Result<Vec<Point>, StorageError> {
        if self.online_snapshot.is_none() {
            let reader = self.snapshot.reader();
            let series = reader.catalog().get_series(&self.snapshot.series().name.online_series()).await?;
            self.online_snapshot = Some(match series.filter(|series| series.kind == Point::KIND) {
                Some(series) => Some(reader.open_snapshot(series).await?),
                None => None,
            });
        }
        let mut last_points = Vec::new();
        if let Some(Some(snapshot)) = &self.online_snapshot {
            let mut scan = GapScan::start(snapshot, TimeRange { from: time, to: time }).await?;
            while let Some(item) = scan.next_item(|_| true).await? {
                keep_last_points(&mut last_points, item.known_points());
            }
        }
        Ok(last_points)
    }
}

/// Returns all points of `item`, or for aggregates only the block's first points.
fn get_first_points(item: &ScanItem) -> &[Point] {
    match item {
        ScanItem::Points(points) => points,
        ScanItem::Aggregates(block) => block.head(),
    }
}

/// Appends `points` to `last_points`, and retains only as many as determine the hold timeout of the last.
pub(super) fn keep_last_points(last_points: &mut Vec<Point>, points: &[Point]) {
    last_points.extend_from_slice(&points[points.len().saturating_sub(LOOKBACK_POINTS + 1)..]);
    last_points.drain(..last_points.len().saturating_sub(LOOKBACK_POINTS + 1));
}

/// Returns the first sample or gap marker in `range`, with its stated hold timeout.
pub(super) async fn find_first_point(
    snapshot: &SeriesSnapshot<Point>,
    range: TimeRange,
) -> Result<Option<Point>, StorageError> {
    let mut scan = GapScan::start(snapshot, range).await?;
    let is_on_one_side =
        |block: &BlockAggregates| block.last_time() < range.from || block.first_time() >= range.from;
    while let Some(item) = scan.next_item(is_on_one_side).await? {
        if let Some(point) = get_first_points(&item).iter().find(|point| point.time >= range.from) {
            return Ok(Some(*point));
        }
    }
    Ok(None)
}
