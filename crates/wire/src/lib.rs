//! The wire protocol between sources and writers: the protobuf messages of `proto/`, their MQTT topics,
//! and their validation.
//!
//! The text of a [`DecodeError`] and the reason of a [`ColumnRejection`] are part of the key under which
//! a rejection is stored. Rewording one splits its count over two records.

mod batch;
mod columns;
mod kept;
mod login;
pub mod topic;
mod validation;

/// The generated messages, which `proto/tidemill/v1/batch.proto` documents.
pub mod proto {
    include!(concat!(env!("OUT_DIR"), "/tidemill.v1.rs"));
}

pub use batch::{
    BATCH_VERSION, Batch, BatchId, DecodeError, MAX_BATCH_BYTES, decode_deletion_request,
    decode_time_request, encode_batch, encode_deletion_request, encode_rejected_messages, encode_rejections,
    encode_time_request, is_replay, mark_as_replay, shift_timestamps,
};
pub use columns::WireRecord;
pub use kept::validate_kept_column;
pub use login::{can_be_batch, encode_login, prepend_login};
pub use prost::Message;
pub use topic::Source;
pub use validation::{ColumnRejection, MAX_UNIT_BYTES};
