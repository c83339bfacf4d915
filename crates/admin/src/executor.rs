//! Runs operations and logs the mutations that they make.

use std::fmt::Display;

use tidemill_core::SeriesName;
use tidemill_runtime::Clock;
use tidemill_storage::Storage;
use tracing::info;

use crate::{actor::Actor, error::AdminError};

/// Bounds the length of a log line, since one operation can affect thousands of series.
const MAX_LOGGED_SERIES: usize = 10;

/// Plans and executes operations on one store. Cheap to clone.
#[derive(Clone)]
pub struct Admin {
    pub(crate) storage: Storage,
    pub(crate) clock: Clock,
}

impl Admin {
    pub fn new(storage: Storage, clock: Clock) -> Admin {
        Admin { storage, clock }
    }

    /// Applies `operation`, and logs each mutation that it makes with `actor`. After an error, the operation
    /// may have been applied in part.
    pub async fn execute<O: Operation>(&self, actor: &Actor, operation: O) -> Result<O::Output, AdminError> {
        operation.apply(&Context { storage: &self.storage, clock: &self.clock, actor }).await
    }
}

/// An administrative action. Other crates cannot construct the context of [`Operation::apply`], so they can
/// run an operation only through [`Admin::execute`].
pub trait Operation {
    type Output;

    fn apply(self, context: &Context<'_>) -> impl Future<Output = Result<Self::Output, AdminError>> + Send;
}

/// The environment of one call of [`Admin::execute`].
pub struct Context<'a> {
    pub(crate) storage: &'a Storage,
    pub(crate) clock: &'a Clock,
    actor: &'a Actor,
}

impl Context<'_> {
    /// Call this before the mutation's first write: a mutation that fails or is interrupted may still take
    /// effect, and must then have a log line.
    pub(crate) fn log_mutation(&self, action: &'static str, target: impl Display) {
        log_mutation(self.actor, action, target);
    }
}

pub(crate) fn log_mutation(actor: &Actor, action: &'static str, target: impl Display) {
    info!(actor = %actor, action, target = %target, "admin: executing an operation");
}

/// Summarizes a set of series for [`Context::log_mutation`].
pub(crate) fn format_series_list<'a>(names: impl ExactSizeIterator<Item = &'a SeriesName>) -> String {
    let omitted_count = names.len().saturating_sub(MAX_LOGGED_SERIES);
    let listed = names.take(MAX_LOGGED_SERIES).map(SeriesName::as_str).collect::<Vec<_>>().join(", ");
    if omitted_count == 0 { listed } else { format!("{listed} and {omitted_count} more series") }
}
