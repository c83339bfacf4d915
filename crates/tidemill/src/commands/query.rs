//! `tidemill query`: sends one request to the API and prints the response.

use std::io::{self, Read};

use anyhow::{Context, bail, ensure};
use clap::ValueEnum;
use jiff::tz::TimeZone;
use tidemill_core::{SeriesKind, format_duration, unescape_csv_formula};
use tidemill_parsers::parse_time_zone;
use tidemill_service::config::ConfigFile;

use crate::{
    api_client::{ApiClient, QueryParameters},
    args::{ApiClientArgs, SelectionArgs, collect_present_parameters},
    terminal::{format_table, ignore_broken_pipe, print_line},
};

/// Bounds memory use: all rows of a table are buffered to compute the column widths.
const MAX_TABLE_ROWS: usize = 100_000;

/// Follows a part of a response. Its unmatched quote makes it invalid both as CSV and as JSON.
const INCOMPLETE_MARKER: &str = "\n\"error: the response is incomplete";

/// Each value's name on the command line is also its route under `/api/v1/`.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum QueryKind {
    /// The series, with their units and labels
    Series,
    /// The latest value of each series
    Latest,
    /// The samples of one stream
    Samples,
    /// The count, minimum, maximum and means of each bin
    Bins,
    /// The held value at each step
    Grid,
    /// The increase of a counter in each bin
    Increase,
    /// The number of bins and readings that were out of range
    Anomalies,
    /// The intervals that were out of range or have no data
    Excursions,
    /// The individual events
    Events,
    /// The count and duration of the events in each bin, and their share of the covered time
    EventBins,
    /// A group's fleet document for one window, as JSON; without --group, the list of groups
    Fleet,
    /// The correlation coefficient of each pair of series
    Correlation,
    /// The mean, or the events' share of the time, by weekday and hour
    Activity,
    /// The alerts that were firing, by default in the last day
    Alerts,
    /// The rejected readings and messages, with the reasons
    Rejects,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum OutputFormat {
    Table,
    Csv,
    Json,
}

#[derive(clap::Args)]
pub struct QueryArgs {
    /// The kind of query
    #[arg(value_name = "QUERY")]
    kind: QueryKind,

    #[command(flatten)]
    selection: SelectionArgs,

    /// The width of a bin, such as 100ms, 15m, 1d or 1mo [default: 1m]
    #[arg(long, value_name = "TIME")]
    step: Option<String>,

    /// The maximum number of bins, as an alternative to --step
    #[arg(long = "points", value_name = "BINS")]
    max_bins: Option<String>,

    /// Group the series by this label; * puts all series in one group
    #[arg(long = "group", value_name = "LABEL")]
    group_by: Option<String>,

    /// The lower threshold; smaller values are out of range
    #[arg(long, value_name = "VALUE", allow_hyphen_values = true)]
    below: Option<String>,

    /// The upper threshold; larger values are out of range
    #[arg(long, value_name = "VALUE", allow_hyphen_values = true)]
    above: Option<String>,

    /// For fleet: a time within the window [default: the latest closed window]
    #[arg(long = "at", value_name = "TIME", allow_hyphen_values = true)]
    window_time: Option<String>,

    /// For fleet: the page number, if the group has several documents for each window
    #[arg(long, value_name = "NUMBER")]
    page: Option<String>,

    /// The output format; csv and json print the API's response unchanged, with times in epoch milliseconds
    #[arg(long, value_enum, default_value = "table")]
    format: OutputFormat,

    #[command(flatten)]
    api: ApiClientArgs,
}

impl QueryArgs {
    pub fn run(self, config: &ConfigFile) -> anyhow::Result<()> {
        let format = if self.kind == QueryKind::Fleet { OutputFormat::Json } else { self.format };
        let client = self.api.build_client(config)?;
        let mut parameters = self.selection.to_parameters();
        let stream_name;
        if self.kind == QueryKind::Samples {
            stream_name = resolve_single_stream(&client, self.selection.to_series_parameters())?;
            parameters.retain(|(name, _)| !["series", "match", "label"].contains(name));
            parameters.push(("series", &stream_name));
        }
        parameters.extend(collect_present_parameters([
            ("step", &self.step),
            ("points", &self.max_bins),
            ("group", &self.group_by),
            ("below", &self.below),
            ("above", &self.above),
            ("at", &self.window_time),
            ("page", &self.page),
        ]));
        if format != OutputFormat::Json {
            parameters.push(("format", "csv"));
        }
        let route = self.kind.to_possible_value().expect("no query kind is skipped");
        let path = format!("/api/v1/{}", route.get_name());
        let mut response = client.get_stream(&path, &parameters)?;

        if format == OutputFormat::Table {
            let time_zone = self.selection.time_zone.as_deref().map_or(Ok(TimeZone::UTC), parse_time_zone)?;
            return print_line(&format_csv_as_table(response, &time_zone)?);
        }
        // Standard output may be a file, which must not look complete.
        ignore_broken_pipe(io::copy(&mut response, &mut io::stdout()))
            .inspect_err(|_| drop(print_line(INCOMPLETE_MARKER)))
            .context("the response is incomplete")?;
        // A JSON response has no trailing newline.
        if format == OutputFormat::Json { print_line("") } else { Ok(()) }
    }
}

/// Returns the name of the only stream that `selectors` select. The `samples` route accepts no patterns.
fn resolve_single_stream(client: &ApiClient, selectors: QueryParameters) -> anyhow::Result<String> {
    if let [("series", name)] = selectors[..]
        && !name.contains('*')
    {
        return Ok(name.to_owned());
    }
    let mut streams = client.list_series(&selectors)?;
    streams.retain(|series| series.kind == SeriesKind::Stream);
    match &streams[..] {
        [] => bail!("no stream matches; `tidemill query series` lists them"),
        [stream] => Ok(stream.name.clone()),
        [first, ..] => bail!(
            "samples reads one stream, but {} match; name one, such as {}, or use `tidemill export` for all of them",
            streams.len(),
            first.name
        ),
    }
}

fn format_csv_as_table(csv: impl Read, time_zone: &TimeZone) -> anyhow::Result<String> {
    let mut reader = csv::Reader::from_reader(csv);
    let headers = reader.headers()?.clone();
    let mut rows = Vec::new();
    for record in reader.records() {
        let record = record?;
        rows.push(
            headers.iter().zip(&record).map(|(header, cell)| format_cell(header, cell, time_zone)).collect(),
        );
        ensure!(
            rows.len() <= MAX_TABLE_ROWS,
            "the result has more than {MAX_TABLE_ROWS} rows; use --format csv"
        );
    }
    Ok(format_table(&Vec::from_iter(&headers), rows, "Nothing was found."))
}

/// Formats timestamps, durations and computed numbers for reading. The column's `header` determines the type.
fn format_cell(header: &str, cell: &str, time_zone: &TimeZone) -> String {
    let formatted = match header {
        "time" | "start" | "fired" | "end" | "samples_from" => format_timestamp_cell(cell, time_zone),
        "length" | "duration" | "watched" => cell.parse().ok().map(format_duration),
        "mean" | "time_mean" | "coverage" | "share" | "increase" | "r" => round_number_cell(cell),
        _ => None,
    };
    formatted.unwrap_or_else(|| unescape_csv_formula(cell).to_owned())
}

fn format_timestamp_cell(cell: &str, time_zone: &TimeZone) -> Option<String> {
    let time = jiff::Timestamp::from_millisecond(cell.parse().ok()?).ok()?;
    Some(time.display_with_offset(time_zone.to_offset(time)).to_string())
}

/// Rounds to seven significant digits.
fn round_number_cell(cell: &str) -> Option<String> {
    let number: f64 = cell.parse().ok()?;
    let rounded: f64 = format!("{number:.6e}").parse().ok()?;
    Some(rounded.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn table_formats_timestamps_and_rounds_only_computed_numbers() {
        let csv = "start,min,mean\n0,0.123456789,0.123456789\n";
        let table = format_csv_as_table(csv.as_bytes(), &parse_time_zone("Europe/Berlin").unwrap()).unwrap();
        let cells: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
        assert_eq!(cells, ["1970-01-01T01:00:00+01:00", "0.123456789", "0.1234568"]);
    }
}
