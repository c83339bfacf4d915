//! Translates document queries to MongoDB commands.

use std::collections::BTreeSet;

use bson::{Bson, Document, RawDocumentBuf, doc};
use futures_util::future::try_join_all;
use mongodb::{
    Cursor,
    options::{FindOptions, Hint},
};
use tidemill_core::{TimeRange, Timestamp};

use super::{connection::MongoBackend, errors::get_command_error_code, schema::build_time_index};
use crate::{
    backend::{
        collection::{Collection, field},
        interface::{DiskUsage, DocumentQuery, Projection, prefix_upper_bound},
    },
    bson_time::to_bson_time,
    error::StorageError,
};

pub(super) const MAX_KEYS_PER_COMMAND: usize = 5000;

/// Documents per reply. By default the first reply holds only 101.
const CURSOR_BATCH_SIZE: u32 = 2000;

/// Smaller, so that reading a journal page does not fetch far more than the page's size.
const JOURNAL_CURSOR_BATCH_SIZE: u32 = 256;

const ASCENDING: i32 = 1;
const DESCENDING: i32 = -1;

/// The parts of a `find` command that depend on the query.
struct FindCommand {
    filter: Document,
    index: Document,
    sort: Option<Document>,
    limit: Option<i64>,
    max_bytes: usize,
}

impl FindCommand {
    fn by_key(filter: Document, direction: Option<i32>, limit: Option<u32>) -> FindCommand {
        FindCommand {
            filter,
            index: doc! { field::ID: 1 },
            sort: direction.map(|direction| doc! { field::ID: direction }),
            limit: limit.map(i64::from),
            max_bytes: usize::MAX,
        }
    }

    fn by_key_up_to_size(filter: Document, max_bytes: usize) -> FindCommand {
        FindCommand {
            max_bytes,
            ..FindCommand::by_key(filter, Some(ASCENDING), (max_bytes <= 1).then_some(1))
        }
    }

    fn by_time(filter: Document, direction: Option<i32>, limit: u32) -> FindCommand {
        FindCommand {
            filter,
            index: build_time_index(),
            sort: direction.map(|direction| doc! { field::END: direction }),
            limit: Some(limit.into()),
            max_bytes: usize::MAX,
        }
    }

    fn ending_before(series: String, time: Timestamp, limit: u32) -> FindCommand {
        let filter = doc! { field::SERIES: series, field::END: { "$lt": to_bson_time(time) } };
        FindCommand::by_time(filter, Some(DESCENDING), limit)
    }
}

/// Returns the part of a key before the first `#`.
pub(super) fn extract_shard_key(key: &str) -> &str {
    key.split('#').next().unwrap_or_default()
}

/// Builds a filter on `_id` that also lists the shard keys of `keys`, so that a cluster queries only
/// the shards that hold them.
pub(super) fn build_key_filter<'a>(
    collection: Collection,
    key_condition: Document,
    keys: impl IntoIterator<Item = &'a String>,
) -> Document {
    let mut filter = doc! { field::ID: key_condition };
    if let Some(shard_key_field) = collection.shard_key_field() {
        let shard_keys: BTreeSet<&str> =
            keys.into_iter().filter(|key| key.contains('#')).map(|key| extract_shard_key(key)).collect();
        if !shard_keys.is_empty() {
            filter.insert(shard_key_field, doc! { "$in": Vec::from_iter(shard_keys) });
        }
    }
    filter
}

fn build_prefix_filter(collection: Collection, prefix: String) -> Document {
    build_key_filter(collection, doc! { "$gte": &prefix, "$lt": prefix_upper_bound(&prefix) }, [&prefix])
}

fn build_overlap_filter(series_condition: Bson, range: TimeRange) -> Document {
    doc! {
        field::SERIES: series_condition,
        field::END: { "$gte": to_bson_time(range.from) },
        field::START: { "$lt": to_bson_time(range.to) },
    }
}

fn build_projection(projection: Projection) -> Option<Document> {
    match projection {
        Projection::Full => None,
        Projection::WithoutData => Some(doc! { field::DATA: 0 }),
        Projection::Header => Some(doc! { field::FORMAT: 1, field::REVISION: 1, field::SLOT_WIDTH: 1 }),
    }
}

impl MongoBackend {
    pub(super) async fn run_query(
        &self,
        collection: Collection,
        query: DocumentQuery,
        projection: Projection,
    ) -> Result<Vec<RawDocumentBuf>, StorageError> {
        let command = match query {
            DocumentQuery::Keys(keys) => {
                let mut documents = Vec::new();
                for chunk in keys.chunks(MAX_KEYS_PER_COMMAND) {
                    let filter = build_key_filter(collection, doc! { "$in": chunk }, chunk);
                    let command = FindCommand::by_key(filter, None, None);
                    documents.extend(self.run_find(collection, command, projection).await?);
                }
                return Ok(documents);
            }
            DocumentQuery::Prefix { prefix, max_bytes } => {
                FindCommand::by_key_up_to_size(build_prefix_filter(collection, prefix), max_bytes)
            }
            DocumentQuery::PrefixAfter { prefix, after_key, max_bytes } => {
                let condition = doc! { "$gt": after_key, "$lt": prefix_upper_bound(&prefix) };
                FindCommand::by_key_up_to_size(build_key_filter(collection, condition, [&prefix]), max_bytes)
            }
            DocumentQuery::KeyRange { from, to, limit } => {
                let filter = build_key_filter(collection, doc! { "$gte": &from, "$lt": to }, [&from]);
                FindCommand::by_key(filter, Some(ASCENDING), Some(limit))
            }
            DocumentQuery::KeyRanges { ranges, limit } => {
                let conditions =
                    ranges.iter().map(|(from, to)| doc! { field::ID: { "$gte": from, "$lt": to } });
                FindCommand::by_key(doc! { "$or": Vec::from_iter(conditions) }, None, Some(limit))
            }
            DocumentQuery::Last { prefix } => {
                FindCommand::by_key(build_prefix_filter(collection, prefix), Some(DESCENDING), Some(1))
            }
            DocumentQuery::Overlapping { series, range, limit } => {
                FindCommand::by_time(build_overlap_filter(series.into(), range), Some(ASCENDING), limit)
            }
            DocumentQuery::OverlappingAny { series, range, limit } => {
                FindCommand::by_time(build_overlap_filter(doc! { "$in": series }.into(), range), None, limit)
            }
            DocumentQuery::EndingBefore { series, time, limit } => {
                FindCommand::ending_before(series, time, limit)
            }
            DocumentQuery::LastOfEach { series, time } => {
                return self.find_last_of_each(collection, series, time, projection).await;
            }
        };
        self.run_find(collection, command, projection).await
    }

    async fn find_last_of_each(
        &self,
        collection: Collection,
        series_names: Vec<String>,
        time: Timestamp,
        projection: Projection,
    ) -> Result<Vec<RawDocumentBuf>, StorageError> {
        // A sharded cluster would read the whole history of each series for the pipeline below.
        if self.is_sharded().await? {
            let find_last =
                |series| self.run_find(collection, FindCommand::ending_before(series, time, 1), projection);
            return Ok(try_join_all(series_names.into_iter().map(find_last)).await?.concat());
        }
        // With exactly these stages the server skips through the index, and reads one document per series.
        let filter = doc! {
            field::SERIES: { "$in": series_names },
            field::END: { "$lt": to_bson_time(time) },
        };
        let stages = [
            doc! { "$match": filter },
            doc! { "$sort": { field::SERIES: DESCENDING, field::END: DESCENDING } },
            doc! { "$group": { field::ID: format!("${}", field::SERIES), "last": { "$first": "$$ROOT" } } },
            // DocumentDB before 8.0 lacks the shorter `$replaceWith`.
            doc! { "$replaceRoot": { "newRoot": "$last" } },
        ];
        let stages =
            stages.into_iter().chain(build_projection(projection).map(|fields| doc! { "$project": fields }));
        let documents = self.get_database().await?.collection::<RawDocumentBuf>(collection.name());
        let request = documents.aggregate(stages).batch_size(CURSOR_BATCH_SIZE).with_type().into_future();
        self.read_cursor(self.run_request(request).await?, usize::MAX).await
    }

    async fn run_find(
        &self,
        collection: Collection,
        command: FindCommand,
        projection: Projection,
    ) -> Result<Vec<RawDocumentBuf>, StorageError> {
        let is_journal = matches!(collection, Collection::Journal(_));
        let options = FindOptions::builder()
            .hint(Hint::Keys(command.index))
            .sort(command.sort)
            .limit(command.limit)
            .batch_size(if is_journal { JOURNAL_CURSOR_BATCH_SIZE } else { CURSOR_BATCH_SIZE })
            .projection(build_projection(projection))
            .build();
        let documents = self.get_database().await?.collection::<RawDocumentBuf>(collection.name());
        let cursor =
            self.run_request(documents.find(command.filter).with_options(options).into_future()).await?;
        self.read_cursor(cursor, command.max_bytes).await
    }

    async fn read_cursor(
        &self,
        mut cursor: Cursor<RawDocumentBuf>,
        max_bytes: usize,
    ) -> Result<Vec<RawDocumentBuf>, StorageError> {
        let mut documents = Vec::new();
        let mut byte_count = 0;
        while byte_count < max_bytes && self.run_request(cursor.advance()).await? {
            byte_count += cursor.current().as_bytes().len();
            documents.push(cursor.current().to_owned());
        }
        Ok(documents)
    }

    /// A server that rejects `dbStats` reports no sizes.
    pub(super) async fn read_disk_usage(&self) -> Result<DiskUsage, StorageError> {
        let database = self.get_database().await?;
        let request = async {
            match database.run_command(doc! { "dbStats": 1 }).await {
                Err(error) if get_command_error_code(&error).is_some() => Ok(Document::new()),
                result => result,
            }
        };
        let stats = self.run_request(request).await?;
        let shard_stats =
            stats.get_document("raw").into_iter().flat_map(|raw| raw.values().filter_map(Bson::as_document));
        let get_free_bytes = |server_stats| {
            let total_bytes = get_size(server_stats, "fsTotalSize").filter(|total_bytes| *total_bytes > 0)?;
            Some(total_bytes.saturating_sub(get_size(server_stats, "fsUsedSize")?))
        };
        Ok(DiskUsage {
            used: get_size(&stats, "totalSize"),
            free: shard_stats.chain([&stats]).filter_map(get_free_bytes).min(),
        })
    }
}

/// `dbStats` reports a size as a double or as an integer.
fn get_size(stats: &Document, name: &str) -> Option<u64> {
    stats.get_f64(name).map(|size| size as u64).or(stats.get_i64(name).map(|size| size as u64)).ok()
}
