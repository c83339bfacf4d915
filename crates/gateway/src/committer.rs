//! Commits each batch of messages to the outbox, in one transaction with the gateway state that it changes.

mod outage;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use serde::de::DeserializeOwned;
use tidemill_bus::{Outbox, OutboxPublisher, Priority, Readings};
use tidemill_core::Timestamp;
use tidemill_runtime::{Clock, lock_mutex, run_blocking};
use tidemill_service::{
    Counter, ReadinessCheck, ShutdownStage, Supervisor, Telemetry, address::BrokerUrl, host_clock,
    users::UserRegistry,
};
use tidemill_wire::Source;
use tokio::time::{Instant, sleep};
use tracing::warn;

use self::outage::{Activity, HEARTBEAT_INTERVAL};
use crate::{
    deletions::track_deletions,
    login_recorders::LoginRecorders,
    mapper::MessageMapper,
    processor::{InboundMessage, MAX_KEPT_MESSAGE_BYTES_ON_OTHER_BROKERS, MessageProcessor},
    recorder::Recorder,
    restore::restore_recorders,
    server_clock::MAX_CLOCK_LEAD,
    settings::Settings,
    state_keys::{self, StateUpdate},
};

const RETRY_DELAY: Duration = Duration::from_millis(500);

pub(crate) struct Committer {
    pub mapper: MessageMapper,
    pub telemetry: Telemetry,
    clock: Clock,
    outbox: Arc<Outbox>,
    recorder: Arc<Mutex<LoginRecorders>>,
    processor: MessageProcessor,
    /// The outbox's state entries at startup, except the heartbeat and those of devices and discovery
    /// messages.
    initial_state: BTreeMap<String, Vec<u8>>,
    /// The last time at which the gateway is known to have been receiving.
    last_heartbeat: Option<Timestamp>,
    last_activity: Option<Activity>,
    /// Readings that were taken from the recorder and are not committed yet, oldest first.
    uncommitted: Vec<Arc<Readings>>,
    disk_check: ReadinessCheck,
    accepted_readings: Counter,
}

impl Committer {
    /// Opens the outbox, restores the gateway's state from it, and starts publishing its batches to `broker`.
    ///
    /// `users` are those of the host broker, or `None` if `broker` is a third-party one.
    pub fn open(
        settings: &Settings,
        users: Option<UserRegistry>,
        broker: BrokerUrl,
        supervisor: &mut Supervisor,
    ) -> anyhow::Result<Committer> {
        let outbox = Arc::new(Outbox::open(&settings.outbox_path)?);
        let telemetry = supervisor.telemetry("gateway");
        let clock = telemetry.clock();
        let mapper = MessageMapper::new(settings);
        let mut processor = MessageProcessor::new(&mapper, &telemetry);
        if users.is_none() {
            processor.max_kept_message_bytes = MAX_KEPT_MESSAGE_BYTES_ON_OTHER_BROKERS;
        }
        if let Err(error) = settings.save_for_retry() {
            warn!("gateway: `tidemill rejects retry` will need --config: {error:#}");
        }

        let mut state = BTreeMap::from_iter(outbox.read_source_state()?);
        let recorder = Arc::new(Mutex::new(restore_recorders(
            &state,
            settings.series_limits,
            users,
            &mapper,
            &telemetry,
        )));
        state.retain(|key, _| {
            !key.starts_with(state_keys::DEVICE_PREFIX) && !key.starts_with(state_keys::DISCOVERY_PREFIX)
        });

        let source_name = broker.source_name().unwrap_or_else(|| outbox.default_source_name("gateway"));
        let source = Source::new("gateway", &source_name)?;
        let deletion_tracker =
            track_deletions(recorder.clone(), source.clone(), broker.clone(), clock.clone());
        supervisor.spawn_infallible(ShutdownStage::Source, async move |shutdown| {
            shutdown.run_until_cancelled(deletion_tracker).await;
        });
        let publisher = OutboxPublisher::new(outbox.clone(), source, broker, &telemetry);
        supervisor.spawn_infallible(ShutdownStage::Delivery, |shutdown| publisher.run(shutdown));
        let disk_check = telemetry.register_readiness_check("disk");
        disk_check.set_healthy();
        Ok(Committer {
            last_heartbeat: state
                .remove(state_keys::HEARTBEAT)
                .and_then(|json| serde_json::from_slice(&json).ok()),
            last_activity: state
                .remove(state_keys::ACTIVITY)
                .and_then(|json| serde_json::from_slice(&json).ok()),
            processor,
            accepted_readings: telemetry
                .register_counter("accepted_readings", "Readings committed to the outbox"),
            recorder,
            uncommitted: Vec::new(),
            initial_state: state,
            mapper,
            telemetry,
            clock,
            outbox,
            disk_check,
        })
    }

    /// Decodes the JSON that `key` had at startup. Returns the default if the key is missing or does not
    /// decode.
    pub fn decode_initial_state<T: DeserializeOwned + Default>(&self, key: &str) -> T {
        self.initial_state.get(key).and_then(|json| serde_json::from_slice(json).ok()).unwrap_or_default()
    }

    /// Returns when a commit is due even without messages, for the heartbeat or an off delay.
    pub fn compute_commit_deadline(&self) -> Instant {
        let off_deadline = lock_mutex(&self.recorder).iter().filter_map(Recorder::next_off_deadline).min();
        let off_delay =
            off_deadline.map(|deadline| Duration::from_millis((deadline - self.clock.now()).max(0) as u64));
        Instant::now() + off_delay.map_or(HEARTBEAT_INTERVAL, |delay| delay.min(HEARTBEAT_INTERVAL))
    }

    /// Records the time from the last heartbeat until now as a gap, unless it is short.
    pub async fn start_recording(&mut self) {
        // A heartbeat from before the clock jumped back must not put the gap into the future.
        let now = self.clock.now();
        self.last_heartbeat =
            self.last_heartbeat.map(|time| if time > now + MAX_CLOCK_LEAD { now - 1 } else { time });
        let last_heartbeat = self.last_heartbeat;
        let resumed_at = self.clock.now().max(last_heartbeat.unwrap_or(Timestamp::UNIX_EPOCH) + 1);
        let gap_start = last_heartbeat.filter(|time| outage::is_gap(self.last_activity, resumed_at - *time));
        self.update_recorder(|recorder| match gap_start {
            Some(time) => {
                recorder.start_downtime(time);
                recorder.end_downtime(resumed_at);
            }
            None => recorder.expire_off_delays(resumed_at, false),
        });
        self.commit_activity(Activity::Recording).await;
    }

    /// Commits a final heartbeat. Only the next start knows whether the outage is long enough to be a gap.
    pub async fn stop_recording(&mut self) {
        self.commit_activity(Activity::Stopped).await;
    }

    async fn commit_activity(&mut self, activity: Activity) {
        self.last_activity = Some(activity);
        let state_update = (state_keys::ACTIVITY.to_owned(), serde_json::to_vec(&activity).ok());
        self.commit_messages(Vec::new(), vec![state_update]).await;
    }

    /// Commits the readings of `messages`, `state_updates` and a heartbeat. A failed commit is retried
    /// without limit, which applies backpressure to the devices.
    pub async fn commit_messages(&mut self, messages: Vec<InboundMessage>, state_updates: Vec<StateUpdate>) {
        if !messages.is_empty() && host_clock::is_sync_pending() {
            self.telemetry.set_warning(
                "time server",
                "no time server has set the clock, so messages without a timestamp may get a wrong time",
            );
        }
        let processor = self.processor.clone();
        let recorder = self.recorder.clone();
        let mut readings =
            run_blocking(move || processor.process_messages(&messages, &mut lock_mutex(&recorder))).await;
        let heartbeat = self.clock.now();
        self.last_heartbeat = Some(heartbeat);
        readings.state_updates.extend(state_updates);
        readings
            .state_updates
            .push((state_keys::HEARTBEAT.to_owned(), Some(heartbeat.to_string().into_bytes())));
        let running_time = lock_mutex(&self.recorder).get_running_time();
        readings
            .state_updates
            .push((state_keys::RUNNING_TIME.to_owned(), Some(running_time.to_string().into_bytes())));
        self.uncommitted.push(Arc::new(readings));
        self.flush_uncommitted().await;
    }

    /// Calls `update` on each recorder, and queues the records that it produces for the next flush.
    fn update_recorder(&mut self, update: impl FnMut(&mut Recorder)) {
        let mut recorders = lock_mutex(&self.recorder);
        recorders.iter_mut().for_each(update);
        self.uncommitted.push(Arc::new(recorders.take_readings()));
    }

    async fn flush_uncommitted(&mut self) {
        while let Some(readings) = self.uncommitted.first().cloned() {
            let reading_count = readings.reading_count();
            let outbox = self.outbox.clone();
            let clock = self.clock.clone();
            let result = run_blocking(move || outbox.commit(&readings, clock.now(), Priority::Live)).await;
            if self.disk_check.record_result(result).is_some() {
                self.accepted_readings.inc_by(reading_count as u64);
                self.uncommitted.remove(0);
            } else {
                sleep(RETRY_DELAY).await;
            }
        }
    }
}
