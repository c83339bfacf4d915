//! Adds the gap markers of deleted ranges to a scan of the stored points.

use tidemill_core::{Point, TimeRange, Timestamp, block_aggregates::BlockAggregates, gaps::GapMarkers};

use super::{
    reader::SeriesSnapshot,
    scan::{PointScan, ScanItem},
};
use crate::error::StorageError;

pub(super) struct GapScan {
    scan: PointScan,
    markers: GapMarkers,
    end: Timestamp,
    /// The aggregates that follow the marker that was returned last.
    deferred_block: Option<BlockAggregates>,
}

impl GapScan {
    pub async fn start(snapshot: &SeriesSnapshot<Point>, range: TimeRange) -> Result<GapScan, StorageError> {
        Ok(GapScan {
            scan: PointScan::start(snapshot, range).await?,
            markers: GapMarkers::new(&snapshot.series().mutations.list_gaps()),
            end: range.to,
            deferred_block: None,
        })
    }

    /// As [`PointScan::next_item`]. A block within which a gap starts is always decoded.
    pub async fn next_item(
        &mut self,
        can_use_aggregates: impl Fn(&BlockAggregates) -> bool,
    ) -> Result<Option<ScanItem>, StorageError> {
        if let Some(block) = self.deferred_block.take() {
            return Ok(Some(ScanItem::Aggregates(block)));
        }
        let markers = &self.markers;
        let is_usable = |block: &BlockAggregates| {
            !markers.has_start_between(block.first_time(), block.last_time()) && can_use_aggregates(block)
        };
        let item = self.scan.next_item(is_usable).await?;
        Ok(match item {
            None => self.markers.take_marker_before(self.end).map(|marker| ScanItem::Points(vec![marker])),
            Some(ScanItem::Points(points)) => Some(ScanItem::Points(self.markers.insert_markers(points))),
            Some(ScanItem::Aggregates(block)) => {
                let marker = self.markers.take_marker_before(block.first_time());
                self.markers.skip_to(block.last_point());
                match marker {
                    Some(marker) => {
                        self.deferred_block = Some(block);
                        Some(ScanItem::Points(vec![marker]))
                    }
                    None => Some(ScanItem::Aggregates(block)),
                }
            }
        })
    }
}
