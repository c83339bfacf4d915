//! Backup, restore and migration. Each copies one store into an empty store, and verifies every document.
//!
//! Of a damaged store, all that is readable is copied, and the result lists the rest.

use std::path::{Path, PathBuf};

use tidemill_storage::{CopyResult, CopyStats, SalvageMode, Storage, StorageError};

use crate::{
    error::AdminError,
    executor::{Admin, Context, Operation},
};

/// The subdirectory of a data directory that contains the embedded store. A backup has the same layout, so
/// any command can open it as its data directory.
pub const EMBEDDED_STORE_DIRECTORY: &str = "store";

/// A copy restarts if a series of its source is mutated while it runs.
const MAX_COPY_ATTEMPTS: usize = 5;

/// The path of an existing embedded store. Opening any other path would create an empty store.
#[derive(Debug, Clone)]
pub struct EmbeddedStorePath(PathBuf);

impl EmbeddedStorePath {
    /// Finds the embedded store in `directory`, which is a data directory or a backup.
    pub fn find(directory: &Path) -> Result<EmbeddedStorePath, AdminError> {
        let path = directory.join(EMBEDDED_STORE_DIRECTORY);
        if !path.is_dir() {
            return Err(AdminError::EmbeddedStoreNotFound { directory: directory.to_owned() });
        }
        Ok(EmbeddedStorePath(path))
    }

    pub fn as_path(&self) -> &Path {
        &self.0
    }
}

/// Copies the store into a new embedded store under `directory`. Writers may keep running.
pub struct Backup<'a, F> {
    pub directory: &'a Path,
    pub on_progress: F,
}

impl<F: FnMut(CopyStats) + Send> Operation for Backup<'_, F> {
    type Output = CopyResult;

    async fn apply(self, context: &Context<'_>) -> Result<CopyResult, AdminError> {
        let source = context.storage;
        if !source.backup().has_series().await? {
            return Err(AdminError::EmptySource { store: source.name().to_owned() });
        }
        let target =
            Storage::open_sqlite(&self.directory.join(EMBEDDED_STORE_DIRECTORY), context.clock.clone())?;
        copy_store(context, "backup", source, &target, self.on_progress).await
    }
}

/// Copies `backup` into the store.
pub struct Restore<F> {
    pub backup: EmbeddedStorePath,
    pub on_progress: F,
}

impl<F: FnMut(CopyStats) + Send> Operation for Restore<F> {
    type Output = CopyResult;

    async fn apply(self, context: &Context<'_>) -> Result<CopyResult, AdminError> {
        let source =
            Storage::open_sqlite_salvaging(&self.backup.0, SalvageMode::ReadOnly, context.clock.clone())?;
        copy_store(context, "restore", &source, context.storage, self.on_progress).await
    }
}

/// Copies an embedded store into MongoDB, and then marks it as moved so that no process opens it again. From
/// [`Admin::plan_migration`].
pub struct Migrate<F> {
    source: Storage,
    on_progress: F,
}

impl Admin {
    /// Locks `source` exclusively until the operation is dropped. Fails if another process has it open, or if
    /// this store is not MongoDB.
    pub fn plan_migration<F>(
        &self,
        source: &EmbeddedStorePath,
        on_progress: F,
    ) -> Result<Migrate<F>, AdminError> {
        // Only the MongoDB backend materializes views.
        if !self.storage.materializes_views() {
            return Err(AdminError::TargetNotMongodb);
        }
        Ok(Migrate {
            source: Storage::open_sqlite_salvaging(&source.0, SalvageMode::Exclusive, self.clock.clone())?,
            on_progress,
        })
    }
}

impl<F> Migrate<F> {
    pub fn source_name(&self) -> &str {
        self.source.name()
    }
}

impl<F: FnMut(CopyStats) + Send> Operation for Migrate<F> {
    type Output = CopyResult;

    async fn apply(self, context: &Context<'_>) -> Result<CopyResult, AdminError> {
        let result = copy_store(context, "migrate", &self.source, context.storage, self.on_progress).await?;
        self.source.backup().mark_as_moved(&context.storage.backup())?;
        Ok(result)
    }
}

/// `target` must have no series, or be an incomplete copy, which is overwritten.
async fn copy_store(
    context: &Context<'_>,
    action: &'static str,
    source: &Storage,
    target: &Storage,
    mut on_progress: impl FnMut(CopyStats) + Send,
) -> Result<CopyResult, AdminError> {
    let [source, target] = [source, target].map(Storage::backup);
    source.check_complete().await?;
    let is_incomplete_copy = matches!(target.check_complete().await, Err(StorageError::IncompleteCopy(_)));
    if !is_incomplete_copy && target.has_series().await? {
        return Err(AdminError::TargetNotEmpty { store: target.name().to_owned() });
    }
    context.log_mutation(action, format!("{} -> {}", source.name(), target.name()));
    let mut attempt = 1;
    loop {
        match source.copy_to(&target, &mut on_progress).await {
            Err(error) if error.is_conflict() && attempt < MAX_COPY_ATTEMPTS => attempt += 1,
            result => return result.map_err(AdminError::CopyFailed),
        }
    }
}
