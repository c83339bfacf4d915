//! The read path. A series' data is the union of its journal records and its documents.

mod events;
mod gap_scan;
mod points;
mod reader;
mod resolved_scan;
mod scan;
mod validation;

pub use reader::{PendingSnapshot, Reader, SeriesSnapshot};
pub use resolved_scan::ResolvedScan;
pub use scan::{PointScan, ScanItem};
pub(crate) use validation::ValidationScope;
