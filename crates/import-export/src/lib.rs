//! Import of CSV, JSON Lines, Parquet and line protocol files, and export of tables.
//!
//! An [`Import`] streams its file in several passes: one infers the date and number formats, the next
//! summarize and validate the series, and the last emits the readings in batches. Every ambiguity is therefore
//! reported before anything is stored.

mod assembler;
mod coverage;
mod csv_reader;
mod export;
mod file_format;
mod header;
mod import;
mod inference;
mod labels;
mod layout;
mod line_protocol;
mod options;
mod row;
mod row_time;
mod series_buffer;
mod series_registry;
mod summary;
mod table;
mod unassigned_columns;

pub use assembler::ImportBatch;
pub use export::{Cell, ColumnType, ExportFormat, TableWriter};
pub use import::Import;
pub use labels::read_labels;
pub use options::ImportOptions;
pub use summary::{ImportSummary, SeriesSummary};
