//! Finds damaged documents, quarantines them, and records what was lost.
//!
//! A reader fails, or reports a gap, for the series and the range of a damaged block, bucket or rollup. A
//! compaction or a purge that needs such a document quarantines it. Any process quarantines a damaged journal
//! entry, because it holds many series. The loss is in the catalog before the document is deleted.

pub(crate) mod check;
pub(crate) mod extent;
pub(crate) mod loss;
pub(crate) mod quarantine;
pub(crate) mod report;
