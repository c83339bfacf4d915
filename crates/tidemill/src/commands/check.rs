//! `tidemill check`, which verifies a store or a backup, and repairs it on request.

use std::path::PathBuf;

use anyhow::ensure;
use serde_json::json;
use tidemill_admin::{Actor, Admin, EmbeddedStorePath, Repair};
use tidemill_core::format_rfc3339;
use tidemill_runtime::Clock;
use tidemill_service::config::ConfigFile;
use tidemill_storage::{CheckResult, Damage, SalvageMode, Storage};

use crate::{
    args::StorageArgs,
    terminal::{format_table, print_line},
};

#[derive(clap::Args)]
pub struct CheckArgs {
    /// A backup to check instead of the store
    #[arg(value_name = "DIR")]
    backup_directory: Option<PathBuf>,

    /// Quarantine what is damaged, record the lost ranges, and rebuild what can be rebuilt
    #[arg(long)]
    repair: bool,

    /// Print the damage as JSON instead of a table
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    storage: StorageArgs,
}

impl CheckArgs {
    pub async fn run(self, config: &ConfigFile, clock: Clock) -> anyhow::Result<()> {
        let CheckResult { document_count, damage } = self.check_store(config, clock).await?;
        if self.json {
            print_line(&format_json(&damage))?;
        } else if damage.is_empty() {
            print_line(&format!("Verified {document_count} documents, and found no damage."))?;
        } else {
            print_line(&format_damage(&damage))?;
        }
        ensure!(
            self.repair || damage.is_empty(),
            "the store is damaged; restore a backup, or add --repair to continue without what is lost"
        );
        if !damage.is_empty() {
            eprintln!("{}", format_repair_summary(&damage));
        }
        Ok(())
    }

    async fn check_store(&self, config: &ConfigFile, clock: Clock) -> anyhow::Result<CheckResult> {
        let directory = match &self.backup_directory {
            None if self.storage.resolve_uri(config)?.is_none() => Some(config.resolve_data_dir()?),
            directory => directory.clone(),
        };
        let embedded_path = directory.as_deref().map(EmbeddedStorePath::find).transpose()?;
        if self.repair {
            let admin = match &embedded_path {
                Some(path) => Admin::open_for_repair(&Actor::CommandLine, path, clock)?,
                None => self.storage.open_admin(config, clock)?,
            };
            return Ok(admin.execute(&Actor::CommandLine, Repair).await?);
        }
        let storage = match &embedded_path {
            Some(path) => Storage::open_sqlite_salvaging(path.as_path(), SalvageMode::ReadOnly, clock)?,
            None => self.storage.open_storage(config, clock)?,
        };
        eprintln!("Using {}.", storage.name());
        storage.diagnostics().check_complete().await?;
        Ok(storage.checker().check_store().await?)
    }
}

fn format_repair_summary(damage: &[Damage]) -> &'static str {
    if damage.iter().all(|entry| entry.range.is_none()) {
        return "Repaired the store.";
    }
    "Repaired the store. The listed ranges are now gaps up to the current time, and /api/v1/losses reports them.\n\
     To fill one, use `tidemill import --replace`. A plain import stores the readings, but the range remains a gap."
}

fn format_json(damage: &[Damage]) -> String {
    let rows = damage.iter().map(|Damage { collection, key, series, range, cause }| {
        let (from, to) = range.map(|range| (range.from, range.to)).unzip();
        json!({ "collection": collection, "key": key, "series": series, "from": from, "to": to, "cause": cause })
    });
    json!({ "damage": Vec::from_iter(rows) }).to_string()
}

pub fn format_damage(damage: &[Damage]) -> String {
    let rows = damage.iter().map(|Damage { collection, key, series, range, cause }| {
        let (from, to) = range.map(|range| (format_rfc3339(range.from), format_rfc3339(range.to))).unzip();
        let subject = series.as_ref().map_or_else(|| key.clone(), ToString::to_string);
        vec![collection.clone(), subject, from.unwrap_or_default(), to.unwrap_or_default(), cause.clone()]
    });
    format_table(&["DAMAGED", "SERIES OR KEY", "FROM", "TO", "CAUSE"], rows, "")
}

#[cfg(test)]
mod tests {
    use tidemill_core::TimeRange;

    use super::*;

    #[test]
    fn repair_summary_recommends_import_replace_for_a_lost_range() {
        let build_damage = |range| Damage {
            collection: "blocks".to_owned(),
            key: String::new(),
            series: None,
            range,
            cause: String::new(),
        };
        let damage = [None, Some(TimeRange::from_millis(1, 2))].map(build_damage);
        assert!(format_repair_summary(&damage).contains("`tidemill import --replace`"));
        assert_eq!(format_repair_summary(&damage[..1]), "Repaired the store.");
    }
}
