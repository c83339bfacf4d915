//! Finds when a store without a timeline was last in use.

use bson::DateTime;
use serde::Deserialize;
use tidemill_core::{SeriesKind, SeriesPattern, Timestamp};

use crate::{
    backend::{Collection, DocumentQuery, Projection},
    bson_time::from_bson_time,
    catalog::Catalog,
    database::Database,
    error::StorageError,
    journal::get_last_write_time,
    lease::{Leases, MAINTENANCE_LEASE},
    partition::list_partitions,
};

/// Bounds the number of reads. A result that is too early only delays retention.
const MAX_INSPECTED_COUNT: usize = 200;

#[derive(Deserialize)]
struct DocumentEnd {
    #[serde(rename = "end")]
    end: DateTime,
}

/// Returns `None` for a new store.
pub(super) async fn find_last_activity(database: &Database) -> Result<Option<Timestamp>, StorageError> {
    // Each maintenance cycle writes this lease, but only after the timeline exists.
    let leases = ignore_undecodable(Leases::new(database, SeriesKind::Stream).list_states().await)?;
    if let Some(state) = leases.get(MAINTENANCE_LEASE).filter(|state| state.expires_at <= database.now()) {
        return Ok(Some(state.expires_at));
    }
    // A restored backup has no leases.
    let mut latest = None;
    for kind in SeriesKind::ALL {
        let partitions = ignore_undecodable(list_partitions(database, kind).await)?;
        for (partition, state) in partitions.iter().take(MAX_INSPECTED_COUNT) {
            let compacted_write_time =
                Some(state.last_written_at).filter(|time| *time > Timestamp::UNIX_EPOCH);
            let write_time = ignore_undecodable(get_last_write_time(database, kind, partition).await)?;
            latest = latest.max(write_time).max(compacted_write_time);
        }
    }
    match latest {
        Some(time) => Ok(Some(time)),
        None => find_latest_reading(database).await,
    }
}

async fn find_latest_reading(database: &Database) -> Result<Option<Timestamp>, StorageError> {
    let series_list =
        ignore_undecodable(Catalog::new(database).list_series(&SeriesPattern::default()).await)?;
    let mut latest = None;
    for series in series_list.iter().step_by(series_list.len() / MAX_INSPECTED_COUNT + 1) {
        let collection =
            if series.kind == SeriesKind::Stream { Collection::Blocks } else { Collection::Buckets };
        let query =
            DocumentQuery::EndingBefore { series: series.name.to_string(), time: database.now(), limit: 1 };
        let documents = ignore_undecodable(
            database.find::<DocumentEnd>(collection, query, Projection::WithoutData).await,
        )?;
        latest = latest.max(documents.first().map(|stored| from_bson_time(stored.body.end)));
    }
    Ok(latest)
}

/// A damaged document is no evidence, and must not stop the caller.
pub(crate) fn ignore_undecodable<T: Default>(result: Result<T, StorageError>) -> Result<T, StorageError> {
    result.or_else(|error| if error.is_undecodable() { Ok(T::default()) } else { Err(error) })
}
