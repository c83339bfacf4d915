//! `tidemill import --replace`: deletes the stored readings that a file replaces.

use std::collections::HashMap;

use anyhow::{bail, ensure};
use serde::Deserialize;
use tidemill_core::{SeriesName, TimeRange, Timestamp, mutations::format_retention_rejection};
use tidemill_import_export::ImportSummary;

use crate::api_client::ApiClient;

#[derive(Deserialize)]
struct DeleteResponse {
    #[serde(rename = "time")]
    effective_at: Timestamp,
}

/// Deletes from each imported series the time range that the file covers for its device. Returns the time at
/// which the last deletion took effect, or 0 if none of the series exists.
pub fn delete_imported_ranges(client: &ApiClient, summary: &ImportSummary) -> anyhow::Result<Timestamp> {
    // A device is identified by the name of its `online` series.
    let mut device_ranges: HashMap<SeriesName, TimeRange> = HashMap::new();
    for (name, imported) in &summary.series {
        let range = device_ranges.entry(name.online_series()).or_insert(imported.range);
        *range = range.hull(imported.range);
    }
    let stored_series: HashMap<_, _> =
        client.list_series(&[])?.into_iter().map(|series| (series.name.clone(), series)).collect();

    // Validate all series first: stored readings must not be deleted if their replacements would be rejected.
    let mut deletions = Vec::new();
    for (name, imported) in &summary.series {
        let Some(stored) = stored_series.get(name.as_str()) else { continue };
        ensure!(
            (imported.kind, &imported.unit) == (stored.kind, &stored.unit),
            "{name} is stored with kind {} and unit {:?}, but the file has kind {} and unit {:?}",
            stored.kind,
            stored.unit,
            imported.kind,
            imported.unit
        );
        let range = device_ranges[&name.online_series()];
        if let Some(min_sample_time) =
            stored.samples_from.filter(|min_sample_time| range.from < *min_sample_time)
        {
            bail!("{name}: {}", format_retention_rejection(min_sample_time));
        }
        deletions.push((name, range));
    }

    let mut last_effective_at = Timestamp::UNIX_EPOCH;
    for (name, range) in deletions {
        let parameters = [
            ("series", name.as_str()),
            ("from", &range.from.to_string()),
            ("to", &range.to.to_string()),
            ("replace", "true"),
        ];
        let response: DeleteResponse = client.send_delete("/api/v1/readings", &parameters)?;
        last_effective_at = response.effective_at.max(last_effective_at);
    }
    Ok(last_effective_at)
}
