//! Renders a report as CSV: for each series, one row with its status and then one row per interval.

use tidemill_core::{DurationMs, Timestamp, escape_csv_formula, thresholds::ExcursionKind};

use crate::report::{ComplianceStatus, IntervalKind, Report, ReportInterval, SeriesReport};

const HEADER: [&str; 11] =
    ["series", "row", "state", "start", "end", "seconds", "unit", "min", "time_mean", "max", "coverage"];

/// The cells of a row, except for the name and the unit of its series.
#[derive(Default)]
struct Row {
    row_type: &'static str,
    state: &'static str,
    start: Timestamp,
    end: Timestamp,
    duration: DurationMs,
    min: Option<f64>,
    time_mean: Option<f64>,
    max: Option<f64>,
    coverage: Option<f64>,
}

impl Row {
    fn from_series(report: &Report, series: &SeriesReport) -> Row {
        Row {
            row_type: "verdict",
            state: series.status.map_or("", ComplianceStatus::as_str),
            start: report.from,
            end: report.to,
            duration: series.duration,
            min: series.min,
            time_mean: series.time_mean,
            max: series.max,
            coverage: Some(series.coverage),
        }
    }

    fn from_interval(interval: &ReportInterval) -> Row {
        let (row_type, min, max) = match interval.kind {
            IntervalKind::Excursion(ExcursionKind::Below) => ("excursion", interval.peak, None),
            IntervalKind::Excursion(ExcursionKind::Above) => ("excursion", None, interval.peak),
            IntervalKind::Excursion(ExcursionKind::NoData) => ("gap", None, None),
            IntervalKind::Event(_) => ("event", None, None),
        };
        Row {
            row_type,
            state: interval.kind.as_str(),
            start: interval.start,
            end: interval.end,
            duration: interval.end - interval.start,
            min,
            max,
            ..Row::default()
        }
    }
}

impl Report {
    pub fn render_csv(&self) -> String {
        let format_number =
            |number: Option<f64>| number.map(|number| format!("{number:?}")).unwrap_or_default();
        let format_time = |time| self.format_local_time(time, "%Y-%m-%dT%H:%M:%S%.3f%:z");
        let mut writer = csv::Writer::from_writer(Vec::new());
        let mut write_record =
            |cells: [&str; 11]| writer.write_record(cells).expect("writing to a Vec cannot fail");
        write_record(HEADER);
        for series in &self.series {
            let interval_rows = series.intervals.iter().map(Row::from_interval);
            for row in [Row::from_series(self, series)].into_iter().chain(interval_rows) {
                write_record([
                    &escape_csv_formula(&series.series),
                    row.row_type,
                    row.state,
                    &format_time(row.start),
                    &format_time(row.end),
                    &format_number(Some(row.duration as f64 / 1000.0)),
                    &escape_csv_formula(&series.unit),
                    &format_number(row.min),
                    &format_number(row.time_mean),
                    &format_number(row.max),
                    &format_number(row.coverage),
                ]);
            }
            if series.omitted_count > 0 {
                let (name, count) = (escape_csv_formula(&series.series), series.omitted_count.to_string());
                write_record([&name, "omitted", &count, "", "", "", "", "", "", "", ""]);
            }
        }
        String::from_utf8_lossy_owned(writer.into_inner().unwrap_or_default())
    }
}
