//! `tidemill up`.

use tidemill_edge::{Edge, EdgeArgs};
use tidemill_service::{Supervisor, config::ConfigFile, flags::BrokerArgs};

use crate::pipeline::{Pipeline, PipelineArgs};

#[derive(clap::Args)]
pub struct UpArgs {
    #[command(flatten)]
    pipeline: PipelineArgs,
    #[command(flatten)]
    broker: BrokerArgs,
    #[command(flatten)]
    edge: EdgeArgs,
}

impl UpArgs {
    pub async fn start(self, config: &ConfigFile, supervisor: &mut Supervisor) -> anyhow::Result<()> {
        let edge_settings = self.edge.resolve_optional(config)?;
        let external_broker = self.broker.resolve_optional(config)?;
        let pipeline = Pipeline::start(self.pipeline, external_broker, config, supervisor).await?;
        if let Some(settings) = edge_settings {
            Edge::open(settings, pipeline.broker_url.clone(), supervisor)?.start_recording(supervisor)?;
        }
        pipeline.print_startup_banner();
        Ok(())
    }
}
