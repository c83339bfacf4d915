//! The HTTP API and the dashboard.
//!
//! A handler parses the query string, calls the query engine or the admin layer, and encodes the result.
//! The route table in `routes` generates both the router and the OpenAPI document.

mod assets;
mod context;
mod encoding;
mod error;
mod external_schemas;
mod handlers;
mod limits;
mod middleware;
mod openapi;
mod parameters;
mod query_string;
mod responses;
mod router;
mod routes;
mod service;
mod status_registry;
mod store_monitor;
mod tables;
#[cfg(test)]
mod tests;

pub use encoding::damage::DAMAGE_HEADER;
pub use limits::RequestLimits;
pub use responses::{ComponentStatus, ErrorResponse, SeriesRow, StatusResponse};
pub use service::{ApiSettings, DEFAULT_HTTP_ADDRESS, start};
