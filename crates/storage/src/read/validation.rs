//! Decides when the epoch of a read is validated.
//!
//! By default, a snapshot validates its epoch after each read and before it returns the result. Within a
//! [`ValidationScope`], all validations are deferred to one request at the end. A snapshot that outlives its
//! scope returns to the default, so no caller can skip the validation.

use std::sync::{Arc, Mutex};

use tidemill_runtime::lock_mutex;

use crate::catalog::SeriesMetadata;

/// A snapshot's reference to its scope. The default refers to no scope.
#[derive(Clone, Default)]
pub(super) struct ScopeHandle {
    /// The series whose validation is deferred, or `None` if the scope has ended.
    deferred_series: Arc<Mutex<Option<Vec<Arc<SeriesMetadata>>>>>,
}

impl ScopeHandle {
    /// Adds `series` to those that the scope's owner validates.
    pub fn register_series(&self, series: &Arc<SeriesMetadata>) {
        if let Some(deferred_series) = &mut *lock_mutex(&self.deferred_series) {
            deferred_series.push(Arc::clone(series));
        }
    }

    pub fn is_open(&self) -> bool {
        lock_mutex(&self.deferred_series).is_some()
    }
}

/// Defers validations until it is closed or dropped.
pub(crate) struct ValidationScope(ScopeHandle);

impl ValidationScope {
    pub fn open() -> ValidationScope {
        ValidationScope(ScopeHandle { deferred_series: Arc::new(Mutex::new(Some(Vec::new()))) })
    }

    pub(super) fn create_handle(&self) -> ScopeHandle {
        self.0.clone()
    }

    /// Ends the scope. The caller must then validate the returned series.
    pub fn close(self) -> Vec<Arc<SeriesMetadata>> {
        lock_mutex(&self.0.deferred_series).take().unwrap_or_default()
    }
}

impl Drop for ValidationScope {
    fn drop(&mut self) {
        lock_mutex(&self.0.deferred_series).take();
    }
}
