//! Collects the records that a device produces until the next commit.

use std::collections::{BTreeMap, BTreeSet};

use tidemill_core::{Column, DurationMs, Event, MINUTE, NameError, Point, SeriesName, Timestamp};

use crate::{device::state::DeviceState, server_clock::ServerTime};

/// How far an assigned timestamp may be ahead of the receive time. Readings of one series that are received
/// in the same millisecond get consecutive timestamps up to this limit.
pub(super) const MAX_TIMESTAMP_DRIFT: DurationMs = MINUTE;

/// The output of all devices since the last commit.
#[derive(Default)]
pub(crate) struct PendingRecords {
    /// The key is the series and the unit.
    pub streams: BTreeMap<(SeriesName, String), Column<Point>>,
    pub events: BTreeMap<SeriesName, Column<Event>>,
    /// The keys of the devices whose stored state must be rewritten or deleted.
    pub dirty_devices: BTreeSet<String>,
}

/// Changes the state of one device, and appends the resulting records to `pending`.
pub(crate) struct DeviceWriter<'a> {
    /// `<site>/<device>`.
    pub device_key: &'a str,
    pub device: &'a mut DeviceState,
    pub pending: &'a mut PendingRecords,
    pub server_time: ServerTime,
}

impl DeviceWriter<'_> {
    pub(super) fn mark_dirty(&mut self) {
        if !self.pending.dirty_devices.contains(self.device_key) {
            self.pending.dirty_devices.insert(self.device_key.to_owned());
        }
    }

    pub(super) fn build_series_name(&self, metric: &str) -> Result<SeriesName, NameError> {
        format!("{}/{metric}", self.device_key).parse()
    }

    pub(super) fn append_point(&mut self, metric: &str, unit: &str, point: Point) {
        let Ok(series) = self.build_series_name(metric) else { return };
        let column = self
            .pending
            .streams
            .entry((series, unit.to_owned()))
            .or_insert_with_key(|(series, unit)| Column::new(series.clone(), unit, Vec::new()));
        column.records.push(point);
    }

    /// An empty `event_updates` still creates the column, which registers the series.
    pub(super) fn append_events(&mut self, metric: &str, event_updates: Vec<Event>) {
        let Ok(series) = self.build_series_name(metric) else { return };
        let column = self
            .pending
            .events
            .entry(series)
            .or_insert_with_key(|series| Column::new(series.clone(), "", Vec::new()));
        column.records.extend(event_updates);
        self.mark_dirty();
    }

    /// Appends a gap marker to each stream that has a value: at `time`, or after the stream's last sample if
    /// that is later.
    pub(super) fn start_stream_gaps(&mut self, time: Timestamp) {
        let mut gaps = Vec::new();
        for (metric, stream) in self.device.streams.iter_mut().filter(|(_, stream)| stream.has_value) {
            stream.has_value = false;
            stream.last_assigned_time = time.max(stream.last_assigned_time);
            gaps.push((
                metric.clone(),
                stream.unit.clone(),
                stream.last_assigned_time.max(stream.last_device_time + 1),
            ));
        }
        for (metric, unit, gap_time) in gaps {
            self.append_point(&metric, &unit, Point::gap(gap_time));
            self.mark_dirty();
        }
    }
}
