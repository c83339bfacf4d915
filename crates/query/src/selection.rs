//! Selects series by name, pattern and label.

use tidemill_core::{Labels, SeriesKind, SeriesName, SeriesPattern};
use tidemill_storage::{Catalog, DamagedRange, SeriesMetadata};

use crate::error::QueryError;

#[derive(Debug, Clone)]
pub enum Selector {
    /// One series. A query fails if it does not exist or is of the wrong kind.
    Exact(SeriesName),
    /// The series that match any of the patterns and all label filters. Filters with the same label name are
    /// alternatives, and the value `*` matches any value. A query skips series of the wrong kind.
    Matching(Vec<SeriesPattern>, Vec<(String, String)>),
}

#[derive(Debug, Clone)]
pub struct SelectedSeries {
    pub metadata: SeriesMetadata,
    /// The source's labels, merged with the labels from the policy.
    pub labels: Labels,
    /// Set in the result of a query for latest values if damage hides the series' value.
    pub damage: Option<DamagedRange>,
}

impl Selector {
    pub fn from_patterns(patterns: &[String], label_filters: &Labels) -> Selector {
        Selector::Matching(
            patterns.iter().map(|pattern| SeriesPattern::new(pattern)).collect(),
            label_filters.clone().into_iter().collect(),
        )
    }

    /// Returns the selected series in order of name.
    pub(crate) async fn select_series(
        &self,
        catalog: &Catalog,
        kind: Option<SeriesKind>,
    ) -> Result<Vec<SelectedSeries>, QueryError> {
        let (candidates, label_filters) = match self {
            Selector::Exact(name) => (vec![get_required_series(catalog, name, kind).await?], &[][..]),
            Selector::Matching(patterns, label_filters) => {
                let mut candidates = Vec::new();
                for pattern in patterns {
                    candidates.extend(catalog.list_series(pattern).await?);
                }
                candidates.sort_by(|left, right| left.name.cmp(&right.name));
                candidates.dedup_by(|left, right| left.name == right.name);
                (candidates, &label_filters[..])
            }
        };
        let policy = catalog.get_policy().await?;
        Ok(candidates
            .into_iter()
            .filter(|metadata| kind.is_none_or(|kind| metadata.kind == kind))
            .map(|metadata| SelectedSeries {
                labels: policy.resolve_labels(&metadata.name, &metadata.labels),
                metadata,
                damage: None,
            })
            .filter(|series| matches_label_filters(&series.labels, label_filters))
            .collect())
    }
}

fn matches_label_filters(labels: &Labels, filters: &[(String, String)]) -> bool {
    filters.iter().all(|(name, _)| {
        let mut alternatives = filters.iter().filter(|(other_name, _)| other_name == name);
        labels
            .get(name)
            .is_some_and(|actual| alternatives.any(|(_, expected)| expected == "*" || expected == actual))
    })
}

/// Fails if the series does not exist, or if its kind differs from `kind`.
pub(crate) async fn get_required_series(
    catalog: &Catalog,
    name: &SeriesName,
    kind: Option<SeriesKind>,
) -> Result<SeriesMetadata, QueryError> {
    match catalog.get_series(name).await? {
        None => Err(QueryError::SeriesNotFound(name.clone())),
        Some(metadata) if kind.is_some_and(|kind| kind != metadata.kind) => {
            Err(QueryError::WrongKind { series: metadata.name, actual: metadata.kind })
        }
        Some(metadata) => Ok(metadata),
    }
}

impl SelectedSeries {
    /// Fails if the units differ: such series can be neither merged nor compared with the same thresholds.
    pub fn validate_same_unit<'a>(
        mut series_list: impl Iterator<Item = &'a SelectedSeries>,
    ) -> Result<(), QueryError> {
        let Some(first) = series_list.next() else { return Ok(()) };
        match series_list.find(|series| series.metadata.unit != first.metadata.unit) {
            Some(second) => Err(QueryError::MixedUnits {
                first: first.metadata.name.clone(),
                first_unit: first.metadata.unit.clone(),
                second: second.metadata.name.clone(),
                second_unit: second.metadata.unit.clone(),
            }),
            None => Ok(()),
        }
    }
}
