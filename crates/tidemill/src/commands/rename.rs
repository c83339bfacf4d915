//! `tidemill rename`.

use tidemill_admin::{Actor, CompleteRename, SeriesRename};
use tidemill_runtime::Clock;
use tidemill_service::config::ConfigFile;

use crate::{
    args::{BucketArgs, StorageArgs},
    terminal::{confirm_action, print_line},
};

#[derive(clap::Args)]
pub struct RenameArgs {
    /// The current name: a site, site/device or site/device/metric
    from: String,

    /// The new name, with the same number of segments
    to: String,

    /// Skip the confirmation prompt for merging into an existing series
    #[arg(long = "yes")]
    is_confirmed: bool,

    #[command(flatten)]
    storage: StorageArgs,

    #[command(flatten)]
    bucket: BucketArgs,
}

impl RenameArgs {
    pub async fn run(self, config: &ConfigFile, clock: Clock) -> anyhow::Result<()> {
        let admin = self.storage.open_admin(config, clock)?;
        let bucket_size = self.bucket.resolve_bucket_size(config)?;
        let rename = admin.plan_rename(&self.from, &self.to).await?;

        for SeriesRename { from, to, is_merge } in rename.series() {
            print_line(&format!("{from} -> {to}{}", if *is_merge { " (exists)" } else { "" }))?;
        }
        let merge_count = rename.series().iter().filter(|series| series.is_merge).count();
        if merge_count > 0 && !self.is_confirmed {
            confirm_action(&format!("merge {merge_count} series, which cannot be undone")).await?;
        }
        admin.execute(&Actor::CommandLine, rename.clone()).await?;
        admin.execute(&Actor::CommandLine, CompleteRename { rename: &rename, bucket_size }).await?;
        print_line(&format!("Moved {} series.", rename.series().len()))
    }
}
