//! `tidemill report`.

use std::path::PathBuf;

use jiff::tz::TimeZone;
use tidemill_service::config::ConfigFile;

use crate::{
    args::{ApiClientArgs, SelectionArgs, collect_present_parameters},
    output_file::{infer_format, write_file_atomically},
    terminal::print_line,
};

const EXTENSIONS: [(&str, &str); 4] = [("html", "html"), ("htm", "html"), ("csv", "csv"), ("json", "json")];

#[derive(clap::Args)]
#[command(mut_arg("time_zone", |argument| {
    argument.help("The time zone of the period and of the times in the report [default: the system's]")
}))]
pub struct ReportArgs {
    #[command(flatten)]
    selection: SelectionArgs,

    /// The reporting period: today, yesterday, this-week, last-week, this-month, last-month, a date such as
    /// 2026-01-31, or a month such as 2026-01 [default: yesterday]
    #[arg(long, conflicts_with_all = ["from", "to"])]
    period: Option<String>,

    /// The lower threshold; smaller values are out of range
    #[arg(long, value_name = "VALUE", allow_hyphen_values = true)]
    below: Option<String>,

    /// The upper threshold; larger values are out of range
    #[arg(long, value_name = "VALUE", allow_hyphen_values = true)]
    above: Option<String>,

    /// The maximum duration of a gap that does not affect the verdict, such as 5m [default: none]
    #[arg(long, value_name = "TIME")]
    tolerance: Option<String>,

    /// The title of the HTML report
    #[arg(long)]
    title: Option<String>,

    /// The output format [default: inferred from the extension of --output, otherwise html]
    #[arg(long, value_parser = ["html", "csv", "json"])]
    format: Option<String>,

    /// The output file [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,

    #[command(flatten)]
    api: ApiClientArgs,
}

impl ReportArgs {
    pub fn run(mut self, config: &ConfigFile) -> anyhow::Result<()> {
        if self.selection.time_zone.is_none() {
            self.selection.time_zone = TimeZone::system().iana_name().map(str::to_owned);
        }
        let mut parameters = self.selection.to_parameters();
        parameters.extend(collect_present_parameters([
            ("period", &self.period),
            ("below", &self.below),
            ("above", &self.above),
            ("tolerance", &self.tolerance),
            ("title", &self.title),
        ]));
        parameters.push(("format", self.resolve_format()?));
        let report = self.api.build_client(config)?.get_text("/api/v1/report", &parameters)?;
        match &self.output {
            Some(path) => write_file_atomically(path, |output| Ok(output.write_all(report.as_bytes())?)),
            None => print_line(&report),
        }
    }

    fn resolve_format(&self) -> anyhow::Result<&str> {
        let format = match (self.format.as_deref(), &self.output) {
            (None, Some(path)) => infer_format(path, &EXTENSIONS)?,
            (format, _) => format,
        };
        Ok(format.unwrap_or("html"))
    }
}
