//! `tidemill export`.

mod failures;
mod wide;

use std::{
    io::{self, BufWriter, IsTerminal, Read, Write},
    path::PathBuf,
};

use anyhow::ensure;
use clap::ValueEnum;
use csv::StringRecord;
use jiff::tz::TimeZone;
use tidemill_api::SeriesRow;
use tidemill_core::{SeriesKind, Timestamp};
use tidemill_import_export::{Cell, ColumnType, ExportFormat, TableWriter};
use tidemill_parsers::{parse_time_zone, parse_timestamp};
use tidemill_policy::ViewKind;
use tidemill_runtime::Clock;
use tidemill_service::config::ConfigFile;

use self::{
    failures::SeriesFailures,
    wide::{SpooledColumn, format_column_header, write_aligned_rows},
};
use crate::{
    api_client::ApiClient,
    args::{ApiClientArgs, SelectionArgs},
    output_file::{infer_format, write_file_atomically, write_to_pipe},
};

const MAX_WIDE_COLUMNS: usize = 2000;

const RECORD_EXTENSIONS: [(&str, ExportFormat); 5] = [
    ("csv", ExportFormat::Csv),
    ("tsv", ExportFormat::Tsv),
    ("jsonl", ExportFormat::Jsonl),
    ("ndjson", ExportFormat::Jsonl),
    ("parquet", ExportFormat::Parquet),
];
/// MongoDB's tools also use `.json` for a document on each line.
const DOCUMENT_EXTENSIONS: [(&str, ExportFormat); 3] =
    [("jsonl", ExportFormat::Jsonl), ("ndjson", ExportFormat::Jsonl), ("json", ExportFormat::Jsonl)];

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum RecordKind {
    Samples,
    Bins,
    Events,
}

impl RecordKind {
    fn api_path(self) -> &'static str {
        match self {
            RecordKind::Samples => "/api/v1/points",
            RecordKind::Bins => "/api/v1/bins",
            RecordKind::Events => "/api/v1/events",
        }
    }

    /// The leading columns of the API's CSV response, in order.
    fn columns(self) -> &'static [(&'static str, ColumnType)] {
        use ColumnType::{Integer, Number, Text, Time};
        match self {
            RecordKind::Samples => &[("time", Time), ("value", Number), ("hold_ms", Integer)],
            RecordKind::Events => &[("start", Time), ("end", Time), ("state", Text)],
            RecordKind::Bins => &[
                ("start", Time),
                ("count", Integer),
                ("min", Number),
                ("max", Number),
                ("mean", Number),
                ("time_mean", Number),
                ("coverage", Number),
            ],
        }
    }
}

#[derive(clap::Args)]
pub struct ExportArgs {
    #[command(flatten)]
    selection: SelectionArgs,

    /// The kind of record to export [default: bins with --step, events if no stream matches, else samples]
    #[arg(long = "what", value_name = "KIND", value_enum)]
    record_kind: Option<RecordKind>,

    /// The width of a bin, such as 15m or 1d
    #[arg(long, value_name = "TIME")]
    step: Option<String>,

    /// Write one column for each series, aligned by time, instead of one row for each reading
    #[arg(long)]
    wide: bool,

    /// With --wide, the aggregate function of each bin to export
    #[arg(long = "figure", value_name = "FUNCTION", default_value = "time_mean", requires = "wide")]
    #[arg(value_parser = ["count", "min", "max", "mean", "time_mean", "coverage"])]
    aggregate_function: String,

    /// The output format [default: inferred from the extension of --output, otherwise csv]
    #[arg(long, value_enum)]
    format: Option<ExportFormat>,

    /// The output file, which is compressed if its name ends in .gz [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Export the documents of a materialized view (hours, bins, fleet or changes) as lines of MongoDB
    /// Extended JSON
    #[arg(long = "model", value_name = "VIEW", conflicts_with_all = ["record_kind", "step", "wide", "format"])]
    view: Option<ViewKind>,

    #[command(flatten)]
    api: ApiClientArgs,
}

impl ExportArgs {
    pub fn run(self, config: &ConfigFile, clock: &Clock) -> anyhow::Result<()> {
        let format = self.resolve_format()?;
        let client = self.api.build_client(config)?;
        let failures = SeriesFailures::default();
        let write_export = |output: &mut (dyn Write + Send)| match self.view {
            Some(view) => self.export_documents(&client, view, output),
            None => self.export_records(&client, clock, format, &failures, output),
        };
        if let Some(path) = &self.output {
            write_file_atomically(path, write_export)?;
            return failures.into_result();
        }
        ensure!(
            format != ExportFormat::Parquet || !io::stdout().is_terminal(),
            "cannot write Parquet to a terminal; specify a file with --output"
        );
        write_to_pipe(io::stdout(), write_export)?;
        failures.into_result()
    }

    fn export_documents(
        &self,
        client: &ApiClient,
        view: ViewKind,
        mut output: impl Write,
    ) -> anyhow::Result<()> {
        let mut parameters = self.selection.to_parameters();
        parameters.push(("model", view.as_str()));
        io::copy(&mut client.get_stream("/api/v1/documents", &parameters)?, &mut output)?;
        Ok(())
    }

    fn export_records(
        &self,
        client: &ApiClient,
        clock: &Clock,
        format: ExportFormat,
        failures: &SeriesFailures,
        output: impl Write + Send,
    ) -> anyhow::Result<()> {
        let (record_kind, series_list) = self.select_series(client)?;
        let time_zone = self.selection.time_zone.as_deref().map(parse_time_zone).transpose()?;
        let common_parameters = self.build_common_parameters(record_kind, clock.now(), time_zone.as_ref())?;
        let request_csv = |series: &SeriesRow| {
            let parameters = common_parameters.iter().map(|(name, value)| (*name, value.as_str()));
            let parameters: Vec<_> = parameters.chain([("series", series.name.as_str())]).collect();
            let response = client.get_stream(record_kind.api_path(), &parameters);
            if series_list.len() == 1 {
                return Ok(Box::new(response?) as Box<dyn Read>);
            }
            failures.read_response(&series.name, response)
        };
        let create_writer = |columns: Vec<(String, ColumnType)>| {
            let time_zone = time_zone.unwrap_or(TimeZone::UTC);
            TableWriter::new(BufWriter::new(output), format, &columns, time_zone)
        };
        let record_columns = record_kind.columns();

        if self.wide {
            ensure!(
                record_kind != RecordKind::Events,
                "--wide cannot export events, which have no common timestamps"
            );
            ensure!(
                series_list.len() <= MAX_WIDE_COLUMNS,
                "--wide supports at most {MAX_WIDE_COLUMNS} columns, but {} series are selected",
                series_list.len()
            );
            let mut columns = vec![("time".to_owned(), ColumnType::Time)];
            columns
                .extend(series_list.iter().map(|series| (format_column_header(series), ColumnType::Number)));
            let writer = create_writer(columns)?;
            // Samples have no aggregate columns; their value is at index 1.
            let value_index =
                record_columns.iter().position(|(name, _)| *name == self.aggregate_function).unwrap_or(1);
            let keeps_empty_rows = record_kind == RecordKind::Bins;
            let spool_series =
                |series| SpooledColumn::new(request_csv(series)?, value_index, keeps_empty_rows);
            return write_aligned_rows(
                writer,
                series_list.iter().map(spool_series).collect::<Result<_, _>>()?,
            );
        }

        let columns =
            [&[("series", ColumnType::Text)], record_columns, &[("unit", ColumnType::Text)]].concat();
        let mut writer = create_writer(
            columns.into_iter().map(|(name, column_type)| (name.to_owned(), column_type)).collect(),
        )?;
        let mut record = StringRecord::new();
        for series in &series_list {
            let mut reader = csv::Reader::from_reader(request_csv(series)?);
            while reader.read_record(&mut record)? {
                let cells = record_columns
                    .iter()
                    .zip(&record)
                    .map(|((_, column_type), text)| column_type.parse_cell(text));
                writer.write_row(
                    [Cell::Text(&series.name)].into_iter().chain(cells).chain([Cell::Text(&series.unit)]),
                )?;
            }
        }
        writer.finish()
    }

    /// Returns the kind of record to export, and the selected series that have such records.
    fn select_series(&self, client: &ApiClient) -> anyhow::Result<(RecordKind, Vec<SeriesRow>)> {
        let selected_series = client.list_series(&self.selection.to_series_parameters())?;
        let (streams, event_series): (Vec<_>, Vec<_>) =
            selected_series.into_iter().partition(|series| series.kind == SeriesKind::Stream);
        let record_kind = match self.record_kind {
            Some(record_kind) => record_kind,
            None if self.step.is_some() => RecordKind::Bins,
            None if streams.is_empty() => RecordKind::Events,
            None => RecordKind::Samples,
        };
        if self.record_kind.is_none() && record_kind != RecordKind::Events && !event_series.is_empty() {
            eprintln!("{} event series are left out; export them with --what events", event_series.len());
        }
        let series_list = if record_kind == RecordKind::Events { event_series } else { streams };
        ensure!(!series_list.is_empty(), "no series of the requested kind matches the selection");
        Ok((record_kind, series_list))
    }

    /// Returns the API parameters that are the same for each series. Relative times are resolved here, so
    /// that all series are exported for the same range regardless of how long the export takes.
    fn build_common_parameters(
        &self,
        record_kind: RecordKind,
        now: Timestamp,
        time_zone: Option<&TimeZone>,
    ) -> anyhow::Result<Vec<(&'static str, String)>> {
        let parse_bound = |text: &Option<String>| {
            text.as_ref().map(|text| parse_timestamp(text, now, time_zone)).transpose()
        };
        let from = parse_bound(&self.selection.from)?;
        let mut to = parse_bound(&self.selection.to)?;
        let mut parameters = vec![("format", "csv".to_owned())];
        if record_kind == RecordKind::Bins {
            ensure!(from.is_some(), "--from is required to export bins");
            to = to.or(Some(now));
            parameters.extend(self.step.clone().map(|step| ("step", step)));
        }
        parameters.extend(from.map(|from| ("from", from.to_string())));
        parameters.extend(to.map(|to| ("to", to.to_string())));
        parameters.extend(self.selection.time_zone.clone().map(|name| ("tz", name)));
        Ok(parameters)
    }

    fn resolve_format(&self) -> anyhow::Result<ExportFormat> {
        let extensions: &[_] = if self.view.is_some() { &DOCUMENT_EXTENSIONS } else { &RECORD_EXTENSIONS };
        let format = match (self.format, &self.output) {
            (None, Some(path)) => infer_format(path, extensions)?,
            (format, _) => format,
        };
        Ok(format.unwrap_or(ExportFormat::Csv))
    }
}
