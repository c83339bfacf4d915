//! Direct access to the rows of an embedded store, to damage them or to convert them to format 1.

use std::path::Path;

use bson::Document;
use rusqlite::{Connection, params};

use crate::backend::{Collection, sqlite::StoreFile};

pub fn connect(directory: &Path, collection: Collection) -> Connection {
    let connection = Connection::open(directory.join(StoreFile::for_collection(collection).name())).unwrap();
    connection.execute_batch("PRAGMA synchronous = OFF").unwrap();
    connection
}

/// Applies `modify` to the `head` of each row.
pub fn modify_heads(directory: &Path, collection: Collection, modify: impl Fn(&mut Document)) {
    let connection = connect(directory, collection);
    let table = collection.name();
    let mut statement = connection.prepare(&format!("SELECT rowid, head FROM {table}")).unwrap();
    let rows = statement.query_map([], |row| Ok((row.get::<_, i64>(0)?, row.get::<_, Vec<u8>>(1)?))).unwrap();
    for (row_id, head) in Vec::from_iter(rows.map(Result::unwrap)) {
        let mut document = Document::from_reader(head.as_slice()).unwrap();
        modify(&mut document);
        let sql = format!("UPDATE {table} SET head = ? WHERE rowid = ?");
        connection.execute(&sql, params![document.to_vec().unwrap(), row_id]).unwrap();
    }
}

pub fn remove_checksum(document: &mut Document) {
    document.remove("checksum");
    document.insert("format", 1);
}

/// Removes all that format 2 has added to the store in `directory`.
pub fn convert_to_format_1(directory: &Path) {
    for file in StoreFile::ALL {
        file.list_collections().for_each(|collection| modify_heads(directory, collection, remove_checksum));
        let connection = Connection::open(directory.join(file.name())).unwrap();
        if file == StoreFile::Catalog {
            connection
                .execute_batch("DELETE FROM meta WHERE key = 'format_version'; DROP TABLE quarantine")
                .unwrap();
        }
        connection.execute_batch("PRAGMA user_version = 1; PRAGMA auto_vacuum = NONE; VACUUM").unwrap();
    }
}
