//! The envelope of every stored document: its key, format version, revision and checksum.

use bson::{Binary, RawDocument, RawDocumentBuf, spec::BinarySubtype};
use serde::{Deserialize, Serialize};

use crate::{
    backend::{ConditionalWrite, Projection, Revision, field},
    checksum::{
        DOCUMENT_FORMAT, UNCHECKED_FORMAT, build_newer_format_error, compute_checksum, is_bit_flip,
        verify_present_fields,
    },
    error::StorageError,
};

/// A decoded document.
pub(crate) struct Stored<T> {
    pub key: String,
    pub revision: Revision,
    pub body: T,
}

impl<'a, T: Deserialize<'a>> Stored<T> {
    /// Verifies the checksum of `document`, which may lack its `data`, and decodes it.
    pub fn decode(document: &'a RawDocument) -> Result<Self, StorageError> {
        verify_present_fields(document)?;
        Stored::decode_unverified(document)
    }

    /// As [`Stored::decode`], for a document that was read with any `projection`.
    pub fn decode_projected(document: &'a RawDocument, projection: Projection) -> Result<Self, StorageError> {
        if projection != Projection::Header {
            return Stored::decode(document);
        }
        let stored = Stored::decode_unverified(document)?;
        let is_newer = |format: &i32| {
            *format > DOCUMENT_FORMAT
                && !is_bit_flip(*format, DOCUMENT_FORMAT)
                && !is_bit_flip(*format, UNCHECKED_FORMAT)
        };
        match document.get_i32(field::FORMAT).ok().filter(is_newer) {
            Some(format) => Err(build_newer_format_error(&stored.key, format)),
            None => Ok(stored),
        }
    }

    fn decode_unverified(document: &'a RawDocument) -> Result<Self, StorageError> {
        let key = document.get_str(field::ID).map_err(|error| StorageError::corrupt("", error))?;
        let convert_error = |error| StorageError::corrupt(key, error);
        Ok(Stored {
            key: key.to_owned(),
            revision: Revision(document.get_i64(field::REVISION).map_err(convert_error)?),
            body: bson::deserialize_from_slice(document.as_bytes()).map_err(convert_error)?,
        })
    }
}

/// Returns a document that has only `_id` and `format`.
pub(crate) fn start_document(key: &str, format: i32) -> RawDocumentBuf {
    let mut document = RawDocumentBuf::new();
    document.append(field::to_cstr(field::ID), key);
    document.append(field::to_cstr(field::FORMAT), format);
    document
}

/// Encodes `body` as the version that follows `expected_revision`.
pub(crate) fn encode_write(
    key: String,
    expected_revision: Revision,
    body: &impl Serialize,
) -> ConditionalWrite {
    let fields = bson::serialize_to_raw_document_buf(body).expect("a document body is a plain struct");
    encode_raw_write(key, expected_revision, &fields)
}

/// As [`encode_write`], for fields that are already BSON.
pub(crate) fn encode_raw_write(
    key: String,
    expected_revision: Revision,
    fields: &RawDocument,
) -> ConditionalWrite {
    let mut write = build_write(key, expected_revision, DOCUMENT_FORMAT, fields);
    let checksum = compute_checksum(&write.document).expect("a newly encoded document is well-formed");
    write.document.append(field::to_cstr(field::CHECKSUM), checksum);
    write
}

/// As [`encode_raw_write`], for a collection whose documents have no checksums.
pub(crate) fn encode_unchecked_write(
    key: String,
    expected_revision: Revision,
    fields: &RawDocument,
) -> ConditionalWrite {
    build_write(key, expected_revision, UNCHECKED_FORMAT, fields)
}

fn build_write(
    key: String,
    expected_revision: Revision,
    format: i32,
    fields: &RawDocument,
) -> ConditionalWrite {
    let new_revision = expected_revision.next();
    let mut document = start_document(&key, format);
    document.append(field::to_cstr(field::REVISION), new_revision.0);
    for (name, value) in fields.iter().flatten() {
        document.append(name, value);
    }
    ConditionalWrite { key, expected_revision, new_revision, document }
}

pub(crate) fn to_binary(bytes: Vec<u8>) -> Binary {
    Binary { subtype: BinarySubtype::Generic, bytes }
}
