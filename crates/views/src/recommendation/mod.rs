//! Recommends the view that suits a series, based only on its data.

mod input;
mod profile;
mod result;
mod selection;

pub(crate) use input::recommend_view;
pub use result::{Recommendation, ViewCandidate};
