//! `tidemill mongodb-users`, which generates the MongoDB credentials of the compose stack.

use std::{fs, io::ErrorKind, path::PathBuf};

use anyhow::Context;
use tidemill_runtime::files::write_private_file;
use tidemill_service::users::generate_password;
use tidemill_storage::create_mongodb_users;
use tracing::info;

#[derive(clap::Args)]
pub struct MongodbUsersArgs {
    /// The output directory for the URI files mongodb-admin and mongodb; pass the latter to --store-file
    #[arg(long = "secrets", value_name = "DIR")]
    secrets_directory: PathBuf,

    /// The address of the MongoDB server, which must run on this host with --auth
    #[arg(long = "mongodb", value_name = "HOST:PORT", default_value = "127.0.0.1:27017")]
    server_address: String,

    /// The address to write into the URIs, if the services use a different one [default: that of --mongodb]
    #[arg(long = "known-as", value_name = "HOST:PORT")]
    advertised_address: Option<String>,
}

impl MongodbUsersArgs {
    pub async fn run(self) -> anyhow::Result<()> {
        let admin_uri = self.read_or_create_uri("mongodb-admin", "admin", "?authSource=admin")?;
        let service_uri = self.read_or_create_uri("mongodb", "tidemill", "")?;
        create_mongodb_users(&self.server_address, &admin_uri, &service_uri).await?;
        info!("MongoDB's users are ready, and their URIs are in {}", self.secrets_directory.display());
        Ok(())
    }

    /// Each password is written to disk before its user is created, so an interrupted run can be repeated.
    fn read_or_create_uri(&self, file_name: &str, user: &str, query_string: &str) -> anyhow::Result<String> {
        let path = self.secrets_directory.join(file_name);
        match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let password = generate_password();
                let address = self.advertised_address.as_ref().unwrap_or(&self.server_address);
                let uri = format!("mongodb://{user}:{password}@{address}/tidemill{query_string}");
                write_private_file(&path, &uri)?;
                Ok(uri)
            }
            result => result.with_context(|| format!("cannot read {}", path.display())),
        }
    }
}
