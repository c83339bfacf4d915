//! Typed access to documents, independent of the backend. Every handle is built on it.

mod batching;
mod client;
mod quarantine;

pub(crate) use client::{Database, MAX_WRITE_ATTEMPTS};
pub(crate) use quarantine::{DamagedDocument, QuarantineDocument};
