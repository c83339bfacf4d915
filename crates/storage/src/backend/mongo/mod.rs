//! The MongoDB backend, for a standalone server, a replica set or a sharded cluster.

mod adapter;
mod connection;
mod errors;
mod reads;
mod schema;
mod users;
mod writes;

pub(crate) use connection::MongoBackend;
pub use connection::validate_mongodb_uri;
pub use users::create_mongodb_users;
