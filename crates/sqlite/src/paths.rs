//! The names of the files that belong to a database.

use std::{
    fs,
    path::{Path, PathBuf},
};

pub fn append_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut path = path.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

/// Returns `<stem>.damaged-<random digits>` in the directory of `path`.
pub fn generate_quarantine_path(path: &Path) -> PathBuf {
    path.with_extension(format!("damaged-{:08x}", rand::random::<u32>()))
}

/// Returns the quarantined predecessors of `path`, without their `-wal` and `-shm` files.
pub fn list_quarantined_files(path: &Path) -> Vec<PathBuf> {
    let is_quarantined = |candidate: &PathBuf| {
        let extension = candidate.extension().and_then(|extension| extension.to_str());
        let digits = extension.and_then(|extension| extension.strip_prefix("damaged-"));
        candidate.file_stem() == path.file_stem() && digits.is_some_and(|digits| !digits.contains('-'))
    };
    let entries = path.parent().and_then(|directory| fs::read_dir(directory).ok()).into_iter().flatten();
    let mut paths = Vec::from_iter(entries.flatten().map(|entry| entry.path()).filter(is_quarantined));
    paths.sort();
    paths
}
