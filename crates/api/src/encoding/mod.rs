//! Encodes query results as response bodies.

pub(crate) mod damage;
pub(crate) mod documents;
mod format;
pub(crate) mod prometheus;
pub(crate) mod samples;
pub(crate) mod streaming;
pub(crate) mod table;
pub(crate) mod table_stream;

pub(crate) use format::Format;
