//! Deletes a time range of one or more series.

use std::collections::HashMap;

use tidemill_core::{
    Event, SeriesName, SeriesPattern, TimeRange, Timestamp, VALID_TIME_RANGE, format_rfc3339,
};
use tidemill_query::QueryEngine;

use crate::{
    error::AdminError,
    executor::{Admin, Context, Operation, format_series_list},
};

#[derive(Debug, Clone)]
pub enum DeleteTarget {
    Series(SeriesName),
    /// The text of a [`SeriesPattern`].
    Pattern(String),
}

/// A validated deletion, from [`Admin::plan_delete`]. It does not affect series created after planning.
#[derive(Debug, Clone)]
pub struct Delete {
    series: Vec<SeriesName>,
    range: TimeRange,
    is_replacement: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct DeleteResult {
    /// The deletion also applies to each batch that its source accepted up to this time, whenever it arrives.
    pub effective_at: Timestamp,
}

impl Admin {
    /// Resolves `target` to a list of series. Fails if `range` is empty or no series matches.
    pub async fn plan_delete(&self, target: DeleteTarget, range: TimeRange) -> Result<Delete, AdminError> {
        if range.from >= range.to {
            return Err(AdminError::EmptyRange { from: range.from, to: range.to });
        }
        let catalog = self.storage.catalog();
        let series = match target {
            DeleteTarget::Series(name) => {
                vec![catalog.get_series(&name).await?.ok_or(AdminError::SeriesNotFound(name))?.name]
            }
            DeleteTarget::Pattern(pattern) => {
                let matched_series = catalog.list_series(&SeriesPattern::new(&pattern)).await?;
                if matched_series.is_empty() {
                    return Err(AdminError::NoMatchingSeries { pattern });
                }
                matched_series.into_iter().map(|series| series.name).collect()
            }
        };
        Ok(Delete { series, range, is_replacement: false })
    }
}

impl Delete {
    /// The affected series. Never empty.
    pub fn series(&self) -> &[SeriesName] {
        &self.series
    }

    /// If `is_replacement`, the caller stores new readings for all of the range, so it does not become a gap.
    pub fn with_replacement(self, is_replacement: bool) -> Delete {
        Delete { is_replacement, ..self }
    }
}

impl Operation for Delete {
    type Output = DeleteResult;

    async fn apply(self, context: &Context<'_>) -> Result<DeleteResult, AdminError> {
        let Delete { series, range, is_replacement } = self;
        let series_list = format_series_list(series.iter());
        let [from, to] = [range.from, range.to].map(format_rfc3339);
        context.log_mutation("delete", format!("{series_list} from {from} to {to}"));
        let mutator = context.storage.mutator();
        let ranges = series.iter().map(|name| (name.clone(), range)).collect();
        if is_replacement {
            return Ok(DeleteResult { effective_at: mutator.replace_ranges(&ranges).await? });
        }
        let overhangs = find_event_overhangs(context, &series, range).await;
        let effective_at = mutator.delete_ranges(&ranges).await?;
        if !overhangs.is_empty() {
            mutator.add_gaps(&overhangs).await?;
        }
        Ok(DeleteResult { effective_at })
    }
}

/// Returns for each event series the time after `range` that the events which start in `range` cover. Without
/// them, it would look like a time in which nothing happened.
async fn find_event_overhangs(
    context: &Context<'_>,
    series: &[SeriesName],
    range: TimeRange,
) -> HashMap<SeriesName, TimeRange> {
    let engine = QueryEngine::new(context.storage.reader(), context.clock.clone());
    let now = engine.now();
    let mut overhangs = HashMap::new();
    for name in series.iter().filter(|_| VALID_TIME_RANGE.contains(range.to)) {
        // Opening fails for a stream. Reading fails for a damaged range, which must remain deletable.
        let Ok(reader) = engine.open_series::<Event>(name).await else { continue };
        let Ok(events) = reader.read_events(TimeRange { from: range.to, to: range.to + 1 }, now).await else {
            continue;
        };
        let deleted_events = events.iter().filter(|event| range.contains(event.start));
        if let Some(to) = deleted_events.map(|event| event.time_range(now).to).max() {
            overhangs.insert(name.clone(), TimeRange { from: range.to, to });
        }
    }
    overhangs
}
