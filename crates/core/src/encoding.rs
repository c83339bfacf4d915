//! Postcard serialization, and the error type of every decoder.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// Stored bytes could not be decoded.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct CorruptData(String);

impl CorruptData {
    pub fn new(error: impl Display) -> Self {
        CorruptData(error.to_string())
    }
}

pub(crate) fn encode_postcard(value: &impl Serialize) -> Vec<u8> {
    postcard::to_vec(value).expect("serializing plain data to memory cannot fail")
}

pub(crate) fn decode_postcard<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, CorruptData> {
    postcard::from_bytes(bytes).map_err(CorruptData::new)
}

/// Serializes `value` with postcard and appends it to `bytes`.
#[inline]
pub fn append_postcard(value: &impl Serialize, bytes: &mut Vec<u8>) {
    postcard::to_extend(value, &mut ByteAppender(bytes))
        .expect("serializing plain data to memory cannot fail");
}

/// Extends a vector byte by byte. Most varints have one or two bytes, for which `push` is faster than `memcpy`.
struct ByteAppender<'a>(&'a mut Vec<u8>);

impl Extend<u8> for ByteAppender<'_> {
    #[inline]
    fn extend<I: IntoIterator<Item = u8>>(&mut self, bytes: I) {
        bytes.into_iter().for_each(|byte| self.0.push(byte));
    }
}
