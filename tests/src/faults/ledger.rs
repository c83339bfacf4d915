//! The file in which a generated source records its progress.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

/// If a source is killed between a commit and the ledger update, it repeats that commit, which is idempotent.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    /// The number of commits that the outbox has accepted.
    pub accepted_count: u64,
    /// The number of consecutive commits, from the first one, that the writers have acknowledged.
    pub acknowledged_count: u64,
    /// Whether the source has made its last commit.
    pub is_finished: bool,
    /// Whether the source has seen its pause marker.
    pub is_paused: bool,
}

impl Ledger {
    /// Returns an empty ledger if the source has not written the file yet.
    pub fn read(path: &Path) -> Ledger {
        fs::read_to_string(path)
            .map_or_else(|_| Ledger::default(), |json| serde_json::from_str(&json).unwrap())
    }

    /// Replaces the file atomically, since the readers poll it and the source can be killed at any time.
    pub fn write(self, path: &Path) {
        let temporary_path = path.with_extension("tmp");
        fs::write(&temporary_path, serde_json::to_string(&self).unwrap()).unwrap();
        fs::rename(temporary_path, path).unwrap();
    }
}

pub fn read_accepted_counts(ledger_paths: &[PathBuf]) -> Vec<u64> {
    ledger_paths.iter().map(|path| Ledger::read(path).accepted_count).collect()
}

pub fn read_acknowledged_counts(ledger_paths: &[PathBuf]) -> Vec<u64> {
    ledger_paths.iter().map(|path| Ledger::read(path).acknowledged_count).collect()
}

/// Returns the path of the marker file that keeps a source from committing, but not from publishing.
pub fn get_pause_marker_path(ledger_path: &Path) -> PathBuf {
    ledger_path.with_extension("pause")
}

/// Returns the path of the marker file that makes a source finish after one more commit.
pub fn get_finish_marker_path(ledger_path: &Path) -> PathBuf {
    ledger_path.with_extension("finish")
}
