//! Converts the rejected content of a batch to the form in which it is kept, and back for a retry.

use prost::Message;
use tidemill_core::{
    Column, Publisher, SeriesKind, SeriesName, Timestamp,
    reject::{KeptMessage, KeptReject, RejectCause, RejectContent},
};

use crate::{
    columns::WireRecord,
    login::convert_publisher,
    proto,
    validation::{ColumnRejection, ValidatedColumns},
};

/// `batch_publisher` replaces the login that the source states. The result's `source` is empty.
pub(crate) fn convert_rejected_message(
    message: proto::RejectedMessage,
    batch_publisher: Option<&Publisher>,
) -> KeptReject {
    let stated_publisher = message.login.and_then(|login| convert_publisher(&login.name, &login.site));
    let causes =
        message.causes.into_iter().map(|cause| RejectCause { series: cause.series, reason: cause.reason });
    KeptReject {
        received_at: Timestamp::from_millis(message.received_ms),
        source: String::new(),
        topic: message.topic,
        publisher: batch_publisher.cloned().or(stated_publisher),
        causes: causes.collect(),
        content: RejectContent::Message(KeptMessage {
            payload: message.payload,
            stored_positions: message.stored_positions,
            discovery_messages: message.discovery_messages.into_iter().collect(),
            clock_correction: message.clock_correction_ms,
        }),
    }
}

/// Keeps the only column of `batch`. The result's `received_at`, `source` and `topic` are unset.
#[cold]
pub(crate) fn keep_invalid_column(
    batch: &proto::Batch,
    rejections: &[ColumnRejection],
    batch_publisher: Option<&Publisher>,
) -> KeptReject {
    let stream_logins = batch.streams.iter().filter_map(|column| column.login.as_ref());
    let mut logins = stream_logins.chain(batch.events.iter().filter_map(|column| column.login.as_ref()));
    let stated_publisher = logins.next().and_then(|login| convert_publisher(&login.name, &login.site));
    let to_cause = |rejection: &ColumnRejection| RejectCause {
        series: rejection.series.clone(),
        reason: rejection.reason.clone(),
    };
    KeptReject {
        received_at: Timestamp::UNIX_EPOCH,
        source: String::new(),
        topic: String::new(),
        publisher: batch_publisher.cloned().or(stated_publisher),
        causes: rejections.iter().map(to_cause).collect(),
        content: RejectContent::InvalidColumn(batch.encode_to_vec()),
    }
}

/// Validates the content of a [`RejectContent::InvalidColumn`] again, under `new_name` if one is given. Returns
/// `None` if it is not of the record type `R`, or if any of it is still invalid.
pub fn validate_kept_column<R: WireRecord>(bytes: &[u8], new_name: Option<&SeriesName>) -> Option<Column<R>> {
    let mut batch = proto::Batch::decode(bytes).ok()?;
    if let Some(new_name) = new_name {
        batch.streams.iter_mut().for_each(|column| column.series = new_name.to_string());
        batch.events.iter_mut().for_each(|column| column.series = new_name.to_string());
    }
    let encoded_column = match R::KIND {
        SeriesKind::Stream => batch.streams.first()?.encode_to_vec(),
        SeriesKind::Event => batch.events.first()?.encode_to_vec(),
    };
    let mut validated = ValidatedColumns::new(bytes.len(), None);
    R::validate_column(&R::Column::decode(&encoded_column[..]).ok()?, &mut validated);
    validated.columns.to_columns().pop().filter(|_| validated.rejections.is_empty())
}
