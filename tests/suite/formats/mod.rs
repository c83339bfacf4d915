//! Compatibility of the stored formats: data of earlier releases opens completely, and data of a later
//! release is rejected and left unchanged.
//!
//! `tests/fixtures/<version>` is written once for each release that changes a format, by
//! `tests/run --run-ignored only write_fixtures`, and is never regenerated. Its expected content is defined
//! in [`dataset`], not recorded from the program's output.

mod compatibility;
mod dataset;
mod generator;
mod migration;
