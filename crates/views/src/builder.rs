//! Converts the points of one series into the documents of one view. No I/O and no clock.

use std::mem::take;

use bson::rawdoc;
use tidemill_core::{
    Point, SeriesName, TimeRange, Timestamp,
    hold::{LOOKBACK_POINTS, StepInterpolator, ValueInterval},
};
use tidemill_policy::{HoursSettings, ViewSettings};
use tidemill_storage::{ViewDocument, format_view_key};

use crate::layout::{bins::BinsLayout, changes::ChangesLayout, document::DocumentLayout, hours::HoursLayout};

/// The documents that were built for an invalidated range, and the parts of it that are still to be built.
#[derive(Debug, Default)]
pub struct ViewOutput {
    /// Every document that starts within `range`. For `changes`, also the document before those.
    pub documents: Vec<ViewDocument>,
    /// The range for which `documents` is complete: any other stored document in it is obsolete.
    pub range: Option<TimeRange>,
    /// The part that was not built because a size limit was reached.
    pub remaining_range: Option<TimeRange>,
    /// The part that cannot be built until more windows have closed.
    pub open_range: Option<TimeRange>,
}

/// Builds the documents that a change within an invalidated range can affect.
///
/// A point ends the interval of the previous value, and affects the inferred hold timeouts of the next
/// [`LOOKBACK_POINTS`] points. Building therefore starts with the window of the first change, and ends that many
/// points after the last change.
pub(crate) struct ViewBuilder {
    series: SeriesName,
    unit: String,
    settings: ViewSettings,
    layout: Box<dyn DocumentLayout>,
    interpolator: StepInterpolator,
    invalidated_range: TimeRange,
    /// Earlier points only determine the value that holds at this time.
    start_time: Timestamp,
    /// No document is built from this time on. It only decreases.
    stop_time: Timestamp,
    watermark: Timestamp,
    current_window: TimeRange,
    points_after_range: usize,
    remaining_bytes: usize,
    output: ViewOutput,
}

impl ViewBuilder {
    /// The builder ignores data before `min_sample_time`, and stops early once its documents reach `max_bytes`.
    pub fn new(
        series: &SeriesName,
        unit: &str,
        settings: ViewSettings,
        invalidated_range: TimeRange,
        min_sample_time: Timestamp,
        now: Timestamp,
        max_bytes: usize,
    ) -> ViewBuilder {
        let layout: Box<dyn DocumentLayout> = match settings {
            ViewSettings::Hours(hours) => Box::new(HoursLayout::new(hours)),
            ViewSettings::Bins(_) => Box::new(BinsLayout::default()),
            ViewSettings::Changes(_) => Box::new(ChangesLayout::default()),
        };
        let window_start = invalidated_range.from.floor_to(settings.window());
        ViewBuilder {
            series: series.clone(),
            unit: unit.to_owned(),
            settings,
            layout,
            interpolator: StepInterpolator::default(),
            invalidated_range,
            start_time: window_start.max(min_sample_time).max(settings.cutoff(now).unwrap_or(window_start)),
            stop_time: Timestamp::MAX,
            watermark: settings.watermark(now),
            current_window: TimeRange { from: window_start, to: window_start },
            points_after_range: 0,
            remaining_bytes: max_bytes,
            output: ViewOutput::default(),
        }
    }

    /// The time from which the builder needs all points. Before it, only the lookback points are needed.
    pub fn start_time(&self) -> Timestamp {
        self.start_time
    }

    /// Defers the documents from `time` on to [`ViewOutput::remaining_range`].
    pub fn stop_at(&mut self, time: Timestamp) {
        if time < self.stop_time {
            self.stop_time = time;
            self.output.remaining_range =
                Some(TimeRange { from: time, to: self.invalidated_range.to.max(time + 1) });
        }
    }

    /// Adds the next points in order of time, and returns whether more are needed.
    /// Points before the lookback points of [`Self::start_time`] are skipped.
    pub fn add_points(&mut self, points: &[Point]) -> bool {
        let first_index =
            points.partition_point(|point| point.time < self.start_time).saturating_sub(LOOKBACK_POINTS + 1);
        let mut interpolator = take(&mut self.interpolator);
        let needs_more = points[first_index..].iter().all(|point| {
            interpolator.advance(*point, |interval| self.add_interval(interval));
            self.add_point(point)
        });
        self.interpolator = interpolator;
        needs_more
    }

    /// Returns whether more points are needed.
    fn add_point(&mut self, point: &Point) -> bool {
        if point.time >= self.invalidated_range.to {
            self.points_after_range += 1;
            let window_end = point.time.floor_to(self.settings.window()) + self.settings.window();
            if self.points_after_range > LOOKBACK_POINTS && window_end < self.stop_time {
                self.stop_time = window_end;
                self.output.remaining_range = None;
            }
        }
        // Only `hours` includes samples after the watermark: its document exists from the hour's first sample.
        if point.time >= self.watermark && !matches!(self.settings, ViewSettings::Hours(_)) {
            self.record_open_range();
            return false;
        }
        if let Some(value) = point.value()
            && point.time >= self.start_time
            && self.advance_window(point.time)
        {
            self.layout.add_sample(point.time, value);
        }
        point.time < self.stop_time
    }

    fn add_interval(&mut self, interval: ValueInterval) {
        let Some(value) = interval.value else { return };
        let stores_held_values = matches!(
            self.settings,
            ViewSettings::Changes(_) | ViewSettings::Hours(HoursSettings { fill: true, .. })
        );
        if stores_held_values && interval.range.to > self.watermark {
            self.record_open_range();
        }
        let closed_range = TimeRange { from: self.start_time, to: self.watermark };
        let Some(mut remaining) = interval.range.intersect(closed_range) else { return };
        while remaining.from < remaining.to && self.advance_window(remaining.from) {
            let part = TimeRange { to: remaining.to.min(self.current_window.to), ..remaining };
            if !self.layout.try_add_interval(part, value) {
                self.flush_document(part.from);
            } else if stores_held_values {
                remaining.from = part.to;
            } else {
                // A window without a sample has no document in this view, so skip to the interval's last window.
                remaining.from = part.to.max(remaining.to.floor_to(self.settings.window()));
            }
        }
    }

    fn record_open_range(&mut self) {
        let from = self.watermark.max(self.invalidated_range.from);
        self.output.open_range = Some(TimeRange { from, to: self.invalidated_range.to.max(from + 1) });
    }

    /// Moves to the window that contains `time`, and returns whether `time` is before the stop time.
    fn advance_window(&mut self, time: Timestamp) -> bool {
        if time >= self.current_window.to {
            let from = time.floor_to(self.settings.window());
            self.flush_document(from);
            self.current_window = TimeRange { from, to: from + self.settings.window() };
        }
        time < self.stop_time
    }

    /// Completes the current document. The next document starts at `next_start` or later.
    fn flush_document(&mut self, next_start: Timestamp) {
        let series = self.series.as_str();
        let mut body = rawdoc! { "series": series, "type": self.series.metric(), "unit": self.unit.as_str() };
        let Some(start) = self.layout.flush_fields(self.current_window, &mut body) else { return };
        if start < self.invalidated_range.from {
            // `changes` splits runs into documents from the start of the day, but of the documents that start
            // before the invalidated range only the last can have changed.
            self.output.documents.clear();
        } else {
            self.remaining_bytes = self.remaining_bytes.saturating_sub(body.as_bytes().len());
        }
        let key = format_view_key(series, start, matches!(self.settings, ViewSettings::Changes(_)));
        self.output.documents.push(ViewDocument { key, start, body });
        if self.remaining_bytes == 0 {
            self.stop_at(next_start);
        }
    }

    pub fn finish(mut self) -> ViewOutput {
        let interpolator = take(&mut self.interpolator);
        if self.output.open_range.is_none() {
            interpolator.emit_until(self.watermark + 1, |interval| self.add_interval(interval));
        }
        self.remaining_bytes = usize::MAX;
        self.flush_document(self.stop_time);
        if self.stop_time < self.watermark {
            self.output.open_range = None;
        }
        let window_start = self.invalidated_range.from.floor_to(self.settings.window());
        let (from, to) = match self.settings {
            ViewSettings::Hours(_) => (window_start, self.stop_time),
            ViewSettings::Bins(_) => (window_start, self.stop_time.min(self.watermark)),
            ViewSettings::Changes(_) => (self.invalidated_range.from, self.stop_time.min(self.watermark)),
        };
        ViewOutput { range: (from < to).then_some(TimeRange { from, to }), ..self.output }
    }
}
