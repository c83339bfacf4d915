//! Private directories, atomically replaced files and reserved disk space.
//!
//! What root creates in another user's directory is transferred to that user. Otherwise a command run with `sudo`
//! would leave files that the service cannot read.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io::{self, ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, lchown},
    path::Path,
};

use anyhow::Context;
use rustix::fs::{FallocateFlags, fallocate, statvfs};

const ROOT_UID: u32 = 0;

/// If the process runs as root, gives `path` the owner and group of `directory`.
fn chown_to_directory_owner(directory: &Path, path: &Path) -> io::Result<()> {
    if !rustix::process::geteuid().is_root() {
        return Ok(());
    }
    let directory_metadata = fs::metadata(directory)?;
    match lchown(path, Some(directory_metadata.uid()), Some(directory_metadata.gid())) {
        // In a container, root may lack `CAP_CHOWN`, or the owner may be unmapped in its user namespace.
        Err(error) if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::InvalidInput) => Ok(()),
        result => result,
    }
}

/// If the process runs as root, transfers root's regular files in `directory` to the directory's owner.
pub fn chown_files_to_directory_owner(directory: &Path) -> io::Result<()> {
    if fs::metadata(directory)?.uid() == ROOT_UID {
        return Ok(());
    }
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        // A file with several hard links is skipped, because it may be a system file that was linked in.
        let is_transferable = entry
            .metadata()
            .is_ok_and(|metadata| metadata.is_file() && metadata.uid() == ROOT_UID && metadata.nlink() == 1);
        if is_transferable {
            match chown_to_directory_owner(directory, &entry.path()) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                result => result?,
            }
        }
    }
    Ok(())
}

/// Returns `.` for a path without a directory component.
fn get_parent_directory(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Creates `directory` and its missing ancestors with mode 0700. Existing directories keep their mode.
pub fn create_private_directory(directory: &Path) -> io::Result<()> {
    if directory.as_os_str().is_empty() || directory.is_dir() {
        return Ok(());
    }
    directory.parent().map_or(Ok(()), create_private_directory)?;
    match DirBuilder::new().mode(0o700).create(directory) {
        Ok(()) => chown_to_directory_owner(get_parent_directory(directory), directory),
        // Another process created it concurrently.
        Err(_) if directory.is_dir() => Ok(()),
        Err(error) => Err(error),
    }
}

/// Atomically and durably replaces `path` with a file that only its owner can read.
pub fn write_private_file(path: &Path, content: &str) -> anyhow::Result<()> {
    replace_file(path, content, 0o600).with_context(|| format!("cannot write {}", path.display()))
}

/// Atomically and durably replaces `path` with a world-readable file.
pub fn write_public_file(path: &Path, content: &str) -> anyhow::Result<()> {
    replace_file(path, content, 0o644).with_context(|| format!("cannot write {}", path.display()))
}

fn replace_file(path: &Path, content: &str, mode: u32) -> io::Result<()> {
    let directory = get_parent_directory(path);
    create_private_directory(directory)?;
    let mut temporary_file = tempfile::NamedTempFile::new_in(directory)?;
    temporary_file.as_file().set_permissions(Permissions::from_mode(mode))?;
    chown_to_directory_owner(directory, temporary_file.path())?;
    temporary_file.write_all(content.as_bytes())?;
    temporary_file.as_file().sync_all()?;
    temporary_file.persist(path)?;
    // The rename survives a crash only after the directory is synced.
    File::open(directory)?.sync_all()
}

/// Returns the space that an unprivileged process can still use on the file system of `path`.
pub fn get_free_disk_bytes(path: &Path) -> Option<u64> {
    statvfs(path).ok().map(|stats| stats.f_bavail * stats.f_frsize)
}

/// Makes the file at `path` occupy `byte_count` bytes, which deleting it frees when the disk is full. Errors are
/// ignored, since the caller also works without a reserve.
pub fn resize_reserve_file(path: &Path, byte_count: u64) {
    let Ok(file) = File::options().write(true).create(true).truncate(false).open(path) else { return };
    let _ = chown_to_directory_owner(get_parent_directory(path), path);
    // After a failed allocation, the file's length must not claim space that it does not occupy.
    if fallocate(&file, FallocateFlags::empty(), 0, byte_count).is_ok() {
        let _ = file.set_len(byte_count);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_mode(path: &Path) -> u32 {
        fs::metadata(path).unwrap().mode() & 0o777
    }

    #[test]
    fn writing_creates_private_parents_and_replaces_content_and_mode() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("a/b/file");
        write_public_file(&path, "first").unwrap();
        assert_eq!(get_mode(&path), 0o644);
        assert_eq!(get_mode(&root.path().join("a")), 0o700);

        write_private_file(&path, "second").unwrap();
        assert_eq!(get_mode(&path), 0o600);
        assert_eq!(fs::read_to_string(&path).unwrap(), "second");
        assert_eq!(fs::read_dir(root.path().join("a/b")).unwrap().count(), 1);
    }
}
