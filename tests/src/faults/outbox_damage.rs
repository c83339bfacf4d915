//! Damages the outbox of a generated source, and sends again exactly the commits that it reports as lost. The
//! readers and the final checks then fail if it lost any other.

use rand::rngs::StdRng;
use tidemill_bus::Outbox;
use tidemill_core::Timestamp;

use super::{deployment::Deployment, file_damage::Damage, ledger::Ledger, workload::CommitId};
use crate::{ProxyMode, wait_until};

const MIN_PENDING_COMMITS: u64 = 5;

/// No other fault may be active.
pub fn damage_outbox(damage: Damage, source_index: usize, deployment: &mut Deployment, rng: &mut StdRng) {
    let ledger_path = &deployment.ledger_paths[source_index];
    deployment.proxies[0].set_mode(ProxyMode::Blackhole);
    wait_until("the source has a backlog", || {
        let ledger = Ledger::read(ledger_path);
        ledger.accepted_count >= ledger.acknowledged_count + MIN_PENDING_COMMITS
    });
    deployment.sources[source_index].kill();
    deployment.proxies[0].set_mode(ProxyMode::Forward);
    deployment.proxies[0].reset_connections();

    let outbox_path = deployment.outbox_disk.path().join(format!("source{source_index}.sqlite"));
    let list_losses = || Outbox::open(&outbox_path).unwrap().list_losses();
    let earlier_losses = list_losses();
    damage.apply_to_sqlite_file(&outbox_path, rng);
    let new_losses = list_losses().into_iter().filter(|loss| !earlier_losses.contains(loss));
    let lost_ranges: Vec<_> = new_losses.flat_map(|loss| loss.ranges).collect();

    // A source uses the sequence number of a commit as its `accepted_at`.
    let is_reported = |sequence: &u64| {
        let accepted_at = Timestamp::from_millis(*sequence as i64);
        lost_ranges.iter().any(|range| {
            range.accepted_from.is_none_or(|from| from <= accepted_at)
                && range.accepted_to.is_none_or(|to| accepted_at <= to)
        })
    };
    let ledger = Ledger::read(ledger_path);
    let lost_commits = (ledger.acknowledged_count..ledger.accepted_count).filter(is_reported);
    let build_readings = |sequence| deployment.workload.build_readings(CommitId { source_index, sequence });
    deployment.pipeline.ingest(lost_commits.map(build_readings));
    deployment.sources[source_index].start();
}
