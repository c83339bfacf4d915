//! The files of the embedded store, and their tables.
//!
//! Each kind of writer has its own file, so that neither waits for the other's write lock.

use std::collections::HashSet;

use rusqlite::Connection;
use tidemill_core::SeriesKind;

use crate::backend::collection::Collection;

/// The version of the table layout, stored as `user_version`.
pub(super) const SCHEMA_VERSION: i32 = 2;

/// The tables that a file has had since its creation. Any other table is created when it is missing.
const INITIAL_TABLES: [&str; 11] = [
    "series",
    "rejects",
    "alerts",
    "meta",
    "sources",
    "leases",
    "stream_journal",
    "event_journal",
    "blocks",
    "summaries",
    "buckets",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum StoreFile {
    Catalog,
    Streams,
    Events,
}

impl StoreFile {
    /// In the order of their creation.
    pub const ALL: [StoreFile; 3] = [Self::Catalog, Self::Streams, Self::Events];

    pub fn for_collection(collection: Collection) -> StoreFile {
        match collection {
            Collection::Blocks | Collection::Rollups => Self::Streams,
            Collection::Buckets => Self::Events,
            Collection::Sources(kind) | Collection::Leases(kind) | Collection::Journal(kind) => match kind {
                SeriesKind::Stream => Self::Streams,
                SeriesKind::Event => Self::Events,
            },
            _ => Self::Catalog,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Catalog => "catalogue.sqlite",
            Self::Streams => "streams.sqlite",
            Self::Events => "events.sqlite",
        }
    }

    /// Views are materialized only in MongoDB, so their collections get no tables.
    pub fn list_collections(self) -> impl Iterator<Item = Collection> {
        Collection::primary()
            .chain(SeriesKind::ALL.map(Collection::Leases))
            .filter(move |collection| StoreFile::for_collection(*collection) == self)
    }

    pub(super) fn list_initial_tables(self) -> impl Iterator<Item = &'static str> {
        self.list_collections().map(Collection::name).filter(|table| INITIAL_TABLES.contains(table))
    }

    /// Creates the missing tables and sets the schema version. Writes nothing to a file that is up to date.
    /// The caller must lock the directory, because switching to WAL mode does not wait for other processes.
    pub(super) fn update_schema(self, connection: &Connection) -> rusqlite::Result<()> {
        let version = read_schema_version(connection)?;
        let existing_tables = list_tables(connection)?;
        let mut statements = String::new();
        for collection in
            self.list_collections().filter(|collection| !existing_tables.contains(collection.name()))
        {
            let table = collection.name();
            statements += &format!(
                "CREATE TABLE {table} (key TEXT PRIMARY KEY, revision INTEGER NOT NULL, series TEXT,
                    start INTEGER, end INTEGER, head BLOB NOT NULL, data BLOB);"
            );
            if collection.has_time_index() {
                statements += &format!("CREATE INDEX {table}_by_time ON {table} (series, end, start);");
            }
        }
        if version == SCHEMA_VERSION && statements.is_empty() {
            return Ok(());
        }
        if version == 0 {
            connection.execute_batch("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL")?;
        }
        connection.execute_batch(&format!(
            "BEGIN IMMEDIATE; {statements} PRAGMA user_version = {SCHEMA_VERSION}; COMMIT;"
        ))
    }
}

pub(super) fn read_pragma(connection: &Connection, name: &str) -> rusqlite::Result<u64> {
    connection.pragma_query_value(None, name, |row| row.get(0)).map(i64::cast_unsigned)
}

pub(super) fn read_schema_version(connection: &Connection) -> rusqlite::Result<i32> {
    connection.pragma_query_value(None, "user_version", |row| row.get(0))
}

pub(super) fn list_tables(connection: &Connection) -> rusqlite::Result<HashSet<String>> {
    let mut statement = connection.prepare("SELECT name FROM sqlite_schema WHERE type = 'table'")?;
    statement.query_map([], |row| row.get(0))?.collect()
}
