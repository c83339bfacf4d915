//! Injects faults in a seeded random order, and reverts each one after a random duration.

use std::{
    collections::BTreeMap,
    net::Shutdown,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use rand::{
    RngExt, SeedableRng,
    rngs::StdRng,
    seq::{IndexedRandom, SliceRandom},
};
use rustix::process::Signal;
use tidemill_core::SeriesKind;

use super::{
    deployment::{Deployment, restart_with_fake_clock},
    file_damage::Damage,
    invalid_batches::publish_invalid_batches,
    outbox_damage::damage_outbox,
    query_bursts::{ClientBehavior, send_query_burst},
    store_damage::{StoreDamage, damage_and_repair},
};
use crate::{ChildProcess, Pipeline, Proxy, ProxyMode, Topology};

pub const MEAN_FAULT_INTERVAL: Duration = Duration::from_millis(900);
/// Exceeds the lease durations, keep-alive timeouts and lock timeouts.
const LONG_FAULT_DURATION: Duration = Duration::from_secs(12);
const MAX_WRITERS_PER_KIND: usize = 4;
/// Half a minute, an hour, a year and ten years.
const CLOCK_STEP_SECONDS: [i64; 4] = [30, 3600, 31_536_000, 315_360_000];
/// Exceeds the time for which libfaketime caches a clock's offset.
const MIN_CLOCK_STEP_DURATION: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Direction {
    Forward = 1,
    Backward = -1,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Target {
    Database,
    Broker,
    Api,
    Source,
    Edge,
    Writer(SeriesKind),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Fault {
    /// SIGKILL, followed by a restart.
    Kill(Target),
    /// SIGSTOP, followed by SIGCONT.
    Pause(Target),
    ResetConnections,
    Network(ProxyMode),
    FullOutboxDisk,
    FullStoreDisk,
    InvalidBatches,
    AddWriter,
    RemoveWriter,
    /// Steps a wall clock, and later steps it back.
    StepClock(Target, Direction),
    QueryBurst(ClientBehavior),
    DamageOutbox(Damage),
    DamageStore(StoreDamage),
}

/// Reverts one fault.
type Recovery = Box<dyn FnOnce(&mut Deployment)>;

pub struct FaultInjector {
    rng: StdRng,
    /// A shuffled list of all faults. It is refilled only when empty, so a short run also includes each fault.
    pending_faults: Vec<Fault>,
    /// The recovery of each active fault, and when it is due.
    recoveries: Vec<(Instant, Recovery)>,
    pub fault_counts: BTreeMap<String, usize>,
}

impl FaultInjector {
    pub fn new(seed: u64) -> FaultInjector {
        FaultInjector {
            rng: StdRng::seed_from_u64(seed),
            pending_faults: Vec::new(),
            recoveries: Vec::new(),
            fault_counts: BTreeMap::new(),
        }
    }

    pub fn count_faults(&self) -> usize {
        self.fault_counts.values().sum()
    }

    pub fn has_injected_each_fault(&self, topology: Topology) -> bool {
        self.count_faults() >= list_faults(topology).len()
    }

    /// Injects one fault, and then runs the recoveries that become due until it is time for the next fault.
    pub fn inject_next_fault(&mut self, deployment: &mut Deployment) {
        if self.pending_faults.is_empty() {
            self.pending_faults = list_faults(deployment.pipeline.database.topology);
            self.pending_faults.shuffle(&mut self.rng);
        }
        let fault = self.pending_faults.pop().unwrap();
        let fault_duration = if self.rng.random_ratio(1, 25) {
            LONG_FAULT_DURATION
        } else {
            Duration::from_secs_f64(self.rng.random_range(0.1..2.0))
        };
        let random_index = self.rng.random::<u32>() as usize;
        let fault_interval = MEAN_FAULT_INTERVAL.mul_f64(self.rng.random_range(0.0..2.0));

        *self.fault_counts.entry(format!("{fault:?}")).or_default() += 1;
        if matches!(fault, Fault::DamageOutbox(_) | Fault::DamageStore(_)) {
            self.run_all_recoveries(deployment);
            // A connection that has lost bytes to a network fault would hang until its timeout.
            deployment.proxies.iter().for_each(Proxy::reset_connections);
        }
        let recovery = inject_fault(fault, random_index, deployment, &mut self.rng);
        // A clock step does nothing by itself, so the next fault follows immediately and overlaps it.
        let is_clock_step = matches!(fault, Fault::StepClock(..));
        let fault_duration = fault_duration + MIN_CLOCK_STEP_DURATION * u32::from(is_clock_step);
        self.recoveries.extend(recovery.map(|recovery| (Instant::now() + fault_duration, recovery)));
        if is_clock_step {
            return;
        }

        let next_fault_at = Instant::now() + fault_interval;
        while Instant::now() < next_fault_at {
            sleep(Duration::from_millis(20));
            for (_, recover) in self.recoveries.extract_if(.., |(due_at, _)| *due_at <= Instant::now()) {
                recover(deployment);
            }
            deployment.restart_exited_processes();
        }
    }

    fn run_all_recoveries(&mut self, deployment: &mut Deployment) {
        for (_, recover) in self.recoveries.drain(..) {
            recover(deployment);
        }
        deployment.restart_exited_processes();
    }

    pub fn recover_from_all_faults(&mut self, deployment: &mut Deployment) {
        self.run_all_recoveries(deployment);
        // A process can exit some time after the fault that caused it, so restarts continue for 3 s.
        for _ in 0..30 {
            deployment.restart_exited_processes();
            sleep(Duration::from_millis(100));
        }
    }
}

/// Lists each fault once, and the faults of writers twice. The order affects which faults a seed selects.
fn list_faults(topology: Topology) -> Vec<Fault> {
    let mut targets = vec![Target::Broker, Target::Api, Target::Source, Target::Edge];
    targets.extend(SeriesKind::ALL.map(Target::Writer));
    let clock_steps = targets.iter().flat_map(|target| {
        [Direction::Forward, Direction::Backward].map(|direction| Fault::StepClock(*target, direction))
    });
    let mut faults: Vec<_> = clock_steps.collect();
    // These faults do not depend on how many database servers there are.
    if matches!(topology, Topology::Embedded | Topology::Standalone) {
        faults.extend([ClientBehavior::ReadsResponse, ClientBehavior::NeverReads].map(Fault::QueryBurst));
        for damage in [Damage::FlipBits, Damage::Truncate] {
            faults.extend([Fault::DamageOutbox(damage), Fault::DamageStore(StoreDamage::Documents(damage))]);
            faults.extend(
                (topology == Topology::Embedded).then_some(Fault::DamageStore(StoreDamage::File(damage))),
            );
        }
    }
    targets.extend(SeriesKind::ALL.map(Target::Writer));
    targets.extend((topology != Topology::Embedded).then_some(Target::Database));
    let process_faults = targets.into_iter().flat_map(|target| [Fault::Kill(target), Fault::Pause(target)]);
    let other_faults = [
        Fault::ResetConnections,
        Fault::Network(ProxyMode::Blackhole),
        Fault::Network(ProxyMode::Throttle),
        Fault::FullOutboxDisk,
        Fault::FullStoreDisk,
        Fault::InvalidBatches,
        Fault::AddWriter,
        Fault::RemoveWriter,
    ];
    process_faults.chain(other_faults).chain(faults).collect()
}

/// Injects `fault`, and returns its recovery if it needs one. `random_index`, modulo the number of candidates,
/// selects the process, proxy or writer kind.
fn inject_fault(
    fault: Fault,
    random_index: usize,
    deployment: &mut Deployment,
    rng: &mut StdRng,
) -> Option<Recovery> {
    let proxy_index = random_index % deployment.proxies.len();
    match fault {
        Fault::Kill(target) => {
            let process = select_process(target, random_index, deployment);
            process.kill();
            Some(build_process_recovery(process.id))
        }
        Fault::Pause(target) => {
            let process = select_process(target, random_index, deployment);
            process.send_signal(Signal::STOP);
            Some(build_process_recovery(process.id))
        }
        Fault::Network(mode) => {
            deployment.proxies[proxy_index].set_mode(mode);
            Some(Box::new(move |deployment| deployment.proxies[proxy_index].set_mode(ProxyMode::Forward)))
        }
        Fault::FullOutboxDisk => {
            deployment.outbox_disk.set_free_bytes(0);
            Some(Box::new(|deployment| deployment.outbox_disk.restore_capacity()))
        }
        Fault::FullStoreDisk => {
            deployment.pipeline.disk.as_ref().unwrap().set_free_bytes(0);
            Some(Box::new(|deployment| deployment.pipeline.disk.as_ref().unwrap().restore_capacity()))
        }
        Fault::ResetConnections => {
            deployment.proxies[proxy_index].reset_connections();
            None
        }
        Fault::InvalidBatches => {
            // Publishing blocks while the broker is paused, so it must not run on the thread that resumes it.
            let mqtt_port = deployment.pipeline.mqtt_port;
            thread::spawn(move || publish_invalid_batches(mqtt_port, random_index as u64));
            None
        }
        Fault::AddWriter | Fault::RemoveWriter => {
            let kind = SeriesKind::ALL[random_index % SeriesKind::ALL.len()];
            scale_writers(fault, kind, &mut deployment.pipeline)
        }
        Fault::StepClock(target, direction) => {
            let process_id = select_process(target, random_index, deployment).id;
            deployment
                .set_clock_offset(process_id, direction as i64 * CLOCK_STEP_SECONDS.choose(rng).unwrap());
            Some(Box::new(move |deployment| deployment.set_clock_offset(process_id, 0)))
        }
        Fault::QueryBurst(behavior) => {
            let connections = send_query_burst(deployment.pipeline.api.port, behavior);
            Some(Box::new(move |_| {
                connections.iter().for_each(|connection| drop(connection.shutdown(Shutdown::Both)))
            }))
        }
        Fault::DamageOutbox(damage) => {
            damage_outbox(damage, random_index % deployment.sources.len(), deployment, rng);
            None
        }
        Fault::DamageStore(damage) => {
            deployment.lost_reading_count += damage_and_repair(damage, deployment, rng);
            None
        }
    }
}

/// Resumes or restarts the process with `process_id`, unless it is a writer that was removed since the fault.
fn build_process_recovery(process_id: u32) -> Recovery {
    Box::new(move |deployment| {
        if let Some(process) = deployment.list_processes().find(|process| process.id == process_id) {
            process.send_signal(Signal::CONT);
            process.start();
        }
    })
}

/// Adds a writer or removes the oldest one, and keeps their number between 1 and [`MAX_WRITERS_PER_KIND`].
fn scale_writers(fault: Fault, kind: SeriesKind, pipeline: &mut Pipeline) -> Option<Recovery> {
    let writer_indexes = list_writer_indexes(kind, pipeline);
    let writer_count = writer_indexes.len();
    if writer_count == 1 || (fault == Fault::AddWriter && writer_count < MAX_WRITERS_PER_KIND) {
        let directory = pipeline.path().to_owned();
        restart_with_fake_clock(&mut pipeline.add_writer(kind).process, &directory);
    }
    if fault == Fault::RemoveWriter || writer_count == MAX_WRITERS_PER_KIND {
        let mut removed_writer = pipeline.writers.remove(writer_indexes[0]).process;
        removed_writer.send_signal(Signal::TERM);
        // Dropping the process kills it, so the fault's duration is the grace period of its shutdown.
        return Some(Box::new(move |_| drop(removed_writer)));
    }
    None
}

fn select_process(target: Target, random_index: usize, deployment: &mut Deployment) -> &mut ChildProcess {
    let Deployment { pipeline, sources, edge, .. } = deployment;
    match target {
        Target::Database => {
            let database = &mut pipeline.database;
            let primary_index =
                if database.topology == Topology::ReplicaSet { database.find_primary() } else { None };
            let server_index = primary_index.unwrap_or(random_index % database.servers.len());
            &mut database.servers[server_index].0
        }
        Target::Broker => pipeline.broker(),
        Target::Api => &mut pipeline.api_server,
        Target::Source => {
            let source_index = random_index % sources.len();
            &mut sources[source_index]
        }
        Target::Edge => edge,
        Target::Writer(kind) => {
            let writer_indexes = list_writer_indexes(kind, pipeline);
            &mut pipeline.writers[writer_indexes[random_index % writer_indexes.len()]].process
        }
    }
}

fn list_writer_indexes(kind: SeriesKind, pipeline: &Pipeline) -> Vec<usize> {
    (0..pipeline.writers.len()).filter(|index| pipeline.writers[*index].kind == kind).collect()
}
