//! `tidemill backup`, `restore` and `migrate`, each of which copies a store into an empty store.

use std::path::PathBuf;

use anyhow::bail;
use tidemill_admin::{Actor, Admin, Backup, EMBEDDED_STORE_DIRECTORY, EmbeddedStorePath, Restore};
use tidemill_runtime::Clock;
use tidemill_service::config::ConfigFile;
use tidemill_storage::{CopyResult, CopyStats, SalvageMode, Storage};

use super::check::format_damage;
use crate::{
    args::StorageArgs,
    progress::Progress,
    terminal::{format_bytes, print_line},
};

#[derive(clap::Args)]
pub struct BackupArgs {
    /// The directory in which to create the backup
    #[arg(value_name = "DIR")]
    backup_directory: PathBuf,

    #[command(flatten)]
    storage: StorageArgs,
}

impl BackupArgs {
    pub async fn run(self, config: &ConfigFile, clock: Clock) -> anyhow::Result<()> {
        let admin = if self.storage.resolve_uri(config)?.is_some() {
            self.storage.open_admin(config, clock)?
        } else {
            let directory = config.resolve_data_dir()?.join(EMBEDDED_STORE_DIRECTORY);
            let storage = Storage::open_sqlite_salvaging(&directory, SalvageMode::Shared, clock.clone())?;
            eprintln!("Using {}.", storage.name());
            Admin::new(storage, clock)
        };
        let backup = Backup { directory: &self.backup_directory, on_progress: create_progress_callback() };
        print_summary(admin.execute(&Actor::CommandLine, backup).await?)
    }
}

#[derive(clap::Args)]
pub struct RestoreArgs {
    /// The directory that contains the backup
    #[arg(value_name = "DIR")]
    backup_directory: PathBuf,

    #[command(flatten)]
    storage: StorageArgs,
}

impl RestoreArgs {
    pub async fn run(self, config: &ConfigFile, clock: Clock) -> anyhow::Result<()> {
        let backup = EmbeddedStorePath::find(&self.backup_directory)?;
        let admin = self.storage.open_admin(config, clock)?;
        let restore = Restore { backup, on_progress: create_progress_callback() };
        print_summary(admin.execute(&Actor::CommandLine, restore).await?)
    }
}

#[derive(clap::Args)]
pub struct MigrateArgs {
    #[command(flatten)]
    storage: StorageArgs,
}

impl MigrateArgs {
    pub async fn run(self, config: &ConfigFile, clock: Clock) -> anyhow::Result<()> {
        let source = EmbeddedStorePath::find(&config.resolve_data_dir()?)?;
        let target = self.storage.open_storage(config, clock.clone())?;
        let admin = Admin::new(target.clone(), clock);
        let migrate = admin.plan_migration(&source, create_progress_callback())?;
        eprintln!("Moving {} to {}.", migrate.source_name(), target.name());
        let summary_result = print_summary(admin.execute(&Actor::CommandLine, migrate).await?);
        print_line(
            "Pass this --store from now on. The embedded store is kept, but can no longer be opened.",
        )?;
        summary_result
    }
}

fn create_progress_callback() -> impl FnMut(CopyStats) + Send {
    let mut progress = Progress::new_spinner();
    move |stats| progress.update(stats.document_count, format!("{} so far", format_copy_stats(stats)))
}

/// Fails if the source was damaged, although the copy is usable.
fn print_summary(CopyResult { stats, damage }: CopyResult) -> anyhow::Result<()> {
    if damage.is_empty() {
        return print_line(&format!("Copied and verified {}.", format_copy_stats(stats)));
    }
    print_line(&format_damage(&damage))?;
    bail!(
        "the source is damaged, so the copy has only what was readable ({}) and records the listed ranges as \
         lost; `tidemill check --repair` repairs the source",
        format_copy_stats(stats)
    )
}

fn format_copy_stats(stats: CopyStats) -> String {
    format!("{} documents, {}", stats.document_count, format_bytes(stats.byte_count))
}
