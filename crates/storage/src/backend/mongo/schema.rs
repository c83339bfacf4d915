//! Creates the MongoDB collections and their indexes. The `readWrite` role is sufficient.

use bson::{Document, doc};
use mongodb::{Database, error::Error};
use tidemill_policy::ViewKind;
use tracing::warn;

use super::{
    connection::detect_sharding,
    errors::{describe_error, get_command_error_code},
};
use crate::backend::collection::{Collection, field};

const NAMESPACE_EXISTS: i32 = 48;

/// `end` precedes `start` because it only grows: a document that changes during an ascending scan moves
/// ahead of the cursor and cannot be missed. `sequence` keeps the order of ties stable, and `start`
/// lets the server filter without fetching the document.
pub(super) fn build_time_index() -> Document {
    doc! { field::SERIES: 1, field::END: 1, field::SEQUENCE: 1, field::START: 1 }
}

pub(super) async fn create_collections(database: &Database) -> Result<(), Error> {
    let with_compressor = |compressor: &str| {
        doc! { "wiredTiger": { "configString": format!("block_compressor={compressor}") } }
    };
    let existing_names = database.list_collection_names().await?;
    for collection in Collection::all().filter(|collection| collection.shard_key_field().is_some()) {
        let name = collection.name();
        let index = match collection {
            Collection::Journal(_) => None,
            Collection::View(ViewKind::Hours) => Some(doc! { field::SERIES: 1, field::HOUR_START: 1 }),
            Collection::View(ViewKind::Fleet) => Some(doc! { field::GROUP: 1, field::START: 1 }),
            Collection::View(_) => Some(doc! { field::SERIES: 1, field::START: 1 }),
            _ => Some(build_time_index()),
        };
        let options = if index.is_some() {
            doc! { "storageEngine": with_compressor("zstd") }
        } else {
            doc! {
                "storageEngine": with_compressor("none"),
                "clusteredIndex": { "key": { field::ID: 1 }, "unique": true },
            }
        };
        if !existing_names.iter().any(|existing_name| existing_name == name) {
            create_collection(database, name, options).await?;
        }
        if let Some(index) = index {
            let indexes = [doc! { "key": index, "name": "time" }];
            database.run_command(doc! { "createIndexes": name, "indexes": indexes.as_slice() }).await?;
        }
    }
    if detect_sharding(database).await? {
        shard_collections(database).await?;
    }
    Ok(())
}

/// Retries without `options` if the server rejects them, as some hosted services do. They affect only
/// performance.
async fn create_collection(database: &Database, name: &str, options: Document) -> Result<(), Error> {
    let mut command = doc! { "create": name };
    command.extend(options);
    let result = match database.run_command(command).await {
        Err(error) if get_command_error_code(&error).is_some() => {
            database.run_command(doc! { "create": name }).await
        }
        result => result,
    };
    match result {
        Err(error) if get_command_error_code(&error) != Some(NAMESPACE_EXISTS) => Err(error),
        _ => Ok(()),
    }
}

async fn shard_collections(database: &Database) -> Result<(), Error> {
    for collection in Collection::all() {
        let Some(shard_key) = collection.shard_key_field() else { continue };
        let namespace = format!("{}.{}", database.name(), collection.name());
        let command = doc! { "shardCollection": &namespace, "key": { shard_key: "hashed" } };
        match database.client().database("admin").run_command(command).await {
            Err(error) if get_command_error_code(&error).is_some() => {
                warn!("{namespace} was not sharded by a hash of {shard_key}: {}", describe_error(&error));
            }
            result => drop(result?),
        }
    }
    Ok(())
}
