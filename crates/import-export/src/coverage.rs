//! Derives the `online` series of a device from a log of its state changes or events.

use tidemill_core::{
    DurationMs, MINUTE, Point, Timestamp, confirmation::MAX_UNCONDITIONAL_TIMEOUT, hold::MAX_HOLD_TIMEOUT,
};

#[derive(Default)]
pub(crate) struct DeviceCoverage {
    /// The time of each row, and whether the device was online in it.
    rows: Vec<(Timestamp, bool)>,
    /// The latest time that any row mentions.
    end: Option<Timestamp>,
}

impl DeviceCoverage {
    /// Adds a row with a state or an event. For a state, `end` equals `time`.
    pub fn add_observation(&mut self, time: Timestamp, end: Timestamp) {
        self.rows.push((time, true));
        self.end = self.end.max(Some(end));
    }

    pub fn add_outage(&mut self, time: Timestamp) {
        self.rows.push((time, false));
        self.end = self.end.max(Some(time));
    }

    /// Returns the samples of the `online` series. The hold timeout of each ends at the next outage or at the end
    /// of the file, and is at most `max_hold_timeout`. Gap markers are avoided, because they would also end
    /// the coverage that other files and sources provide.
    pub fn into_points(mut self, max_hold_timeout: Option<u32>) -> Vec<Point> {
        let max_hold_timeout = DurationMs::from(max_hold_timeout.unwrap_or(MAX_HOLD_TIMEOUT).max(1));
        self.rows.sort_unstable();
        let mut points = Vec::<Point>::new();
        let mut online_until = self.end.unwrap_or_default();
        for (time, is_online) in self.rows.into_iter().rev() {
            if !is_online {
                online_until = time;
                continue;
            }
            let hold_timeout = (online_until - time).clamp(1, max_hold_timeout);
            // Drop the next sample if it is within a minute and this one already covers its hold interval.
            points.pop_if(|next| {
                next.time - time < MINUTE
                    && next.time + DurationMs::from(next.hold_timeout) <= time + hold_timeout + 1
            });
            // A long hold timeout counts only if a sample confirms it, and none follows before an outage.
            let hold_end = time + hold_timeout;
            if hold_timeout > MAX_UNCONDITIONAL_TIMEOUT.into()
                && points.last().is_none_or(|next| next.time > hold_end)
            {
                points.extend(Point::sample(hold_end - 1, 1.0, 1));
            }
            points.extend(Point::sample(time, 1.0, hold_timeout as u32));
        }
        points.reverse();
        points
    }
}
