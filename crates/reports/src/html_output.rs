//! Renders a report as one self-contained HTML page without scripts, for printing and email.

use maud::{DOCTYPE, Markup, PreEscaped, html};
use tidemill_core::{EventState, Timestamp, format_duration};

use crate::report::{ComplianceStatus, IntervalKind, Report, SeriesReport};

/// Limits the size of the page. The CSV lists all intervals.
const MAX_INTERVALS_PER_SERIES: usize = 200;

const STYLESHEET: &str = "
body { font: 14px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin: 0 } h2 { font-size: 1.05rem; margin: 1.75rem 0 .25rem; break-after: avoid; overflow-wrap: anywhere }
p { margin: .35rem 0 } .note { color: #566170 } .wide { overflow-x: auto }
table { border-collapse: collapse; width: 100%; margin-top: .5rem; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .25rem .75rem .25rem 0; border-bottom: 1px solid #d9dee5 } th { color: #566170; font-weight: 600 }
tr { break-inside: avoid } .number { text-align: right; white-space: nowrap } .time { white-space: nowrap }
.outside, .above, .below { color: #b3261e; font-weight: 600 } .unknown, .unwatched, .lost { color: #8a5a00; font-weight: 600 } .within { color: #1b6e3c }
@media print { body { margin: 0; max-width: none; font-size: 10pt } .wide { overflow: visible } td:first-child { overflow-wrap: anywhere } }
";

/// Rounds to six significant digits. A missing value is an en dash.
fn format_value(value: Option<f64>, unit: &str) -> String {
    let rounded = value.and_then(|value| format!("{value:.5e}").parse::<f64>().ok());
    rounded.map_or("\u{2013}".to_owned(), |value| format!("{value} {unit}"))
}

/// Rounds down, so that a period with a short gap is never shown as 100%.
fn format_percent(fraction: f64) -> String {
    format!("{}%", (fraction * 1000.0).floor() / 10.0)
}

fn describe_interval(kind: IntervalKind) -> &'static str {
    match kind {
        IntervalKind::Event(EventState::Closed) => "event",
        IntervalKind::Event(EventState::Open) => "event, still open",
        IntervalKind::Event(EventState::Lost) => "event, end not seen",
        IntervalKind::Event(EventState::Retracted) => "event, retracted",
        IntervalKind::Excursion(kind) => kind.as_str(),
    }
}

impl Report {
    fn format_time(&self, time: Timestamp) -> String {
        self.format_local_time(time, "%Y-%m-%d %H:%M:%S %Z")
    }

    fn describe_thresholds(&self) -> String {
        let unit = self.series.first().map_or("", |section| &section.unit);
        match (self.below, self.above) {
            (Some(below), Some(above)) => format!("Allowed: {below} to {above} {unit}"),
            (Some(below), None) => format!("Allowed: {below} {unit} or more"),
            (None, Some(above)) => format!("Allowed: up to {above} {unit}"),
            (None, None) => "No limits were set".to_owned(),
        }
    }

    fn render_intervals(&self, section: &SeriesReport) -> Markup {
        html! {
            h2 { (section.series) }
            div.wide { table {
                thead { tr {
                    th { "What" } th { "From" } th { "To" } th.number { "Length" } th.number { "Peak" }
                } }
                @for interval in section.intervals.iter().take(MAX_INTERVALS_PER_SERIES) {
                    tr {
                        td class=(interval.kind.as_str()) { (describe_interval(interval.kind)) }
                        td.time { (self.format_time(interval.start)) }
                        td.time { (self.format_time(interval.end)) }
                        td.number { (format_duration(interval.end - interval.start)) }
                        td.number { (format_value(interval.peak, &section.unit)) }
                    }
                }
            } }
            @if section.intervals.len() > MAX_INTERVALS_PER_SERIES {
                p.note { (section.intervals.len() - MAX_INTERVALS_PER_SERIES) " more are in the CSV." }
            }
            @if section.omitted_count > 0 {
                p.note { (section.omitted_count) " further ones are counted above, but too many to list." }
            }
        }
    }

    pub fn render_html(&self) -> String {
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    link rel="icon" href="data:,";
                    title { (self.title) }
                    style { (PreEscaped(STYLESHEET)) }
                }
                body {
                    h1 { (self.title) }
                    p { (self.format_time(self.from)) " to " (self.format_time(self.to)) }
                    p { (self.describe_thresholds().trim_end()) ". " strong { (self.format_headline()) } "." }
                    div.wide { table {
                        thead { tr {
                            th { "Series" } th { "Verdict" } th.number { "Watched" }
                            th.number { "Time outside, or in events" }
                            th.number { "Least" } th.number { "Mean" } th.number { "Greatest" }
                        } }
                        @for section in &self.series {
                            @let status = section.status.map_or("events", ComplianceStatus::as_str);
                            tr {
                                td { (section.series) }
                                td class=(status) { (status) }
                                td.number { (format_percent(section.coverage)) }
                                td.number { (format_duration(section.duration)) }
                                @for value in [section.min, section.time_mean, section.max] {
                                    td.number { (format_value(value, &section.unit)) }
                                }
                            }
                        }
                    } }
                    @for error in self.series.iter().filter_map(|section| section.error.as_ref()) {
                        p { strong { "Incomplete: " } (error) "." }
                    }
                    @for section in self.series.iter().filter(|section| !section.intervals.is_empty()) {
                        (self.render_intervals(section))
                    }
                    h2 { "How to read this" }
                    p.note {
                        "A value counts until the next reading or until its sensor falls silent, "
                        "and the mean is weighted by that time. "
                        "Unknown means that nothing was seen outside the limits, but that there was a gap"
                        @if self.tolerance > 0 { " of more than " (format_duration(self.tolerance)) }
                        ". Made by Tidemill at " (self.format_time(self.generated_at)) "."
                    }
                }
            }
        };
        page.into_string()
    }
}
