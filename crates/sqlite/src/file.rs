//! Opens a file without modifying a damaged one, and creates or replaces a file atomically.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Read},
    path::{Path, PathBuf},
};

use rusqlite::{Connection, ErrorCode, config::DbConfig};

use crate::{
    error::{FileError, build_corruption_error},
    paths::{append_suffix, generate_quarantine_path},
};

/// `application_id` is this number plus the format version. The second copy reveals a flipped bit in the first.
const APPLICATION_ID_BASE: i32 = 0x544D_0000;
/// Bytes 18 to 23 of the header of a file in WAL mode.
const WAL_MODE_HEADER_BYTES: [u8; 6] = [2, 2, 0, 64, 32, 32];

/// The current format of one kind of file.
#[derive(Debug, Clone, Copy)]
pub struct FileFormat {
    /// Stored as SQLite's `user_version`.
    pub version: i32,
    /// The statements that create the tables. An intact file contains their exact text.
    pub schema: &'static [&'static str],
}

impl FileFormat {
    /// Returns the connection and the file's version, or `None` if the file does not exist.
    ///
    /// A checkpoint would delete a damaged write-ahead log, so the connection performs none when it closes. The
    /// caller enables that with [`set_checkpoint_on_close`] once it has verified the content.
    pub fn open_file(&self, path: &Path) -> Result<Option<(Connection, i32)>, FileError> {
        if build_replacement_path(path).exists() {
            install_replacement(path, path.exists().then(|| generate_quarantine_path(path)).as_deref())?;
        }
        let mut header = [0; 100];
        match File::open(path).and_then(|mut file| file.read_exact(&mut header)) {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::NotFound && !append_suffix(path, "-wal").exists() => {
                return Ok(None);
            }
            // SQLite would treat this as a new database, and delete its write-ahead log.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof) => {
                return Err(build_corruption_error("the file is truncated or missing").into());
            }
            Err(error) => return Err(error.into()),
        }
        let connection = Connection::open(path)?;
        set_checkpoint_on_close(&connection, false)?;
        let version = self.read_version(&connection)?;
        if header[18..24] != WAL_MODE_HEADER_BYTES {
            return Err(build_corruption_error("the file's header is invalid").into());
        }
        // SQLite reports an invalid schema format number as a generic error.
        let statements = read_schema(&connection).map_err(|error| match error.sqlite_error_code() {
            Some(ErrorCode::Unknown) => build_corruption_error(error.to_string()),
            _ => error,
        })?;
        // Additional objects, such as an index that someone created for debugging, are not damage.
        let has_schema =
            self.schema.iter().all(|expected| statements.iter().any(|statement| statement == expected));
        if version == self.version && !has_schema {
            return Err(build_corruption_error("the file's schema is invalid").into());
        }
        Ok(Some((connection, version)))
    }

    fn read_version(&self, connection: &Connection) -> Result<i32, FileError> {
        let read_pragma = |name| connection.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
        let version = read_pragma("user_version")?;
        let is_marked_as_current = read_pragma("application_id")? == APPLICATION_ID_BASE + self.version;
        // The next version is never taken for a flipped bit, since refusing a file destroys nothing.
        let has_flipped_bit =
            is_marked_as_current && (version ^ self.version).count_ones() == 1 && version != self.version + 1;
        if version < 1 || has_flipped_bit {
            Err(build_corruption_error(format!("the format version {version} is invalid")).into())
        } else if version > self.version {
            Err(FileError::UnsupportedVersion { found: version, supported: self.version })
        } else {
            Ok(version)
        }
    }

    /// Executes the statements of the schema that `connection` lacks, and stores the version.
    pub fn create_tables(&self, connection: &Connection) -> rusqlite::Result<()> {
        let existing_statements = read_schema(connection)?;
        for statement in self.schema {
            if !existing_statements.iter().any(|existing| existing == statement) {
                connection.execute_batch(statement)?;
            }
        }
        connection.pragma_update(None, "application_id", APPLICATION_ID_BASE + self.version)?;
        connection.pragma_update(None, "user_version", self.version)
    }
}

fn read_schema(connection: &Connection) -> rusqlite::Result<Vec<String>> {
    let query = "SELECT sql FROM sqlite_schema WHERE sql NOT NULL AND name NOT LIKE 'sqlite_stat%'";
    connection.prepare(query)?.query_map([], |row| row.get(0))?.collect()
}

pub fn set_checkpoint_on_close(connection: &Connection, is_enabled: bool) -> rusqlite::Result<()> {
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, !is_enabled).map(drop)
}

/// Verifies the structure of `table`, or of the whole file.
pub fn check_integrity(connection: &Connection, table: Option<&str>) -> rusqlite::Result<()> {
    let query = format!("PRAGMA integrity_check({})", table.unwrap_or("1"));
    let result: String = connection.query_row(&query, [], |row| row.get(0))?;
    if result == "ok" { Ok(()) } else { Err(build_corruption_error(result)) }
}

/// A file that is filled under a temporary name, so that a crash never leaves an incomplete one.
pub struct NewFile {
    pub connection: Connection,
    temporary_file: TemporaryFile,
    path: PathBuf,
}

/// Deleted on drop, so that a failed attempt does not occupy a full disk.
struct TemporaryFile(PathBuf);

impl Drop for TemporaryFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

impl NewFile {
    /// Creates the tables of `format`. Nothing at `path` changes before [`NewFile::install`].
    pub fn create(path: &Path, format: &FileFormat, page_bytes: i64) -> Result<NewFile, FileError> {
        let temporary_file = TemporaryFile(append_suffix(path, ".partial"));
        File::create(&temporary_file.0)?;
        let connection = Connection::open(&temporary_file.0)?;
        connection.pragma_update(None, "page_size", page_bytes)?;
        connection.execute_batch("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")?;
        format.create_tables(&connection)?;
        Ok(NewFile { connection, temporary_file, path: path.to_owned() })
    }

    /// Moves the file to its path, after moving its predecessor to `quarantine_path`.
    pub fn install(self, quarantine_path: Option<&Path>) -> Result<(), FileError> {
        let NewFile { connection, temporary_file, path } = self;
        connection.execute_batch("PRAGMA journal_mode = WAL")?;
        connection.close().map_err(|(_, error)| error)?;
        File::open(&temporary_file.0)?.sync_all()?;
        // After a crash from here on, `FileFormat::open_file` completes the installation.
        fs::rename(&temporary_file.0, build_replacement_path(&path))?;
        Ok(install_replacement(&path, quarantine_path)?)
    }
}

fn build_replacement_path(path: &Path) -> PathBuf {
    append_suffix(path, ".new")
}

fn install_replacement(path: &Path, quarantine_path: Option<&Path>) -> io::Result<()> {
    if let Some(quarantine_path) = quarantine_path {
        // The empty file stands in for a missing database.
        File::create(quarantine_path)?;
        for suffix in ["-shm", "-wal", ""] {
            match fs::rename(append_suffix(path, suffix), append_suffix(quarantine_path, suffix)) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                result => result?,
            }
        }
    }
    fs::rename(build_replacement_path(path), path)?;
    let directory = path.parent().filter(|directory| !directory.as_os_str().is_empty());
    File::open(directory.unwrap_or(Path::new(".")))?.sync_all()
}
