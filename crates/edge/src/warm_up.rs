//! Decides which values of a bricklet precede its first measurement. Until then, a bricklet answers with the
//! initial content of its memory, and nothing in the protocol marks such a value.

use std::time::{Duration, Instant};

use crate::bricklets::{BrickletSpec, MetricKind};

/// How long all values are invalid after a bricklet has announced its power-up.
const START_UP_DURATION: Duration = Duration::from_secs(1);

/// How long zeros count as unmeasured after a power-up, and after one that may have been long ago.
const ZERO_TIMEOUT: Duration = Duration::from_secs(5);
const UNDATED_ZERO_TIMEOUT: Duration = Duration::from_secs(1);

/// How long values are invalid after a setting was written. It exceeds the default moving averages.
const SETTLING_DURATION: Duration = Duration::from_secs(2);

pub(crate) struct WarmUp {
    bricklet: &'static BrickletSpec,
    /// All values are invalid before this time.
    ends_at: Instant,
    /// Before this time, a channel's zeros are invalid until it has returned another value.
    zeros_end_at: Instant,
    has_nonzero_value: Vec<bool>,
}

impl WarmUp {
    pub fn new(bricklet: &'static BrickletSpec, channel_count: usize, now: Instant) -> WarmUp {
        WarmUp { bricklet, ends_at: now, zeros_end_at: now, has_nonzero_value: vec![false; channel_count] }
    }

    /// A binary input has its state at once.
    fn is_needed(&self) -> bool {
        matches!(self.bricklet.metrics[0].kind, MetricKind::Stream { .. })
    }

    /// Call it when the bricklet has announced that it was just powered on.
    pub fn start_announced(&mut self, now: Instant) {
        self.ends_at = self.ends_at.max(now + START_UP_DURATION);
        self.start(now);
    }

    /// Call it when the bricklet has been powered on since it last responded.
    pub fn start(&mut self, now: Instant) {
        self.restart_sensor(now);
        self.distrust_zeros(now + ZERO_TIMEOUT);
    }

    /// Call it when the sensor of a running bricklet has been enabled or connected.
    pub fn restart_sensor(&mut self, now: Instant) {
        self.ends_at = self.ends_at.max(now + self.bricklet.warm_up_duration);
    }

    /// Call it for a bricklet that no client has configured since it was powered on, at an unknown time.
    pub fn start_undated(&mut self, now: Instant) {
        self.distrust_zeros(now + UNDATED_ZERO_TIMEOUT);
    }

    /// Call it when a setting has been written.
    pub fn start_settling(&mut self, now: Instant) {
        self.ends_at = self.ends_at.max(now + SETTLING_DURATION);
    }

    fn distrust_zeros(&mut self, until: Instant) {
        self.zeros_end_at = self.zeros_end_at.max(until);
        self.has_nonzero_value.fill(false);
    }

    /// Returns true while [`WarmUp::is_measurement`] may reject values.
    pub fn is_active(&self, now: Instant) -> bool {
        let distrusts_zeros = now < self.zeros_end_at && self.has_nonzero_value.contains(&false);
        self.is_needed() && (now < self.ends_at || distrusts_zeros)
    }

    /// Consumes the next `raw_values` of a channel, and returns whether they can be a measurement.
    pub fn is_measurement(&mut self, channel_index: usize, raw_values: &[i64], now: Instant) -> bool {
        let has_nonzero_value = &mut self.has_nonzero_value[channel_index];
        *has_nonzero_value |= raw_values.iter().any(|value| *value != 0);
        let is_unmeasured_zero = !*has_nonzero_value && now < self.zeros_end_at;
        !self.is_needed() || (now >= self.ends_at && !is_unmeasured_zero)
    }
}

#[cfg(test)]
mod tests {
    use tinkerforge::temperature_v2_bricklet::TemperatureV2Bricklet;

    use super::*;
    use crate::bricklets::find_by_identifier;

    fn start_warm_up(now: Instant) -> WarmUp {
        let mut warm_up =
            WarmUp::new(find_by_identifier(TemperatureV2Bricklet::DEVICE_IDENTIFIER).unwrap(), 1, now);
        warm_up.start_announced(now);
        warm_up
    }

    #[test]
    fn zero_is_a_measurement_only_after_another_value_or_a_timeout() {
        let now = Instant::now();
        let later = now + Duration::from_secs(2);
        let mut warm_up = start_warm_up(now);
        let results = [0, 2150, 0].map(|value| warm_up.is_measurement(0, &[value], later));
        assert_eq!(results, [false, true, true]);
        assert!(start_warm_up(now).is_measurement(0, &[0], now + ZERO_TIMEOUT));
        assert!(!start_warm_up(now).is_measurement(0, &[2150], now));
    }
}
