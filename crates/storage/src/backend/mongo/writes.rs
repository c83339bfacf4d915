//! MongoDB writes that are on disk when they return.
//!
//! A `mongod` whose disk fills up aborts, and just before that it can acknowledge `j: true` writes that
//! it then loses. Journal inserts are therefore refused once the disk is nearly full. Because another
//! program can fill the disk at once, each write is also verified by a second write, which matches the
//! new revision and increments it. An aborting server rarely completes both.

use std::{collections::HashSet, time::Duration};

use bson::{Document, RawArrayBuf, RawDocumentBuf, cstr, doc, rawdoc};
use tokio::time::Instant;

use super::{
    connection::MongoBackend,
    reads::{MAX_KEYS_PER_COMMAND, build_key_filter, extract_shard_key},
    schema::create_collections,
};
use crate::{
    backend::{
        collection::{Collection, field},
        interface::{ConditionalWrite, Revision},
    },
    error::StorageError,
};

/// Well below MongoDB's limit of 16 MB per command.
const MAX_COMMAND_BYTES: usize = 8 << 20;

/// Space for the 100 MB files of MongoDB's write-ahead log, for a checkpoint, and for compacting the
/// entries that are already in the journal.
const MIN_FREE_BYTES: u64 = 500_000_000;
const DISK_CHECK_INTERVAL: Duration = Duration::from_secs(1);

const DUPLICATE_KEY: i32 = 11000;

#[derive(Clone, Copy)]
enum WriteCommand {
    Insert,
    Update,
    Delete,
}

struct WriteReply {
    /// The number of documents that were inserted, matched or deleted.
    document_count: usize,
    /// The indexes of the statements that failed with a duplicate key.
    duplicate_indexes: HashSet<usize>,
}

impl WriteReply {
    /// Given one item per statement, returns the items of the statements that were applied.
    fn select_applied<T>(&self, items: impl Iterator<Item = T>) -> Vec<T> {
        items
            .enumerate()
            .filter(|(index, _)| !self.duplicate_indexes.contains(index))
            .map(|(_, item)| item)
            .collect()
    }
}

fn build_unsharded_filter(key: &str, revision: Revision) -> RawDocumentBuf {
    let mut filter = RawDocumentBuf::new();
    filter.append(field::to_cstr(field::ID), key);
    filter.append(field::to_cstr(field::REVISION), revision.0);
    filter
}

fn build_revision_filter(collection: Collection, key: &str, revision: Revision) -> RawDocumentBuf {
    let mut filter = build_unsharded_filter(key, revision);
    if let Some(shard_key_field) = collection.shard_key_field() {
        filter.append(field::to_cstr(shard_key_field), extract_shard_key(key));
    }
    filter
}

/// Splits `items` into chunks that each fit into one command.
fn split_into_commands<T>(items: &[T], get_document: impl Fn(&T) -> &RawDocumentBuf) -> Vec<&[T]> {
    let mut chunks = Vec::new();
    let mut chunk_start = 0;
    let mut byte_count = 0;
    for (index, item) in items.iter().enumerate() {
        byte_count += get_document(item).as_bytes().len();
        if byte_count >= MAX_COMMAND_BYTES || index + 1 == items.len().min(chunk_start + MAX_KEYS_PER_COMMAND)
        {
            chunks.push(&items[chunk_start..=index]);
            chunk_start = index + 1;
            byte_count = 0;
        }
    }
    chunks
}

impl MongoBackend {
    pub(super) async fn insert_verified(
        &self,
        collection: Collection,
        documents: Vec<RawDocumentBuf>,
    ) -> Result<bool, StorageError> {
        self.check_free_disk_space().await?;
        for chunk in split_into_commands(&documents, |document| document) {
            let reply = self.run_write(WriteCommand::Insert, collection, chunk).await?;
            if !reply.duplicate_indexes.is_empty()
                || !self.verify_write(collection, chunk.iter().collect()).await?
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Passes if the server does not report its free space, as on hosted services that manage their disks.
    async fn check_free_disk_space(&self) -> Result<(), StorageError> {
        let mut checked_at = self.disk_checked_at.lock().await;
        if checked_at.is_some_and(|checked_at| checked_at.elapsed() < DISK_CHECK_INTERVAL) {
            return Ok(());
        }
        if let Some(free_bytes) = self.read_disk_usage().await?.free.filter(|bytes| *bytes < MIN_FREE_BYTES) {
            return Err(self.build_unavailable_error(format!(
                "its disk has only {:.0} MB free, and new readings need {} MB",
                free_bytes as f64 / 1e6,
                MIN_FREE_BYTES / 1_000_000
            )));
        }
        *checked_at = Some(Instant::now());
        Ok(())
    }

    /// A write that cannot be verified is reported as not applied, so that the caller repeats it.
    pub(super) async fn replace_verified(
        &self,
        collection: Collection,
        writes: Vec<ConditionalWrite>,
    ) -> Result<Vec<bool>, StorageError> {
        let mut is_applied = vec![false; writes.len()];
        let (inserts, replacements): (Vec<_>, Vec<_>) =
            writes.iter().enumerate().partition(|(_, write)| write.expected_revision == Revision::ABSENT);
        let mut chunks = split_into_commands(&inserts, |(_, write)| &write.document);
        chunks.extend(split_into_commands(&replacements, |(_, write)| &write.document));
        for chunk in chunks {
            let documents = chunk.iter().map(|(_, write)| &write.document);
            let reply = if chunk[0].1.expected_revision == Revision::ABSENT {
                self.run_write(WriteCommand::Insert, collection, documents.clone()).await?
            } else {
                // If the revision differs, the upsert attempts an insert, which fails with a duplicate key.
                let build_upsert = |(_, write): &(_, &ConditionalWrite)| {
                    let filter = build_revision_filter(collection, &write.key, write.expected_revision);
                    rawdoc! { "q": filter, "u": write.document.clone(), "upsert": true }
                };
                let statements = Vec::from_iter(chunk.iter().map(build_upsert));
                self.run_write(WriteCommand::Update, collection, &statements).await?
            };
            if self.verify_write(collection, reply.select_applied(documents)).await? {
                for (index, _) in reply.select_applied(chunk.iter()) {
                    is_applied[*index] = true;
                }
            }
        }
        Ok(is_applied)
    }

    pub(super) async fn patch_verified(
        &self,
        collection: Collection,
        patches: Vec<ConditionalWrite>,
    ) -> Result<bool, StorageError> {
        for chunk in split_into_commands(&patches, |patch| &patch.document) {
            let build_update = |patch: &ConditionalWrite| {
                let filter = build_revision_filter(collection, &patch.key, patch.expected_revision);
                rawdoc! { "q": filter, "u": { "$set": patch.document.clone() } }
            };
            let statements = Vec::from_iter(chunk.iter().map(build_update));
            let reply = self.run_write(WriteCommand::Update, collection, &statements).await?;
            if reply.document_count < chunk.len()
                || !self.verify_write(collection, chunk.iter().map(|patch| &patch.document).collect()).await?
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Deletions are not verified: a document that reappears after a crash is compacted or deleted again.
    pub(super) async fn delete_keys(
        &self,
        collection: Collection,
        keys: &[String],
    ) -> Result<(), StorageError> {
        for chunk in keys.chunks(MAX_KEYS_PER_COMMAND) {
            let filter = build_key_filter(collection, doc! { "$in": chunk }, chunk);
            let statement = RawDocumentBuf::try_from(doc! { "q": filter, "limit": 0 })
                .expect("a constant field name contains no NUL byte");
            self.run_write(WriteCommand::Delete, collection, &[statement]).await?;
        }
        Ok(())
    }

    pub(super) async fn delete_versions(
        &self,
        collection: Collection,
        versions: &[(String, Revision)],
    ) -> Result<bool, StorageError> {
        let mut deleted_count = 0;
        for chunk in versions.chunks(MAX_KEYS_PER_COMMAND) {
            let build_delete = |(key, revision): &(String, Revision)| {
                rawdoc! { "q": build_revision_filter(collection, key, *revision), "limit": 1 }
            };
            let statements = Vec::from_iter(chunk.iter().map(build_delete));
            let mut count =
                self.run_write(WriteCommand::Delete, collection, &statements).await?.document_count;
            if count < chunk.len() && collection.shard_key_field().is_some() {
                // The shard key of a damaged document may contradict its key.
                let build_delete = |(key, revision): &(String, Revision)| {
                    rawdoc! { "q": build_unsharded_filter(key, *revision), "limit": 0 }
                };
                let statements = Vec::from_iter(chunk.iter().map(build_delete));
                count += self.run_write(WriteCommand::Delete, collection, &statements).await?.document_count;
            }
            deleted_count += count;
        }
        Ok(deleted_count == versions.len())
    }

    /// Increments the revisions of `documents`, and returns whether all still had the written revision.
    /// An unsharded server logs writes in order, so there it is sufficient to verify the last document.
    async fn verify_write(
        &self,
        collection: Collection,
        documents: Vec<&RawDocumentBuf>,
    ) -> Result<bool, StorageError> {
        let verification_count = if self.is_sharded().await? { documents.len() } else { 1 };
        let build_increment = |document: &&RawDocumentBuf| {
            let key = document.get_str(field::ID).unwrap_or_default();
            let revision = Revision(document.get_i64(field::REVISION).unwrap_or_default());
            let mut increment = RawDocumentBuf::new();
            increment.append(field::to_cstr(field::REVISION), 1_i64);
            rawdoc! { "q": build_revision_filter(collection, key, revision), "u": { "$inc": increment } }
        };
        let statements: Vec<_> =
            documents.iter().rev().take(verification_count).map(build_increment).collect();
        if statements.is_empty() {
            return Ok(true);
        }
        let reply = self.run_write(WriteCommand::Update, collection, &statements).await?;
        Ok(reply.document_count == statements.len())
    }

    async fn run_write(
        &self,
        command_kind: WriteCommand,
        collection: Collection,
        statements: impl IntoIterator<Item = &RawDocumentBuf>,
    ) -> Result<WriteReply, StorageError> {
        let database = self.get_database().await?;
        self.run_request(self.collections_created.get_or_try_init(|| create_collections(database))).await?;

        let (command_name, statements_field) = match command_kind {
            WriteCommand::Insert => (cstr!("insert"), cstr!("documents")),
            WriteCommand::Update => (cstr!("update"), cstr!("updates")),
            WriteCommand::Delete => (cstr!("delete"), cstr!("deletes")),
        };
        let mut statement_array = RawArrayBuf::new();
        statements.into_iter().for_each(|statement| statement_array.push(statement));
        let mut command = RawDocumentBuf::new();
        command.append(command_name, collection.name());
        command.append(statements_field, statement_array);
        command.append(cstr!("ordered"), false);
        // This is valid for every topology: a standalone server is its own majority.
        command.append(cstr!("writeConcern"), rawdoc! { "w": "majority", "j": true });
        let reply = self.run_request(database.run_raw_command(command).into_future()).await?;
        self.parse_write_reply(&reply)
    }

    fn parse_write_reply(&self, reply: &Document) -> Result<WriteReply, StorageError> {
        let convert_error = |error: &Document| {
            let message = error.get_str("errmsg").unwrap_or("a write failed without a message");
            self.build_unavailable_error(message.to_owned())
        };
        if let Ok(error) = reply.get_document("writeConcernError") {
            return Err(convert_error(error));
        }
        let mut duplicate_indexes = HashSet::new();
        for error in
            reply.get_array("writeErrors").into_iter().flatten().filter_map(|error| error.as_document())
        {
            match (error.get_i32("code"), error.get_i32("index")) {
                (Ok(DUPLICATE_KEY), Ok(index)) => duplicate_indexes.insert(index as usize),
                _ => return Err(convert_error(error)),
            };
        }
        Ok(WriteReply { document_count: reply.get_i32("n").unwrap_or(0) as usize, duplicate_indexes })
    }
}
