//! Repairs a damaged store.

use tidemill_runtime::Clock;
use tidemill_storage::{CheckResult, Storage};

use crate::{
    actor::Actor,
    copy::EmbeddedStorePath,
    error::AdminError,
    executor::{Admin, Context, Operation, log_mutation},
};

/// Quarantines each damaged document, records the losses, and rebuilds what other documents determine.
pub struct Repair;

impl Operation for Repair {
    type Output = CheckResult;

    async fn apply(self, context: &Context<'_>) -> Result<CheckResult, AdminError> {
        context.log_mutation("repair", context.storage.name());
        Ok(context.storage.checker().repair_store().await?)
    }
}

impl Admin {
    /// Opens an embedded store for [`Repair`]. A damaged file cannot be opened, so it is replaced here with its
    /// readable rows, which fails while another process has the store open.
    pub fn open_for_repair(
        actor: &Actor,
        path: &EmbeddedStorePath,
        clock: Clock,
    ) -> Result<Admin, AdminError> {
        let log_salvage = || log_mutation(actor, "salvage", path.as_path().display());
        Ok(Admin::new(Storage::open_sqlite_repairing(path.as_path(), log_salvage, clock.clone())?, clock))
    }
}
