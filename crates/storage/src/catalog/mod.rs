//! The catalog: which series exist, with their kind, unit, labels, partitions and mutations.

mod lookup;
mod rebuild;
mod series;

pub use lookup::Catalog;
pub(crate) use rebuild::rebuild_entries;
pub use series::SeriesMetadata;
pub(crate) use series::SeriesRegistration;
