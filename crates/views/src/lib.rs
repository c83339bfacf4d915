//! The materialized views `hours`, `bins`, `fleet` and `changes`: building, refreshing, reading and recommending.
//!
//! A view document is a pure function of samples and settings. [`ViewRefresher`] keeps the stored documents
//! current where storage materializes them, and [`ViewReader`] computes them on demand on any backend.

mod builder;
mod error;
mod fleet;
mod layout;
mod reader;
mod recommendation;
mod refresh;
mod series_view;
mod size_estimate;
#[cfg(test)]
mod tests;

pub use builder::ViewOutput;
pub use error::ViewError;
pub use fleet::{FleetMembers, build_fleet_documents, list_group_members};
pub use reader::{DocumentCursor, DocumentsRequest, FleetRequest, RecommendationRequest, ViewReader};
pub use recommendation::{Recommendation, ViewCandidate};
pub use refresh::{RefreshStatistic, ViewRefresher};
pub use series_view::build_view_documents;
pub use size_estimate::{ViewSizeEstimate, estimate_view_sizes};
