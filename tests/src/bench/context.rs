//! The settings and the results that all scenarios share.

use tidemill_core::{DAY, DurationMs};

use super::{
    results::ResultTable,
    workload::{DataPattern, Workload},
};
use crate::now;

pub struct BenchmarkContext {
    pub results: ResultTable,
    pub seed: u64,
    pub is_tiny: bool,
}

impl BenchmarkContext {
    /// Builds a workload that starts 32 days ago, which is within the retention period of every peer. With
    /// `is_tiny`, it has at most 200 series and 2 rounds.
    pub fn build_workload(
        &self,
        site: &'static str,
        pattern: DataPattern,
        series_count: usize,
        round_duration: DurationMs,
        round_count: usize,
    ) -> Workload {
        Workload {
            site,
            pattern,
            series_count: if self.is_tiny { series_count.min(200) } else { series_count },
            start: now().floor_to(DAY) - 32 * DAY,
            round_duration,
            round_count: if self.is_tiny { round_count.min(2) } else { round_count },
            seed: self.seed,
        }
    }
}
