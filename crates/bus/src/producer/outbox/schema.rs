//! The outbox's tables. All SQL names are stored on disk.
//!
//! | Table | Contents |
//! |---|---|
//! | `outbox` | One row with the counters |
//! | `batches` | The pending batches. `run` is the producer ID, and `accepted` the uncorrected ingest time. |
//! | `metadata` | One row with the clock corrections and the losses |
//! | `open_events` | The open event of each series |
//! | `notes` | The source's key-value state |
//!
//! The `checksum` of a batch covers its payload, from which all other columns can be derived. In the other
//! tables, it covers the whole row.

use tidemill_sqlite::FileFormat;

pub(super) const COUNTERS_TABLE: &str = "outbox";
pub(super) const METADATA_TABLE: &str = "metadata";
pub(super) const OPEN_EVENTS_TABLE: &str = "open_events";
pub(super) const NOTES_TABLE: &str = "notes";

/// The statements for `batches` and its index are those of format 1, including their whitespace.
pub(super) const FORMAT: FileFormat = FileFormat {
    version: 2,
    schema: &[
        "CREATE TABLE outbox (
        id INTEGER PRIMARY KEY, last_sequence INTEGER NOT NULL, last_accepted INTEGER NOT NULL,
        batches INTEGER NOT NULL, readings INTEGER NOT NULL, dropped INTEGER NOT NULL,
        first_sequence INTEGER NOT NULL, first_accepted INTEGER NOT NULL, digest INTEGER NOT NULL,
        revision INTEGER NOT NULL, checksum INTEGER NOT NULL)",
        "CREATE TABLE batches (
        sequence INTEGER PRIMARY KEY, run INTEGER NOT NULL, kind TEXT NOT NULL, accepted INTEGER NOT NULL,
        readings INTEGER NOT NULL, checksum INTEGER NOT NULL, payload BLOB NOT NULL)",
        "CREATE INDEX batches_by_kind ON batches (kind)",
        "CREATE TABLE metadata (id INTEGER PRIMARY KEY, value BLOB NOT NULL, checksum INTEGER NOT NULL)",
        "CREATE TABLE open_events (
        series TEXT PRIMARY KEY, start INTEGER NOT NULL, end INTEGER NOT NULL, hold INTEGER NOT NULL,
        checksum INTEGER NOT NULL) WITHOUT ROWID",
        "CREATE TABLE notes (key TEXT PRIMARY KEY, value BLOB NOT NULL, checksum INTEGER NOT NULL) WITHOUT ROWID",
    ],
};

/// A commit rewrites whole pages, so small pages reduce the wear of an SD card. Larger pages are more efficient
/// for large batches.
pub(super) fn select_page_bytes(is_low_memory: bool) -> i64 {
    if is_low_memory { 512 } else { 4096 }
}
