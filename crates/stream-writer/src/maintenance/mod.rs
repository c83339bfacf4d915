//! Stores the configured policy, and periodically enforces it: purges tombstones, schedules view backfills,
//! and applies retention. A lease lets only one stream-writer run a maintenance cycle at a time.

#[cfg(test)]
mod tests;
mod view_retention;

use std::{slice, sync::Arc, time::Duration};

use bytesize::ByteSize;
use tidemill_admin::{Actor, Admin, AdminError, ApplyRetention, PolicyFile};
use tidemill_core::{DurationMs, MINUTE, SECOND, SeriesPattern, Timestamp};
use tidemill_policy::Policy;
use tidemill_query::QueryEngine;
use tidemill_service::{ReadinessCheck, Telemetry};
use tidemill_storage::{
    Catalog, Leases, MAINTENANCE_LEASE, Mutator, SeriesMetadata, Storage, StoreClock, ViewStore,
};
use tidemill_views::{ViewSizeEstimate, estimate_view_sizes};
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use self::view_retention::invalidate_expired_documents;

const POLL_INTERVAL: Duration = Duration::from_secs(2);
const LEASE_DURATION: DurationMs = MINUTE;
const MIN_CLOCK_STEP: DurationMs = 2 * SECOND;
const POLICY_WARNING_KEY: &str = "policy";
const SERIES_BATCH_SIZE: usize = 1000;

/// The interval between cycles grows with the number of series, as their cost does.
const CYCLE_INTERVAL_PER_SERIES: Duration = Duration::from_millis(30);
const MIN_CYCLE_INTERVAL: Duration = Duration::from_secs(30);
const MAX_CYCLE_INTERVAL: Duration = Duration::from_hours(1);

struct CompletedCycle {
    /// A mutation or a new policy changes the generation, which makes the next cycle due immediately.
    catalog_generation: i64,
    /// Changes with a step of the clock, after which tombstones may lie in the future.
    boot_time: Timestamp,
    next_due_at: Instant,
}

pub(crate) struct MaintenanceTask {
    admin: Admin,
    engine: QueryEngine,
    catalog: Catalog,
    mutator: Mutator,
    views: ViewStore,
    leases: Leases,
    /// The policy of this writer's configuration file, if it has one.
    policy_file: Option<PolicyFile>,
    logged_policy: Option<Arc<Policy>>,
    store_clock: StoreClock,
    telemetry: Telemetry,
    last_cycle: Option<CompletedCycle>,
    maintenance_check: ReadinessCheck,
}

impl MaintenanceTask {
    pub fn new(storage: &Storage, policy_file: Option<PolicyFile>, telemetry: &Telemetry) -> MaintenanceTask {
        MaintenanceTask {
            admin: Admin::new(storage.clone(), telemetry.clock()),
            engine: QueryEngine::new(storage.reader(), telemetry.clock()),
            catalog: storage.catalog(),
            mutator: storage.mutator(),
            views: storage.views(),
            leases: storage.leases().with_single_owner(),
            policy_file,
            logged_policy: None,
            store_clock: storage.clock(),
            telemetry: telemetry.clone(),
            last_cycle: None,
            maintenance_check: telemetry.register_optional_check("maintenance"),
        }
    }

    pub async fn run(mut self) {
        while !self.record_result(self.store_local_policy().await) {
            sleep(POLL_INTERVAL).await;
        }
        loop {
            let result = self.run_cycle_if_due().await;
            self.record_result(result);
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Returns whether `result` is a success.
    fn record_result(&self, result: Result<(), AdminError>) -> bool {
        match result {
            // The compaction scheduler reports an unavailable store, and a conflict only needs a retry.
            Err(AdminError::Storage(error)) if error.is_retryable() => false,
            result => self.maintenance_check.record_result(result).is_some(),
        }
    }

    /// Offers the policy file to the store, and logs the size of the views that it enables.
    async fn store_local_policy(&self) -> Result<(), AdminError> {
        let Some(policy_file) = &self.policy_file else { return Ok(()) };
        let old_policy = self.catalog.get_policy().await?;
        self.admin.execute(&Actor::MaintenanceTask, policy_file).await?;
        let policy = self.catalog.get_policy().await?;
        if self.views.is_enabled() && policy != old_policy {
            let series_list = self.catalog.list_series(&SeriesPattern::default()).await?;
            for estimate in estimate_view_sizes(&self.engine, &old_policy, &policy, &series_list).await? {
                log_size_estimate(estimate);
            }
        }
        Ok(())
    }

    /// Logs the stored policy whenever it changes, and warns while the policy file differs from it.
    async fn report_policy(&mut self) -> Result<(), AdminError> {
        let policy = self.catalog.get_policy().await?;
        if self.logged_policy.replace(policy.clone()).is_none_or(|logged| logged != policy)
            && *policy != Policy::default()
        {
            info!("stream-writer: the stored policy is in force, with {}", policy.describe_size());
            policy.describe_retention().for_each(|description| info!("stream-writer: {description}"));
        }
        match self.policy_file.as_ref().filter(|file| file.policy != *policy) {
            None => self.telemetry.clear_warning(POLICY_WARNING_KEY),
            Some(file) => {
                let warning = format!(
                    "the stored policy is in force, with {}, and its retention goes on. The file of --config is older or \
                     lacks a part of it, and has {}; `tidemill config apply` stores that file as it is",
                    policy.describe_size(),
                    file.policy.describe_size()
                );
                self.telemetry.set_warning(POLICY_WARNING_KEY, &warning);
            }
        }
        Ok(())
    }

    async fn run_cycle_if_due(&mut self) -> Result<(), AdminError> {
        let catalog_generation = self.catalog.get_generation().await?;
        self.report_policy().await?;
        let boot_time = self.telemetry.clock().read_boot_time();
        if let Some(cycle) = &self.last_cycle
            && cycle.catalog_generation == catalog_generation
            && (cycle.boot_time - boot_time).abs() < MIN_CLOCK_STEP
            && Instant::now() < cycle.next_due_at
        {
            return Ok(());
        }
        // The first call dates the store by this lease, so it must precede the acquisition.
        if self.last_cycle.is_none() {
            self.store_clock.advance(false).await?;
        }
        let Some(lease) = self.leases.try_acquire(MAINTENANCE_LEASE, LEASE_DURATION).await? else {
            return Ok(());
        };
        let Some(result) = self.leases.run_while_held(&lease, self.run_cycle()).await else { return Ok(()) };
        self.leases.release(lease).await?;
        let series_count = u32::try_from(result?).unwrap_or(u32::MAX);
        let interval =
            (CYCLE_INTERVAL_PER_SERIES * series_count).clamp(MIN_CYCLE_INTERVAL, MAX_CYCLE_INTERVAL);
        self.last_cycle =
            Some(CompletedCycle { catalog_generation, boot_time, next_due_at: Instant::now() + interval });
        Ok(())
    }

    /// Returns the number of series, including deleted ones.
    async fn run_cycle(&self) -> Result<usize, AdminError> {
        let policy = self.catalog.get_policy().await?;
        let series_list = self.catalog.list_series_including_deleted(&SeriesPattern::default()).await?;
        let mut has_purged = false;
        for chunk in series_list.chunks(SERIES_BATCH_SIZE) {
            for series in chunk.iter().filter(|series| !series.mutations.is_purged()) {
                let result = self.mutator.purge_tombstones(&series.name).await;
                has_purged |= result.is_ok();
                skip_undecodable_series(result.map_err(AdminError::from), series)?;
            }
            self.views.schedule_backfill(&Vec::from_iter(chunk)).await?;
            self.mutator.redate_future_tombstones(chunk).await?;
            // A writer that started during this cycle may have removed a retention rule.
            if self.catalog.get_policy().await? == policy {
                self.apply_retention(&policy, chunk).await?;
            }
        }
        if has_purged {
            // The process that stored the tombstones may have crashed before it invalidated the caches.
            self.mutator.invalidate_catalog_caches().await?;
        }
        let retention_time = self.store_clock.read().await?.retention_time();
        invalidate_expired_documents(&self.views, &policy, &series_list, retention_time, self.engine.now())
            .await?;
        Ok(series_list.len())
    }

    /// If a document cannot be decoded, retries each series separately, so that only the affected one is
    /// skipped.
    async fn apply_retention(&self, policy: &Policy, chunk: &[SeriesMetadata]) -> Result<(), AdminError> {
        let apply_to =
            |series| self.admin.execute(&Actor::MaintenanceTask, ApplyRetention { policy, series });
        match apply_to(chunk).await {
            Err(AdminError::Storage(error)) if error.is_undecodable() => {
                for series in chunk {
                    skip_undecodable_series(apply_to(slice::from_ref(series)).await, series)?;
                }
                Ok(())
            }
            result => result,
        }
    }
}

/// Logs and discards an error that a retry cannot fix, so that `series` does not block the other series.
fn skip_undecodable_series(
    result: Result<(), AdminError>,
    series: &SeriesMetadata,
) -> Result<(), AdminError> {
    match result {
        Err(AdminError::Storage(error)) if error.is_undecodable() => {
            warn!("stream-writer: retention or tombstone purge failed for series {}: {error}", series.name);
            Ok(())
        }
        result => result,
    }
}

fn log_size_estimate(ViewSizeEstimate { view, series_count, document_count, byte_count }: ViewSizeEstimate) {
    let size = ByteSize::b(byte_count as u64).display().si();
    let documents = document_count.map_or_else(String::new, |count| format!(" in {count:.0} documents"));
    info!(
        "stream-writer: {view} is now on for {series_count} series; their history is projected at \
         {size}{documents}, before compression"
    );
}
