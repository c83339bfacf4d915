//! Starts the tasks of one writer.

use std::{sync::Arc, time::Duration};

use tidemill_bus::{StoreIdentity, run_consumer};
use tidemill_service::{ShutdownStage, Supervisor, Telemetry, address::BrokerUrl};
use tidemill_storage::{Compactor, Storage};
use tidemill_wire::WireRecord;
use tokio::sync::{mpsc, watch};

use crate::{
    backlog::CompactionBacklog, clock_monitor::monitor_clock, deletions::serve_deletion_queries,
    ingester::Ingester, scheduler::CompactionScheduler, store_id::track_store_id,
};

/// Further deletion requests are dropped, and their sources repeat them.
const MAX_QUEUED_DELETION_QUERIES: usize = 2;

#[derive(Clone)]
pub struct Settings {
    pub broker: BrokerUrl,
    /// True if `broker` runs in this process.
    pub hosts_broker: bool,
    pub store: Storage,
    /// `None` derives the interval from the number of partitions.
    pub compaction_interval: Option<Duration>,
}

/// Starts a writer that ingests records of type `R` and compacts them with `compactor`. The process fails if
/// the store turns out to be an incomplete copy.
///
/// # Panics
///
/// If `compactor` is for the other series kind.
pub fn start<R: WireRecord>(
    settings: Settings,
    compactor: Compactor,
    telemetry: Telemetry,
    supervisor: &mut Supervisor,
) {
    assert_eq!(compactor.kind(), R::KIND, "the compactor's series kind must match the record type");
    let Settings { broker, hosts_broker, store, compaction_interval } = settings;

    // A writer may start before its store is reachable, so this check runs in the background.
    let diagnostics = store.diagnostics();
    supervisor.spawn(ShutdownStage::Server, async move |shutdown| {
        match shutdown.run_until_cancelled(diagnostics.wait_for_incomplete_copy()).await {
            Some(error) => Err(error.into()),
            None => Ok(()),
        }
    });

    // An operation on a frozen store fails only after a long timeout, and an idle writer runs few operations.
    let response_check = telemetry.register_readiness_check("connection to the store");
    response_check.set_healthy();
    let probe = store.diagnostics().create_write_probe(&[R::KIND]);
    let record_probe = move |result| {
        response_check.record_result(result);
    };
    supervisor.spawn_interruptible(ShutdownStage::Writer, probe.run_forever(record_probe));

    let store_check = telemetry.register_readiness_check("store");
    let backlog = Arc::new(CompactionBacklog::default());
    let appender = store.appender();
    let store_clock = appender.clock().clone();
    let clock_monitor = monitor_clock(store_clock.clone(), telemetry.clone());
    let get_steady_time = move || Some(store_clock.get_cached_reading()?.steady_time);
    let ingester =
        Ingester::new(appender, store.kept_rejects(), backlog.clone(), store_check.clone(), &telemetry);
    let scheduler =
        CompactionScheduler::new(compactor, compaction_interval, backlog, store_check.clone(), &telemetry);
    let (store_id_sender, store_id) = watch::channel(None);
    let store_id_tracker = track_store_id(store.diagnostics(), store_id_sender, store_check);
    let (deletion_queries, deletion_receiver) = mpsc::channel(MAX_QUEUED_DELETION_QUERIES);
    let deletion_server = serve_deletion_queries(store.catalog(), deletion_receiver);
    let identity = StoreIdentity { id: store_id, name: store.name().to_owned(), hosts_broker };
    supervisor.spawn_infallible(ShutdownStage::Writer, async move |shutdown| {
        // Only the consumer observes `shutdown`: it stores and acknowledges its last batches, whereas a
        // compaction is safe to abort at any point.
        tokio::select! {
            () = run_consumer::<R>(broker, identity, ingester, deletion_queries, get_steady_time, telemetry, shutdown) => {}
            never = scheduler.run() => never,
            never = store_id_tracker => never,
            never = clock_monitor => never,
            never = deletion_server => never,
        }
    });
}
