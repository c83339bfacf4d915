//! `tidemill broker`.

use tidemill_service::{
    Supervisor,
    config::{ConfigFile, ServiceKind},
    flags::HttpArgs,
};
use tracing::info;

use crate::{args::MqttListenArgs, pipeline::start_broker};

#[derive(clap::Args)]
pub struct BrokerServerArgs {
    #[command(flatten)]
    mqtt: MqttListenArgs,
    #[command(flatten)]
    http: HttpArgs,
}

impl BrokerServerArgs {
    pub async fn start(self, config: &ConfigFile, supervisor: &mut Supervisor) -> anyhow::Result<()> {
        let security = self.http.load_security_context(config)?;
        let listeners = self.mqtt.bind_listeners(&security, config, supervisor)?;
        let addresses: Vec<_> = listeners.iter().map(|listener| listener.address().to_string()).collect();
        start_broker(listeners, &security, config, supervisor)?;
        self.http.serve_health(ServiceKind::Broker, config, supervisor).await?;
        info!("broker: listening on {}", addresses.join(" and "));
        Ok(())
    }
}
