//! An alert service whose cycles run at chosen simulated times.

use std::{
    mem::take,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::anyhow;
use tempfile::TempDir;
use tidemill_core::{PackedColumns, Point, Record, SECOND, SeriesNameRef, Timestamp, VALID_TIME_RANGE};
use tidemill_query::MemoryBudget;
use tidemill_runtime::{Clock, lock_mutex};
use tidemill_service::{Telemetry, config::ConfigFile};
use tidemill_storage::{SourceBatch, Storage};

use crate::{
    alert::AlertInstance,
    channels::NotificationSender,
    conditions::SourceBacklog,
    config::Sections,
    notification::{Channel, Notification, SendError, SendOutcome},
    service::AlertService,
    settings::AlertSettings,
    store::AlertStore,
};

/// 2026-03-10T10:00:00Z
const START_TIME: Timestamp = Timestamp::from_millis(1_773_136_800_000);
const HOLD_TIMEOUT_MS: u32 = 60_000;

/// Recovers at or below 7.
pub const THRESHOLD_RULE: &str =
    "[[alert]]\nname = 'warm'\nmatch = 'lab'\nabove = 8\nfor = '10s'\nhysteresis = 1\n";

/// Converts seconds since the start of the test to a timestamp.
pub fn to_timestamp(seconds: i64) -> Timestamp {
    START_TIME + seconds * SECOND
}

pub fn parse_settings(config: &str) -> anyhow::Result<AlertSettings> {
    toml::from_str::<Sections>(config)?.into_settings(&ConfigFile::default())
}

#[derive(Clone, Copy, Default)]
pub enum SenderMode {
    #[default]
    Deliver,
    Fail,
    RejectFirst,
    /// Delivers after this long.
    Delay(Duration),
}

#[derive(Default)]
struct SenderState {
    mode: SenderMode,
    attempt_count: usize,
    delivered: Vec<Notification>,
}

#[derive(Clone, Default)]
pub struct RecordingSender(Arc<Mutex<SenderState>>);

impl RecordingSender {
    pub fn set_mode(&self, mode: SenderMode) {
        lock_mutex(&self.0).mode = mode;
    }

    pub fn attempt_count(&self) -> usize {
        lock_mutex(&self.0).attempt_count
    }
}

impl NotificationSender for RecordingSender {
    async fn send_notifications(&self, _: Channel, notifications: Vec<Notification>) -> SendOutcome {
        let mode = lock_mutex(&self.0).mode;
        if let SenderMode::Delay(delay) = mode {
            tokio::time::sleep(delay).await;
        }
        let mut state = lock_mutex(&self.0);
        state.attempt_count += 1;
        match state.mode {
            SenderMode::Deliver | SenderMode::Delay(_) => {
                let outcome = SendOutcome::from_batch_result(notifications.len(), Ok(()));
                state.delivered.extend(notifications);
                outcome
            }
            SenderMode::Fail => {
                SendOutcome::from_batch_result(notifications.len(), Err(anyhow!("connection refused")))
            }
            SenderMode::RejectFirst => {
                SendOutcome { completed_count: 1, result: Err(SendError::Rejected { status: 400 }) }
            }
        }
    }
}

pub struct Fixture {
    pub storage: Storage,
    pub sender: RecordingSender,
    pub backlogs: Vec<SourceBacklog>,
    pub telemetry: Telemetry,
    service: AlertService<RecordingSender>,
    pub clock: Clock,
    _directory: TempDir,
}

impl Fixture {
    pub fn new(config: &str) -> Fixture {
        let directory = TempDir::new().unwrap();
        let clock = Clock::simulated(START_TIME);
        let storage = Storage::open_sqlite(directory.path(), clock.clone()).unwrap();
        let sender = RecordingSender::default();
        let telemetry = Telemetry::new(clock.clone()).for_service("api");
        let service = AlertService::new(
            &parse_settings(config).unwrap(),
            &storage,
            sender.clone(),
            MemoryBudget::new(0),
            &telemetry,
        );
        Fixture { storage, sender, backlogs: Vec::new(), telemetry, service, clock, _directory: directory }
    }

    /// Replaces the service with a new one, which shares only the store with it.
    pub fn restart(&mut self, config: &str) {
        let settings = parse_settings(config).unwrap();
        self.telemetry = Telemetry::new(self.clock.clone()).for_service("api");
        self.service = AlertService::new(
            &settings,
            &self.storage,
            self.sender.clone(),
            MemoryBudget::new(0),
            &self.telemetry,
        );
    }

    /// Returns the service of a second process, with the same store and sender.
    pub fn create_other_service(&self, config: &str) -> AlertService<RecordingSender> {
        let telemetry = Telemetry::new(self.clock.clone()).for_service("api");
        AlertService::new(
            &parse_settings(config).unwrap(),
            &self.storage,
            self.sender.clone(),
            MemoryBudget::new(0),
            &telemetry,
        )
    }

    pub async fn append_records<R: Record>(&self, series: &str, unit: &str, records: &[R]) {
        let mut columns = PackedColumns::with_batch_capacity(0);
        columns.push(SeriesNameRef::new(series).unwrap(), unit, None, records);
        let batch = SourceBatch { source: "lab/edge", accepted_at: self.clock.now(), columns: &columns };
        assert_eq!(self.storage.appender().append(&[batch]).await.unwrap().record_count, records.len());
    }

    /// Appends `(seconds, value)` pairs. Each value is held for a minute.
    pub async fn append_temperatures(&self, samples: &[(i64, f64)]) {
        let to_point =
            |&(seconds, value): &(i64, f64)| Point::sample(to_timestamp(seconds), value, HOLD_TIMEOUT_MS);
        let points: Vec<_> = samples.iter().filter_map(to_point).collect();
        self.append_records("lab/fridge/temperature", "°C", &points).await;
    }

    /// Advances the time to `seconds`, runs one cycle, and returns the text of each delivered notification.
    pub async fn run_cycle_at(&mut self, seconds: i64) -> Vec<String> {
        let delay = u64::try_from(to_timestamp(seconds) - self.clock.now()).unwrap();
        tokio::time::advance(Duration::from_millis(delay)).await;
        self.run_cycle().await
    }

    /// Runs one cycle now, and returns the text of each delivered notification.
    pub async fn run_cycle(&mut self) -> Vec<String> {
        self.service.run_cycle(&|| self.backlogs.clone()).await.unwrap();
        take(&mut lock_mutex(&self.sender.0).delivered)
            .into_iter()
            .map(|notification| notification.text)
            .collect()
    }

    pub async fn list_alerts(&self) -> Vec<AlertInstance> {
        AlertStore::new(self.storage.alert_state()).list_alerts(VALID_TIME_RANGE).await.unwrap()
    }

    pub fn list_warnings(&self) -> Vec<String> {
        self.telemetry.build_status_report().warnings
    }
}
