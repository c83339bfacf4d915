//! A file whose rows all have checksums. A damaged file is quarantined, and its intact rows are kept.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use anyhow::Context;
use rusqlite::{Connection, types::Value};
use tidemill_runtime::files::create_private_directory;
use tidemill_sqlite::{
    FileError, FileFormat, NewFile, build_corruption_error, check_integrity, generate_quarantine_path,
    read_rows, replace_row, salvage_rows, set_checkpoint_on_close, strip_checksum,
};

use super::rows::{decode_json, encode_json};
use crate::expiry_clock::{ClockCheckpoint, ExpiryClock};

const PAGE_BYTES: i64 = 4096;
const MAX_IDLE_WAL_BYTES: i64 = 8 << 20;

/// Each file has this table, with the [`ClockCheckpoint`] of its last write.
pub(super) const CLOCK_TABLE: &str = "clock";
pub(super) const CREATE_CLOCK_TABLE: &str =
    "CREATE TABLE clock (id INTEGER PRIMARY KEY, record TEXT NOT NULL, checksum INTEGER NOT NULL)";

pub(crate) struct FileLayout {
    pub name: &'static str,
    /// What the file contains, as in "file of retained messages".
    pub description: &'static str,
    pub format: FileFormat,
    pub tables: &'static [&'static str],
    /// The number of tables and indexes, including implicit ones.
    pub tree_count: u32,
    /// The table that format 1 had, with three columns and no checksum.
    pub format_1_table: Option<&'static str>,
}

/// The rows of each table, without their checksums.
pub(crate) struct Tables(HashMap<&'static str, Vec<Vec<Value>>>);

impl Tables {
    pub(super) fn take_rows(&mut self, table: &str) -> impl Iterator<Item = Vec<Value>> + use<> {
        self.0.remove(table).into_iter().flatten()
    }

    pub fn take_checkpoint(&mut self) -> Option<ClockCheckpoint> {
        decode_json(self.take_rows(CLOCK_TABLE).next()?.get(1)?)
    }
}

pub(crate) struct StateFile {
    pub(super) path: PathBuf,
    pub(super) layout: &'static FileLayout,
    /// `None` after corruption was detected, until the file has been replaced.
    connection: Option<Connection>,
}

impl StateFile {
    /// Opens or creates the file in `directory`, and returns its content.
    pub fn open(directory: &Path, layout: &'static FileLayout) -> anyhow::Result<(StateFile, Tables)> {
        let mut file = StateFile { path: directory.join(layout.name), layout, connection: None };
        let tables = create_private_directory(directory)
            .map_err(FileError::from)
            .and_then(|()| match file.connect() {
                Err(error) if error.is_corruption() => file.salvage_file(),
                result => result,
            })
            .with_context(|| format!("cannot open {}", file.path.display()))?;
        Ok((file, tables))
    }

    fn connect(&mut self) -> Result<Tables, FileError> {
        let format = &self.layout.format;
        let Some((mut connection, version)) = format.open_file(&self.path)? else {
            NewFile::create(&self.path, format, PAGE_BYTES)?.install(None)?;
            return self.connect();
        };
        check_integrity(&connection, None)?;
        if version < format.version {
            self.migrate_format_1(&mut connection)?;
        }
        let tables = self.layout.tables.iter().map(|table| Ok((*table, read_rows(&connection, table)?)));
        let tables = Tables(tables.collect::<rusqlite::Result<_>>()?);
        connection.pragma_update(None, "journal_size_limit", MAX_IDLE_WAL_BYTES)?;
        set_checkpoint_on_close(&connection, true)?;
        self.connection = Some(connection);
        Ok(tables)
    }

    fn migrate_format_1(&self, connection: &mut Connection) -> rusqlite::Result<()> {
        let table = self
            .layout
            .format_1_table
            .ok_or_else(|| build_corruption_error("the format version is invalid"))?;
        let transaction = connection.transaction()?;
        let rows: Vec<[Value; 3]> = transaction
            .prepare(&format!("SELECT * FROM {table}"))
            .map_err(|error| build_corruption_error(error.to_string()))?
            .query_map([], |row| Ok([row.get(0)?, row.get(1)?, row.get(2)?]))?
            .collect::<Result<_, _>>()?;
        transaction.execute_batch(&format!("DROP TABLE {table}"))?;
        self.layout.format.create_tables(&transaction)?;
        rows.iter().try_for_each(|row| replace_row(&transaction, table, row))?;
        transaction.commit()
    }

    fn salvage_file(&mut self) -> Result<Tables, FileError> {
        let layout = self.layout;
        let file = NewFile::create(&self.path, &layout.format, PAGE_BYTES)?;
        file.connection.execute_batch("BEGIN")?;
        salvage_rows(&self.path, layout.tree_count, |row| {
            let values = &row.values[..];
            let intact_row = match (values, layout.format_1_table) {
                ([Value::Text(_), Value::Blob(_), Value::Integer(_) | Value::Null], Some(table)) => {
                    Some((table, values))
                }
                _ => layout.tables.iter().find_map(|table| Some((*table, strip_checksum(table, values)?))),
            };
            if let Some((table, values)) = intact_row.filter(|_| row.is_live) {
                replace_row(&file.connection, table, values)?;
            }
            Ok::<(), FileError>(())
        })?;
        file.connection.execute_batch("COMMIT")?;
        file.install(Some(&generate_quarantine_path(&self.path)))?;
        self.connect()
    }

    /// Calls `write` in a synced transaction. With `is_complete`, all earlier content is deleted first.
    pub(super) fn write_changes(
        &mut self,
        is_complete: bool,
        clock: &ExpiryClock,
        write: impl FnOnce(&Connection) -> rusqlite::Result<()>,
    ) -> Result<(), FileError> {
        if self.connection.is_none() {
            self.salvage_file()?;
        }
        let connection = self.connection.as_mut().expect("the salvage has opened a connection");
        let result = connection.transaction().and_then(|transaction| {
            for table in self.layout.tables.iter().filter(|_| is_complete) {
                transaction.execute_batch(&format!("DELETE FROM {table}"))?;
            }
            write(&transaction)?;
            replace_row(
                &transaction,
                CLOCK_TABLE,
                &[Value::Integer(1), encode_json(&clock.create_checkpoint())],
            )?;
            transaction.commit()
        });
        let result = result.map_err(FileError::from);
        self.connection.take_if(|_| result.as_ref().is_err_and(FileError::is_corruption));
        result
    }
}
