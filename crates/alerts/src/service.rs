//! The alerting loop. Each cycle evaluates the rules, stores the transitions, and then sends notifications.

use std::time::Duration;

use tidemill_core::{DurationMs, MINUTE, SECOND, Timestamp};
use tidemill_query::{MemoryBudget, QueryEngine};
use tidemill_runtime::Clock;
use tidemill_service::{ShutdownStage, Supervisor, Telemetry, address::BrokerUrl};
use tidemill_storage::{Leases, Storage, StorageError, StoreClock};
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use crate::{
    channels::{NetworkSender, NotificationSender},
    conditions::SourceBacklog,
    evaluator::RuleEvaluator,
    notifier::Notifier,
    series_clocks::SeriesClocks,
    settings::AlertSettings,
    store::AlertStore,
};

const LEASE_NAME: &str = "alerts";
const LEASE_DURATION: DurationMs = 30 * SECOND;
const LEASE_RELEASE_TIMEOUT: Duration = Duration::from_secs(1);
const MIN_CLOCK_STEP: DurationMs = 2 * SECOND;

const MIN_CYCLE_DELAY: Duration = Duration::from_secs(1);
const MAX_CYCLE_DELAY: Duration = Duration::from_secs(32);

/// The delay after a cycle, as a multiple of its evaluation time. Limits evaluation to 20% of the time.
const CYCLE_DELAY_FACTOR: u32 = 4;

/// How long the state of an ended alert is kept, so that the same excursion or event does not fire again.
const ENDED_STATE_RETENTION: DurationMs = 20 * MINUTE;

const CYCLE_WARNING_KEY: &str = "alerts";

/// Starts alerting under `supervisor`. `list_backlogs` returns the current backlog of each source.
pub fn start(
    settings: &AlertSettings,
    storage: &Storage,
    broker: BrokerUrl,
    budget: MemoryBudget,
    list_backlogs: impl Fn() -> Vec<SourceBacklog> + Send + Sync + 'static,
    telemetry: &Telemetry,
    supervisor: &mut Supervisor,
) {
    let sender = NetworkSender::new(settings, broker, telemetry.clock());
    let service = AlertService::new(settings, storage, sender, budget, telemetry);
    let leases = service.leases.clone();
    supervisor.spawn_infallible(ShutdownStage::Source, async move |shutdown| {
        if shutdown.run_until_cancelled(service.run(list_backlogs)).await.is_none() {
            // If this fails, the next process waits for the lease to expire.
            let _ = timeout(LEASE_RELEASE_TIMEOUT, leases.release_by_name(LEASE_NAME)).await;
        }
    });
}

pub(crate) struct AlertService<Sender> {
    evaluator: RuleEvaluator,
    notifier: Notifier<Sender>,
    engine: QueryEngine,
    store: AlertStore,
    leases: Leases,
    clock: Clock,
    store_clock: StoreClock,
    /// The result of [`Clock::read_boot_time`] in the latest cycle.
    boot_time: Timestamp,
    telemetry: Telemetry,
    has_rules_or_reports: bool,
    /// The evaluation time of the latest cycle. It excludes delivery, so that a slow channel does not
    /// lengthen the delay before the next cycle.
    evaluation_time: Duration,
}

impl<Sender: NotificationSender> AlertService<Sender> {
    pub fn new(
        settings: &AlertSettings,
        storage: &Storage,
        sender: Sender,
        budget: MemoryBudget,
        telemetry: &Telemetry,
    ) -> AlertService<Sender> {
        let engine = QueryEngine::new(storage.reader(), telemetry.clock()).with_priority_budget(budget);
        AlertService {
            evaluator: RuleEvaluator::new(settings.rules.clone(), engine.clone(), telemetry),
            notifier: Notifier::new(sender, settings, telemetry),
            engine,
            store: AlertStore::new(storage.alert_state()),
            leases: storage.leases().with_single_owner(),
            store_clock: storage.clock(),
            boot_time: telemetry.clock().read_boot_time(),
            clock: telemetry.clock(),
            telemetry: telemetry.clone(),
            has_rules_or_reports: !settings.rules.is_empty() || !settings.report_schedules.is_empty(),
            evaluation_time: Duration::ZERO,
        }
    }

    /// Runs cycles until there are no rules, no reports and no stored alert states.
    async fn run(mut self, list_backlogs: impl Fn() -> Vec<SourceBacklog> + Send + Sync) {
        loop {
            let result = match self.is_idle().await {
                Ok(true) => return self.telemetry.clear_warning(CYCLE_WARNING_KEY),
                Ok(false) => self.run_cycle(&list_backlogs).await,
                Err(error) => Err(error),
            };
            match result {
                Ok(()) => self.telemetry.clear_warning(CYCLE_WARNING_KEY),
                Err(error) => {
                    let warning = format!("cannot evaluate alert rules: {error}");
                    self.telemetry.set_warning(CYCLE_WARNING_KEY, &warning);
                    // Sources accumulate backlogs while the store is down, and need time to deliver them.
                    self.evaluator.restart_grace_period();
                }
            }
            sleep((self.evaluation_time * CYCLE_DELAY_FACTOR).clamp(MIN_CYCLE_DELAY, MAX_CYCLE_DELAY)).await;
        }
    }

    async fn is_idle(&self) -> Result<bool, StorageError> {
        Ok(!self.has_rules_or_reports && self.store.load_states().await?.is_empty())
    }

    /// Runs one cycle, unless another process holds the lease. The cycle ends early if it loses the lease.
    pub async fn run_cycle(
        &mut self,
        list_backlogs: &(impl Fn() -> Vec<SourceBacklog> + Sync),
    ) -> Result<(), StorageError> {
        let Some(lease) = self.leases.try_acquire(LEASE_NAME, LEASE_DURATION).await? else { return Ok(()) };
        let leases = self.leases.clone();
        let Some(result) = leases.run_while_held(&lease, self.evaluate_and_notify(list_backlogs)).await
        else {
            warn!(
                "api: the alerts lease was lost during a cycle; its next holder sends the pending notifications"
            );
            return Ok(());
        };
        result.and(leases.release(lease).await.map(drop))
    }

    async fn evaluate_and_notify(
        &mut self,
        list_backlogs: &(impl Fn() -> Vec<SourceBacklog> + Sync),
    ) -> Result<(), StorageError> {
        let stored_states = self.store.load_states().await?;
        let mut states = stored_states.clone();
        let skews = self.store_clock.list_source_skews().await?;
        let reading = self.store_clock.read().await?;
        let now = reading.wall_time;
        let previous_boot_time = std::mem::replace(&mut self.boot_time, self.clock.read_boot_time());
        let step = self.boot_time - previous_boot_time;
        if step.abs() >= MIN_CLOCK_STEP {
            self.evaluator.handle_clock_step();
            // An ended alert keeps its distance from the present, so that its excursion does not fire again.
            let end_times = states.values_mut().filter_map(|state| state.instance.ended_at.as_mut());
            end_times
                .filter(|end| (now - step - **end).abs() < ENDED_STATE_RETENTION)
                .for_each(|end| *end += step);
        }
        // An alert that ended while the clock was ahead must not block new ones until that time comes.
        for instance in states.values_mut().map(|state| &mut state.instance) {
            if instance.ended_at.is_some_and(|end| end > now + MIN_CLOCK_STEP) {
                instance.ended_at = Some(now);
                instance.started_at = instance.started_at.min(now);
            }
        }

        let started_at = Instant::now();
        let clocks = SeriesClocks::new(reading, skews);
        let ended_alerts = self.evaluator.evaluate_rules(&mut states, &list_backlogs(), &clocks, now).await?;
        self.store.append_history(&ended_alerts, reading.retention_time()).await?;
        self.evaluation_time = started_at.elapsed();

        // Notifications are stored before they are sent, so a crash can repeat one but cannot lose one.
        self.store.save_states(&stored_states, &states).await?;
        let stored_states = states.clone();
        self.notifier.send_pending_notifications(&mut states, reading.retention_time()).await;
        states.retain(|_, state| {
            !state.pending_notifications.is_empty()
                || state.instance.ended_at.is_none_or(|end| end > now - ENDED_STATE_RETENTION)
        });
        self.store.save_states(&stored_states, &states).await?;

        self.notifier.send_due_reports(&self.engine, &self.store, reading).await;
        Ok(())
    }
}
