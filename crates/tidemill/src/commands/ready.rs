//! `tidemill ready`.

use tidemill_api::DEFAULT_HTTP_ADDRESS;
use tidemill_service::{config::ConfigFile, flags::HttpArgs};

use crate::api_client::ApiClient;

#[derive(clap::Args)]
pub struct ReadyArgs {
    #[command(flatten)]
    http: HttpArgs,
}

impl ReadyArgs {
    pub fn run(self, config: &ConfigFile) -> anyhow::Result<()> {
        let listen_address = self.http.resolve_http_address(config).unwrap_or(DEFAULT_HTTP_ADDRESS);
        ApiClient::for_local_service(listen_address)?.get_text("/readyz", &[]).map(drop)
    }
}
