//! A series' catalog entry.

use serde::{Deserialize, Serialize};
use tidemill_core::{Labels, MINUTE, SeriesKind, SeriesName, Timestamp, mutations::SeriesMutations};
use tidemill_policy::{EnabledViews, Policy};

use crate::{damage::loss::Loss, error::StorageError, partition::PartitionId};

/// The kind and unit are fixed by the first reading, until the series is deleted.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SeriesMetadata {
    #[serde(rename = "_id", skip_serializing)]
    pub name: SeriesName,
    #[serde(rename = "kind")]
    pub kind: SeriesKind,
    #[serde(rename = "unit")]
    pub unit: String,
    /// The journal partitions that may hold records of the series. Never empty.
    #[serde(rename = "lanes")]
    pub partitions: Vec<PartitionId>,
    /// The labels that a source sent, without those that the policy adds.
    #[serde(rename = "labels", default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// When the source accepted the batch that set `labels`.
    #[serde(rename = "labelled", default)]
    pub(crate) labels_accepted_at: Timestamp,
    #[serde(rename = "edits", default, skip_serializing_if = "SeriesMutations::is_empty")]
    pub mutations: SeriesMutations,
    /// Includes those that were deleted since. See [`SeriesMetadata::list_losses`].
    #[serde(rename = "losses", default, skip_serializing_if = "Vec::is_empty")]
    pub(super) losses: Vec<Loss>,
    /// The entry was derived from the series' documents, and takes its unit from the next reading.
    #[serde(rename = "is_rebuilt", default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_rebuilt: bool,
}

/// A source's request to write to a series.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SeriesRegistration<'a> {
    pub series: &'a SeriesName,
    pub unit: &'a str,
    pub labels: &'a Labels,
    pub source: &'a str,
    pub accepted_at: Timestamp,
    pub arrived_at: Timestamp,
}

impl SeriesMetadata {
    pub(crate) fn new(name: &SeriesName, kind: SeriesKind, unit: &str) -> SeriesMetadata {
        SeriesMetadata {
            name: name.clone(),
            kind,
            unit: unit.to_owned(),
            partitions: Vec::new(),
            labels: Labels::new(),
            labels_accepted_at: Timestamp::UNIX_EPOCH,
            mutations: SeriesMutations::default(),
            losses: Vec::new(),
            is_rebuilt: false,
        }
    }

    /// Returns the partition into which `source` writes this series.
    pub fn find_partition(&self, source: &str) -> Option<&PartitionId> {
        self.partitions.iter().find(|partition| partition.belongs_to(source))
    }

    /// Returns the ranges in which the series has lost readings to damage.
    pub fn list_losses(&self) -> Vec<Loss> {
        self.losses.iter().flat_map(|loss| loss.apply_tombstones(&self.mutations)).collect()
    }

    /// Adds `loss` in place of those that it covers. Only later tombstones apply to it, or those after
    /// `document_epoch` if that is the epoch of the lost document.
    pub(crate) fn add_loss(&mut self, loss: Loss, document_epoch: Option<u32>) {
        let parts = Loss { epoch: document_epoch.unwrap_or(self.mutations.epoch), ..loss }
            .apply_tombstones(&self.mutations);
        self.losses = self.list_losses();
        self.losses.retain(|earlier| !parts.iter().any(|part| part.covers(earlier)));
        self.losses.extend(parts);
    }

    pub fn resolve_views(&self, policy: &Policy) -> EnabledViews {
        policy.resolve(&self.name, self.kind, &self.labels).views
    }

    /// Returns why readings of `kind` and `unit` cannot be stored in this series, or `None` if they can.
    /// The text is stored as part of a rejection's key.
    pub fn describe_conflict(&self, kind: SeriesKind, unit: &str) -> Option<String> {
        if kind != self.kind {
            return Some(format!("the series is of kind {}, not {kind}", self.kind));
        }
        (unit != self.unit && !self.is_rebuilt)
            .then(|| format!("the series has the unit {:?}, not {unit:?}", self.unit))
    }

    /// Whether `registration` needs no change to this entry: a tombstone covers its batch, its kind or
    /// unit conflicts, or its partition and labels are already stored.
    pub(crate) fn is_registered(&self, kind: SeriesKind, registration: &SeriesRegistration) -> bool {
        let is_up_to_date = || {
            self.find_partition(registration.source).is_some()
                && !self.accepts_labels(registration)
                && !self.is_rebuilt
        };
        self.mutations.deletes_entire_batch(
            self.mutations.find_batch_position(registration.accepted_at, registration.arrived_at),
        ) || (!self.mutations.is_deleted
            && (self.describe_conflict(kind, registration.unit).is_some() || is_up_to_date()))
    }

    /// Whether the labels of `registration` replace the stored ones. The latest batch wins, and the
    /// labels themselves break a tie. Labels that a clock far ahead has dated yield to any batch.
    pub(crate) fn accepts_labels(&self, registration: &SeriesRegistration) -> bool {
        !registration.labels.is_empty()
            && *registration.labels != self.labels
            && ((registration.accepted_at, registration.labels) > (self.labels_accepted_at, &self.labels)
                || self.labels_accepted_at > registration.arrived_at + MINUTE)
    }

    /// If the series is deleted or rebuilt, creates it again with `kind` and `unit`. Its tombstones are kept.
    pub(crate) fn recreate(&mut self, kind: SeriesKind, unit: &str) {
        if std::mem::take(&mut self.mutations.is_deleted) | std::mem::take(&mut self.is_rebuilt) {
            if std::mem::replace(&mut self.kind, kind) != kind {
                self.partitions.clear();
            }
            unit.clone_into(&mut self.unit);
        }
    }

    /// Fails if a document was written at a later epoch than this entry's, which is then stale.
    pub(crate) fn check_document_epoch(&self, document_epoch: u32) -> Result<(), StorageError> {
        if document_epoch > self.mutations.epoch { Err(self.to_stale_error(document_epoch)) } else { Ok(()) }
    }

    pub(crate) fn to_stale_error(&self, actual_epoch: u32) -> StorageError {
        StorageError::StaleCatalogEntry {
            series: self.name.clone(),
            expected_epoch: self.mutations.epoch,
            actual_epoch,
        }
    }
}
