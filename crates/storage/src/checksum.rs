//! Document checksums.
//!
//! The field `checksum` holds two 32-bit values, so that a document verifies with and without its `data`.
//! The low half is the CRC-32 of the `data` element. The high half covers the low half, the format version
//! and every other element except `revision`, which a backend may increment. It is a sum of one CRC-32 per
//! element, because a backend may also reorder elements.

use bson::{RawBsonRef, RawDocument};

use crate::{backend::field, error::StorageError};

/// The format version that this build writes, and the highest that it reads.
pub(crate) const DOCUMENT_FORMAT: i32 = 2;
/// The format version of documents without a checksum. Each is at least two bit flips away from
/// [`DOCUMENT_FORMAT`], so one flip cannot disable verification.
pub(crate) const UNCHECKED_FORMAT: i32 = 1;

/// The parts of a document that verification needs, collected in one pass.
#[derive(Default)]
struct Envelope<'a> {
    key: &'a str,
    format: Option<i32>,
    has_revision: bool,
    /// The stored value, of any type.
    checksum: Option<RawBsonRef<'a>>,
    damage: Option<&'a str>,
    data_element: Option<&'a [u8]>,
    header_crc_sum: u32,
}

impl<'a> Envelope<'a> {
    fn parse(document: &'a RawDocument) -> Result<Envelope<'a>, StorageError> {
        let mut envelope = Envelope::default();
        match envelope.add_elements(document) {
            Ok(()) => Ok(envelope),
            Err(error) => Err(StorageError::corrupt(envelope.key, error)),
        }
    }

    fn add_elements(&mut self, document: &'a RawDocument) -> bson::error::Result<()> {
        let mut offset = size_of::<i32>();
        for element in document.iter_elements() {
            let element = element?;
            let name = element.key().as_str();
            // An element is a type byte, a NUL-terminated name and a value.
            let end = offset + 1 + name.len() + 1 + element.size();
            let bytes = document.as_bytes().get(offset..end).unwrap_or_default();
            offset = end;
            match name {
                field::FORMAT => self.format = element.value()?.as_i32(),
                field::REVISION => self.has_revision = element.value()?.as_i64().is_some(),
                field::CHECKSUM => self.checksum = Some(element.value()?),
                field::DAMAGE => self.damage = element.value()?.as_str(),
                field::DATA => self.data_element = Some(bytes),
                _ => {
                    if name == field::ID {
                        self.key = element.value()?.as_str().unwrap_or_default();
                    }
                    self.header_crc_sum = self.header_crc_sum.wrapping_add(crc32fast::hash(bytes));
                }
            }
        }
        Ok(())
    }

    fn compute_data_crc(&self) -> u32 {
        self.data_element.map_or(0, crc32fast::hash)
    }

    fn combine_checksum(&self, data_crc: u32) -> i64 {
        let seed = [DOCUMENT_FORMAT.to_le_bytes(), data_crc.to_le_bytes()];
        let header_crc = self.header_crc_sum.wrapping_add(crc32fast::hash(seed.as_flattened()));
        (u64::from(header_crc) << 32 | u64::from(data_crc)).cast_signed()
    }

    /// Returns the stored CRC of `data`, or `None` if the document's format has no checksum.
    fn verify_header(&self) -> Result<Option<u32>, StorageError> {
        let build_error = |cause: &str| StorageError::corrupt(self.key, cause);
        if let Some(cause) = self.damage {
            return Err(build_error(cause));
        }
        let format = self.format.ok_or_else(|| build_error("it has no format field of type int32"))?;
        let checksum = self.checksum.and_then(RawBsonRef::as_i64);
        let data_crc = checksum
            .filter(|checksum| *checksum == self.combine_checksum(*checksum as u32))
            .map(|checksum| checksum as u32);
        // The format that the checksum proves, or that the absence of a checksum implies.
        let implied_format = match self.checksum {
            None => Some(UNCHECKED_FORMAT),
            Some(_) => data_crc.map(|_| DOCUMENT_FORMAT),
        };
        if format > DOCUMENT_FORMAT && !implied_format.is_some_and(|implied| is_bit_flip(format, implied)) {
            return Err(build_newer_format_error(self.key, format));
        }
        match implied_format {
            None => Err(build_error("the checksum of its header does not match")),
            Some(implied) if implied != format => {
                Err(build_error(&format!("its checksum does not match its format field, which is {format}")))
            }
            Some(_) if !self.has_revision => Err(build_error("it has no revision field of type int64")),
            Some(_) => Ok(data_crc),
        }
    }

    fn verify_data(&self, expected_crc: Option<u32>) -> Result<(), StorageError> {
        if expected_crc.is_some_and(|crc| crc != self.compute_data_crc()) {
            return Err(StorageError::corrupt(self.key, "the checksum of its data does not match"));
        }
        Ok(())
    }
}

/// Whether the version numbers differ in exactly one bit, so that `found` may be a damaged `expected`.
pub(crate) fn is_bit_flip(found: i32, expected: i32) -> bool {
    (found ^ expected).count_ones() == 1
}

pub(crate) fn build_newer_format_error(key: &str, found: i32) -> StorageError {
    StorageError::UnsupportedVersion {
        subject: format!("the document {key:?}"),
        found,
        supported: DOCUMENT_FORMAT,
    }
}

/// Returns the checksum that `document` must have in the current format.
pub(crate) fn compute_checksum(document: &RawDocument) -> Result<i64, StorageError> {
    let envelope = Envelope::parse(document)?;
    Ok(envelope.combine_checksum(envelope.compute_data_crc()))
}

/// Verifies the format version and every field except `data`.
pub(crate) fn verify_header(document: &RawDocument) -> Result<(), StorageError> {
    Envelope::parse(document)?.verify_header().map(drop)
}

/// Verifies the header, and `data` unless a projection omitted it.
pub(crate) fn verify_present_fields(document: &RawDocument) -> Result<(), StorageError> {
    let envelope = Envelope::parse(document)?;
    let data_crc = envelope.verify_header()?;
    envelope.verify_data(envelope.data_element.and(data_crc))
}

/// Verifies a document that was read in full. A missing `data` field is an error.
pub(crate) fn verify_document(document: &RawDocument) -> Result<(), StorageError> {
    let envelope = Envelope::parse(document)?;
    envelope.verify_data(envelope.verify_header()?)
}

/// Whether `document` has a `data` field that matches its checksum, even if the header does not.
pub(crate) fn is_data_intact(document: &RawDocument) -> bool {
    Envelope::parse(document).is_ok_and(|envelope| {
        let checksum = envelope.checksum.and_then(RawBsonRef::as_i64);
        envelope.data_element.is_some()
            && checksum.is_some_and(|checksum| checksum as u32 == envelope.compute_data_crc())
    })
}
