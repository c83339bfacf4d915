//! Merges similar concurrent reads, such as one per series of a query, into a single request.
//!
//! Each read is still served by a request that started after it was submitted, so the order of one
//! reader's reads is preserved.

use std::{
    collections::{BTreeMap, HashMap},
    mem::take,
    ops::Bound::{Excluded, Included},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use bson::RawDocumentBuf;
use futures_util::future::join_all;
use tidemill_core::{TimeRange, Timestamp};
use tidemill_runtime::{lock_mutex, spawn_detached};
use tokio::{sync::oneshot, task::yield_now};

use crate::{
    backend::{Collection, DocumentQuery, Projection, field, prefix_upper_bound},
    bson_time::from_bson_time,
    checksum::verify_header,
    error::StorageError,
    migration::VersionedBackend,
};

/// If a merged request reaches this limit, each series is read separately, page by page.
const MAX_DOCUMENTS_PER_BATCH: u32 = 4096;

type ReadResult = Result<Vec<RawDocumentBuf>, StorageError>;

/// Runs a read in its own task. If it were polled by the caller, it could hold a pooled connection while
/// suspended in the caller's queue, possibly the last one, which the same caller needs next.
pub(super) async fn read_detached(
    backend: Arc<VersionedBackend>,
    collection: Collection,
    query: DocumentQuery,
    projection: Projection,
) -> ReadResult {
    spawn_detached(async move { backend.get_migrated().await?.find(collection, query, projection).await })
        .await
}

pub(super) struct ReadBatcher {
    backend: Arc<VersionedBackend>,
    pending_reads: Mutex<Vec<PendingRead>>,
    is_dispatching: AtomicBool,
    has_overflowed: AtomicBool,
}

struct PendingRead {
    batch_key: BatchKey,
    query: DocumentQuery,
    /// Dropped without a result if the read is not served by a batch.
    result_sender: oneshot::Sender<ReadResult>,
}

/// Reads with equal keys can be merged.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct BatchKey {
    collection: Collection,
    projection: Projection,
    kind: QueryKind,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum QueryKind {
    Keys,
    KeyRange,
    /// Only ranges of similar duration and position are merged, which bounds the extra documents read.
    Overlapping {
        /// The integer base 2 logarithm of the range's duration, rounded up to an odd number.
        log_duration: u32,
        /// The range's end, divided by 4 × 2^`log_duration`.
        scaled_end: i64,
    },
    LastBefore(Timestamp),
}

impl ReadBatcher {
    pub fn new(backend: Arc<VersionedBackend>) -> ReadBatcher {
        ReadBatcher {
            backend,
            pending_reads: Mutex::default(),
            is_dispatching: AtomicBool::new(false),
            has_overflowed: AtomicBool::new(false),
        }
    }

    /// Returns `None` if the query was not merged with others. The caller must then run it separately.
    pub async fn try_read(
        self: &Arc<Self>,
        collection: Collection,
        query: &DocumentQuery,
        projection: Projection,
    ) -> Option<ReadResult> {
        let batch_key = BatchKey { collection, projection, kind: self.classify_query(collection, query)? };
        let (result_sender, result_receiver) = oneshot::channel();
        lock_mutex(&self.pending_reads).push(PendingRead { batch_key, query: query.clone(), result_sender });
        // Concurrent futures submit their reads during the yield. The first to resume starts the dispatch.
        yield_now().await;
        if !self.is_dispatching.swap(true, Ordering::AcqRel) {
            tokio::spawn(Arc::clone(self).dispatch_pending_reads());
        }
        result_receiver.await.ok()
    }

    fn classify_query(&self, collection: Collection, query: &DocumentQuery) -> Option<QueryKind> {
        match query {
            DocumentQuery::Keys(_) if collection.has_time_index() => Some(QueryKind::Keys),
            _ if self.has_overflowed.load(Ordering::Relaxed) => None,
            DocumentQuery::KeyRange { .. } if collection.shard_key_field().is_some() => {
                Some(QueryKind::KeyRange)
            }
            DocumentQuery::Overlapping { range, .. } => {
                let log_duration = range.to.saturating_duration_since(range.from).max(1).ilog2() | 1;
                Some(QueryKind::Overlapping {
                    log_duration,
                    scaled_end: range.to.as_millis() >> (log_duration + 2).min(62),
                })
            }
            DocumentQuery::EndingBefore { time, limit: 1, .. } => Some(QueryKind::LastBefore(*time)),
            _ => None,
        }
    }

    /// Reads that are submitted during one round wait for the next, so reads from several threads are
    /// merged too.
    async fn dispatch_pending_reads(self: Arc<Self>) {
        while let Some(reads) = self.take_pending_reads() {
            let mut batches: HashMap<BatchKey, Vec<PendingRead>> = HashMap::new();
            for read in reads {
                batches.entry(read.batch_key).or_default().push(read);
            }
            batches.retain(|_, reads| reads.len() > 1);
            join_all(batches.into_iter().map(|(batch_key, reads)| self.run_batch(batch_key, reads))).await;
        }
    }

    fn take_pending_reads(&self) -> Option<Vec<PendingRead>> {
        let mut pending_reads = lock_mutex(&self.pending_reads);
        self.is_dispatching.store(!pending_reads.is_empty(), Ordering::Release);
        Some(take(&mut *pending_reads)).filter(|reads| !reads.is_empty())
    }

    async fn run_batch(&self, BatchKey { collection, projection, kind }: BatchKey, reads: Vec<PendingRead>) {
        let Some(query) = merge_queries(kind, reads.iter().map(|read| &read.query)) else { return };
        let documents = match read_detached(Arc::clone(&self.backend), collection, query, projection).await {
            Ok(documents)
                if kind != QueryKind::Keys && documents.len() >= MAX_DOCUMENTS_PER_BATCH as usize =>
            {
                self.has_overflowed.store(true, Ordering::Relaxed);
                return;
            }
            // The key and the bounds of a corrupt document cannot be trusted to assign it to its read.
            Ok(documents)
                if projection != Projection::Header
                    && documents.iter().any(|document| verify_header(document).is_err()) =>
            {
                return;
            }
            Ok(documents) => documents,
            // Separate reads confine the error to the series that it concerns.
            Err(error) if error.is_undecodable() => return,
            Err(error) => {
                // One failed read aborts the whole operation, so only the first receives the error.
                if let Some(first_read) = reads.into_iter().next() {
                    let _ = first_read.result_sender.send(Err(error));
                }
                return;
            }
        };
        let documents_by_key: BTreeMap<&str, &RawDocumentBuf> = documents
            .iter()
            .map(|document| (document.get_str(field::ID).unwrap_or_default(), document))
            .collect();
        for PendingRead { query, result_sender, .. } in reads {
            let _ = result_sender
                .send(Ok(filter_results(&documents_by_key, query).into_iter().cloned().collect()));
        }
    }
}

/// Returns one query whose result includes the results of all `queries`.
fn merge_queries<'a>(
    kind: QueryKind,
    queries: impl Iterator<Item = &'a DocumentQuery>,
) -> Option<DocumentQuery> {
    let mut keys = Vec::new();
    let mut key_ranges = Vec::new();
    let mut series_names = Vec::new();
    let mut time_ranges = Vec::new();
    for query in queries.cloned() {
        match query {
            DocumentQuery::Keys(query_keys) => keys.extend(query_keys),
            DocumentQuery::KeyRange { from, to, .. } => key_ranges.push((from, to)),
            DocumentQuery::Overlapping { series, range, .. } => {
                series_names.push(series);
                time_ranges.push(range);
            }
            DocumentQuery::EndingBefore { series, .. } => series_names.push(series),
            _ => return None,
        }
    }
    Some(match kind {
        QueryKind::Keys => DocumentQuery::Keys(keys),
        QueryKind::KeyRange => {
            DocumentQuery::KeyRanges { ranges: key_ranges, limit: MAX_DOCUMENTS_PER_BATCH }
        }
        QueryKind::Overlapping { .. } => DocumentQuery::OverlappingAny {
            series: series_names,
            range: time_ranges.into_iter().reduce(TimeRange::hull)?,
            limit: MAX_DOCUMENTS_PER_BATCH,
        },
        QueryKind::LastBefore(time) => DocumentQuery::LastOfEach { series: series_names, time },
    })
}

/// Selects from the result of a merged query the documents that `query` alone would have returned.
fn filter_results<'a>(
    documents_by_key: &BTreeMap<&str, &'a RawDocumentBuf>,
    query: DocumentQuery,
) -> Vec<&'a RawDocumentBuf> {
    let select_key_range = |from: &str, to: &str| {
        let bounds = (Included(from), Excluded(to.max(from)));
        Vec::from_iter(documents_by_key.range::<str, _>(bounds).map(|(_, document)| *document))
    };
    let select_series = |series: String| {
        let prefix = format!("{series}#");
        select_key_range(&prefix, &prefix_upper_bound(&prefix))
    };
    let (mut documents, limit) = match query {
        DocumentQuery::Keys(keys) => {
            return keys.iter().filter_map(|key| documents_by_key.get(key.as_str()).copied()).collect();
        }
        DocumentQuery::KeyRange { from, to, limit } => (select_key_range(&from, &to), limit),
        DocumentQuery::EndingBefore { series, limit, .. } => (select_series(series), limit),
        DocumentQuery::Overlapping { series, range, limit } => {
            let get_time =
                |document: &RawDocumentBuf, name| document.get_datetime(name).ok().map(from_bson_time);
            let mut documents = select_series(series);
            documents.retain(|document| {
                get_time(document, field::END) >= Some(range.from)
                    && get_time(document, field::START) < Some(range.to)
            });
            documents.sort_by_cached_key(|document| get_time(document, field::END));
            (documents, limit)
        }
        _ => unreachable!("only queries that have a QueryKind are batched"),
    };
    documents.truncate(limit as usize);
    documents
}
