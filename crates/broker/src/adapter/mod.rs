//! The only module that uses rumqttd, which is pinned to version 0.20.0 and unpatched.
//!
//! rumqttd's codecs decode and encode every packet, and its router matches every topic to the subscribed
//! filters. Its listener, sessions and retained messages are not used: valid client input can panic its
//! router, and the router drops messages when its logs are full. The dispatcher is therefore the router's
//! only client.
//!
//! Each workaround names the behaviour of rumqttd 0.20.0 that requires it. Review all of them before changing
//! the pinned version.

mod codec;
mod interner;
mod matching;
pub(crate) mod packet;
mod router;

pub(crate) use codec::{
    DecodeError, MAX_PACKET_BYTES, ProtocolVersion, decode_stored_publish, detect_protocol_version,
    peek_packet_length,
};
pub(crate) use matching::{add_root_level, is_valid_filter_syntax, is_valid_topic_syntax, matches_filter};
pub(crate) use router::{FilterId, Router};
