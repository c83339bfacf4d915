//! The document that stands for a row of the embedded store that is damaged or lost.
//!
//! It has no `format`, so it never decodes. It carries what is known about the row until it is quarantined.

use bson::{Binary, DateTime, RawDocument, RawDocumentBuf, spec::BinarySubtype};
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Placeholder {
    #[serde(rename = "_id")]
    pub key: String,
    #[serde(rename = "revision")]
    pub revision: i64,
    #[serde(rename = "_damage")]
    pub cause: String,
    #[serde(rename = "series")]
    pub series: Option<String>,
    #[serde(rename = "start")]
    pub start: Option<DateTime>,
    #[serde(rename = "end")]
    pub end: Option<DateTime>,
    /// If set, an unknown number of rows between these two keys is lost.
    #[serde(rename = "between")]
    pub key_range: Option<(String, String)>,
    /// Whether `head` is from a page that may have been free, and so may be an older version.
    #[serde(rename = "outdated")]
    pub is_outdated: bool,
    #[serde(rename = "head")]
    pub head: Option<Binary>,
    #[serde(rename = "data")]
    pub data: Option<Binary>,
}

impl Placeholder {
    /// Returns `None` for a document that is not marked as damaged.
    pub fn decode(document: &RawDocument) -> Option<Placeholder> {
        bson::deserialize_from_slice(document.as_bytes())
            .ok()
            .filter(|found: &Placeholder| !found.cause.is_empty())
    }

    pub fn encode(&self) -> RawDocumentBuf {
        bson::serialize_to_raw_document_buf(self).expect("a placeholder is a plain struct")
    }

    /// Keeps the unverified bytes of the row's columns `head` and `data`.
    pub fn with_content(self, head: Option<&[u8]>, data: Option<&[u8]>) -> Placeholder {
        let to_binary = |bytes: &[u8]| Binary { subtype: BinarySubtype::Generic, bytes: bytes.to_vec() };
        Placeholder { head: head.map(to_binary), data: data.map(to_binary), ..self }
    }
}
