//! A generated source that runs as its own process, so that it can be killed.

use std::{
    path::PathBuf,
    thread::sleep,
    time::{Duration, Instant},
};

use tidemill_bus::{Outbox, Priority};
use tidemill_core::Timestamp;

use super::{
    ledger::{Ledger, get_finish_marker_path, get_pause_marker_path},
    workload::{COMMIT_INTERVAL, CommitId, Workload},
};
use crate::{TestProducer, wait_until_ok};

const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct SourceArgs {
    #[arg(long = "index")]
    source_index: usize,
    #[arg(long = "outbox-dir")]
    outbox_directory: PathBuf,
    /// Must be on another disk than the outbox, so that it stays writable when that disk is full
    #[arg(long = "ledger")]
    ledger_path: PathBuf,
    #[arg(long)]
    mqtt_port: u16,
    #[command(flatten)]
    workload: Workload,
}

impl SourceArgs {
    /// Commits the workload and updates the ledger until the process is killed.
    pub fn run_source(self) -> ! {
        let name = format!("source{}", self.source_index);
        // Opening the outbox fails on a full disk. Retrying has the effect of a service's restart policy.
        let outbox_path = self.outbox_directory.join(format!("{name}.sqlite"));
        wait_until_ok(|| Outbox::open(&outbox_path).map_err(|error| error.to_string()));
        let producer = TestProducer::start(&self.outbox_directory, &name, self.mqtt_port);
        let mut ledger = Ledger::read(&self.ledger_path);
        let mut next_commit_at = Instant::now();
        loop {
            let previous_ledger = ledger;
            ledger.is_paused = get_pause_marker_path(&self.ledger_path).exists();
            if !ledger.is_finished && !ledger.is_paused && Instant::now() >= next_commit_at {
                next_commit_at = Instant::now() + COMMIT_INTERVAL;
                let commit = CommitId { source_index: self.source_index, sequence: ledger.accepted_count };
                let readings = self.workload.build_readings(commit);
                // With the sequence number as `accepted_at`, the outbox's `oldest_accepted_at` is the sequence
                // number of the first unacknowledged commit.
                if producer
                    .outbox
                    .commit(&readings, Timestamp::from_millis(commit.sequence as i64), Priority::Live)
                    .is_ok()
                {
                    ledger.accepted_count += 1;
                    ledger.is_finished = get_finish_marker_path(&self.ledger_path).exists();
                }
            }
            if let Ok(backlog) = producer.outbox.read_backlog_stats() {
                ledger.acknowledged_count = backlog
                    .oldest_accepted_at
                    .map_or(ledger.accepted_count, |accepted_at| accepted_at.as_millis() as u64);
            }
            if ledger != previous_ledger {
                ledger.write(&self.ledger_path);
            }
            sleep(POLL_INTERVAL);
        }
    }
}
