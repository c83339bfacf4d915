//! Tells a source which of its series were deleted, so that a gateway can free their quota.

use tidemill_bus::DeletionQuery;
use tidemill_core::SeriesPattern;
use tidemill_storage::{Catalog, StorageError};
use tidemill_wire::proto::{DeletedSeries, DeletionList, DeletionRequest};
use tokio::sync::mpsc;

/// The size of the names in one response, which must fit into an MQTT packet.
const MAX_PAGE_BYTES: usize = 500_000;
const ENTRY_OVERHEAD_BYTES: usize = 16;

/// A query that fails gets no response, so its source repeats it.
pub(crate) async fn serve_deletion_queries(
    catalog: Catalog,
    mut queries: mpsc::Receiver<DeletionQuery>,
) -> ! {
    while let Some(query) = queries.recv().await {
        if let Ok(Some(page)) = list_deletions(&catalog, query.source.as_str(), &query.request).await {
            query.send_response(page);
        }
    }
    std::future::pending().await
}

/// Returns `None` if the source's list is up to date.
async fn list_deletions(
    catalog: &Catalog,
    source: &str,
    request: &DeletionRequest,
) -> Result<Option<DeletionList>, StorageError> {
    // The generation is read first, so that a later mutation causes another list.
    let generation = catalog.get_generation().await?;
    if generation == request.generation && request.after.is_empty() {
        return Ok(None);
    }
    let mut page = DeletionList { generation, after: request.after.clone(), ..DeletionList::default() };
    let mut page_bytes = 0;
    for series in catalog.list_series_including_deleted(&SeriesPattern::new("*")).await? {
        if let Some(tombstone) = series.mutations.tombstones.last()
            && series.mutations.is_deleted
            && series.name.as_str() > request.after.as_str()
            && series.find_partition(source).is_some()
        {
            page_bytes += series.name.as_str().len() + ENTRY_OVERHEAD_BYTES;
            if page_bytes > MAX_PAGE_BYTES {
                page.has_more = true;
                break;
            }
            page.series.push(DeletedSeries {
                series: series.name.to_string(),
                time_ms: tombstone.created_at.as_millis(),
            });
        }
    }
    Ok(Some(page))
}
