//! `tidemill status`.

use std::collections::BTreeSet;

use tidemill_api::{ComponentStatus, StatusResponse};
use tidemill_core::{DurationMs, SECOND, Timestamp};
use tidemill_service::config::ConfigFile;

use crate::{
    args::ApiClientArgs,
    terminal::{format_bytes, format_table, print_line, sanitize_text},
};

const STATUS_PATH: &str = "/api/v1/status";
/// A view's documents are normally written within this time after their window closes.
const MAX_NORMAL_VIEW_LAG_SECONDS: i64 = 5;
const MIN_REPORTED_CLOCK_SKEW: DurationMs = 2 * SECOND;
const MAX_PAYLOAD_CHARACTERS: usize = 60;

#[derive(clap::Args)]
pub struct StatusArgs {
    #[command(flatten)]
    api: ApiClientArgs,

    /// Print the API's JSON response instead of tables
    #[arg(long)]
    json: bool,
}

impl StatusArgs {
    pub fn run(self, config: &ConfigFile) -> anyhow::Result<()> {
        let client = self.api.build_client(config)?;
        if self.json {
            return print_line(&client.get_text(STATUS_PATH, &[])?);
        }
        print_line(&format_status(&client.get_json(STATUS_PATH, &[])?))
    }
}

fn format_status(status: &StatusResponse) -> String {
    let format_age =
        |time: Timestamp| format_seconds(status.time.saturating_duration_since(time) / SECOND) + " ago";
    let sources = status.sources.iter().map(|source| {
        let last_contact = source.last_contact.map_or("never".to_owned(), format_age);
        vec![source.name.clone(), last_contact, format_backlog(source), format_state(source)]
    });
    let services = status
        .services
        .iter()
        .map(|service| vec![service.kind.clone(), service.name.clone(), format_state(service)]);
    let rejections = status.rejections.iter().map(|rejection| {
        let subject = if rejection.series.is_empty() { &rejection.topic } else { &rejection.series };
        vec![
            subject.clone(),
            format_age(rejection.time),
            rejection.count.to_string(),
            rejection.reason.clone(),
            rejection.payload.chars().take(MAX_PAYLOAD_CHARACTERS).collect(),
        ]
    });
    let disk_usage = match [status.disk.used, status.disk.free].map(|byte_count| byte_count.map(format_bytes))
    {
        [Some(used), Some(free)] => format!("The store takes {used}, and its disk has {free} free.\n"),
        _ => String::new(),
    };
    [
        format_table(
            &["SOURCE", "LAST CONTACT", "BACKLOG", "STATE"],
            sources,
            "No source has been heard from.",
        ),
        format_table(&["SERVICE", "NAME", "STATE"], services, "No service is reporting."),
        format_table(
            &["REJECTED", "LAST", "COUNT", "REASON", "PAYLOAD"],
            rejections,
            "Nothing has been rejected.",
        ),
        disk_usage + &format_losses(status),
        format_warnings(status),
    ]
    .join("\n")
}

fn format_losses(status: &StatusResponse) -> String {
    if status.quarantined_count == 0 && status.loss_count == 0 {
        return String::new();
    }
    format!(
        "Damaged documents in quarantine: {}. Lost ranges: {}; /api/v1/losses lists them.\n",
        status.quarantined_count, status.loss_count
    )
}

/// Formats a duration in the largest unit of which it has at least two, rounded down.
fn format_seconds(seconds: i64) -> String {
    let units = [(86_400, "d"), (3600, "h"), (60, "min")];
    let (unit_seconds, unit) =
        units.into_iter().find(|(unit_seconds, _)| seconds >= 2 * unit_seconds).unwrap_or((1, "s"));
    format!("{} {unit}", seconds.max(0) / unit_seconds)
}

fn format_state(component: &ComponentStatus) -> String {
    let mut parts = match component.online {
        None => return "does not report".to_owned(),
        Some(false) => return "offline".to_owned(),
        Some(true) if component.errors.is_empty() => vec!["online".to_owned()],
        Some(true) => component.errors.clone(),
    };
    let get_gauge_above =
        |name: &str, threshold: i64| component.gauges.get(name).copied().filter(|value| *value > threshold);
    if let Some(lag_seconds) = get_gauge_above("model_lag_seconds", MAX_NORMAL_VIEW_LAG_SECONDS) {
        parts.push(format!("materialized views are {} behind", format_seconds(lag_seconds)));
    }
    if let Some(skew) = component.skew.filter(|skew| skew.abs() >= MIN_REPORTED_CLOCK_SKEW) {
        let direction = if skew > 0 { "ahead" } else { "behind" };
        parts.push(format!("its clock is {} {direction}", format_seconds(skew.abs() / SECOND)));
    }
    if let Some(alert_count) = get_gauge_above("alerts_firing", 0) {
        let subject = if alert_count == 1 { "alert is" } else { "alerts are" };
        parts.push(format!("{alert_count} {subject} firing"));
    }
    if get_gauge_above("model_history_jobs", 0).is_some() {
        parts.push("backfilling materialized views".to_owned());
    }
    parts.join("; ")
}

fn format_backlog(source: &ComponentStatus) -> String {
    let get_gauge = |name| source.gauges.get(name).copied();
    let backlog = match ["backlog_batches", "backlog_readings", "backlog_age_seconds"].map(get_gauge) {
        [Some(0), ..] => "none".to_owned(),
        [Some(_), Some(reading_count), Some(age_seconds)] => {
            format!("{reading_count} readings, oldest {}", format_seconds(age_seconds))
        }
        _ => "unknown".to_owned(),
    };
    match ["outbox_dropped_readings", "dropped_readings"].into_iter().filter_map(get_gauge).sum::<i64>() {
        0 => backlog,
        dropped_count => format!("{backlog}; {dropped_count} dropped"),
    }
}

/// Returns one line for each API error, each missing writer and each distinct warning of a component.
fn format_warnings(status: &StatusResponse) -> String {
    let mut warnings = status.errors.clone();
    // If the API has errors, its list of services may be incomplete.
    if status.errors.is_empty() {
        for kind in ["stream-writer", "bucket-writer"] {
            if !status.services.iter().any(|service| service.kind == kind) {
                warnings.push(format!("no {kind} is running, so sources keep their data"));
            }
        }
    }
    let components = status.sources.iter().chain(&status.services);
    warnings
        .extend(components.flat_map(|component| component.warnings.iter().cloned()).collect::<BTreeSet<_>>());
    warnings.iter().map(|warning| format!("Warning: {}\n", sanitize_text(warning))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn duration_switches_to_larger_unit_at_two_units() {
        let expected = ["0 s", "119 s", "2 min", "47 h", "2 d"];
        assert_eq!([-5, 119, 120, 172_799, 172_800].map(format_seconds), expected);
    }
}
