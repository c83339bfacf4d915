//! Passes on the gaps of renamed series. A format 1 rename left them in the tombstones of the old name.
//! Format 1 views hold a value across a gap, so those of each series with gaps are rebuilt.

use tidemill_core::{TimeRange, mutations::RenamedRecords};

use crate::{
    backend::{Backend, Collection, DocumentQuery, Projection, field},
    catalog::SeriesMetadata,
    document::{Stored, encode_write},
    error::StorageError,
};

const PAGE_BYTES: usize = 4 << 20;

/// Repeating this changes nothing. A catalog entry that does not decode is skipped.
pub(super) async fn transfer_renamed_gaps(backend: &dyn Backend) -> Result<(), StorageError> {
    let mut after_key = String::new();
    loop {
        let query = DocumentQuery::PrefixAfter {
            prefix: String::new(),
            after_key: after_key.clone(),
            max_bytes: PAGE_BYTES,
        };
        let documents = backend.find(Collection::Series, query, Projection::Full).await?;
        let mut keys = documents.iter().filter_map(|document| document.get_str(field::ID).ok());
        let Some(last_key) = keys.rfind(|key| **key > *after_key) else { return Ok(()) };
        after_key = last_key.to_owned();
        let entries = Vec::from_iter(
            documents.iter().filter_map(|document| Stored::<SeriesMetadata>::decode(document).ok()),
        );
        let entries_with_gaps = entries.iter().filter(|entry| !entry.body.mutations.list_gaps().is_empty());
        reset_view_settings(backend, entries_with_gaps.map(|entry| entry.key.clone()).collect()).await?;
        let renames =
            Vec::from_iter(entries.iter().flat_map(|entry| entry.body.mutations.list_renamed_gaps()));
        for rename in renames {
            store_gaps(backend, rename).await?;
        }
    }
}

/// Adds the gaps to their target, following any later renames of it.
async fn store_gaps(
    backend: &dyn Backend,
    mut rename: RenamedRecords<TimeRange>,
) -> Result<(), StorageError> {
    loop {
        let query = DocumentQuery::for_key(rename.target.as_str());
        let document = backend.find(Collection::Series, query, Projection::Full).await?.pop();
        let Some(Ok(mut entry)) = document.map(|document| Stored::<SeriesMetadata>::decode(&document)) else {
            return Ok(());
        };
        let previous_gaps = entry.body.mutations.list_gaps();
        if let Some(next_rename) = entry.body.mutations.inherit_gaps(rename.accepted_at, &rename.records) {
            rename = next_rename;
            continue;
        }
        if entry.body.mutations.list_gaps() == previous_gaps {
            return Ok(());
        }
        reset_view_settings(backend, vec![entry.key.clone()]).await?;
        let write = encode_write(entry.key, entry.revision, &entry.body);
        if backend.compare_and_swap(Collection::Series, vec![write]).await? == [true] {
            return Ok(());
        }
    }
}

/// Deletes the applied view settings of the series `names`, which makes a stream-writer backfill their views.
async fn reset_view_settings(backend: &dyn Backend, names: Vec<String>) -> Result<(), StorageError> {
    if names.is_empty() {
        return Ok(());
    }
    let collection = Collection::AppliedViewSettings;
    let documents = backend.find(collection, DocumentQuery::Keys(names), Projection::Header).await?;
    let keys = documents.iter().filter_map(|document| document.get_str(field::ID).ok());
    let keys = Vec::from_iter(keys.map(str::to_owned));
    if keys.is_empty() { Ok(()) } else { backend.delete(collection, keys).await }
}
