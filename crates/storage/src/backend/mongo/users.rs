//! Creates the first users of a new MongoDB server, through its localhost exception.

use bson::{Document, doc};
use mongodb::{
    Client,
    error::{Error, ErrorKind},
    options::{ClientOptions, ConnectionString, Credential},
};

use super::{
    connection::DEFAULT_DATABASE,
    errors::{TopologyMonitor, get_command_error_code},
};
use crate::error::StorageError;

const USER_EXISTS: i32 = 51003;

/// Creates two users on the server at `address`: that of `admin_uri` with the role `root`, and that of
/// `service_uri` with `readWrite` on its database. Existing users are left unchanged.
pub async fn create_mongodb_users(
    address: &str,
    admin_uri: &str,
    service_uri: &str,
) -> Result<(), StorageError> {
    let monitor = TopologyMonitor::default();
    let create_users = async {
        let admin_uri = ConnectionString::parse(admin_uri)?;
        let service_uri = ConnectionString::parse(service_uri)?;
        let admin_client = connect_directly(address, admin_uri.credential.clone(), &monitor).await?;
        if let Err(error) = admin_client.database("admin").run_command(doc! { "ping": 1 }).await {
            if !matches!(*error.kind, ErrorKind::Authentication { .. }) {
                return Err(error);
            }
            let anonymous_client = connect_directly(address, None, &monitor).await?;
            anonymous_client.database("admin").run_command(build_create_user(&admin_uri, "root")).await?;
        }
        let database =
            admin_client.database(service_uri.default_database.as_deref().unwrap_or(DEFAULT_DATABASE));
        match database.run_command(build_create_user(&service_uri, "readWrite")).await {
            Err(error) if get_command_error_code(&error) != Some(USER_EXISTS) => Err(error),
            _ => Ok(()),
        }
    };
    create_users.await.map_err(|error| StorageError::Unavailable {
        store: format!("MongoDB at {address}"),
        cause: monitor.explain_error(&error),
    })
}

async fn connect_directly(
    address: &str,
    credential: Option<Credential>,
    monitor: &TopologyMonitor,
) -> Result<Client, Error> {
    let mut options = ClientOptions::parse(format!("mongodb://{address}/?directConnection=true")).await?;
    options.credential = credential;
    options.sdam_event_handler = Some(monitor.create_event_handler());
    Client::with_options(options)
}

fn build_create_user(uri: &ConnectionString, role: &str) -> Document {
    let Credential { username, password, .. } = uri.credential.clone().unwrap_or_default();
    doc! {
        "createUser": username,
        "pwd": password,
        "roles": [role],
        "writeConcern": { "w": "majority", "j": true },
    }
}
