//! Polls all channels of one bricklet, and discards the values that are not valid measurements.

use std::{
    mem::replace,
    ops::{Range, RangeInclusive},
    rc::Rc,
    time::{Duration, Instant},
};

use crate::{
    bricklets::{BrickletChannels, BrickletSpec},
    channel::{Channel, ChannelError, PollResult, ReadingOrigin},
    connection::Connection,
    setting_keeper::{SettingKeeper, SettingValues},
    warm_up::WarmUp,
};

/// Callbacks carry no timestamp, and their queues cannot be awaited together, so they are polled. This interval
/// is therefore the precision of the edge's timestamps.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(5);

pub(crate) enum PollEvent {
    /// Values of consecutive metrics. `None` means that the sensor has no valid measurement.
    Values { first_metric_index: usize, raw_values: Vec<Option<i64>>, origin: ReadingOrigin },
    /// Changes of these metrics may have been missed during the last `duration`.
    MissedCallbacks { metric_indexes: Range<usize>, duration: Duration },
    /// The bricklet's settings that differ from their defaults, after a change.
    Settings(SettingValues),
}

/// What is known about a bricklet when it is enumerated.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Arrival {
    /// This process has not seen the bricklet before.
    New,
    /// The bricklet was recorded before, and may have lost power since.
    Returned,
    /// The bricklet announced that it has just been powered on.
    PoweredOn,
}

pub(crate) struct BrickletPoller {
    bricklet: &'static BrickletSpec,
    channels: BrickletChannels,
    /// `None` leaves the bricklet's configuration unchanged.
    callback_period_ms: Option<u32>,
    settings: SettingKeeper,
    arrival: Arrival,
    warm_up: WarmUp,
    /// Whether the previous poll found the warm-up active, and the bricklet without a measurement.
    was_warming_up: bool,
    was_unmeasured: bool,
    /// True once every channel has received a response.
    pub has_responded: bool,
    /// Also keeps a dedicated connection open for the lifetime of the poller.
    connection: Rc<Connection>,
}

impl BrickletPoller {
    /// Opens the bricklet's channels and sends their first requests.
    pub fn new(
        uid: &str,
        bricklet: &'static BrickletSpec,
        callback_period_ms: Option<u32>,
        settings: SettingKeeper,
        arrival: Arrival,
        connection: Rc<Connection>,
    ) -> BrickletPoller {
        let channels = (bricklet.open_channels)(uid, &connection);
        let mut poller = BrickletPoller {
            bricklet,
            warm_up: WarmUp::new(bricklet, channels.measurements.len(), Instant::now()),
            channels,
            callback_period_ms,
            settings,
            arrival,
            was_warming_up: false,
            was_unmeasured: false,
            has_responded: false,
            connection,
        };
        // Without a configurable callback, nothing shows whether the bricklet lost power while it was away.
        if arrival == Arrival::PoweredOn || !poller.channels.measurements[0].is_configurable() {
            poller.handle_power_up(Instant::now());
        }
        if arrival == Arrival::PoweredOn {
            poller.warm_up.start_announced(Instant::now());
        }
        poller.send_requests();
        poller
    }

    fn handle_power_up(&mut self, now: Instant) {
        self.settings.start_restore();
        if self.arrival == Arrival::New && !self.has_responded {
            self.warm_up.start_undated(now);
        } else {
            self.warm_up.start(now);
        }
    }

    /// Checks the settings, configures each callback and requests each value. Call it periodically, because a
    /// bricklet loses its configuration without power, and any other client of brickd can overwrite it.
    pub fn send_requests(&mut self) {
        // A bricklet responds in order, so its settings are known by the time that its values arrive.
        self.settings.send_requests(&self.connection);
        for channel in self.channels.valid_range.iter_mut().chain(&mut self.channels.measurements) {
            channel.send_request(self.callback_period_ms);
        }
    }

    pub fn has_pending_request(&self) -> bool {
        self.settings.has_pending_request() || self.has_pending_channel()
    }

    fn has_pending_channel(&self) -> bool {
        self.channels.valid_range.iter().chain(&self.channels.measurements).any(Channel::has_pending_request)
    }

    /// Returns true if the latest values show that the bricklet has not measured yet.
    fn is_unmeasured(&self) -> bool {
        let Some((metric_index, raw_value)) = self.bricklet.unmeasured_value else { return false };
        let channel_values =
            self.channels.measurements.iter().map_while(|channel| channel.latest_values.as_ref());
        channel_values.flatten().nth(metric_index) == Some(&raw_value)
    }

    /// The raw values that are valid measurements, or `None` until the bricklet has reported that range.
    fn valid_range(&self) -> Option<RangeInclusive<i64>> {
        let Some(channel) = &self.channels.valid_range else { return Some(i64::MIN..=i64::MAX) };
        channel.latest_values.as_ref().map(|bounds| bounds[0]..=bounds[1])
    }

    /// Calls `handle_event` for everything that arrived since the previous call. After an error, the poller must
    /// be discarded.
    pub fn poll(&mut self, mut handle_event: impl FnMut(PollEvent)) -> Result<(), ChannelError> {
        let previous_range = self.valid_range();
        if let Some(channel) = &mut self.channels.valid_range {
            channel.poll()?;
        }
        let valid_range = self.valid_range();
        let has_range_changed = valid_range != previous_range;
        let now = Instant::now();
        // An empty range means that the sensor was disabled or disconnected.
        if has_range_changed && previous_range.as_ref().is_some_and(RangeInclusive::is_empty) {
            self.warm_up.restart_sensor(now);
        }
        let results = self.poll_measurements()?;
        if results.first().is_some_and(|result| result.was_callback_disabled) {
            self.handle_power_up(now);
        }
        // Only the callback's state tells a power-up from a user who has set a default.
        if !self.channels.measurements[0].is_checking_configuration() {
            let changes = self.settings.poll(&self.connection);
            if changes.has_written_setting {
                self.warm_up.start_settling(now);
                self.channels.valid_range.iter_mut().for_each(|channel| channel.send_request(None));
            }
            if changes.has_remembered_value {
                handle_event(PollEvent::Settings(self.settings.remembered_values.clone()));
            }
        }
        // The channels are not synchronized, so the poll that finds the first measurement can have older values.
        let is_unmeasured = self.is_unmeasured();
        let was_unmeasured = replace(&mut self.was_unmeasured, is_unmeasured);
        let valid_range = valid_range.filter(|_| !is_unmeasured && !was_unmeasured);

        let mut first_metric_index = 0;
        for (channel_index, result) in results.into_iter().enumerate() {
            let channel = &mut self.channels.measurements[channel_index];
            let Some(metric_count) = channel.latest_values.as_ref().map(Vec::len) else { return Ok(()) };
            if let Some(since) = result.missed_callbacks_since {
                let metric_indexes = first_metric_index..first_metric_index + metric_count;
                handle_event(PollEvent::MissedCallbacks { metric_indexes, duration: since.elapsed() });
            }
            if has_range_changed {
                // The previous values were validated against the old range, so start a gap and read them again.
                let raw_values = vec![None; metric_count];
                handle_event(PollEvent::Values {
                    first_metric_index,
                    raw_values,
                    origin: ReadingOrigin::Getter,
                });
                channel.send_request(None);
            }
            for (raw_values, origin) in result.readings {
                let is_measurement = self.warm_up.is_measurement(channel_index, &raw_values, now);
                let is_valid = |value: &i64| {
                    is_measurement && valid_range.as_ref().is_some_and(|range| range.contains(value))
                };
                let raw_values = raw_values.into_iter().map(|value| Some(value).filter(is_valid)).collect();
                handle_event(PollEvent::Values { first_metric_index, raw_values, origin });
            }
            first_metric_index += metric_count;
        }
        self.has_responded = self.has_responded || !self.has_pending_channel();

        // A value that was discarded causes no further callback while it is constant.
        let is_warming_up = self.warm_up.is_active(now);
        let has_warm_up_ended = replace(&mut self.was_warming_up, is_warming_up) && !is_warming_up;
        if has_warm_up_ended || (was_unmeasured && !is_unmeasured) {
            self.channels.measurements.iter_mut().for_each(|channel| channel.send_request(None));
        }
        Ok(())
    }

    /// Polls the channels up to the first that has no values yet. The metric indexes of later ones are unknown.
    fn poll_measurements(&mut self) -> Result<Vec<PollResult>, ChannelError> {
        let mut results = Vec::with_capacity(self.channels.measurements.len());
        for channel in &mut self.channels.measurements {
            results.push(channel.poll()?);
            if channel.latest_values.is_none() {
                break;
            }
        }
        Ok(results)
    }
}
