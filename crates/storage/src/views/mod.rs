//! The documents of the materialized views, and the protocol that refreshes them.

mod document;
mod refresh;
mod rewrite;
mod store;

pub use document::{ViewDocument, encode_view_document, format_view_key};
pub use refresh::{Refresh, RefreshConflicts, SeriesRewriteRequest};
pub use rewrite::ViewRewrite;
pub use store::ViewStore;
