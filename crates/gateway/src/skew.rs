//! Estimates the skew of one device's clock from the lag between its timestamps and their arrival.
//!
//! A late message alone does not tell a slow clock from a backlog. Several do: the lag of a slow clock is
//! constant, whereas that of a backlog shrinks as it drains, and that of a repeated message grows.

use tidemill_core::{DurationMs, MINUTE, SECOND, Timestamp};

use crate::server_clock::CLOCK_TOLERANCE;

/// Consecutive messages confirm a skew if they reach one of these pairs of count and duration.
const CONFIRMATION_THRESHOLDS: [(u32, DurationMs); 2] = [(3, 3 * SECOND), (2, MINUTE)];

/// The variation of a constant lag, from network delay and from timestamps in whole seconds.
const MAX_JITTER: DurationMs = 2 * SECOND;

/// A confirmed skew changes only by more than this, so that a resent message gets the same time again.
const MIN_ADJUSTMENT: DurationMs = 5 * SECOND;

/// Consecutive messages with about the same lag.
#[derive(Debug, Clone, Copy)]
struct Run {
    first_received_at: Timestamp,
    first_lag: DurationMs,
    last_device_time: Timestamp,
    /// The number of distinct timestamps.
    timestamp_count: u32,
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct SkewEstimator {
    /// What must be added to the device's timestamps. It is positive for a slow clock.
    pub correction: Option<DurationMs>,
    run: Option<Run>,
}

impl SkewEstimator {
    pub fn with_correction(correction: DurationMs) -> SkewEstimator {
        SkewEstimator { correction: Some(correction), run: None }
    }

    /// Updates the estimate with a message whose latest timestamp is `device_time`. A message that
    /// `may_be_delayed` is no evidence of a slow clock. If the message confirms a new skew, returns the timestamp
    /// of the first message that showed it.
    pub fn observe_message(
        &mut self,
        device_time: Timestamp,
        received_at: Timestamp,
        may_be_delayed: bool,
    ) -> Option<Timestamp> {
        let lag = received_at - device_time;
        // The clock was set if it now agrees with the gateway's, or if the correction leads into the future.
        self.correction.take_if(|correction| {
            let residual = lag - *correction;
            residual < -CLOCK_TOLERANCE || (lag.abs() <= CLOCK_TOLERANCE && lag.abs() < residual.abs())
        });
        if (lag.abs() <= CLOCK_TOLERANCE && self.correction.is_none()) || (lag > 0 && may_be_delayed) {
            self.run = None;
            return None;
        }
        let new_run = Run {
            first_received_at: received_at,
            first_lag: lag,
            last_device_time: device_time,
            timestamp_count: 1,
        };
        let continues_run = |run: &&mut Run| {
            // A quartz clock drifts by far less than 0.1 %.
            let max_drift = (received_at - run.first_received_at) / 1000;
            device_time >= run.last_device_time && (lag - run.first_lag).abs() <= MAX_JITTER + max_drift
        };
        let Some(run) = self.run.as_mut().filter(continues_run) else {
            self.run = Some(new_run);
            return None;
        };
        run.timestamp_count += u32::from(device_time > run.last_device_time);
        run.last_device_time = device_time;
        let duration = received_at - run.first_received_at;
        let is_long_enough = |(min_count, min_duration): &(u32, DurationMs)| {
            run.timestamp_count >= *min_count && duration >= *min_duration
        };
        // Over a short run, the jitter allowance alone would admit a backlog that drains slowly.
        if !CONFIRMATION_THRESHOLDS.iter().any(is_long_enough) || (lag - run.first_lag).abs() > duration / 8 {
            return None;
        }
        let estimate = lag.min(run.first_lag);
        let first_device_time = self.correction.is_none().then_some(run.first_received_at - run.first_lag);
        if self.correction.is_none_or(|correction| (estimate - correction).abs() > MIN_ADJUSTMENT) {
            self.correction = Some(estimate);
        }
        self.run = Some(new_run);
        first_device_time
    }

    pub fn is_empty(&self) -> bool {
        self.correction.is_none() && self.run.is_none()
    }
}
