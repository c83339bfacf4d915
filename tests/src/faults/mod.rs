//! The fault suite: injects seeded, overlapping faults into the real processes, and verifies the stored data.
//!
//! Each source records in a ledger what its outbox accepted. During the run, reader threads verify that no
//! acknowledged reading is missing or duplicated. After the run, the database must equal the ledgers.
//! Damage may lose readings, but only within a range that the product reports for that very fault.

mod deployment;
mod edge_ledger;
mod file_damage;
mod final_checks;
mod injector;
mod invalid_batches;
mod ledger;
mod loss_checks;
mod losses;
mod outbox_damage;
mod query_bursts;
mod response_checks;
mod runner;
mod source;
mod store_damage;
mod workload;

pub(crate) use response_checks::verify_all_series;
pub use runner::{Plan, Report, run};
pub use source::SourceArgs;
pub(crate) use workload::{CommitId, Workload};
