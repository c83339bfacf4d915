//! The migration from format 1 to format 2, which adds a checksum to each document.
//!
//! A format 1 process refuses every format 2 document, and a writer reads the catalog generation before each
//! acknowledgement. Converting that document first therefore fences all format 1 writers. What such a writer
//! still appends is unacknowledged, and stays readable without a checksum.

use async_trait::async_trait;
use bson::{RawDocument, RawDocumentBuf, rawdoc};
use tidemill_core::SeriesKind::{Event, Stream};
use tidemill_policy::ViewKind;
use tidemill_runtime::run_blocking;
use tracing::warn;

use super::runner::Migration;
use crate::{
    backend::{
        Backend, Collection, ConditionalWrite, DocumentQuery, Projection, Revision, apply_patch, field,
    },
    checksum::{DOCUMENT_FORMAT, UNCHECKED_FORMAT, compute_checksum},
    document::encode_raw_write,
    error::StorageError,
    validation::validate_document,
};

/// Bounds the memory of a batch, and the work that a crash repeats.
const PAGE_BYTES: usize = 4 << 20;
const MAX_PAGE_ATTEMPTS: usize = 8;

/// The key under which format 1 stores the catalog generation.
const GENERATION_KEY: &str = "catalogue_generation";

/// A cursor contains an index into this list. Format 1 compactions stop at a converted lease or catalog entry,
/// so those precede the documents that compactions write.
const COLLECTIONS: [Collection; 16] = [
    Collection::Metadata,
    Collection::Leases(Stream),
    Collection::Leases(Event),
    Collection::Series,
    Collection::Sources(Stream),
    Collection::Sources(Event),
    Collection::Rejections,
    Collection::Alerts,
    Collection::AppliedViewSettings,
    Collection::Invalidations,
    Collection::Journal(Stream),
    Collection::Journal(Event),
    Collection::Blocks,
    Collection::Rollups,
    Collection::Buckets,
    Collection::View(ViewKind::Fleet),
];

pub(super) struct AddChecksums;

#[async_trait]
impl Migration for AddChecksums {
    /// Converts the next page of documents. The cursor is `<index>:<collection>:<last converted key>`.
    async fn run_batch(&self, backend: &dyn Backend, cursor: &str) -> Result<Option<String>, StorageError> {
        let (first_index, mut after_key) = match parse_cursor(cursor) {
            Some(position) => position,
            None => {
                fence_format_1_writers(backend).await?;
                (0, "")
            }
        };
        for (index, collection) in COLLECTIONS.into_iter().enumerate().skip(first_index) {
            let mut page = convert_page(backend, collection, after_key).await?;
            while let Some(ConvertedPage { last_key, should_store_cursor }) = page {
                if should_store_cursor {
                    return Ok(Some(format!("{index}:{}:{last_key}", collection.name())));
                }
                page = convert_page(backend, collection, &last_key).await?;
            }
            after_key = "";
        }
        backend.enable_shrinking().await;
        Ok(None)
    }
}

fn parse_cursor(cursor: &str) -> Option<(usize, &str)> {
    let (index, remainder) = cursor.split_once(':')?;
    Some((index.parse().ok()?, remainder.split_once(':')?.1))
}

/// Replaces or creates the catalog generation. Any new value is valid, so this also repairs a corrupt one.
async fn fence_format_1_writers(backend: &dyn Backend) -> Result<(), StorageError> {
    for _ in 0..MAX_PAGE_ATTEMPTS {
        let query = DocumentQuery::for_key(GENERATION_KEY);
        let stored = backend.find(Collection::Metadata, query, Projection::Header).await?.pop();
        let revision = stored.and_then(|document| document.get_i64(field::REVISION).ok());
        let write = encode_raw_write(
            GENERATION_KEY.to_owned(),
            revision.map_or(Revision::ABSENT, Revision),
            &rawdoc! { "value": rand::random::<i64>() },
        );
        if backend.compare_and_swap(Collection::Metadata, vec![write]).await? == [true] {
            break;
        }
    }
    // After conflicts the document exists, and the first page converts it unless another process has.
    Ok(())
}

struct ConvertedPage {
    last_key: String,
    /// False for a partial page that needed no write, so that a new store is migrated in a single batch.
    should_store_cursor: bool,
}

/// Converts the page that follows `after_key`. Returns `None` at the end of the collection.
///
/// Documents are patched, because a replacement would recreate one that was deleted after it was read.
async fn convert_page(
    backend: &dyn Backend,
    collection: Collection,
    after_key: &str,
) -> Result<Option<ConvertedPage>, StorageError> {
    let mut attempt = 1;
    loop {
        let Some((documents, last_key)) = read_page(backend, collection, after_key).await? else {
            return Ok(None);
        };
        let byte_count: usize = documents.iter().map(|document| document.as_bytes().len()).sum();
        let patches: Vec<_> = run_blocking(move || {
            documents.iter().filter_map(|document| build_patch(collection, document)).collect()
        })
        .await;
        let should_store_cursor = !patches.is_empty() || byte_count >= PAGE_BYTES;
        let is_converted = patches.is_empty() || backend.patch(collection, patches).await?;
        if is_converted || attempt == MAX_PAGE_ATTEMPTS {
            if !is_converted {
                let name = collection.name();
                warn!(
                    "documents of {name} up to {last_key:?} keep changing, and may remain without a checksum"
                );
            }
            return Ok(Some(ConvertedPage { last_key, should_store_cursor }));
        }
        attempt += 1;
    }
}

/// Returns the readable documents that follow `after_key` and the key at which they end, or `None` at the end.
///
/// A damaged database page fails every query that reaches it. Documents near it are therefore read singly,
/// and those that it hides are left to `tidemill check --repair`.
async fn read_page(
    backend: &dyn Backend,
    collection: Collection,
    after_key: &str,
) -> Result<Option<(Vec<RawDocumentBuf>, String)>, StorageError> {
    let find_intact = move |query, projection| async move {
        match backend.find(collection, query, projection).await {
            Err(StorageError::Corrupt { .. }) => Ok(None),
            result => result.map(Some),
        }
    };
    let select_page = |max_bytes| DocumentQuery::PrefixAfter {
        prefix: String::new(),
        after_key: after_key.to_owned(),
        max_bytes,
    };
    let find_last_key = |documents: &[RawDocumentBuf]| {
        let mut keys = documents.iter().filter_map(|document| document.get_str(field::ID).ok());
        keys.rfind(|key| *key > after_key).map(str::to_owned)
    };
    if let Some(documents) = find_intact(select_page(PAGE_BYTES), Projection::Full).await? {
        return Ok(find_last_key(&documents).map(|last_key| (documents, last_key)));
    }
    let name = collection.name();
    let Some(headers) = find_intact(select_page(1), Projection::Header).await? else {
        warn!("the documents of {name} after {after_key:?} get no checksum; run `tidemill check --repair`");
        return Ok(None);
    };
    let Some(key) = find_last_key(&headers) else { return Ok(None) };
    let documents = find_intact(DocumentQuery::for_key(&key), Projection::Full).await?;
    if documents.is_none() {
        warn!("the document {name}/{key} is on a damaged page; run `tidemill check --repair`");
    }
    Ok(Some((documents.unwrap_or_default(), key)))
}

/// Returns the patch that converts a format 1 document, or `None` for any other document.
///
/// A document that does not validate gets no checksum. It is marked as damaged instead, because its
/// values might otherwise still be returned.
fn build_patch(collection: Collection, document: &RawDocument) -> Option<ConditionalWrite> {
    if document.get_i32(field::FORMAT).ok()? != UNCHECKED_FORMAT {
        return None;
    }
    let key = document.get_str(field::ID).ok()?;
    let expected_revision = Revision(document.get_i64(field::REVISION).ok()?);
    let new_revision = expected_revision.next();
    let mut fields = RawDocumentBuf::new();
    fields.append(field::to_cstr(field::ID), key);
    fields.append(field::to_cstr(field::FORMAT), DOCUMENT_FORMAT);
    fields.append(field::to_cstr(field::REVISION), new_revision.0);
    match validate_document(collection, document).and_then(|()| compute_checksum(document)) {
        Ok(checksum) => fields.append(field::to_cstr(field::CHECKSUM), checksum),
        Err(error) => {
            warn!("{error}; it gets no checksum; run `tidemill check` for details");
            let StorageError::Corrupt { cause, .. } = error else { return None };
            fields.append(field::to_cstr(field::DAMAGE), cause.as_str());
        }
    }
    Some(ConditionalWrite { key: key.to_owned(), expected_revision, new_revision, document: fields })
}

/// Converts a document that is copied from a store that has not been migrated.
pub(crate) fn upgrade_document(collection: Collection, document: RawDocumentBuf) -> RawDocumentBuf {
    let patch = build_patch(collection, &document);
    patch.and_then(|patch| apply_patch(&document, &patch.document)).unwrap_or(document)
}
