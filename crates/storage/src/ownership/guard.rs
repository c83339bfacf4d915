//! Decides, before an append, which columns their logins may write.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use tidemill_core::{
    Attribution, PackedColumns, Publisher, Record, SeriesName, SeriesNameRef, get_device_key,
};
use tokio::time::Instant;

use super::grants::DeviceGrants;
use crate::{
    backend::{Collection, DocumentQuery, Projection, field},
    catalog::Catalog,
    document::Stored,
    error::StorageError,
};

const DAMAGED_OWNER_REASON: &str = "the record of the device's owner is damaged; run `tidemill check --repair`, then `tidemill rejects retry`";

/// The index of a batch, and of a column within it.
type ColumnIndex = (usize, usize);

/// A column that the cached grants do not admit.
struct WriteRequest<'a> {
    index: ColumnIndex,
    source: &'a str,
    series: SeriesNameRef<'a>,
    attribution: &'a Attribution,
}

/// Caches the grants that admit columns. A denial is never cached, and costs one read for each append.
#[derive(Default)]
pub(crate) struct OwnershipGuard {
    grants: foldhash::HashMap<String, DeviceGrants>,
    /// When the oldest of `grants` was read.
    read_at: Option<Instant>,
}

fn get_site(name: &str) -> &str {
    name.split_once('/').map_or(name, |(site, _)| site)
}

impl OwnershipGuard {
    /// Returns the reason for each column of the `(source, columns)` pairs that must not be stored. Claims each
    /// device without an owner for the first login that may write to it.
    ///
    /// Grants that were read before `valid_after` are read again, as of `now`.
    pub async fn find_denied_columns<R: Record>(
        &mut self,
        catalog: &Catalog,
        batches: Vec<(&str, &PackedColumns<R>)>,
        valid_after: Instant,
        now: Instant,
    ) -> Result<HashMap<ColumnIndex, String>, StorageError> {
        if self.read_at.is_none_or(|read_at| read_at < valid_after) {
            *self = OwnershipGuard { read_at: Some(now), ..OwnershipGuard::default() };
        }
        let mut requests_by_device = self.collect_requests(&batches);
        if requests_by_device.is_empty() {
            return Ok(HashMap::new());
        }
        let damaged_keys = self.load_and_claim(catalog, &requests_by_device).await?;
        self.remove_admitted(&mut requests_by_device);
        self.share_with_earlier_sources(catalog, &requests_by_device).await?;
        self.remove_admitted(&mut requests_by_device);

        let mut denials = HashMap::new();
        for (device, requests) in &requests_by_device {
            for request in requests {
                let reason = if damaged_keys.contains(*device) {
                    DAMAGED_OWNER_REASON.to_owned()
                } else {
                    describe_denial(device, &request.attribution.publisher, self.has_owner(device))
                };
                denials.insert(request.index, reason);
            }
        }
        Ok(denials)
    }

    fn collect_requests<'a, R: Record>(
        &self,
        batches: &[(&'a str, &'a PackedColumns<R>)],
    ) -> BTreeMap<&'a str, Vec<WriteRequest<'a>>> {
        let mut requests_by_device: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (batch_index, &(source, columns)) in batches.iter().enumerate() {
            if !columns.has_attributions() {
                continue;
            }
            // The series of a device are usually adjacent, and then need only one lookup.
            let mut last_admitted = None;
            for (column_index, column) in columns.iter().enumerate() {
                let Some(attribution) = column.attribution else { continue };
                let device = get_device_key(column.series.as_str());
                let identity = Some((device, Arc::as_ptr(attribution)));
                if identity == last_admitted || self.is_owner(device, &attribution.publisher) {
                    last_admitted = identity;
                } else if !(self.has_owner(device) && self.is_shared(device, &attribution.publisher)) {
                    let index = (batch_index, column_index);
                    let request = WriteRequest { index, source, series: column.series, attribution };
                    requests_by_device.entry(device).or_default().push(request);
                }
            }
        }
        requests_by_device
    }

    fn has_owner(&self, device: &str) -> bool {
        self.grants.get(device).is_some_and(|grants| grants.owner.is_some())
    }

    fn is_owner(&self, device: &str, publisher: &Publisher) -> bool {
        self.grants.get(device).is_some_and(|grants| {
            grants.owner.as_ref() == Some(&publisher.login)
                && (grants.is_assigned || publisher.is_within_site(device))
        })
    }

    fn is_shared(&self, device: &str, publisher: &Publisher) -> bool {
        [device, get_site(device)].into_iter().any(|key| {
            self.grants.get(key).is_some_and(|grants| grants.shared_with.contains(&publisher.login))
        })
    }

    fn remove_admitted(&self, requests_by_device: &mut BTreeMap<&str, Vec<WriteRequest<'_>>>) {
        for (device, requests) in requests_by_device {
            requests.retain(|WriteRequest { attribution: Attribution { publisher, .. }, .. }| {
                !self.is_owner(device, publisher) && !self.is_shared(device, publisher)
            });
        }
    }

    /// Reads the grants of the requested devices and of their sites, and gives the devices their first owners.
    /// Returns the keys of the damaged documents, which admit nobody and must not stop the other devices.
    async fn load_and_claim(
        &mut self,
        catalog: &Catalog,
        requests_by_device: &BTreeMap<&str, Vec<WriteRequest<'_>>>,
    ) -> Result<BTreeSet<String>, StorageError> {
        let database = catalog.database();
        let keys: BTreeSet<&str> =
            requests_by_device.keys().flat_map(|device| [*device, get_site(device)]).collect();
        let query = DocumentQuery::Keys(keys.into_iter().map(str::to_owned).collect());
        let mut damaged_keys = BTreeSet::new();
        for document in database.find_raw(Collection::Owners, query, Projection::Full).await? {
            let key = document.get_str(field::ID).unwrap_or_default().to_owned();
            match Stored::decode(&document) {
                Ok(stored) => drop(self.grants.insert(key, stored.body)),
                Err(_) => {
                    self.grants.remove(&key);
                    damaged_keys.insert(key);
                }
            }
        }

        let mut claimants = HashMap::new();
        for (device, requests) in requests_by_device {
            let can_claim = |WriteRequest { attribution, .. }: &&WriteRequest| {
                !attribution.is_reserved
                    && (attribution.publisher.is_within_site(device)
                        || self.is_shared(device, &attribution.publisher))
            };
            if !self.has_owner(device)
                && !damaged_keys.contains(*device)
                && let Some(request) = requests.iter().find(can_claim)
            {
                claimants.insert((*device).to_owned(), request.attribution.publisher.login.clone());
            }
        }
        // Another writer's claim may have come first, and is then written again unchanged.
        let claim = |device: &str, stored: Option<DeviceGrants>| {
            let mut grants = stored.unwrap_or_default();
            grants.owner.get_or_insert_with(|| claimants[device].clone());
            Some(grants)
        };
        let written = database.update(Collection::Owners, claimants.keys().cloned().collect(), claim).await?;
        self.grants.extend(written.into_iter().map(|stored| (stored.key, stored.body)));
        Ok(damaged_keys)
    }

    /// Shares a device with each edge of its site that wrote to it before it had an owner. The series' partitions
    /// prove that, because a denied source never gets one.
    async fn share_with_earlier_sources(
        &mut self,
        catalog: &Catalog,
        requests_by_device: &BTreeMap<&str, Vec<WriteRequest<'_>>>,
    ) -> Result<(), StorageError> {
        let mut candidates = Vec::new();
        for (device, requests) in requests_by_device {
            for request in requests {
                let publisher = &request.attribution.publisher;
                if request.source.split_once('/').is_some_and(|(_, name)| name == publisher.login)
                    && publisher.is_within_site(device)
                    && self.grants.get(*device).is_some_and(|grants| !grants.is_restricted)
                {
                    candidates.push((*device, SeriesName::from(request.series), request));
                }
            }
        }
        let names = Vec::from_iter(BTreeSet::from_iter(candidates.iter().map(|(_, name, _)| name)));
        let entries = catalog.get_series_including_deleted(names).await?;
        let mut logins_by_device: HashMap<String, Vec<String>> = HashMap::new();
        for (device, name, request) in &candidates {
            if entries.get(name).is_some_and(|series| series.find_partition(request.source).is_some()) {
                let login = request.attribution.publisher.login.clone();
                logins_by_device.entry((*device).to_owned()).or_default().push(login);
            }
        }
        let share = |device: &str, stored: Option<DeviceGrants>| {
            let mut grants = stored.filter(|grants| !grants.is_restricted)?;
            grants.shared_with.extend(logins_by_device[device].clone());
            Some(grants)
        };
        let devices = logins_by_device.keys().cloned().collect();
        let written = catalog.database().update(Collection::Owners, devices, share).await?;
        self.grants.extend(written.into_iter().map(|stored| (stored.key, stored.body)));
        Ok(())
    }
}

/// Does not name the owner, because an ack carries the text to the denied login.
fn describe_denial(device: &str, publisher: &Publisher, has_owner: bool) -> String {
    let login = &publisher.login;
    let cause = match &publisher.site {
        Some(site) if !publisher.is_within_site(device) => {
            format!("the login {login} is restricted to the site {site}")
        }
        _ if has_owner => format!("the device is fed by a login other than {login}"),
        _ => format!("the device has a login of its own, which is not {login}"),
    };
    format!(
        "{cause}; allow it with `tidemill device share {device} {login}` or `hand-over`, then run `tidemill rejects retry`"
    )
}
