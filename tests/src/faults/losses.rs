//! The time ranges that the store reports as lost. A ledger allows no other loss.

use serde::Deserialize;
use tidemill_core::Timestamp;

use crate::ApiClient;

#[derive(Debug, Clone, PartialEq, Deserialize)]
struct Loss {
    series: String,
    from: Timestamp,
    to: Timestamp,
    #[serde(rename = "time")]
    detected_at: Timestamp,
}

#[derive(Debug, Default)]
pub struct ReportedLosses(Vec<Loss>);

impl ReportedLosses {
    pub fn read(api: &ApiClient) -> Result<ReportedLosses, String> {
        api.get("losses", &[]).map(ReportedLosses)
    }

    /// Removes the losses that had been reported `earlier`, so that they excuse nothing a second time.
    pub fn without(mut self, earlier: &ReportedLosses) -> ReportedLosses {
        self.0.retain(|loss| !earlier.0.contains(loss));
        self
    }

    /// Returns a function that tells whether a time of `series` is in a lost range.
    pub fn build_filter(&self, series: &str) -> impl Fn(Timestamp) -> bool + use<> {
        let ranges: Vec<_> =
            self.0.iter().filter(|loss| loss.series == series).map(|loss| loss.from..loss.to).collect();
        move |time| ranges.iter().any(|range| range.contains(&time))
    }
}
