//! The broker's two SQLite files. The broker serves everything from memory, and writes changes in the background.

mod file;
mod flusher;
mod retained_file;
mod rows;
mod session_file;

pub(crate) use file::{StateFile, Tables};
pub(crate) use flusher::Flusher;
pub(crate) use retained_file::{RETAINED_FILE, decode_retained_messages, write_retained_changes};
pub(crate) use session_file::{
    SESSION_FILE, SavedSession, SessionChange, SessionRecord, SubscriptionOptions, decode_sessions,
    write_session_changes,
};
