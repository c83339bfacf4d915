//! Generates the OpenAPI document from the parameter types, the response types and the tables.

mod document;
mod schema_registry;

pub(crate) use document::{DOCUMENT_PATH, Endpoint, ResponseContent, build_document};
pub(crate) use schema_registry::{SchemaRegistry, any_of, array_of};
