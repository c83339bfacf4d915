//! Records the bricklets of one brickd, and reconnects after each failed session.

use std::{
    collections::{HashMap, HashSet},
    panic::{AssertUnwindSafe, catch_unwind},
    rc::Rc,
    sync::Arc,
    thread::sleep,
    time::{Duration, Instant},
};

use backon::{BackoffBuilder, ExponentialBuilder};
use tidemill_core::DurationMs;
use tidemill_service::{CancellationToken, Gauge, ReadinessCheck, Telemetry};
use tinkerforge::{
    base58::Base58,
    ip_connection::{EnumerateResponse, EnumerationType},
};
use tracing::{info, warn};

use crate::{
    bricklets::{self, BrickletSpec},
    connection::{BrickdAddress, Connection, ConnectionError},
    edge_clock::EdgeClock,
    poller::{Arrival, BrickletPoller, POLL_INTERVAL, PollEvent},
    recorder::SharedRecorder,
    setting_keeper::{SettingKeeper, SettingValues},
    site_config::SiteConfig,
};

/// The interval at which the edge enumerates devices, and reads and reconfigures each bricklet.
pub const LIVENESS_CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// Without an enumeration response for this long, brickd or the connection is considered unresponsive.
const ENUMERATION_TIMEOUT: Duration = Duration::from_secs(12);

const MIN_RECONNECT_DELAY: Duration = Duration::from_millis(20);
const MAX_RECONNECT_DELAY: Duration = Duration::from_secs(2);

/// Bounds the memory that a brickd can consume by reporting arbitrary UIDs.
const MAX_DEVICES: usize = 2000;

#[derive(Debug, thiserror::Error)]
enum SessionError {
    #[error(transparent)]
    Connect(#[from] ConnectionError),
    #[error("brickd closed the connection")]
    Closed,
    #[error(
        "no device was enumerated within {ENUMERATION_TIMEOUT:?}; \
         brickd is unresponsive, has no devices attached, or requires a secret"
    )]
    EnumerationTimeout,
    #[error("a write to the connection failed, or brickd sent an invalid enumeration response")]
    LibraryPanic,
}

/// What the clients of all brickds share.
#[derive(Clone)]
pub(crate) struct RecordingContext {
    pub site_config: SiteConfig,
    pub recorder: SharedRecorder,
    pub clock: Arc<EdgeClock>,
    pub telemetry: Telemetry,
    pub bricklet_count: Gauge,
}

pub(crate) struct BrickdClient {
    address: BrickdAddress,
    connection_check: ReadinessCheck,
    context: RecordingContext,
    /// The bricklets that this client is recording, by UID.
    pollers: HashMap<String, BrickletPoller>,
    /// The UIDs that have an unanswered request on the shared connection. That breaks later requests to the same
    /// bricklet on that connection.
    needs_dedicated_connection: HashSet<String>,
    /// Every UID that has been enumerated, so that each device is logged only once.
    known_uids: HashSet<String>,
}

impl BrickdClient {
    pub fn new(
        address: BrickdAddress,
        connection_check: ReadinessCheck,
        context: RecordingContext,
    ) -> BrickdClient {
        BrickdClient {
            address,
            connection_check,
            context,
            pollers: HashMap::new(),
            needs_dedicated_connection: HashSet::new(),
            known_uids: HashSet::new(),
        }
    }

    /// Blocks the thread until `cancellation`.
    pub fn run(mut self, cancellation: &CancellationToken) {
        let backoff = ExponentialBuilder::new()
            .with_min_delay(MIN_RECONNECT_DELAY)
            .with_max_delay(MAX_RECONNECT_DELAY)
            .without_max_times();
        let mut reconnect_delays = backoff.build();
        while !cancellation.is_cancelled() {
            // `tinkerforge` panics in the calling thread if a write fails or an enumeration response is not UTF-8.
            let result = catch_unwind(AssertUnwindSafe(|| self.run_session(cancellation)))
                .unwrap_or(Err(SessionError::LibraryPanic));
            if self.pollers.values().any(|poller| poller.has_responded) {
                reconnect_delays = backoff.build();
            }
            for uid in Vec::from_iter(self.pollers.keys().cloned()) {
                self.remove_bricklet(&uid);
            }
            self.needs_dedicated_connection.clear();
            if let Err(error) = result {
                self.connection_check
                    .set_unhealthy(format_args!("cannot record from brickd at {}: {error}", self.address));
                sleep(reconnect_delays.next().unwrap_or_default());
            }
        }
    }

    /// Connects, and records until `cancellation` or an error.
    fn run_session(&mut self, cancellation: &CancellationToken) -> Result<(), SessionError> {
        let connection = Rc::new(Connection::open(&self.address)?);
        let enumerations = connection.get_enumerate_callback_receiver();
        let disconnects = connection.get_disconnect_callback_receiver();
        let mut next_check_at = Instant::now();
        let mut last_enumeration_at = Instant::now();
        while !cancellation.is_cancelled() {
            // Checked before polling, so that the callbacks that preceded the disconnect are still recorded.
            let is_closed = disconnects.try_recv().is_ok();
            self.poll_bricklets();
            if is_closed {
                return Err(SessionError::Closed);
            }
            let now = Instant::now();
            for device in enumerations.try_iter() {
                last_enumeration_at = now;
                self.connection_check.set_healthy();
                self.handle_enumeration(device, &connection)?;
            }
            if now - last_enumeration_at > ENUMERATION_TIMEOUT {
                return Err(SessionError::EnumerationTimeout);
            }
            if now >= next_check_at {
                next_check_at = now + LIVENESS_CHECK_INTERVAL;
                connection.enumerate();
                self.pollers.values_mut().for_each(BrickletPoller::send_requests);
            }
            sleep(POLL_INTERVAL);
        }
        Ok(())
    }

    /// Passes new values to the recorder, and removes the bricklets that failed.
    fn poll_bricklets(&mut self) {
        let RecordingContext { recorder, clock, .. } = &self.context;
        let mut failures = Vec::new();
        for (uid, poller) in &mut self.pollers {
            let result = poller.poll(|event| {
                let mut recorder = recorder.lock();
                let now = clock.provisional_time();
                match event {
                    PollEvent::Values { first_metric_index, raw_values, origin } => {
                        recorder.record_values(uid, now, first_metric_index, &raw_values, origin);
                    }
                    PollEvent::Settings(values) => recorder.remember_settings(uid, values),
                    PollEvent::MissedCallbacks { metric_indexes, duration } => {
                        recorder.record_missed_callbacks(
                            uid,
                            metric_indexes,
                            now - duration.as_millis() as DurationMs,
                        );
                    }
                }
            });
            if let Err(error) = result {
                failures.push((uid.clone(), error, poller.has_responded));
            }
        }
        for (uid, error, had_responded) in failures {
            self.remove_bricklet(&uid);
            let is_first_failure = self.needs_dedicated_connection.insert(uid.clone());
            if is_first_failure || had_responded {
                warn!("edge: bricklet {uid}: {error}; retrying");
            }
        }
    }

    fn remove_bricklet(&mut self, uid: &str) {
        // Dropping the poller can block while it closes a dedicated connection, so it is dropped last.
        if let Some(_poller) = self.pollers.remove(uid) {
            self.context.recorder.lock().unregister_device(uid);
            self.context.bricklet_count.dec();
        }
    }

    fn handle_enumeration(
        &mut self,
        device: EnumerateResponse,
        shared_connection: &Rc<Connection>,
    ) -> Result<(), ConnectionError> {
        let EnumerateResponse { uid, enumeration_type, device_identifier, .. } = device;
        // `Connected` also means that the bricklet lost power, and with it its configuration and its last values.
        if enumeration_type != EnumerationType::Available {
            if self.pollers.get(&uid).is_some_and(BrickletPoller::has_pending_request) {
                self.needs_dedicated_connection.insert(uid.clone());
            }
            self.remove_bricklet(&uid);
        }
        if enumeration_type == EnumerationType::Disconnected
            || self.pollers.contains_key(&uid)
            || uid.is_empty()
            || uid.base58_to_u32().is_err()
            || (self.known_uids.len() >= MAX_DEVICES && !self.known_uids.contains(&uid))
        {
            return Ok(());
        }
        let is_new_uid = self.known_uids.insert(uid.clone());
        let Some(bricklet) = bricklets::find_by_identifier(device_identifier) else {
            if is_new_uid && let Some(name) = bricklets::describe_unsupported_device(device_identifier) {
                info!("edge: {uid}, {name}, is not recorded");
            }
            return Ok(());
        };
        // One stack can be reachable through two brickds, for example over USB and over Ethernet.
        if self.context.recorder.lock().is_registered(&uid) {
            return Ok(());
        }
        let connection = if self.needs_dedicated_connection.contains(&uid) {
            Rc::new(Connection::open(&self.address)?)
        } else {
            shared_connection.clone()
        };
        let configured_values = self.select_configured_settings(&uid, bricklet);
        let remembered_values = self.context.recorder.lock().get_remembered_settings(&uid);
        let settings =
            SettingKeeper::new(&uid, bricklet.setting_groups, configured_values, remembered_values);
        let period_ms =
            self.context.site_config.get_callback_period_ms(&uid).unwrap_or(bricklet.default_period_ms);
        let arrival = match enumeration_type {
            EnumerationType::Connected => Arrival::PoweredOn,
            _ if is_new_uid => Arrival::New,
            _ => Arrival::Returned,
        };
        let poller = BrickletPoller::new(&uid, bricklet, Some(period_ms), settings, arrival, connection);
        if self.context.recorder.lock().register_device(&uid, bricklet) {
            if is_new_uid {
                info!("edge: recording {} {uid}", bricklet.name);
            }
            self.pollers.insert(uid, poller);
            self.context.bricklet_count.inc();
        }
        Ok(())
    }

    /// Returns the configured settings that the bricklet accepts, and sets a warning for any other.
    fn select_configured_settings(&self, uid: &str, bricklet: &BrickletSpec) -> SettingValues {
        let mut values = self.context.site_config.get_settings(uid);
        values.retain(|key, value| {
            let constraint = match bricklet.find_setting(key) {
                Some(setting) if setting.range.contains(value) => return true,
                Some(setting) => format!("accepts {} to {}", setting.range.start(), setting.range.end()),
                None => "has no such setting".to_owned(),
            };
            let message =
                format!("cannot set the {key} of {uid} to {value}: the {} {constraint}", bricklet.name);
            self.context.telemetry.set_warning("bricklet setting", &message);
            false
        });
        values
    }
}
