//! The interface between the view builder and the layouts of the per-series views.

use bson::RawDocumentBuf;
use tidemill_core::{TimeRange, Timestamp};

/// Accumulates the contents of one document at a time.
pub(crate) trait DocumentLayout: Send + Sync {
    fn add_sample(&mut self, time: Timestamp, value: f64);

    /// Adds an interval in which `value` held. Returns false, and adds nothing, if the document is full.
    fn try_add_interval(&mut self, range: TimeRange, value: f64) -> bool;

    /// Appends the accumulated fields to `body` and resets the layout. Returns the start of the document, or
    /// `None` if `window` has no document.
    fn flush_fields(&mut self, window: TimeRange, body: &mut RawDocumentBuf) -> Option<Timestamp>;
}
