//! Opens a store, and creates its handles.

use std::path::Path;

use tempfile::TempDir;
use tidemill_core::SeriesKind;
use tidemill_runtime::Clock;

use crate::{
    alert_state::AlertStateStore,
    backend::{
        mongo::MongoBackend,
        sqlite::{
            Access, LockMode, LockedDirectory, SqliteBackend, copy_salvaged_store, find_file_damage,
            replace_damaged_files,
        },
    },
    backup::Backup,
    catalog::Catalog,
    clock::StoreClock,
    compaction::Compactor,
    damage::check::Checker,
    database::Database,
    diagnostics::Diagnostics,
    error::StorageError,
    ingest::Appender,
    kept::KeptRejects,
    lease::Leases,
    migration::{MIGRATIONS, VersionedBackend},
    mutation::Mutator,
    ownership::Ownership,
    read::Reader,
    views::ViewStore,
};

/// How [`Storage::open_sqlite_salvaging`] opens a store.
#[derive(Debug, Clone, Copy)]
pub enum SalvageMode {
    ReadOnly,
    Shared,
    Exclusive,
}

/// An open store. It only creates handles, of which a component should keep those that it needs.
///
/// The first operation through any handle checks the store's format version, and migrates an older store.
#[derive(Clone)]
pub struct Storage {
    pub(crate) database: Database,
}

impl Storage {
    /// Opens or creates the embedded store in `directory`, which several processes may share.
    /// If the file system permits no write, this is [`Storage::open_sqlite_read_only`].
    pub fn open_sqlite(directory: &Path, clock: Clock) -> Result<Storage, StorageError> {
        Storage::open_directory(LockedDirectory::lock(directory, LockMode::Shared)?, Access::ReadWrite, clock)
    }

    /// Opens an existing embedded store, such as a backup, without migrating it. Every write fails.
    pub fn open_sqlite_read_only(directory: &Path, clock: Clock) -> Result<Storage, StorageError> {
        Storage::open_directory(LockedDirectory::lock(directory, LockMode::Shared)?, Access::QueryOnly, clock)
    }

    /// As [`Storage::open_sqlite`], but fails if the store is open elsewhere, and locks others out.
    pub fn open_sqlite_exclusive(directory: &Path, clock: Clock) -> Result<Storage, StorageError> {
        Storage::open_directory(
            LockedDirectory::lock(directory, LockMode::Exclusive)?,
            Access::ReadWrite,
            clock,
        )
    }

    /// Opens an existing embedded store to check or copy it. If a file is damaged, the store is read from a
    /// temporary copy of its readable rows. The process must not have the store open already.
    pub fn open_sqlite_salvaging(
        directory: &Path,
        mode: SalvageMode,
        clock: Clock,
    ) -> Result<Storage, StorageError> {
        let (lock_mode, access) = match mode {
            SalvageMode::ReadOnly => (LockMode::Shared, Access::QueryOnly),
            SalvageMode::Shared => (LockMode::Shared, Access::ReadWrite),
            SalvageMode::Exclusive => (LockMode::Exclusive, Access::ReadWrite),
        };
        let mut directory = LockedDirectory::lock(directory, lock_mode)?;
        let read_access = if directory.is_writable { Access::QueryOnly } else { Access::Unwritable };
        directory.file_damage = find_file_damage(&directory.path, read_access)?;
        if !directory.file_damage.is_empty() {
            directory.salvaged_copy =
                Some(copy_salvaged_store(&directory.path, read_access, &directory.file_damage)?);
        }
        Storage::open_directory(directory, access, clock)
    }

    /// Opens an existing embedded store, and first replaces each damaged file with its readable rows. That needs
    /// exclusive access, and is preceded by a call of `before_replacing`. [`Checker::repair_store`] then records
    /// the losses.
    pub fn open_sqlite_repairing(
        path: &Path,
        before_replacing: impl FnOnce(),
        clock: Clock,
    ) -> Result<Storage, StorageError> {
        let mut directory = LockedDirectory::lock(path, LockMode::Shared)?;
        let file_damage = find_file_damage(&directory.path, Access::QueryOnly)?;
        if !file_damage.is_empty() {
            drop(directory);
            directory = LockedDirectory::lock(path, LockMode::Exclusive)?;
            before_replacing();
            replace_damaged_files(&directory.path, &file_damage, clock.now())?;
            directory.file_damage = file_damage;
        }
        Storage::open_directory(directory, Access::ReadWrite, clock)
    }

    fn open_directory(
        directory: LockedDirectory,
        access: Access,
        clock: Clock,
    ) -> Result<Storage, StorageError> {
        let access = if directory.is_writable { access } else { Access::Unwritable };
        let open_result = SqliteBackend::open(
            directory.salvaged_copy.as_ref().map_or(directory.path.as_path(), TempDir::path),
            access,
        );
        if directory.is_writable {
            // A failed attempt may also have created files.
            directory.chown_files()?;
        }
        let name = format!("the embedded store at {}", directory.path.display());
        let mut backend = VersionedBackend::new(Box::new(open_result?), name, MIGRATIONS);
        backend.is_read_only = access != Access::ReadWrite;
        Ok(Storage { database: Database::new(backend, Some(directory), clock) })
    }

    /// Checks only the syntax of `uri`. Connections are made, and made again, on demand.
    pub fn open_mongodb(uri: &str, clock: Clock) -> Result<Storage, StorageError> {
        let backend = MongoBackend::new(uri)?;
        let name = backend.format_name();
        let backend = VersionedBackend::new(Box::new(backend), name, MIGRATIONS);
        Ok(Storage { database: Database::new(backend, None, clock) })
    }

    /// Describes the store for users. Contains no credentials.
    pub fn name(&self) -> &str {
        self.database.name()
    }

    /// Whether views are stored as documents, as in MongoDB. Otherwise they are computed on request.
    pub fn materializes_views(&self) -> bool {
        self.database.materializes_views()
    }

    pub fn catalog(&self) -> Catalog {
        Catalog::new(&self.database)
    }

    pub fn reader(&self) -> Reader {
        Reader::new(&self.database)
    }

    /// Returns a new appender, with an empty cache.
    pub fn appender(&self) -> Appender {
        Appender::new(&self.database)
    }

    pub fn kept_rejects(&self) -> KeptRejects {
        KeptRejects::new(&self.database)
    }

    pub fn ownership(&self) -> Ownership {
        Ownership::new(&self.database)
    }

    pub fn mutator(&self) -> Mutator {
        Mutator::new(&self.database)
    }

    /// Returns the compactor for stream series.
    pub fn block_compactor(&self) -> Compactor {
        Compactor::for_blocks(&self.database)
    }

    /// Returns the compactor for event series, which creates buckets for `bucket_size` events.
    pub fn bucket_compactor(&self, bucket_size: u16) -> Compactor {
        Compactor::for_buckets(&self.database, bucket_size)
    }

    pub fn views(&self) -> ViewStore {
        ViewStore::new(&self.database)
    }

    pub fn clock(&self) -> StoreClock {
        StoreClock::new(&self.database)
    }

    pub fn leases(&self) -> Leases {
        Leases::new(&self.database, SeriesKind::Stream)
    }

    pub fn alert_state(&self) -> AlertStateStore {
        AlertStateStore::new(&self.database)
    }

    pub fn backup(&self) -> Backup {
        Backup::new(&self.database)
    }

    pub fn checker(&self) -> Checker {
        Checker::new(&self.database)
    }

    pub fn diagnostics(&self) -> Diagnostics {
        Diagnostics::new(&self.database)
    }
}
