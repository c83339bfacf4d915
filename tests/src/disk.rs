//! A resizable tmpfs mount, for testing the behaviour on a full disk.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::wait_until;

const CAPACITY_BYTES: u64 = 6 << 30;

pub struct Disk {
    mount_point: PathBuf,
}

/// Returns whether `mount` succeeded.
fn mount_tmpfs(options: &str, path: &Path) -> bool {
    Command::new("mount")
        .args(["-t", "tmpfs", "-o", options, "tmpfs"])
        .arg(path)
        .output()
        .is_ok_and(|output| output.status.success())
}

impl Disk {
    pub fn mount(path: &Path) -> Disk {
        fs::create_dir_all(path).unwrap();
        assert!(
            mount_tmpfs(&format!("size={CAPACITY_BYTES}"), path),
            "cannot mount a tmpfs at {path:?}; use tests/run, which creates a mount namespace"
        );
        Disk { mount_point: path.to_owned() }
    }

    pub fn path(&self) -> &Path {
        &self.mount_point
    }

    /// Resizes the file system to its current usage plus `free_bytes`. Retries if the usage has grown beyond
    /// that size before the remount.
    pub fn set_free_bytes(&self, free_bytes: u64) {
        wait_until("the tmpfs is resized", || {
            let usage = rustix::fs::statvfs(&self.mount_point).unwrap();
            let used_bytes = (usage.f_blocks - usage.f_bfree).max(1) * usage.f_frsize;
            mount_tmpfs(&format!("remount,size={}", used_bytes + free_bytes), &self.mount_point)
        });
    }

    pub fn restore_capacity(&self) {
        assert!(mount_tmpfs(&format!("remount,size={CAPACITY_BYTES}"), &self.mount_point));
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.mount_point).status();
    }
}
