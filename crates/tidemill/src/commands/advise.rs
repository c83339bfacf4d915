//! `tidemill advise`.

use anyhow::ensure;
use tidemill_core::{DurationMs, SECOND, boundaries::Step, format_duration, format_rfc3339};
use tidemill_service::config::ConfigFile;
use tidemill_views::{Recommendation, ViewCandidate};

use crate::{
    args::{ApiClientArgs, SelectionArgs},
    terminal::{format_bytes, format_table, print_line},
};

/// The finest slot width of the `hours` view.
const MIN_SLOT_WIDTH: DurationMs = 100;

#[derive(clap::Args)]
pub struct AdviseArgs {
    #[command(flatten)]
    selection: SelectionArgs,

    /// Print the API's JSON response instead of text
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    api: ApiClientArgs,
}

impl AdviseArgs {
    pub fn run(self, config: &ConfigFile) -> anyhow::Result<()> {
        let client = self.api.build_client(config)?;
        let recommendations: Vec<Recommendation> =
            client.get_json("/api/v1/advice", &self.selection.to_parameters())?;
        ensure!(!recommendations.is_empty(), "no selected series has enough readings for a recommendation");
        if self.json {
            return print_line(&serde_json::to_string(&recommendations)?);
        }
        print_line(&recommendations.iter().map(format_recommendation).collect::<Vec<_>>().join("\n"))
    }
}

/// Formats a daily rate, with one decimal place if it is a fraction below 10.
fn format_rate(rate: f64) -> String {
    if rate < 10.0 && rate.fract() != 0.0 { format!("{rate:.1}") } else { format!("{rate:.0}") }
}

fn format_candidate_row(candidate: &ViewCandidate, unit: &str) -> Vec<String> {
    let losses = if candidate.max_error > 0.0 {
        let max_error = format!("{} {unit}", (candidate.max_error * 1e4).round() / 1e4);
        format!(
            "{:.0}% of the changes, up to {}, {} bursts a day",
            100.0 * candidate.lost_changes,
            max_error.trim_end(),
            format_rate(candidate.lost_bursts_per_day),
        )
    } else {
        "no value".to_owned()
    };
    vec![
        candidate.name.clone(),
        format_bytes(candidate.bytes_per_day.round() as u64),
        format_rate(candidate.documents_per_day),
        format_rate(candidate.writes_per_day),
        losses,
    ]
}

fn format_recommendation(recommendation: &Recommendation) -> String {
    let Recommendation { series, unit, recommended_candidate, reason, configuration, .. } = recommendation;
    let [from, to] =
        [recommendation.from, recommendation.to].map(|time| format_rfc3339(time - time.as_millis() % SECOND));
    let reading_rate = format_rate(recommendation.readings_per_day);
    let change_rate = format_rate(recommendation.changes_per_day);
    let burst_rate = format_rate(recommendation.bursts_per_day);
    let sparsity_percent = 100.0 * recommendation.sparsity;
    let change_spacing = recommendation
        .median_run_ms
        .map(|duration| format!(", usually {} apart", format_duration(duration)))
        .unwrap_or_default();
    let coarser_slots = match recommendation.max_slot_ms.filter(|width| *width > MIN_SLOT_WIDTH) {
        Some(width) => format!("yes, slots of {} lose next to nothing", Step::Fixed(width)),
        None => "no".to_owned(),
    };
    let rows = recommendation.candidates.iter().map(|candidate| format_candidate_row(candidate, unit));
    let candidates = format_table(&["MODEL", "SIZE A DAY", "DOCUMENTS", "WRITES", "LOSES"], rows, "");
    format!(
        "{series}, from {from} to {to}\n\
         How often does it change?   {change_rate} times a day{change_spacing}, in {reading_rate} readings\n\
         How sparse is it?           {sparsity_percent:.2}% of the tenths of a second hold no change\n\
         Is there a coarser rhythm?  {coarser_slots}\n\
         Are there short bursts?     {burst_rate} a day\n\n\
         {candidates}\nRecommended: {recommended_candidate}. {reason}\n\n{configuration}",
    )
}
