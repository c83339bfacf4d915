//! The journal: a write-ahead log of immutable entries, which hold records until they are compacted.

mod codec;
mod entries;

pub(crate) use codec::{EntryDecoder, JournalBatch, JournalRecords, get_decompressed_size};
pub(crate) use entries::{
    JournalPage, append_batch, get_last_write_time, has_entries, list_entry_series, parse_key_range,
    read_journal, read_page, validate_entry,
};
