//! The stored owner and shares of a device, and the handle that changes them.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{
    backend::Collection, database::Database, error::StorageError, metadata::invalidate_catalog_caches,
};

/// The document of a device, under `<site>/<device>`, or of a site, which has only `shared_with`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceGrants {
    #[serde(rename = "owner")]
    pub owner: Option<String>,
    #[serde(rename = "shared_with")]
    pub shared_with: BTreeSet<String>,
    /// True if an admin chose the owner, which may then be of another site.
    #[serde(rename = "is_assigned")]
    pub(super) is_assigned: bool,
    /// True once an admin has withdrawn access, after which a history of writes to the device grants none.
    #[serde(rename = "is_restricted")]
    pub(super) is_restricted: bool,
}

/// Lists and changes the owners of devices. A change reaches every writer before it returns.
#[derive(Clone)]
pub struct Ownership {
    database: Database,
}

impl Ownership {
    pub(crate) fn new(database: &Database) -> Ownership {
        Ownership { database: database.clone() }
    }

    /// Returns the grants of each site and device whose name starts with `prefix`.
    pub async fn list_grants(&self, prefix: &str) -> Result<BTreeMap<String, DeviceGrants>, StorageError> {
        let documents = self.database.find_by_prefix(Collection::Owners, prefix).await?;
        Ok(documents.into_iter().map(|stored| (stored.key, stored.body)).collect())
    }

    /// Lets `login` write to `target`, which is a device or a whole site.
    pub async fn add_share(&self, target: &str, login: &str) -> Result<(), StorageError> {
        self.update_grants(vec![target.to_owned()], |grants| {
            grants.shared_with.insert(login.to_owned());
        })
        .await
    }

    /// Reverses [`Ownership::add_share`].
    pub async fn remove_share(&self, target: &str, login: &str) -> Result<(), StorageError> {
        self.update_grants(vec![target.to_owned()], |grants| {
            grants.shared_with.remove(login);
            grants.is_restricted = true;
        })
        .await
    }

    /// Makes `login` the owner of each of the distinct `devices`. The previous owner loses its access.
    pub async fn set_owner(&self, devices: Vec<String>, login: &str) -> Result<(), StorageError> {
        self.update_grants(devices, |grants| {
            if let Some(previous_owner) = grants.owner.replace(login.to_owned()) {
                grants.shared_with.remove(&previous_owner);
            }
            grants.shared_with.remove(login);
            grants.is_assigned = true;
            grants.is_restricted = true;
        })
        .await
    }

    async fn update_grants(
        &self,
        keys: Vec<String>,
        modify: impl Fn(&mut DeviceGrants),
    ) -> Result<(), StorageError> {
        let modify_document = |_: &str, stored: Option<DeviceGrants>| {
            let mut grants = stored.unwrap_or_default();
            modify(&mut grants);
            Some(grants)
        };
        self.database.update(Collection::Owners, keys, modify_document).await?;
        invalidate_catalog_caches(&self.database).await
    }
}
