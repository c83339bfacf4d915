//! The command that runs an edge as a standalone process.

use tidemill_service::{
    Supervisor,
    config::{ConfigFile, ServiceKind},
    flags::{BrokerArgs, HttpArgs},
};

use crate::{service::Edge, settings::EdgeArgs};

/// The flags of a standalone edge.
#[derive(clap::Args)]
pub struct EdgeCommand {
    #[command(flatten)]
    edge: EdgeArgs,
    #[command(flatten)]
    broker: BrokerArgs,
    #[command(flatten)]
    http: HttpArgs,
}

impl EdgeCommand {
    pub async fn start(self, config: &ConfigFile, supervisor: &mut Supervisor) -> anyhow::Result<()> {
        let settings = self.edge.resolve(config)?;
        Edge::open(settings, self.broker.resolve(config)?, supervisor)?.start_recording(supervisor)?;
        self.http.serve_health(ServiceKind::Edge, config, supervisor).await
    }
}
