//! Counts rejected input by its cause. The input itself is in [`crate::kept`].
//!
//! Rejections with the same topic, series and reason share one document, so that a repeated error does
//! not evict the others.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
};

use bson::DateTime;
use serde::{Deserialize, Serialize};
use tidemill_core::{
    Timestamp,
    reject::{KeptReject, RejectContent},
};

use crate::{
    backend::Collection,
    bson_time::{from_bson_time, to_bson_time},
    database::Database,
    document::Stored,
    error::StorageError,
};

const MAX_REJECTIONS: usize = 1000;
const MAX_TEXT_BYTES: usize = 300;

/// The serialized field names are public, in `/api/v1/status`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rejection {
    #[serde(rename = "topic")]
    pub topic: String,
    /// Empty if the whole message could not be decoded.
    #[serde(rename = "series")]
    pub series: String,
    #[serde(rename = "reason")]
    pub reason: String,
    /// The start of the latest rejected message, if the gateway rejected it.
    #[serde(rename = "payload")]
    pub payload: String,
    /// The number of readings, or of undecodable messages. A redelivery is counted again.
    #[serde(rename = "count")]
    pub count: i64,
    /// The time of the latest occurrence.
    #[serde(rename = "time")]
    pub time: Timestamp,
}

#[derive(Serialize, Deserialize)]
struct RejectionDocument {
    #[serde(rename = "topic")]
    topic: String,
    #[serde(rename = "series")]
    series: String,
    #[serde(rename = "reason")]
    reason: String,
    #[serde(rename = "payload")]
    payload: String,
    #[serde(rename = "count")]
    count: i64,
    #[serde(rename = "time")]
    time: DateTime,
}

impl From<RejectionDocument> for Rejection {
    fn from(
        RejectionDocument { topic, series, reason, payload, count, time }: RejectionDocument,
    ) -> Rejection {
        Rejection { topic, series, reason, payload, count, time: from_bson_time(time) }
    }
}

fn truncate_text(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT_BYTES)].to_owned()
}

/// Adds `rejections` to the stored counts, and evicts the oldest documents beyond [`MAX_REJECTIONS`].
pub(crate) async fn record_rejections(
    database: &Database,
    rejections: &[Rejection],
) -> Result<(), StorageError> {
    let mut totals: HashMap<String, Rejection> = HashMap::new();
    // In reverse, so that the payload and time of the latest occurrence are kept.
    for rejection in rejections.iter().rev() {
        let [topic, series, reason, payload] =
            [&rejection.topic, &rejection.series, &rejection.reason, &rejection.payload]
                .map(|text| truncate_text(text));
        let key = format!("{topic}#{series}#{reason}");
        if totals.len() < MAX_REJECTIONS || totals.contains_key(&key) {
            let empty_total = Rejection { topic, series, reason, payload, count: 0, time: rejection.time };
            totals.entry(key).or_insert(empty_total).count += rejection.count;
        }
    }
    let mut has_new_document = false;
    let add_to_stored = |key: &str, stored: Option<RejectionDocument>| {
        has_new_document |= stored.is_none();
        let Rejection { topic, series, reason, payload, count, time } = totals[key].clone();
        let count = count.saturating_add(stored.map_or(0, |stored| stored.count));
        Some(RejectionDocument { topic, series, reason, payload, count, time: to_bson_time(time) })
    };
    database.update(Collection::Rejections, totals.keys().cloned().collect(), add_to_stored).await?;
    if has_new_document {
        let evicted = read_newest_first(database).await?.into_iter().skip(MAX_REJECTIONS);
        database.delete(Collection::Rejections, evicted.map(|stored| stored.key).collect()).await?;
    }
    Ok(())
}

/// Deletes the documents that count a cause of `resolved`, unless it is also a cause of `remaining`. If the series
/// is still rejected for a new reason, that reason takes over the count.
pub(crate) async fn remove_rejections(
    database: &Database,
    resolved: &[KeptReject],
    remaining: &[KeptReject],
) -> Result<(), StorageError> {
    let [resolved_causes, remaining_causes] = [resolved, remaining].map(collect_causes);
    let documents = read_newest_first(database).await?;
    let stored_keys: HashSet<_> = documents.iter().map(|stored| stored.key.clone()).collect();
    let mut versions = Vec::new();
    let mut replacements = Vec::new();
    for Stored { key, revision, body } in documents {
        let causes =
            [Some(body.topic.clone()), None].map(|topic| (topic, body.series.clone(), body.reason.clone()));
        if !causes.iter().any(|cause| resolved_causes.contains(cause))
            || causes.iter().any(|cause| remaining_causes.contains(cause))
        {
            continue;
        }
        versions.push((key, revision));
        let new_cause = remaining_causes.iter().find(|(topic, series, reason)| {
            *series == body.series
                && topic.as_ref().is_none_or(|topic| *topic == body.topic)
                && !stored_keys.contains(&format!("{}#{series}#{reason}", body.topic))
        });
        replacements
            .extend(new_cause.map(|(_, _, reason)| Rejection { reason: reason.clone(), ..body.into() }));
    }
    if !replacements.is_empty() {
        record_rejections(database, &replacements).await?;
    }
    database.delete_if_revision(Collection::Rejections, versions).await.map(drop)
}

/// Returns each topic, series and reason. A column has no topic here, because it is counted under that of its batch.
fn collect_causes(rejects: &[KeptReject]) -> HashSet<(Option<String>, String, String)> {
    let mut causes = HashSet::new();
    for reject in rejects {
        let topic = matches!(reject.content, RejectContent::Message(_)).then(|| truncate_text(&reject.topic));
        for cause in &reject.causes {
            causes.insert((topic.clone(), truncate_text(&cause.series), truncate_text(&cause.reason)));
        }
    }
    causes
}

/// Returns all rejections, newest first.
pub(crate) async fn list_rejections(database: &Database) -> Result<Vec<Rejection>, StorageError> {
    Ok(read_newest_first(database).await?.into_iter().map(|stored| stored.body.into()).collect())
}

async fn read_newest_first(database: &Database) -> Result<Vec<Stored<RejectionDocument>>, StorageError> {
    let mut documents = database.find_by_prefix::<RejectionDocument>(Collection::Rejections, "").await?;
    documents.sort_by_key(|stored| Reverse(stored.body.time));
    Ok(documents)
}
