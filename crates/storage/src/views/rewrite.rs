//! Conditional replacement of one series' or group's view documents.

use std::{collections::BTreeMap, mem::take};

use bson::RawDocument;
use serde::Deserialize;
use tidemill_core::{DurationMs, TimeRange, Timestamp, VALID_TIME_RANGE};
use tidemill_policy::{SlotWidth, ViewKind};

use super::document::{ViewDocument, format_view_key, parse_key_time};
use crate::{
    backend::{Collection, ConditionalWrite, DocumentQuery, Projection, Revision, UNLIMITED},
    database::Database,
    document::{encode_raw_write, encode_unchecked_write},
    error::StorageError,
};

const LIST_PAGE_SIZE: u32 = 10_000;

#[derive(Deserialize)]
struct ViewHeader {
    /// Only in `hours` documents.
    #[serde(rename = "slot_ms")]
    slot_width: Option<DurationMs>,
}

/// The revisions of one target's documents as they were before its samples were read, and the planned
/// writes. Each write is conditional on its revision, so a slow refresh cannot overwrite a newer result.
pub struct ViewRewrite {
    view: ViewKind,
    target: String,
    existing: BTreeMap<String, (Revision, ViewHeader)>,
    /// All documents that start before this time have been listed.
    pub listed_until: Timestamp,
    writes: Vec<ConditionalWrite>,
    patch: Option<ConditionalWrite>,
    deletions: Vec<(String, Revision)>,
}

impl ViewRewrite {
    /// Lists all documents that start within `required_range`, and one page of those that follow.
    pub(super) async fn list_revisions(
        database: &Database,
        view: ViewKind,
        target: &str,
        required_range: TimeRange,
    ) -> Result<ViewRewrite, StorageError> {
        let mut rewrite = ViewRewrite {
            view,
            target: target.to_owned(),
            existing: BTreeMap::new(),
            listed_until: Timestamp::MAX,
            writes: Vec::new(),
            patch: None,
            deletions: Vec::new(),
        };
        let following_range = TimeRange { from: required_range.to, to: VALID_TIME_RANGE.to };
        for (range, limit) in [(required_range, UNLIMITED), (following_range, LIST_PAGE_SIZE)] {
            if range.from >= range.to {
                continue;
            }
            let query = DocumentQuery::KeyRange {
                from: rewrite.format_key(range.from),
                to: rewrite.format_key(range.to),
                limit,
            };
            let headers =
                database.find::<ViewHeader>(Collection::View(view), query, Projection::Header).await?;
            if let Some(last_header) = headers.get(limit as usize - 1) {
                rewrite.listed_until = parse_key_time(&last_header.key).ok_or_else(|| {
                    StorageError::corrupt(&last_header.key, "the key contains no timestamp")
                })?;
            }
            rewrite
                .existing
                .extend(headers.into_iter().map(|stored| (stored.key, (stored.revision, stored.body))));
        }
        Ok(rewrite)
    }

    fn format_key(&self, start: Timestamp) -> String {
        format_view_key(
            &self.target,
            start.clamp(VALID_TIME_RANGE.from, VALID_TIME_RANGE.to),
            self.view == ViewKind::Changes,
        )
    }

    /// The start of the first listed document.
    pub fn first_start(&self) -> Option<Timestamp> {
        parse_key_time(self.existing.keys().next()?)
    }

    /// Plans to write `documents`, and to delete every other listed document that starts within `range`.
    pub fn plan_documents(&mut self, range: Option<TimeRange>, documents: &[ViewDocument]) {
        let has_checksums = Collection::View(self.view).has_checksums();
        let encode = if has_checksums { encode_raw_write } else { encode_unchecked_write };
        for ViewDocument { key, body, .. } in documents {
            let revision = self.existing.remove(key).map_or(Revision::ABSENT, |(revision, _)| revision);
            self.writes.push(encode(key.clone(), revision, body));
        }
        if let Some(range) = range {
            let key_range = self.format_key(range.from)..self.format_key(range.to);
            let obsolete = take(&mut self.existing).into_iter().filter(|(key, _)| key_range.contains(key));
            self.deletions.extend(obsolete.map(|(key, (revision, _))| (key, revision)));
        }
    }

    /// Whether an `hours` document with this `start` and `slot_width` is stored.
    pub fn has_hour(&self, start: Timestamp, slot_width: SlotWidth) -> bool {
        self.existing
            .get(&self.format_key(start))
            .is_some_and(|(_, header)| header.slot_width == Some(slot_width.width()))
    }

    /// Plans to set only `fields` in the document for which [`ViewRewrite::has_hour`] holds.
    pub fn plan_patch(&mut self, start: Timestamp, fields: &RawDocument) {
        let key = self.format_key(start);
        self.patch =
            self.existing.get(&key).map(|(revision, _)| encode_unchecked_write(key, *revision, fields));
    }

    /// The number of planned writes and patches.
    pub fn document_count(&self) -> usize {
        self.writes.len() + self.patch.iter().len()
    }

    /// The size of the planned writes and patches.
    pub fn byte_count(&self) -> usize {
        self.writes.iter().chain(&self.patch).map(|write| write.document.as_bytes().len()).sum()
    }
}

/// Executes the plans, and returns for each rewrite whether it had no conflict.
pub(super) async fn write_rewrites(
    database: &Database,
    mut rewrites: Vec<ViewRewrite>,
) -> Result<Vec<bool>, StorageError> {
    let mut is_complete = vec![true; rewrites.len()];
    for view in ViewKind::ALL {
        let collection = Collection::View(view);
        // Each list of indexes holds the index of the rewrite for each write or patch.
        let mut writes = Vec::new();
        let mut write_indexes = Vec::new();
        let mut patches = Vec::new();
        let mut patch_indexes = Vec::new();
        let mut deletions = Vec::new();
        for (index, rewrite) in rewrites.iter_mut().enumerate().filter(|(_, rewrite)| rewrite.view == view) {
            writes.append(&mut rewrite.writes);
            write_indexes.resize(writes.len(), index);
            patches.extend(rewrite.patch.take());
            patch_indexes.resize(patches.len(), index);
            deletions.push((index, take(&mut rewrite.deletions)));
        }
        for (index, is_applied) in
            write_indexes.into_iter().zip(database.compare_and_swap(collection, writes).await?)
        {
            is_complete[index] &= is_applied;
        }
        if !patches.is_empty() && !database.get_backend().await?.patch(collection, patches).await? {
            patch_indexes.into_iter().for_each(|index| is_complete[index] = false);
        }
        for (index, versions) in deletions {
            is_complete[index] &= database.delete_if_revision(collection, versions).await?;
        }
    }
    Ok(is_complete)
}
