//! A preallocated file that is deleted when the disk is full, because even evicting a batch needs free space.

use std::{
    fs,
    path::{Path, PathBuf},
};

use tidemill_runtime::files::resize_reserve_file;

const RESERVE_FILE_BYTES: u64 = 2 << 20;

fn build_reserve_path(outbox_path: &Path) -> PathBuf {
    outbox_path.with_extension("reserve")
}

/// Does nothing if the file exists.
pub(super) fn allocate_disk_reserve(outbox_path: &Path) {
    let path = build_reserve_path(outbox_path);
    if !path.exists() {
        resize_reserve_file(&path, RESERVE_FILE_BYTES);
    }
}

pub(super) fn release_disk_reserve(outbox_path: &Path) {
    let _ = fs::remove_file(build_reserve_path(outbox_path));
}
