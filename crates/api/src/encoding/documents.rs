//! Encodes the BSON documents of materialized views as JSON.

use bson::{Bson, Document, RawDocument};
use serde_json::{Map, Value};
use tidemill_views::DocumentCursor;

use super::streaming::{ChunkWriter, write_json};
use crate::error::ApiError;

/// Writes one document per line, as relaxed extended JSON.
pub(crate) async fn write_documents(
    mut cursor: DocumentCursor,
    mut writer: ChunkWriter,
) -> Result<ChunkWriter, ApiError> {
    while let Some(documents) = cursor.next_batch().await? {
        for document in documents {
            write_json(
                &mut writer.buffer,
                "",
                Bson::Document(parse_document(&document)?).into_relaxed_extjson(),
            );
            writer.buffer.push(b'\n');
            writer.flush_if_full().await?;
        }
    }
    Ok(writer)
}

/// Converts `document` to plain JSON, in which its top-level dates are epoch milliseconds.
pub(crate) fn convert_to_json(document: &RawDocument) -> Result<Map<String, Value>, ApiError> {
    let convert_field = |(name, value): (String, Bson)| match value {
        Bson::DateTime(time) => (name, time.timestamp_millis().into()),
        value => (name, value.into_relaxed_extjson()),
    };
    Ok(parse_document(document)?.into_iter().map(convert_field).collect())
}

fn parse_document(document: &RawDocument) -> Result<Document, ApiError> {
    Document::try_from(document)
        .map_err(|error| ApiError::internal(format!("cannot parse a view document: {error}")))
}
