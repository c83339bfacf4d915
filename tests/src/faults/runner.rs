//! Runs one fault test: fault injection, recovery and verification.

use std::{
    collections::BTreeMap,
    panic::resume_unwind,
    thread,
    time::{Duration, Instant},
};

use tidemill_service::CancellationToken;

use super::{
    deployment::Deployment,
    edge_ledger::verify_edge_readings,
    final_checks::verify_final_state,
    injector::{FaultInjector, MEAN_FAULT_INTERVAL},
    ledger::read_accepted_counts,
    response_checks::run_reader,
    workload::Workload,
};
use crate::{ApiClient, Topology};

const READER_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, Copy, clap::Args)]
pub struct Plan {
    #[arg(long, value_enum)]
    pub store: Topology,
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// Minimum number of faults to inject; each kind is injected at least once
    #[arg(long, default_value_t = 500)]
    pub faults: usize,
    /// Minimum number of samples and events to generate
    #[arg(long, default_value_t = 10_000_000)]
    pub readings: u64,
}

#[derive(Debug)]
pub struct Report {
    /// The number of injections of each kind of fault.
    pub faults: BTreeMap<String, usize>,
    pub samples: u64,
    pub events: u64,
    /// The number of readings of the real edge, which `samples` and `events` do not include.
    pub edge_readings: usize,
    /// The number of readings that damage to the store lost, all within the ranges that the store reported.
    pub lost_to_damage: usize,
    /// The number of API responses that the readers verified during fault injection.
    pub answers_checked: usize,
    pub duration: Duration,
}

/// Runs the fault test that `plan` describes. Panics at the first violation of a delivery guarantee.
pub fn run(plan: Plan) -> Report {
    let started_at = Instant::now();
    let expected_duration = MEAN_FAULT_INTERVAL * plan.faults as u32;
    let workload = Workload::with_reading_count(plan.seed, plan.readings, expected_duration);
    let mut deployment = Deployment::start(plan.store, workload);
    let ledger_paths = deployment.ledger_paths.clone();
    let check_lock = deployment.check_lock.clone();
    let api = ApiClient::with_timeout(deployment.pipeline.api.port, READER_TIMEOUT);
    let mut injector = FaultInjector::new(plan.seed);
    let reader_shutdown = CancellationToken::new();

    let verified_response_count = thread::scope(|scope| {
        // The guard also stops the readers if this thread panics. The scope would otherwise never end.
        let shutdown_guard = reader_shutdown.clone().drop_guard();
        let (api, ledger_paths, check_lock, shutdown) = (&api, &ledger_paths, &check_lock, &reader_shutdown);
        let readers = [1, 2].map(|reader_id| {
            scope.spawn(move || run_reader(api, workload, ledger_paths, check_lock, reader_id, shutdown))
        });
        let count_readings = || {
            let commit_counts = read_accepted_counts(ledger_paths);
            workload.count_samples(&commit_counts) + workload.count_events(&commit_counts)
        };
        while injector.count_faults() < plan.faults
            || !injector.has_injected_each_fault(plan.store)
            || count_readings() < plan.readings
        {
            injector.inject_next_fault(&mut deployment);
            // A reader finishes early only if one of its assertions failed.
            if readers.iter().any(|reader| reader.is_finished()) {
                break;
            }
        }
        injector.recover_from_all_faults(&mut deployment);
        deployment.assert_no_panics();
        drop(shutdown_guard);
        readers.map(|reader| reader.join().unwrap_or_else(|panic| resume_unwind(panic))).iter().sum()
    });

    deployment.drain_outboxes();
    let commit_counts = read_accepted_counts(&ledger_paths);
    deployment.pipeline.database.wait_until_compacted();
    verify_final_state(&deployment.pipeline, workload, &commit_counts);
    let edge_readings = verify_edge_readings(&deployment.pipeline.api, &deployment.edge_outbox_path);
    Report {
        faults: injector.fault_counts,
        samples: workload.count_samples(&commit_counts),
        events: workload.count_events(&commit_counts),
        edge_readings,
        lost_to_damage: deployment.lost_reading_count,
        answers_checked: verified_response_count,
        duration: started_at.elapsed(),
    }
}
