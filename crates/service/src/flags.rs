//! The command-line flags that services share: the broker, trusted certificates and HTTP listeners.
//!
//! Each flag spells out its public name, so that renaming a field cannot change it.

use std::{net::SocketAddr, path::PathBuf};

use crate::{
    address::BrokerUrl,
    config::{ConfigFile, ServiceKind},
    config_error::WithKeyPath,
    secrets::{read_secret, read_secret_from_flags},
    security::SecurityContext,
    server::HttpConfig,
    supervisor::Supervisor,
};

#[derive(clap::Args)]
pub struct CaArgs {
    /// A PEM file of the root certificates to trust for mqtts:// and https:// [default: the system's]
    #[arg(long = "ca-file", env = "TIDEMILL_CA_FILE", value_name = "FILE")]
    ca_file: Option<PathBuf>,
}

impl CaArgs {
    /// Returns the root certificates as PEM, or `None` to select the system's.
    pub fn resolve(&self, config: &ConfigFile) -> anyhow::Result<Option<String>> {
        if self.ca_file.is_some() {
            return read_secret(&None, &self.ca_file);
        }
        read_secret(&config.ca, &config.ca_file)
            .with_key_path("ca_file")
            .map_err(|error| config.add_error_location(error))
    }
}

#[derive(clap::Args)]
pub struct BrokerArgs {
    /// The MQTT broker, as mqtt://[USER:PASSWORD@]HOST:PORT or mqtts://… [default: mqtt://127.0.0.1:1883]
    // Not parsed by clap, whose errors would print an invalid URL including its password.
    #[arg(long = "broker", env = "TIDEMILL_BROKER", value_name = "URL", hide_env_values = true)]
    broker: Option<String>,

    /// A file that contains the broker's URL, to keep its password off the command line
    #[arg(long = "broker-file", env = "TIDEMILL_BROKER_FILE", value_name = "FILE")]
    broker_file: Option<PathBuf>,

    #[command(flatten)]
    pub ca: CaArgs,
}

impl BrokerArgs {
    /// Returns `None` if no flag, environment variable or configuration key specifies a broker.
    pub fn resolve_optional(&self, config: &ConfigFile) -> anyhow::Result<Option<BrokerUrl>> {
        let is_from_flag = self.broker.is_some() || self.broker_file.is_some();
        let url_text = if is_from_flag {
            read_secret_from_flags("TIDEMILL_BROKER", &self.broker, &self.broker_file)
        } else {
            read_secret(&config.broker, &config.broker_file)
        };
        let ca_pem = self.ca.resolve(config)?;
        let parse_url = |text: String| BrokerUrl::parse(&text, ca_pem.as_deref()).map_err(anyhow::Error::msg);
        let key = if config.broker.is_some() { "broker" } else { "broker_file" };
        config.add_setting_location(
            key,
            is_from_flag,
            url_text.and_then(|text| text.map(parse_url).transpose()),
        )
    }

    pub fn resolve(&self, config: &ConfigFile) -> anyhow::Result<BrokerUrl> {
        Ok(self.resolve_optional(config)?.unwrap_or_default())
    }
}

#[derive(clap::Args)]
pub struct SecurityDirArgs {
    /// The directory of users.toml, and of cert.pem and key.pem for TLS [default: security in the data directory]
    #[arg(long = "security-dir", env = "TIDEMILL_SECURITY_DIR", value_name = "DIR")]
    security_dir: Option<PathBuf>,
}

impl SecurityDirArgs {
    pub fn resolve(&self, config: &ConfigFile) -> anyhow::Result<PathBuf> {
        match self.security_dir.as_ref().or(config.security_dir.as_ref()) {
            Some(directory) => Ok(directory.clone()),
            None => Ok(config.resolve_data_dir()?.join("security")),
        }
    }
}

#[derive(clap::Args)]
pub struct HttpArgs {
    /// The HTTP listen address, also for /healthz, /readyz and /metrics [default: 127.0.0.1:8080 for demo, up
    /// and api; off for the others]
    #[arg(long = "http-listen", env = "TIDEMILL_HTTP_LISTEN", value_name = "ADDR")]
    http_listen: Option<SocketAddr>,

    /// The HTTPS listen address, for the same routes
    #[arg(long = "https-listen", env = "TIDEMILL_HTTPS_LISTEN", value_name = "ADDR")]
    https_listen: Option<SocketAddr>,

    /// Allow plaintext listeners without users, in a container whose ports are published only on the host's loopback
    #[arg(long = "published-on-loopback", env = "TIDEMILL_PUBLISHED_ON_LOOPBACK")]
    published_on_loopback: bool,

    #[command(flatten)]
    security_dir: SecurityDirArgs,
}

impl HttpArgs {
    pub fn resolve_http_address(&self, config: &ConfigFile) -> Option<SocketAddr> {
        self.http_listen.or(config.http_listen)
    }

    /// Returns the API server's configuration. The keys `http_listen` and `https_listen` apply only to that server,
    /// because services can share a configuration file but not a port.
    pub fn resolve(&self, config: &ConfigFile) -> anyhow::Result<HttpConfig> {
        Ok(HttpConfig {
            http_address: self.resolve_http_address(config),
            https_address: self.https_listen.or(config.https_listen),
            security: self.load_security_context(config)?,
        })
    }

    pub fn load_security_context(&self, config: &ConfigFile) -> anyhow::Result<SecurityContext> {
        let is_published_on_loopback = self.published_on_loopback || config.published_on_loopback;
        SecurityContext::load(self.security_dir.resolve(config)?, is_published_on_loopback)
    }

    /// Serves only the telemetry routes, if a flag or the `[health]` table gives `service` an address.
    pub async fn serve_health(
        &self,
        service: ServiceKind,
        config: &ConfigFile,
        supervisor: &mut Supervisor,
    ) -> anyhow::Result<()> {
        let http_address = self.http_listen.or(config.health.get(&service).copied());
        let https_address = self.https_listen;
        if http_address.is_none() && https_address.is_none() {
            if config.http_listen.is_some() {
                tracing::info!(
                    "http_listen applies only to the dashboard; set this service's address in [health]"
                );
            }
            return Ok(());
        }
        let http_config =
            HttpConfig { http_address, https_address, security: self.load_security_context(config)? };
        supervisor.serve_http(&http_config, axum::Router::new()).await.map(drop)
    }
}
