//! Bin widths, and the bin boundaries that they give in a time zone.

use std::{fmt, sync::Arc};

use jiff::{SignedDuration, Span, ToSpan, civil::Date, tz::TimeZone};

use crate::{
    time::{DAY, HOUR, MINUTE, SECOND, TimeRange},
    timestamp::{DurationMs, Timestamp},
};

pub const MAX_BINS: usize = 1_000_000;

/// The width of a bin. Days and months follow the calendar of a time zone, so their duration varies.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Fixed(DurationMs),
    Days(i32),
    Months(i32),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BinningError {
    #[error(
        "the time range has more than {max_bins} bins; choose a step of {min_step} or more, or a shorter range"
    )]
    TooManyBins { max_bins: usize, min_step: Step },
    #[error("a bin boundary is outside the years -9999 to 9999; choose a smaller step or a shorter range")]
    DateOutOfRange,
}

impl From<jiff::Error> for BinningError {
    fn from(_: jiff::Error) -> Self {
        BinningError::DateOutOfRange
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Step::Months(months) => write!(f, "{months}mo"),
            Step::Days(days) => write!(f, "{days}d"),
            Step::Fixed(width) => {
                let units = [(HOUR, "h"), (MINUTE, "m"), (SECOND, "s")];
                let (unit, suffix) =
                    units.into_iter().find(|(unit, _)| width % unit == 0).unwrap_or((1, "ms"));
                write!(f, "{}{suffix}", width / unit)
            }
        }
    }
}

impl Step {
    /// Returns the width with a day as 24 hours, or `None` for months.
    pub fn fixed_duration(self) -> Option<DurationMs> {
        match self {
            Step::Fixed(width) => Some(width),
            Step::Days(days) => Some(DurationMs::from(days) * DAY),
            Step::Months(_) => None,
        }
    }

    /// Returns the width of the narrowest bin, allowing for daylight saving time and for February.
    fn min_width(self) -> DurationMs {
        match self {
            Step::Fixed(width) => width,
            Step::Days(days) => DurationMs::from(days) * DAY - HOUR,
            Step::Months(months) => DurationMs::from(months) * 30 * DAY - 2 * DAY,
        }
    }

    /// Returns the smallest round step of at least `min_width` that divides `range` into at most `max_bins`.
    pub fn fit_to_range(range: TimeRange, max_bins: usize, min_width: DurationMs) -> Step {
        let multiply = |unit: DurationMs, factors: &'static [i64]| {
            factors.iter().map(move |factor| Step::Fixed(unit * factor))
        };
        let mut candidates = multiply(1, &[1, 2, 5, 10, 20, 50, 100, 200, 500])
            .chain(multiply(SECOND, &[1, 2, 5, 10, 15, 30]))
            .chain(multiply(MINUTE, &[1, 2, 5, 10, 15, 30]))
            .chain(multiply(HOUR, &[1, 2, 3, 6, 12]))
            .chain([1, 2, 7].map(Step::Days))
            .chain([1, 3, 12, 120].map(Step::Months));
        // One bin is reserved, because an unaligned range has a partial bin at each end.
        let required_width =
            min_width.max((range.duration() as u64).div_ceil(max_bins.max(2) as u64 - 1) as DurationMs);
        candidates.find(|step| step.min_width() >= required_width).unwrap_or(Step::Months(12_000))
    }
}

/// The boundaries of the bins that overlap a range. Clones share the edges.
#[derive(Debug, Clone)]
pub struct BinBoundaries {
    pub range: TimeRange,
    /// The start of each bin, followed by the end of the last bin.
    edges: Arc<[Timestamp]>,
}

impl BinBoundaries {
    /// Creates bins of width `step`, aligned to local time in `time_zone`.
    pub fn new(range: TimeRange, step: Step, time_zone: &TimeZone) -> Result<BinBoundaries, BinningError> {
        Ok(BinBoundaries::from_edges(range, compute_edges(range, step, time_zone)?))
    }

    /// Creates bins that start at multiples of `width`.
    pub fn with_fixed_width(range: TimeRange, width: DurationMs) -> BinBoundaries {
        let edges = TimeRange { from: range.from.floor_to(width), to: range.to + width }.step_by(width);
        BinBoundaries::from_edges(range, edges.collect())
    }

    pub fn single_bin(range: TimeRange) -> BinBoundaries {
        BinBoundaries::from_edges(range, vec![range.from, range.to])
    }

    /// `edges` must be ascending and must cover `range`.
    pub(crate) fn from_edges(range: TimeRange, edges: Vec<Timestamp>) -> BinBoundaries {
        BinBoundaries { range, edges: edges.into() }
    }

    /// Returns the bins that `range` overlaps, clipped to it. `range` must lie within `self.range`.
    pub fn clip_to(&self, range: TimeRange) -> BinBoundaries {
        let edges = &self.edges[self.find_bin(range.from)..=self.find_bin(range.to - 1) + 1];
        BinBoundaries::from_edges(range, edges.to_vec())
    }

    pub fn edges(&self) -> &[Timestamp] {
        &self.edges
    }

    pub fn starts(&self) -> &[Timestamp] {
        &self.edges[..self.edges.len() - 1]
    }

    /// Returns the index of the bin that contains `time`, which must be within `self.range`.
    pub fn find_bin(&self, time: Timestamp) -> usize {
        self.edges.partition_point(|edge| *edge <= time) - 1
    }

    /// Returns the range of the bin at `index`, clipped to `self.range`.
    pub fn bin_range(&self, index: usize) -> TimeRange {
        TimeRange {
            from: self.edges[index].max(self.range.from),
            to: self.edges[index + 1].min(self.range.to),
        }
    }

    /// Returns the index of each bin that `range` overlaps within `self.range`, and the duration of the overlap.
    pub fn split_range(&self, range: TimeRange) -> impl Iterator<Item = (usize, DurationMs)> {
        let indexes = range
            .intersect(self.range)
            .map_or(0..0, |clipped| self.find_bin(clipped.from)..self.find_bin(clipped.to - 1) + 1);
        indexes
            .map(move |index| (index, self.bin_range(index).intersect(range).map_or(0, TimeRange::duration)))
    }
}

fn compute_edges(range: TimeRange, step: Step, time_zone: &TimeZone) -> Result<Vec<Timestamp>, BinningError> {
    let start_date = time_zone.to_datetime(range.from.to_jiff()?).date();
    let to_midnight =
        |date: Date| Ok(Timestamp::from_jiff(date.to_zoned_datetime(time_zone.clone())?.timestamp()));
    match step {
        // Steps such as 6h keep their local hours across a daylight saving transition.
        Step::Fixed(width) if width > HOUR && DAY % width == 0 => {
            let midnight = start_date.at(0, 0, 0, 0);
            collect_edges(range, |index| {
                let local_time = midnight.checked_add(SignedDuration::from_millis(index * width))?;
                Ok(Timestamp::from_jiff(time_zone.to_timestamp(local_time)?))
            })
        }
        Step::Fixed(width) => {
            let align = |time: Timestamp| {
                let utc_offset = time_zone.to_offset(time.to_jiff()?);
                let offset_ms = DurationMs::from(utc_offset.seconds()) * SECOND;
                Ok::<_, BinningError>((time + offset_ms).floor_to(width) - offset_ms)
            };
            let first_edge = align(range.from)?;
            // Some time zones change their UTC offset by half an hour.
            let needs_realignment = HOUR % width == 0 && 15 * MINUTE % width != 0;
            collect_edges(range, |index| {
                let edge = first_edge + index * width;
                if needs_realignment { align(edge) } else { Ok(edge) }
            })
        }
        Step::Days(days) => {
            // Days are counted from a Monday, so that weeks start on Mondays.
            const MONDAY: Date = jiff::civil::date(1970, 1, 5);
            let day_index = (start_date - MONDAY).get_days();
            let first_day = i64::from(day_index - day_index.rem_euclid(days));
            collect_edges(range, |index| {
                to_midnight(MONDAY.checked_add(Span::new().try_days(first_day + index * i64::from(days))?)?)
            })
        }
        Step::Months(months) => {
            let months_into_bin =
                (i32::from(start_date.year()) * 12 + i32::from(start_date.month()) - 1) % months;
            let first_date = start_date.first_of_month().checked_sub(months_into_bin.months())?;
            collect_edges(range, |index| {
                to_midnight(first_date.checked_add(Span::new().try_months(index * i64::from(months))?)?)
            })
        }
    }
}

/// Calls `compute_edge` with ascending indexes, and returns the edges of the bins that overlap `range`.
fn collect_edges(
    range: TimeRange,
    compute_edge: impl Fn(i64) -> Result<Timestamp, BinningError>,
) -> Result<Vec<Timestamp>, BinningError> {
    let mut edges = vec![compute_edge(0)?.min(range.from)];
    for index in 1.. {
        let last_index = edges.len() - 1;
        if range.from == range.to || edges[last_index] >= range.to {
            break;
        } else if edges.len() > MAX_BINS {
            let min_step = Step::fit_to_range(range, MAX_BINS, 1);
            return Err(BinningError::TooManyBins { max_bins: MAX_BINS, min_step });
        }
        match compute_edge(index)? {
            edge if edge <= range.from => edges[last_index] = edge,
            // The bin is empty: a time zone can skip an hour or an entire day.
            edge if edge <= edges[last_index] => {}
            edge => edges.push(edge),
        }
    }
    Ok(edges)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::parse_rfc3339;

    #[track_caller]
    fn assert_bin(time: &str, step: Step, time_zone: &str, expected_start: &str, expected_width: DurationMs) {
        let time = parse_rfc3339(time).unwrap();
        let range = TimeRange { from: time, to: time + 1 };
        let edges = compute_edges(range, step, &TimeZone::get(time_zone).unwrap()).unwrap();
        let expected_start = parse_rfc3339(expected_start).unwrap();
        assert_eq!(edges, [expected_start, expected_start + expected_width]);
    }

    #[test]
    fn bins_follow_daylight_saving_time() {
        let six_hours = Step::Fixed(6 * HOUR);
        assert_bin("2026-03-29T02:00Z", six_hours, "Europe/Berlin", "2026-03-28T23:00Z", 5 * HOUR);
        assert_bin("2026-03-29T12:00Z", six_hours, "Europe/Berlin", "2026-03-29T10:00Z", 6 * HOUR);
        assert_bin("2026-03-29T12:00Z", Step::Days(1), "Europe/Berlin", "2026-03-28T23:00Z", 23 * HOUR);
        assert_bin("2026-10-25T12:00Z", Step::Days(1), "Europe/Berlin", "2026-10-24T22:00Z", 25 * HOUR);
    }

    #[test]
    fn hours_weeks_and_quarters_are_aligned_to_the_local_calendar() {
        assert_bin("2026-05-06T12:00Z", Step::Fixed(HOUR), "Asia/Kathmandu", "2026-05-06T11:15Z", HOUR);
        assert_bin("2026-05-06T12:00Z", Step::Days(7), "UTC", "2026-05-04T00:00Z", 7 * DAY);
        assert_bin("2026-05-06T12:00Z", Step::Months(3), "UTC", "2026-04-01T00:00Z", 91 * DAY);
    }

    #[test]
    fn exceeding_the_bin_limit_reports_the_minimum_step() {
        let year = TimeRange::from_millis(0, 365 * DAY);
        assert_eq!(
            compute_edges(year, Step::Fixed(SECOND), &TimeZone::UTC),
            Err(BinningError::TooManyBins { max_bins: MAX_BINS, min_step: Step::Fixed(MINUTE) })
        );
    }
}
