//! Changes which logins may write to a device.

use tidemill_core::validate_name_segment;

use crate::{
    error::AdminError,
    executor::{Context, Operation},
};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum OwnershipChange {
    /// The login may write to the target, in addition to its owner.
    Share,
    /// Reverses [`OwnershipChange::Share`].
    Unshare,
    /// The login replaces the owner. With a site as the target, this applies to each of its devices that
    /// `previous_owner` owns, or else that any login owns.
    HandOver { previous_owner: Option<String> },
}

/// Executing it returns the names of the affected devices or site.
#[derive(Debug, Clone)]
pub struct ChangeOwnership {
    /// A site or a `site/device`, which need not exist yet.
    pub target: String,
    pub login: String,
    pub change: OwnershipChange,
}

impl Operation for ChangeOwnership {
    type Output = Vec<String>;

    async fn apply(self, context: &Context<'_>) -> Result<Vec<String>, AdminError> {
        let ChangeOwnership { target, login, change } = self;
        if target.splitn(2, '/').any(|segment| validate_name_segment(segment).is_err()) {
            return Err(AdminError::InvalidOwnershipTarget { target });
        }
        let ownership = context.storage.ownership();
        match change {
            OwnershipChange::Share => {
                context.log_mutation("share", format!("{target} with {login}"));
                ownership.add_share(&target, &login).await?;
            }
            OwnershipChange::Unshare => {
                let grants = ownership.list_grants(&target).await?.remove(&target);
                if !grants.is_some_and(|grants| grants.shared_with.contains(&login)) {
                    return Err(AdminError::NotShared { target, login });
                }
                context.log_mutation("unshare", format!("{target} with {login}"));
                ownership.remove_share(&target, &login).await?;
            }
            OwnershipChange::HandOver { previous_owner } => {
                let devices = select_devices(context, &target, previous_owner).await?;
                context
                    .log_mutation("hand-over", format!("{} devices of {target} to {login}", devices.len()));
                ownership.set_owner(devices.clone(), &login).await?;
                return Ok(devices);
            }
        }
        Ok(vec![target])
    }
}

async fn select_devices(
    context: &Context<'_>,
    target: &str,
    previous_owner: Option<String>,
) -> Result<Vec<String>, AdminError> {
    if target.contains('/') && previous_owner.is_none() {
        return Ok(vec![target.to_owned()]);
    }
    let mut grants_by_device = context.storage.ownership().list_grants(target).await?;
    grants_by_device.retain(|device, grants| {
        (device == target || device.split('/').next() == Some(target))
            && grants.owner.is_some()
            && (previous_owner.is_none() || grants.owner == previous_owner)
    });
    if grants_by_device.is_empty() {
        let owner = previous_owner.unwrap_or_else(|| "any login".to_owned());
        return Err(AdminError::NoOwnedDevices { target: target.to_owned(), owner });
    }
    Ok(grants_by_device.into_keys().collect())
}
