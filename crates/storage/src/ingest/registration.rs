//! Creates catalog entries, and assigns partitions to the sources that write to them.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use tidemill_core::{SeriesKind, SeriesName};

use crate::{
    backend::Collection,
    catalog::{Catalog, SeriesMetadata, SeriesRegistration},
    error::StorageError,
    invalidation::schedule_backfill,
    partition::{PartitionAllocator, PartitionId},
};

pub(crate) struct RegistrationOutcome {
    pub series_list: Vec<SeriesMetadata>,
    pub partitions_with_new_series: BTreeSet<PartitionId>,
}

/// Creates the series that do not exist, and assigns a partition for each registration without a conflict.
///
/// Every returned entry has just been written, even if it is unchanged. An entry that was only read could
/// still be lost in a crash, and a writer that had cached it would append to an unlisted partition.
pub(crate) async fn register_series(
    catalog: &Catalog,
    kind: SeriesKind,
    registrations: &[SeriesRegistration<'_>],
) -> Result<RegistrationOutcome, StorageError> {
    let database = catalog.database();
    let mut registrations_by_series: BTreeMap<&str, Vec<SeriesRegistration>> = BTreeMap::new();
    for registration in registrations {
        registrations_by_series.entry(registration.series.as_str()).or_default().push(*registration);
    }
    let names: Vec<_> =
        registrations_by_series.values().map(|registrations| registrations[0].series).collect();
    let existing_series = catalog.get_series_including_deleted(names).await?;
    let slot_counts = count_required_slots(kind, registrations, &existing_series);
    let mut allocator = PartitionAllocator::reserve_slots(database, kind, slot_counts).await?;

    let mut partitions_with_new_series = BTreeSet::new();
    let apply_registrations = |name: &str, series: Option<SeriesMetadata>| {
        let registrations = &registrations_by_series[name];
        let mut series = series
            .unwrap_or_else(|| SeriesMetadata::new(registrations[0].series, kind, registrations[0].unit));
        for registration in registrations {
            if series.is_registered(kind, registration) {
                continue;
            }
            series.recreate(kind, registration.unit);
            if series.accepts_labels(registration) {
                series.labels = registration.labels.clone();
                series.labels_accepted_at = registration.accepted_at;
            }
            if series.find_partition(registration.source).is_none() {
                let partition = allocator.allocate_partition(registration.source);
                partitions_with_new_series.insert(partition.clone());
                series.partitions.push(partition);
            }
        }
        Some(series)
    };
    let keys = registrations_by_series.keys().map(|name| (*name).to_owned()).collect();
    let written = database.update(Collection::Series, keys, apply_registrations).await?;
    let series_list: Vec<_> = written.into_iter().map(|stored| stored.body).collect();
    if kind == SeriesKind::Stream {
        schedule_backfill(database, &Vec::from_iter(&series_list), |series| {
            !existing_series.contains_key(&series.name)
        })
        .await?;
    }
    Ok(RegistrationOutcome { series_list, partitions_with_new_series })
}

/// Returns each source with the number of its series that need a partition.
fn count_required_slots<'a>(
    kind: SeriesKind,
    registrations: &[SeriesRegistration<'a>],
    existing_series: &HashMap<SeriesName, SeriesMetadata>,
) -> Vec<(&'a str, u32)> {
    let mut new_series_by_source: HashMap<&str, BTreeSet<&SeriesName>> = HashMap::new();
    for registration in registrations {
        let needs_partition = existing_series.get(registration.series).is_none_or(|series| {
            !series.is_registered(kind, registration) && series.find_partition(registration.source).is_none()
        });
        new_series_by_source
            .entry(registration.source)
            .or_default()
            .extend(needs_partition.then_some(registration.series));
    }
    new_series_by_source.into_iter().map(|(source, names)| (source, names.len() as u32)).collect()
}
