//! Applies a patch to a document in memory.

use bson::{RawDocument, RawDocumentBuf};

/// Returns `document` with the top-level `fields` set, or `None` if either is malformed.
pub(crate) fn apply_patch(document: &RawDocument, fields: &RawDocument) -> Option<RawDocumentBuf> {
    let mut patched = RawDocumentBuf::new();
    for element in document {
        let (name, value) = element.ok()?;
        patched.append(name, fields.get(name).ok()?.unwrap_or(value));
    }
    for element in fields {
        let (name, value) = element.ok()?;
        if document.get(name).ok()?.is_none() {
            patched.append(name, value);
        }
    }
    Some(patched)
}
