//! Validates a whole document: its checksums, and that its contents decode.

use bson::RawDocument;
use serde::de::IgnoredAny;

use crate::{
    backend::Collection,
    catalog::SeriesMetadata,
    checksum::verify_document,
    document::Stored,
    error::StorageError,
    history::{block::BlockDocument, bucket::BucketDocument, rollup::RollupDocument},
    journal::validate_entry,
};

/// `document` must have been read in full.
pub(crate) fn validate_document(collection: Collection, document: &RawDocument) -> Result<(), StorageError> {
    verify_document(document)?;
    match collection {
        Collection::Blocks => {
            let Stored { key, body, .. } = Stored::<BlockDocument>::decode(document)?;
            body.validate().map_err(|error| StorageError::corrupt(&key, error))
        }
        Collection::Rollups => {
            let Stored { key, body, .. } = Stored::<RollupDocument>::decode(document)?;
            body.validate().map_err(|error| StorageError::corrupt(&key, error))
        }
        Collection::Buckets => Stored::<BucketDocument>::decode(document).map(drop),
        Collection::Series => Stored::<SeriesMetadata>::decode(document).map(drop),
        Collection::Journal(kind) => validate_entry(kind, document),
        _ => Stored::<IgnoredAny>::decode(document).map(drop),
    }
}
