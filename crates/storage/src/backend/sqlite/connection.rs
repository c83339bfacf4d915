//! Opens connections to a file of the embedded store.

use std::{
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::Duration,
};

use rusqlite::{Connection, OpenFlags};

pub(super) const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    ReadWrite,
    /// Every write fails, although the file system would permit it.
    QueryOnly,
    /// The file system permits no write, not even to SQLite's shared memory file.
    Unwritable,
}

pub(super) fn build_wal_path(path: &Path) -> PathBuf {
    path.with_extension("sqlite-wal")
}

pub(super) fn connect(path: &Path, access: Access) -> rusqlite::Result<Connection> {
    let connection = match access {
        Access::ReadWrite => Connection::open(path)?,
        Access::QueryOnly => {
            Connection::open_with_flags(path, OpenFlags::default() - OpenFlags::SQLITE_OPEN_CREATE)?
        }
        Access::Unwritable => {
            // SQLite would try to create a missing write-ahead log, but ignores the log of an immutable file.
            let is_immutable = fs::metadata(build_wal_path(path)).is_err();
            let escaped_path: String =
                path.as_os_str().as_bytes().iter().map(|byte| format!("%{byte:02x}")).collect();
            let uri = format!("file:{escaped_path}?immutable={}", u8::from(is_immutable));
            Connection::open_with_flags(uri, OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI)?
        }
    };
    connection.busy_timeout(BUSY_TIMEOUT)?;
    connection.set_prepared_statement_cache_capacity(64);
    connection.pragma_update(None, "query_only", access != Access::ReadWrite)?;
    Ok(connection)
}
