//! `tidemill api`.

use tidemill_service::{
    Supervisor,
    config::ConfigFile,
    flags::{BrokerArgs, HttpArgs},
};
use tracing::info;

use crate::{
    args::{RequestLimitArgs, StorageArgs},
    pipeline::start_api,
};

#[derive(clap::Args)]
pub struct ApiServerArgs {
    #[command(flatten)]
    storage: StorageArgs,
    #[command(flatten)]
    broker: BrokerArgs,
    #[command(flatten)]
    http: HttpArgs,
    #[command(flatten)]
    limits: RequestLimitArgs,
}

impl ApiServerArgs {
    pub async fn start(self, config: &ConfigFile, supervisor: &mut Supervisor) -> anyhow::Result<()> {
        let storage = self.storage.open_storage(config, supervisor.clock())?;
        let broker_url = self.broker.resolve(config)?;
        let http = self.http.resolve(config)?;
        let dashboard_urls = start_api(storage, broker_url, http, &self.limits, config, supervisor).await?;
        info!("api: the dashboard is at {dashboard_urls}");
        Ok(())
    }
}
