//! The use cases that read views: fleet documents, document exports and recommendations.

use std::{collections::BTreeSet, sync::Arc, vec};

use bson::RawDocumentBuf;
use tidemill_core::{DurationMs, Point, SeriesKind, TimeRange, Timestamp};
use tidemill_policy::{EnabledViews, Policy, ViewKind, ViewSettings};
use tidemill_query::{
    QueryEngine, QueryError, RetryableError, SelectedSeries, Selector, SeriesReader, TimeBounds,
    retry_stale_reads,
};
use tidemill_storage::{StorageError, encode_view_document};

use crate::{
    error::ViewError,
    fleet::{FleetMembers, build_fleet_documents, list_group_members},
    layout::fleet::format_page_key,
    recommendation::{Recommendation, recommend_view},
    series_view::build_view_documents,
};

/// The approximate size of one batch of per-series documents.
const BATCH_BYTES: usize = 4 << 20;
const MAX_RECOMMENDATIONS: usize = 100;

/// The fields that storage adds to a view document.
const STORAGE_FIELDS: [&str; 4] = ["_id", "format", "revision", "checksum"];

#[derive(Debug, Clone)]
pub struct FleetRequest {
    pub group: String,
    /// Any time within the requested window. The default is the latest closed window.
    pub time: Option<Timestamp>,
    /// The default is the first page, whose number is 1.
    pub page: Option<usize>,
}

#[derive(Debug, Clone)]
pub struct DocumentsRequest {
    pub view: ViewKind,
    /// For `fleet`, it selects the groups that contain any of these series.
    pub selector: Selector,
    /// Extended to whole windows. The default is all time.
    pub bounds: TimeBounds,
}

#[derive(Debug, Clone)]
pub struct RecommendationRequest {
    pub selector: Selector,
    /// The default is all time. Only the most recent data within the bounds is analyzed.
    pub bounds: TimeBounds,
}

/// Reads views on any storage backend. Cloning is cheap. Reads are retried after a concurrent mutation.
#[derive(Clone)]
pub struct ViewReader {
    engine: QueryEngine,
}

impl ViewReader {
    pub fn new(engine: QueryEngine) -> ViewReader {
        ViewReader { engine }
    }

    /// Returns the names of the fleet groups that contain any of the selected series.
    pub async fn list_fleet_groups(&self, selector: &Selector) -> Result<BTreeSet<String>, ViewError> {
        let selected = self.engine.select_series(selector, Some(SeriesKind::Stream)).await?;
        let policy = self.engine.catalog().get_policy().await?;
        Ok(collect_group_names(&selected, &policy))
    }

    /// Returns one `fleet` document without the fields that storage adds. It takes one point read if the
    /// document is materialized, and is otherwise built from the samples.
    pub async fn get_fleet_document(&self, request: &FleetRequest) -> Result<RawDocumentBuf, ViewError> {
        let engine = &self.engine;
        let now = engine.now();
        retry_stale_reads(|| async {
            let policy = engine.catalog().get_policy().await?;
            let (_, group) = policy
                .find_group(&request.group)
                .ok_or_else(|| ViewError::GroupNotFound(request.group.clone()))?;
            let window = group.fleet.window.width();
            let start = match request.time {
                Some(time) => time.floor_to(window),
                None => EnabledViews::watermark(window, now) - window,
            };
            let key = format_page_key(&group.name, start, request.page.unwrap_or(1));
            if let Some(stored) = engine.storage().get_view_document(ViewKind::Fleet, key.clone()).await? {
                return Ok(remove_storage_fields(&stored, &key)?);
            }
            let fleet = get_required_group(engine, &group.name).await?;
            let range = TimeRange { from: start, to: start + window };
            let output = build_fleet_documents(engine, &fleet, range, range.to, now).await?;
            let document = output.documents.into_iter().find(|document| document.key == key);
            document.map(|document| document.body).ok_or(ViewError::DocumentNotFound(key))
        })
        .await
    }

    /// Passes a cursor over a view's documents to `consume`, once per attempt. The documents are built from the
    /// samples, so they are the same on every backend. A series without the view uses its default settings.
    pub async fn query_documents<T, E: RetryableError + From<ViewError>, F: Future<Output = Result<T, E>>>(
        &self,
        request: &DocumentsRequest,
        consume: impl Fn(DocumentCursor) -> F,
    ) -> Result<T, E> {
        retry_stale_reads(|| async {
            let cursor = DocumentCursor::open(&self.engine, request).await?;
            consume(cursor).await
        })
        .await
    }

    /// Returns a recommendation for each selected series that has enough readings.
    pub async fn recommend_views(
        &self,
        request: &RecommendationRequest,
    ) -> Result<Vec<Recommendation>, ViewError> {
        let now = self.engine.now();
        let range = request.bounds.resolve_unbounded()?;
        retry_stale_reads(|| async {
            let selected = self.engine.select_series(&request.selector, None).await?;
            if selected.len() > MAX_RECOMMENDATIONS {
                return Err(
                    QueryError::TooManySeries { count: selected.len(), limit: MAX_RECOMMENDATIONS }.into()
                );
            }
            let mut recommendations = Vec::new();
            for series in selected {
                recommendations.extend(recommend_view(&self.engine, series.metadata, range, now).await?);
            }
            Ok(recommendations)
        })
        .await
    }
}

fn collect_group_names(selected: &[SelectedSeries], policy: &Policy) -> BTreeSet<String> {
    selected.iter().filter_map(|series| Some(series.metadata.resolve_views(policy).fleet?.name)).collect()
}

async fn get_required_group(engine: &QueryEngine, name: &str) -> Result<FleetMembers, ViewError> {
    list_group_members(engine, name).await?.ok_or_else(|| ViewError::GroupNotFound(name.to_owned()))
}

fn remove_storage_fields(stored: &RawDocumentBuf, key: &str) -> Result<RawDocumentBuf, StorageError> {
    let mut body = RawDocumentBuf::new();
    for field in stored {
        let (name, value) =
            field.map_err(|error| StorageError::Corrupt { key: key.to_owned(), cause: error.to_string() })?;
        if !STORAGE_FIELDS.contains(&name.as_str()) {
            body.append(name, value);
        }
    }
    Ok(body)
}

/// Builds the documents of one view in batches of bounded size, ordered by series or group and then by time.
pub struct DocumentCursor {
    engine: QueryEngine,
    policy: Arc<Policy>,
    view: ViewKind,
    range: TimeRange,
    now: Timestamp,
    pending_groups: vec::IntoIter<String>,
    pending_series: vec::IntoIter<SelectedSeries>,
    /// The source that is being read, and its range that has not been built yet.
    current: Option<(DocumentSource, TimeRange)>,
}

enum DocumentSource {
    Group(FleetMembers),
    Series(SeriesReader<Point>, ViewSettings),
}

impl DocumentCursor {
    async fn open(engine: &QueryEngine, request: &DocumentsRequest) -> Result<DocumentCursor, ViewError> {
        let range = request.bounds.resolve_unbounded()?;
        let mut selected = engine.select_series(&request.selector, Some(SeriesKind::Stream)).await?;
        let policy = engine.catalog().get_policy().await?;
        let mut groups = Vec::new();
        if request.view == ViewKind::Fleet {
            groups.extend(collect_group_names(&selected, &policy));
            selected.clear();
            if groups.is_empty() {
                return Err(ViewError::NoFleetGroup);
            }
        }
        Ok(DocumentCursor {
            engine: engine.clone(),
            policy,
            view: request.view,
            range,
            now: engine.now(),
            pending_groups: groups.into_iter(),
            pending_series: selected.into_iter(),
            current: None,
        })
    }

    /// Returns the next documents with their `_id` and `format`, or `None` at the end. A batch may be empty.
    pub async fn next_batch(&mut self) -> Result<Option<Vec<RawDocumentBuf>>, ViewError> {
        if self.current.is_none() {
            self.current = self.open_next_source().await?;
        }
        let Some((source, range)) = self.current.take() else { return Ok(None) };
        let output = match &source {
            DocumentSource::Group(fleet) => {
                build_fleet_documents(&self.engine, fleet, range, range.to, self.now).await?
            }
            DocumentSource::Series(reader, settings) => {
                build_view_documents(reader, *settings, range, range.to, self.now, BATCH_BYTES).await?
            }
        };
        let remaining_range = output
            .remaining_range
            .and_then(|remaining| range.intersect(TimeRange { from: remaining.from, ..range }));
        self.current = remaining_range.map(|remaining_range| (source, remaining_range));
        let documents = output.documents.iter().filter(|document| range.contains(document.start));
        Ok(Some(documents.map(encode_view_document).collect()))
    }

    async fn open_next_source(&mut self) -> Result<Option<(DocumentSource, TimeRange)>, ViewError> {
        if self.range.from == self.range.to {
            return Ok(None);
        }
        if let Some(name) = self.pending_groups.next() {
            let fleet = get_required_group(&self.engine, &name).await?;
            let range = extend_to_windows(self.range, fleet.group.fleet.window.width());
            return Ok(Some((DocumentSource::Group(fleet), range)));
        }
        for SelectedSeries { metadata, .. } in self.pending_series.by_ref() {
            if let Some(settings) =
                metadata.resolve_views(&self.policy).with_defaults().get_settings(self.view)
            {
                let reader = self.engine.open_series_from_metadata(metadata).await?;
                let range = extend_to_windows(self.range, settings.window());
                return Ok(Some((DocumentSource::Series(reader, settings), range)));
            }
        }
        Ok(None)
    }
}

fn extend_to_windows(range: TimeRange, window: DurationMs) -> TimeRange {
    TimeRange { from: range.from.floor_to(window), to: (range.to - 1).floor_to(window) + window }
}
