//! In-process tests of the handles, on SQLite and with a simulated clock.

mod append;
mod backup;
mod checksums;
mod clocks;
mod compaction;
mod damage;
mod damaged_store;
mod fixture;
mod format_1;
mod formats;
mod leases;
mod migration;
mod mongodb;
mod mutations;
mod raw_rows;
mod rollups;
mod salvage;
mod store_files;
mod test_backend;
mod views;
