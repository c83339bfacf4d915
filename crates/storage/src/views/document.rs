//! View documents and their keys.

use bson::RawDocumentBuf;
use tidemill_core::{SECOND, Timestamp, format_rfc3339, parse_rfc3339};

use crate::{checksum::UNCHECKED_FORMAT, document::start_document};

#[derive(Debug, Clone, PartialEq)]
pub struct ViewDocument {
    pub key: String,
    pub start: Timestamp,
    /// The fields other than `_id`, `format`, `revision` and `checksum`.
    pub body: RawDocumentBuf,
}

/// Returns the key of the document of series or group `target` that begins at `start`. One target's keys
/// sort by time. Only `changes` documents can start within a second, and so need `with_fraction`.
pub fn format_view_key(target: &str, start: Timestamp, with_fraction: bool) -> String {
    let whole_second = format_rfc3339(start.floor_to(SECOND));
    if with_fraction {
        format!("{target}#{}.{:03}Z", whole_second.trim_end_matches('Z'), start.offset_within(SECOND))
    } else {
        format!("{target}#{whole_second}")
    }
}

pub(super) fn parse_key_time(key: &str) -> Option<Timestamp> {
    parse_rfc3339(key.split('#').nth(1)?)
}

/// Returns `document` as it is exported: with its key, and without a revision or a checksum.
pub fn encode_view_document(document: &ViewDocument) -> RawDocumentBuf {
    let mut encoded = start_document(&document.key, UNCHECKED_FORMAT);
    document.body.iter().flatten().for_each(|(name, value)| encoded.append(name, value));
    encoded
}
