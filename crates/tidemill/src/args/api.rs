//! Flags that select the API server of a client command.

use std::path::PathBuf;

use tidemill_service::{
    config::ConfigFile,
    flags::CaArgs,
    secrets::{read_secret, read_secret_from_flags},
};

use crate::api_client::ApiClient;

const DEFAULT_API_URL: &str = "http://127.0.0.1:8080";

#[derive(clap::Args)]
pub struct ApiClientArgs {
    #[command(flatten)]
    url: ApiUrlArgs,
    #[command(flatten)]
    ca: CaArgs,
}

impl ApiClientArgs {
    pub fn build_client(&self, config: &ConfigFile) -> anyhow::Result<ApiClient> {
        self.url.build_client(&self.ca, config)
    }
}

// Separate from `ApiClientArgs` for commands that get `--ca-file` from their broker flags.
#[derive(clap::Args)]
pub struct ApiUrlArgs {
    /// The API's URL, as http://[USER:PASSWORD@]HOST:PORT or https://… [default: http://127.0.0.1:8080]
    #[arg(long, env = "TIDEMILL_API", value_name = "URL", hide_env_values = true)]
    api: Option<String>,

    /// A file that contains the API's URL, to keep its password off the command line
    #[arg(long, env = "TIDEMILL_API_FILE", value_name = "FILE")]
    api_file: Option<PathBuf>,
}

impl ApiUrlArgs {
    /// Returns `None` if neither a flag nor the configuration names the API.
    pub fn resolve_url(&self, config: &ConfigFile) -> anyhow::Result<Option<String>> {
        Ok(match read_secret_from_flags("TIDEMILL_API", &self.api, &self.api_file)? {
            None => read_secret(&config.api, &config.api_file)?,
            url => url,
        })
    }

    pub fn build_client(&self, ca: &CaArgs, config: &ConfigFile) -> anyhow::Result<ApiClient> {
        let url = self.resolve_url(config)?;
        ApiClient::new(url.as_deref().unwrap_or(DEFAULT_API_URL), ca.resolve(config)?.as_deref())
    }
}
