//! Stores the series policy.

use tidemill_core::{DurationMs, MINUTE, Timestamp};
use tidemill_policy::Policy;

use crate::{
    error::AdminError,
    executor::{Context, Operation},
};

const MAX_CLOCK_SKEW: DurationMs = MINUTE;

/// Replaces the stored policy, which every service then uses. This deletes no history: see
/// [`ApplyRetention`](crate::ApplyRetention).
pub struct StorePolicy<'a> {
    pub policy: &'a Policy,
}

impl Operation for StorePolicy<'_> {
    type Output = ();

    async fn apply(self, context: &Context<'_>) -> Result<(), AdminError> {
        context.log_mutation("store-policy", "the series policy");
        Ok(context.storage.mutator().publish_dated_policy(self.policy, context.clock.now()).await?)
    }
}

/// The policy of a configuration file, which a service offers to the store as it starts.
///
/// A start is not a request to remove anything. The file therefore replaces only the parts that it has, which
/// are the rules and the labels, and nothing if it is older than the file of the stored policy.
#[derive(Debug, Clone)]
pub struct PolicyFile {
    pub policy: Policy,
    /// When the configuration file or its labels file was last modified.
    pub modified_at: Timestamp,
}

impl Operation for &PolicyFile {
    type Output = ();

    async fn apply(self, context: &Context<'_>) -> Result<(), AdminError> {
        let mutator = context.storage.mutator();
        let stored_policy = context.storage.catalog().get_policy().await?;
        let stored_time = mutator.get_policy_modification_time().await?;
        let now = context.clock.now();
        let modified_at = self.modified_at.min(now);
        // A time in the future was recorded by a clock that was ahead, and must not block every edit.
        let stored_time = stored_time.filter(|time| *time <= now + MAX_CLOCK_SKEW);
        if stored_time.is_some_and(|time| self.modified_at < time) {
            return Ok(());
        }
        let policy = self.policy.clone().fill_from(&stored_policy);
        let needs_time = stored_time.is_none() && self.policy != Policy::default();
        if policy != *stored_policy || needs_time {
            context.log_mutation("store-policy", "the series policy");
            mutator.publish_dated_policy(&policy, modified_at).await?;
        }
        Ok(())
    }
}
