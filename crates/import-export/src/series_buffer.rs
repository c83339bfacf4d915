//! The state of one series during a pass over a file, and the conversion of its states into events.

use tidemill_core::{
    DurationMs, Event, EventState, HOUR, Labels, Point, SeriesKind, SeriesName, Timestamp,
    hold::StepInterpolator,
};

use crate::{
    row_time::{RowOrder, TimeCandidates},
    summary::SeriesSummary,
};

/// The parsed value of one reading.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum CellValue {
    /// `hold_timeout` is set if the row specifies one.
    Number { value: f64, hold_timeout: Option<u32> },
    /// A gap marker of a stream series.
    Gap,
    /// A gap in a series of either kind. Unlike `Gap`, it never creates a series.
    Outage,
    /// True for on.
    State(bool),
    /// An entire event that starts at the time of the row. `state` is set if the file has a state column.
    Interval { end: TimeCandidates, state: Option<EventState> },
}

/// The column from which a series was first read.
pub(crate) struct SourceColumn {
    pub header: String,
    /// The first non-empty unit that followed a number in a cell.
    pub cell_unit: String,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct PreviousRow {
    pub time: Timestamp,
    /// `None` for a sample that the import adds to an `online` series.
    pub value: Option<CellValue>,
    /// The time since the row before it, in the direction of the file.
    pub spacing: Option<DurationMs>,
}

pub(crate) struct SeriesBuffer {
    pub name: SeriesName,
    pub labels: Labels,
    pub summary: SeriesSummary,
    pub previous_row: Option<PreviousRow>,
    pub source_column: Option<SourceColumn>,
    /// Consumes the row times in the direction of the file, to distinguish an outage from the normal spacing.
    interpolator: StepInterpolator,
    /// The event that the next row can extend. It has the state `Lost` until its end is seen.
    pub current_event: Option<Event>,
    pub points: Vec<Point>,
    pub events: Vec<Event>,
}

impl SeriesBuffer {
    pub fn new(name: SeriesName, kind: SeriesKind, unit: &str) -> SeriesBuffer {
        SeriesBuffer {
            name,
            labels: Labels::new(),
            summary: SeriesSummary::new(kind, unit),
            previous_row: None,
            source_column: None,
            interpolator: StepInterpolator::default(),
            current_event: None,
            points: Vec::new(),
            events: Vec::new(),
        }
    }

    /// For a local time in the hour that repeats when daylight saving time ends, returns true if the rows of
    /// this series have already passed its first occurrence in the file.
    pub fn has_passed_first_occurrence(&self, [earlier, later]: TimeCandidates, row_order: RowOrder) -> bool {
        let Some(previous) = self.previous_row else { return false };
        let overshoot = match row_order {
            RowOrder::Ascending => previous.time - earlier,
            RowOrder::Descending => later - previous.time,
        };
        // An equal local time is a duplicate row, unless the rows are at least an hour apart.
        overshoot > 0 || (overshoot == 0 && previous.spacing.is_none_or(|spacing| spacing >= HOUR))
    }

    /// Adds a state. An event lasts from the first on row to the next off row in time, in either `row_order`.
    ///
    /// If `hold_timeout` is set, an event is lost where two rows are further apart than that. `Some(0)` infers
    /// the timeout from the spacing of the rows.
    pub fn add_state(
        &mut self,
        time: Timestamp,
        is_on: bool,
        row_order: RowOrder,
        hold_timeout: Option<u32>,
    ) {
        let previous_value = self.previous_row.and_then(|previous| previous.value);
        let follows_outage = matches!(previous_value, Some(CellValue::Outage));
        let was_on = matches!(previous_value, Some(CellValue::State(true)));
        let mut is_continuous =
            self.previous_row.is_some_and(|previous| (time - previous.time) * row_order.sign() >= 0);
        // The interpolator needs ascending times, so descending ones are negated.
        let ascending_time = Timestamp::from_millis(time.as_millis() * row_order.sign());
        if let Some(point) = hold_timeout.and_then(|timeout| Point::sample(ascending_time, 0.0, timeout)) {
            if !is_continuous {
                self.interpolator = StepInterpolator::default();
            }
            self.interpolator.advance(point, |interval| is_continuous &= interval.value.is_some());
        }
        let is_repeated_state =
            self.previous_row.is_some_and(|previous| was_on == is_on && previous.time != time);
        self.summary.repeated_state_count += u64::from(is_repeated_state && !follows_outage);

        match (self.current_event.take(), is_on) {
            (Some(event), true) if is_continuous => {
                self.current_event =
                    Some(Event { start: event.start.min(time), end: event.end.max(time), ..event })
            }
            (Some(event), false) if is_continuous && row_order == RowOrder::Ascending => {
                self.events.push(Event { end: time, state: EventState::Closed, ..event })
            }
            (finished_event, _) => {
                self.events.extend(finished_event);
                let (end, state) = match self.previous_row {
                    // In descending order, the previous row is the off row or outage that ends the new event.
                    Some(previous) if is_continuous && row_order == RowOrder::Descending => {
                        (previous.time, if follows_outage { EventState::Lost } else { EventState::Closed })
                    }
                    _ => (time, EventState::Lost),
                };
                self.current_event =
                    is_on.then_some(Event { start: time, end, state, hold_timeout: 0, revision: 0 });
            }
        }
    }

    /// Ends the current event. In ascending order, it lasted until the outage at `time`.
    pub fn add_outage(&mut self, time: Timestamp, row_order: RowOrder) {
        if let Some(event) = self.current_event.take() {
            let end = if row_order == RowOrder::Ascending { event.end.max(time) } else { event.end };
            self.events.push(Event { end, ..event });
        }
    }
}
