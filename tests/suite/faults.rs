//! Short runs of the fault suite that inject each kind of fault. `tests/trial faults` does long runs.

use tidemill_tests::{
    Topology,
    faults::{self, Plan},
};

fn run_fault_test(topology: Topology) {
    let report = faults::run(Plan { store: topology, seed: 1, faults: 26, readings: 40_000 });
    assert!(report.answers_checked > 0, "no API response was verified: {report:?}");
    assert!(report.edge_readings > 0, "the edge recorded no readings: {report:?}");
}

#[test]
fn embedded_store_loses_no_readings() {
    run_fault_test(Topology::Embedded);
}

#[test]
fn standalone_mongod_loses_no_readings() {
    run_fault_test(Topology::Standalone);
}

#[test]
fn replica_set_with_failovers_loses_no_readings() {
    run_fault_test(Topology::ReplicaSet);
}

#[test]
fn sharded_cluster_loses_no_readings() {
    run_fault_test(Topology::Sharded);
}
