//! Reads and writes stored documents without the storage crate, which would migrate them.

use std::path::Path;

use bson::{Document, doc};
use rusqlite::{Connection, params};

use crate::{Database, RUNTIME};

/// The collections that a migration converts on both stores, each with an SQLite file that has its table.
const TABLES: [(&str, &str); 13] = [
    ("meta", "catalogue"),
    ("series", "catalogue"),
    ("rejects", "catalogue"),
    ("alerts", "catalogue"),
    ("sources", "streams"),
    ("leases", "streams"),
    ("stream_journal", "streams"),
    ("blocks", "streams"),
    ("summaries", "streams"),
    ("sources", "events"),
    ("leases", "events"),
    ("event_journal", "events"),
    ("buckets", "events"),
];

pub enum RawStore {
    /// One connection for each of [`TABLES`].
    Embedded(Vec<Connection>),
    MongoDb(mongodb::Database),
}

impl RawStore {
    pub fn open(database: &Database, data_directory: &Path) -> RawStore {
        if database.uri.is_some() {
            return RawStore::MongoDb(database.open_mongodb());
        }
        let connect =
            |(_, file)| Connection::open(data_directory.join(format!("store/{file}.sqlite"))).unwrap();
        RawStore::Embedded(TABLES.map(connect).into())
    }

    /// Returns the documents of `collection`, or only the one with `key`, without their `data` and `values`.
    pub fn read_headers(&self, collection: &str, key: Option<&str>) -> Vec<Document> {
        let mut headers = Vec::new();
        match self {
            RawStore::Embedded(connections) => {
                for (connection, _) in
                    connections.iter().zip(TABLES).filter(|(_, (table, _))| *table == collection)
                {
                    let condition = if key.is_some() { "key = ?" } else { "? IS NULL" };
                    let mut statement = connection
                        .prepare(&format!("SELECT head FROM {collection} WHERE {condition}"))
                        .unwrap();
                    for head in statement.query_map([key], |row| row.get::<_, Vec<u8>>(0)).unwrap() {
                        let header =
                            headers.push_mut(Document::from_reader(head.unwrap().as_slice()).unwrap());
                        header.remove("values");
                    }
                }
            }
            RawStore::MongoDb(mongodb) => RUNTIME.block_on(async {
                let filter = key.map_or_else(Document::new, |key| doc! { "_id": key });
                let documents = mongodb.collection::<Document>(collection);
                let mut cursor =
                    documents.find(filter).projection(doc! { "data": 0, "values": 0 }).await.unwrap();
                while cursor.advance().await.unwrap() {
                    headers.push(cursor.deserialize_current().unwrap());
                }
            }),
        }
        headers
    }

    /// Inserts format 1 documents with these `keys` and `data` into `alerts`.
    pub fn insert_format_1_alerts(&self, keys: impl Iterator<Item = String>, data: &[u8]) {
        let headers = keys.map(|key| doc! { "_id": key, "format": 1, "revision": 1_i64 });
        match self {
            RawStore::Embedded(connections) => {
                let transaction = connections[0].unchecked_transaction().unwrap();
                for header in headers {
                    let sql = "INSERT INTO alerts (key, revision, head, data) VALUES (?, 1, ?, ?)";
                    let key = header.get_str("_id").unwrap();
                    transaction.execute(sql, params![key, header.to_vec().unwrap(), data]).unwrap();
                }
                transaction.commit().unwrap();
            }
            RawStore::MongoDb(mongodb) => {
                let data = bson::Binary { subtype: bson::spec::BinarySubtype::Generic, bytes: data.to_vec() };
                let documents = headers.map(|mut document| {
                    document.insert("data", data.clone());
                    document
                });
                RUNTIME
                    .block_on(mongodb.collection::<Document>("alerts").insert_many(documents).into_future())
                    .unwrap();
            }
        }
    }

    /// Returns the cursor of the migration, or `None` unless one is incomplete.
    pub fn read_migration_cursor(&self) -> Option<String> {
        let document = self.read_headers("meta", Some("format_version")).pop()?;
        document.get_str("cursor").ok().map(str::to_owned)
    }

    #[track_caller]
    pub fn assert_all_have_checksums(&self) {
        for (collection, _) in TABLES {
            for header in self.read_headers(collection, None) {
                assert!(header.contains_key("checksum"), "{collection}: {header}");
            }
        }
    }
}
