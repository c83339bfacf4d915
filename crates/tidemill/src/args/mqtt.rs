//! Flags for the broker's listen addresses.

use std::net::{Ipv4Addr, SocketAddr};

use tidemill_service::{Listener, SecurityContext, Supervisor, config::ConfigFile};

const DEFAULT_MQTT_PORT: u16 = 1883;

#[derive(clap::Args)]
pub struct MqttListenArgs {
    /// The broker's plaintext listen address [default: 127.0.0.1:1883]
    #[arg(long, env = "TIDEMILL_MQTT_LISTEN", value_name = "ADDR")]
    mqtt_listen: Option<SocketAddr>,

    /// The broker's TLS listen address, such as 0.0.0.0:8883 [default: off]
    #[arg(long, env = "TIDEMILL_MQTTS_LISTEN", value_name = "ADDR")]
    mqtts_listen: Option<SocketAddr>,
}

impl MqttListenArgs {
    /// Returns the plaintext listener, followed by the TLS listener if one is configured.
    pub fn bind_listeners(
        &self,
        security: &SecurityContext,
        config: &ConfigFile,
        supervisor: &Supervisor,
    ) -> anyhow::Result<Vec<Listener>> {
        let default_address = (Ipv4Addr::LOCALHOST, DEFAULT_MQTT_PORT).into();
        let plaintext_address = self.mqtt_listen.or(config.mqtt_listen).unwrap_or(default_address);
        let tls_listener = self
            .mqtts_listen
            .or(config.mqtts_listen)
            .map(|address| security.bind_tls(address, "--mqtts-listen", &supervisor.telemetry("broker")));
        [security.bind_plaintext(plaintext_address, "--mqtt-listen")]
            .into_iter()
            .chain(tls_listener)
            .collect()
    }
}
