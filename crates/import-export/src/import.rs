//! The passes of an import, and the validation of their result.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use tidemill_core::{SeriesKind, SeriesName, Timestamp};

use crate::{
    assembler::{BatchConsumer, ImportBatch, SeriesAssembler},
    file_format::FileFormat,
    line_protocol::read_line_protocol,
    options::ImportOptions,
    row_time::RowOrder,
    summary::{ImportSummary, SeriesSummary},
    table::Table,
};

/// A file that has been analyzed and validated, and is ready to be imported.
pub struct Import {
    path: PathBuf,
    options: ImportOptions,
    /// `None` for line protocol.
    table: Option<Table>,
    /// Describes the readings that [`Import::run`] will emit.
    pub summary: ImportSummary,
}

impl Import {
    /// Reads the entire file without emitting readings, and fails if anything in it is ambiguous.
    ///
    /// `now` is used to rule out a date order that would put the rows in the future.
    pub fn analyze(path: &Path, options: ImportOptions, now: Timestamp) -> anyhow::Result<Import> {
        Import::analyze_file(path, options, now).with_context(|| format!("cannot import {}", path.display()))
    }

    fn analyze_file(path: &Path, options: ImportOptions, now: Timestamp) -> anyhow::Result<Import> {
        let table = match FileFormat::detect(path, options.separator)? {
            FileFormat::Table(table_format) => Some(Table::analyze(path, table_format, &options, now)?),
            FileFormat::LineProtocol => None,
        };
        let mut import = Import { path: path.to_owned(), options, table, summary: ImportSummary::default() };
        import.summary = import.read_pass(None, &mut |_| Ok(()))?;
        // Two decisions depend on the summary of a previous pass, and each needs another pass: whether `--device`
        // renames the file's only device, and then which states of the resulting series are sampled periodically.
        let renames_device = import.options.device.is_some() && import.summary.devices.len() == 1;
        let has_sampled_states = import.summary.series.values().any(SeriesSummary::is_sampled);
        for _ in 0..usize::from(renames_device) + usize::from(has_sampled_states) {
            import.summary = import.read_pass(Some(&import.summary), &mut |_| Ok(()))?;
        }
        import.validate_summary()?;
        Ok(import)
    }

    /// Reads the file again, and passes its readings to `consume_batch`. Stops at the first error from it.
    pub fn run(
        &self,
        mut consume_batch: impl FnMut(ImportBatch) -> anyhow::Result<()>,
    ) -> anyhow::Result<ImportSummary> {
        self.read_pass(Some(&self.summary), &mut consume_batch)
    }

    fn read_pass(
        &self,
        previous_summary: Option<&ImportSummary>,
        consume_batch: BatchConsumer,
    ) -> anyhow::Result<ImportSummary> {
        let row_order = self.table.as_ref().map_or(RowOrder::Ascending, Table::row_order);
        let mut assembler = SeriesAssembler::new(&self.options, row_order, previous_summary, consume_batch);
        let Some(table) = &self.table else {
            read_line_protocol(&self.path, &self.options, &mut assembler)?;
            return assembler.finish();
        };
        table.read_readings(&self.path, &self.options, &mut assembler)?;
        let mut summary = assembler.finish()?;
        summary.text_columns = table.list_text_columns();
        Ok(summary)
    }

    fn validate_summary(&self) -> anyhow::Result<()> {
        if self.summary.series.is_empty() {
            let (line, reason) =
                self.summary.skipped_line_examples().first().context("the file contains no readings")?;
            bail!("the file contains no readings; line {line}: {reason}");
        }
        let ImportOptions { rename, unit, events, .. } = &self.options;
        let flag_names = (rename.iter().map(|(name, _)| ("--rename", name)))
            .chain(unit.iter().map(|(name, _)| ("--unit", name)))
            .chain(events.iter().map(|name| ("--events", name)));
        for (flag, name) in flag_names {
            ensure!(
                self.summary.matched_flag_names.contains(name),
                "{flag} {name:?} matches no column or metric with readings"
            );
        }
        self.summary.series.iter().try_for_each(|(name, series)| self.validate_series(name, series))
    }

    /// Fails if the times of a series suggest that it mixes several devices, or that its states cannot be paired.
    fn validate_series(&self, name: &SeriesName, series: &SeriesSummary) -> anyhow::Result<()> {
        let SeriesSummary { kind, row_count, out_of_order_rows, time_collisions, .. } = *series;
        let is_unsorted = out_of_order_rows.count > 2 && out_of_order_rows.count * 10 > row_count;
        let has_many_collisions = time_collisions.count * 3 > row_count;
        let describe_unsorted_rows = || {
            format!(
                "{} of the {row_count} rows of the series {name} are out of time order, first on line {}",
                out_of_order_rows.count, out_of_order_rows.first_line
            )
        };
        let describe_collisions = || {
            format!(
                "{} of the {row_count} rows of the series {name} have the time of the previous row but \
                 another value, first on line {}",
                time_collisions.count, time_collisions.first_line
            )
        };
        if is_unsorted && kind == SeriesKind::Event && series.is_sampled() {
            bail!(
                "{}, so its states cannot be paired into events; sort the file by time",
                describe_unsorted_rows()
            );
        }
        if let Some(column) = self.summary.text_columns.first()
            && self.table.as_ref().is_some_and(|table| !table.has_device_column())
            && (is_unsorted || has_many_collisions)
        {
            bail!(
                "{}; if the column {column:?} identifies the device, add --device-column {column:?}, and \
                 otherwise --skip {column:?}",
                if has_many_collisions { describe_collisions() } else { describe_unsorted_rows() }
            );
        }
        if kind == SeriesKind::Stream && has_many_collisions {
            bail!(
                "{}; if a column identifies the device, select it with --device-column",
                describe_collisions()
            );
        }
        Ok(())
    }
}
