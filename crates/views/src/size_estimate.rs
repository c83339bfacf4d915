//! Estimates the storage that the backfill of newly enabled views will need.

use std::collections::BTreeMap;

use tidemill_core::{Point, Timestamp, VALID_TIME_RANGE};
use tidemill_policy::{Policy, ViewKind};
use tidemill_query::{QueryEngine, QueryError};
use tidemill_storage::SeriesMetadata;

use crate::{builder::ViewOutput, series_view::build_view_documents};

/// An estimate is extrapolated from the first `MAX_SAMPLED_BYTES` of the documents of this many series.
const MAX_SAMPLED_SERIES: usize = 5;
const MAX_SAMPLED_BYTES: usize = 2 << 20;

/// The size of a member's entry in a `fleet` document, without the series name.
const FLEET_ENTRY_BYTES: usize = 110;

#[derive(Debug, Clone, PartialEq)]
pub struct ViewSizeEstimate {
    pub view: ViewKind,
    /// The number of series for which the view is new or has new settings.
    pub series_count: usize,
    /// `None` for `fleet`, whose documents are shared between series.
    pub document_count: Option<f64>,
    /// The size as BSON, before compression.
    pub byte_count: f64,
}

#[derive(Default)]
struct SeriesEstimate {
    document_count: f64,
    byte_count: f64,
}

/// Returns an estimate for each view that `new_policy` enables or reconfigures for any series in `series_list`.
pub async fn estimate_view_sizes(
    engine: &QueryEngine,
    old_policy: &Policy,
    new_policy: &Policy,
    series_list: &[SeriesMetadata],
) -> Result<Vec<ViewSizeEstimate>, QueryError> {
    let mut series_by_view: BTreeMap<ViewKind, Vec<&SeriesMetadata>> = BTreeMap::new();
    for series in series_list {
        let views = series.resolve_views(new_policy);
        let changed_views = views.diff(&series.resolve_views(old_policy));
        for view in views.kinds().filter(|view| changed_views.contains(view)) {
            series_by_view.entry(view).or_default().push(series);
        }
    }
    let mut estimates = Vec::new();
    for (view, affected_series) in series_by_view {
        let series_count = affected_series.len();
        let sampled_series: Vec<_> =
            affected_series.into_iter().step_by(series_count.div_ceil(MAX_SAMPLED_SERIES)).collect();
        let scale = series_count as f64 / sampled_series.len() as f64;
        let mut total = SeriesEstimate::default();
        for series in sampled_series {
            let estimate = estimate_series(engine, series, new_policy, view).await?;
            total.document_count += estimate.document_count * scale;
            total.byte_count += estimate.byte_count * scale;
        }
        let document_count = (view != ViewKind::Fleet).then_some(total.document_count);
        estimates.push(ViewSizeEstimate { view, series_count, document_count, byte_count: total.byte_count });
    }
    Ok(estimates)
}

/// Assumes that the whole history of `series` resembles its beginning.
async fn estimate_series(
    engine: &QueryEngine,
    series: &SeriesMetadata,
    policy: &Policy,
    view: ViewKind,
) -> Result<SeriesEstimate, QueryError> {
    let reader = engine.open_series_from_metadata::<Point>(series.clone()).await?;
    let first_time = reader.find_first_timestamp(reader.clamp_to_samples(VALID_TIME_RANGE)).await?;
    let last_time = reader.read_latest(engine.now()).await?.time;
    let (Some(first_time), Some(last_time)) = (first_time, last_time) else {
        return Ok(SeriesEstimate::default());
    };
    let views = series.resolve_views(policy);
    let Some(settings) = views.get_settings(view) else {
        let window_count =
            views.fleet.map_or(0, |group| (last_time - first_time) / group.fleet.window.width() + 1);
        let entry_bytes = FLEET_ENTRY_BYTES + series.name.as_str().len();
        return Ok(SeriesEstimate {
            document_count: 0.0,
            byte_count: window_count as f64 * entry_bytes as f64,
        });
    };
    let ViewOutput { documents, remaining_range, .. } = build_view_documents(
        &reader,
        settings,
        VALID_TIME_RANGE,
        Timestamp::MAX,
        engine.now(),
        MAX_SAMPLED_BYTES,
    )
    .await?;
    let scale = documents.first().zip(remaining_range).map_or(1.0, |(first, remaining)| {
        ((last_time - first.start) as f64 / (remaining.from - first.start) as f64).max(1.0)
    });
    let byte_count: usize =
        documents.iter().map(|document| document.key.len() + document.body.as_bytes().len()).sum();
    Ok(SeriesEstimate {
        document_count: documents.len() as f64 * scale,
        byte_count: byte_count as f64 * scale,
    })
}
