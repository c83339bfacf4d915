//! Row checksums, damage detection and salvage for SQLite files.
//!
//! SQLite does not detect a flipped bit in a value, and cannot read past a damaged page. A file's owner therefore
//! stores rows with [`replace_row`], and after an error that [`is_corruption`] copies the result of
//! [`salvage_rows`] into a [`NewFile`].

mod checksum;
mod error;
mod file;
mod pages;
mod paths;
mod record;
mod salvage;
mod tree;

pub use checksum::{read_rows, replace_row, strip_checksum};
pub use error::{FileError, build_corruption_error, is_corruption};
pub use file::{FileFormat, NewFile, check_integrity, set_checkpoint_on_close};
pub use paths::{append_suffix, generate_quarantine_path, list_quarantined_files};
pub use record::Record;
pub use salvage::{SalvagedRow, salvage_rows};
pub use tree::{TreeKind, TreeReader};
