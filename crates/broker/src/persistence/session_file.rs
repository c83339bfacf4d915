//! The file of persistent sessions. A message is stored once, however many sessions have queued it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use rusqlite::{Connection, Params, types::Value};
use serde::{Deserialize, Serialize};
use tidemill_core::Timestamp;
use tidemill_sqlite::{FileFormat, replace_row};
use tokio::time::Instant;

use super::{
    file::{CLOCK_TABLE, CREATE_CLOCK_TABLE, FileLayout, Tables},
    rows::{decode_json, decode_message_row, encode_json, encode_message_row},
};
use crate::{
    adapter::packet::decode_qos,
    expiry_clock::ExpiryClock,
    message::{Delivery, Message},
    session::{QueueChanges, SessionProgress},
    subscriptions::ClientKey,
};

const SESSIONS_TABLE: &str = "sessions";
const PROGRESS_TABLE: &str = "progress";
const MESSAGES_TABLE: &str = "messages";
const DELIVERIES_TABLE: &str = "deliveries";

pub(crate) static SESSION_FILE: FileLayout = FileLayout {
    name: "sessions.sqlite",
    description: "file of sessions",
    format: FileFormat {
        version: 2,
        schema: &[
            "CREATE TABLE sessions (id INTEGER PRIMARY KEY, record TEXT NOT NULL, checksum INTEGER NOT NULL)",
            "CREATE TABLE progress (session INTEGER PRIMARY KEY, record TEXT NOT NULL, checksum INTEGER NOT NULL)",
            "CREATE TABLE messages (
                id INTEGER PRIMARY KEY, packet BLOB NOT NULL, expires INTEGER, checksum INTEGER NOT NULL)",
            "CREATE TABLE deliveries (
                session INTEGER, sequence INTEGER, message INTEGER NOT NULL, record TEXT NOT NULL,
                checksum INTEGER NOT NULL, PRIMARY KEY (session, sequence)) WITHOUT ROWID",
            "CREATE INDEX deliveries_by_message ON deliveries (message)",
            CREATE_CLOCK_TABLE,
        ],
    },
    tables: &[SESSIONS_TABLE, PROGRESS_TABLE, MESSAGES_TABLE, DELIVERIES_TABLE, CLOCK_TABLE],
    tree_count: 6,
    format_1_table: None,
};

/// The field names of this and the following records are stored.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SessionRecord {
    /// Starts with the namespace of the owner's account.
    pub client_id: String,
    /// The name of the login, or `None` for an anonymous client.
    pub owner: Option<String>,
    pub expiry_seconds: u64,
    /// `None` while the client is connected.
    pub offline_since: Option<Timestamp>,
    pub subscriptions: HashMap<String, SubscriptionOptions>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct SubscriptionOptions {
    pub qos: u8,
    pub no_local: bool,
    pub retain_as_published: bool,
    pub subscription_id: Option<usize>,
}

#[derive(Serialize, Deserialize)]
struct DeliveryRecord {
    qos: u8,
    retain: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    subscription_ids: Vec<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    shared_filter: Option<Arc<str>>,
}

pub(crate) struct SessionChange {
    pub client_key: ClientKey,
    /// `None` if it is unchanged.
    pub record: Option<SessionRecord>,
    pub queue: QueueChanges,
}

#[derive(Default)]
pub(crate) struct SavedSession {
    /// `None` if damage has destroyed it.
    pub record: Option<SessionRecord>,
    pub progress: SessionProgress,
    pub deliveries: BTreeMap<u64, Delivery>,
    /// The number of deliveries whose message was destroyed.
    pub lost_delivery_count: u64,
}

/// Returns the sessions, and whether the file has rows that belong to none of their deliveries.
pub(crate) fn decode_sessions(mut tables: Tables) -> (BTreeMap<ClientKey, SavedSession>, bool) {
    let mut sessions = BTreeMap::<ClientKey, SavedSession>::new();
    for row in tables.take_rows(SESSIONS_TABLE) {
        if let [Value::Integer(client_key), record] = &row[..] {
            sessions.entry(*client_key as ClientKey).or_default().record = decode_json(record);
        }
    }
    for row in tables.take_rows(PROGRESS_TABLE) {
        if let [Value::Integer(client_key), record] = &row[..] {
            sessions.entry(*client_key as ClientKey).or_default().progress =
                decode_json(record).unwrap_or_default();
        }
    }
    let decode_message = |row: Vec<Value>| {
        let Some(Value::Integer(id)) = row.first() else { return None };
        Some((*id, Arc::new(decode_message_row(&row)?.with_saved_id(*id))))
    };
    let messages: HashMap<i64, Arc<Message>> =
        tables.take_rows(MESSAGES_TABLE).filter_map(decode_message).collect();
    for row in tables.take_rows(DELIVERIES_TABLE) {
        let [Value::Integer(client_key), Value::Integer(sequence), Value::Integer(message_id), record] =
            &row[..]
        else {
            continue;
        };
        let session = sessions.entry(*client_key as ClientKey).or_default();
        match messages.get(message_id).and_then(|message| decode_delivery(message, *sequence as u64, record))
        {
            Some(delivery) => _ = session.deliveries.insert(delivery.sequence, delivery),
            None => session.lost_delivery_count += 1,
        }
    }
    let has_orphaned_rows = sessions.values().any(|session| session.lost_delivery_count > 0)
        || messages.values().any(|message| Arc::strong_count(message) == 1);
    (sessions, has_orphaned_rows)
}

fn decode_delivery(message: &Arc<Message>, sequence: u64, record: &Value) -> Option<Delivery> {
    let DeliveryRecord { qos, retain, subscription_ids, shared_filter } = decode_json(record)?;
    Some(Delivery {
        message: message.clone(),
        qos: decode_qos(qos)?,
        retain,
        subscription_ids,
        shared_filter,
        enqueued_at: Instant::now(),
        sequence,
    })
}

pub(crate) fn write_session_changes(
    connection: &Connection,
    removed_keys: &[ClientKey],
    changes: &[SessionChange],
    clock: &ExpiryClock,
) -> rusqlite::Result<()> {
    let mut released_message_ids = BTreeSet::new();
    for client_key in removed_keys {
        let key = [*client_key as i64];
        connection.prepare_cached("DELETE FROM sessions WHERE id = ?")?.execute(key)?;
        connection.prepare_cached("DELETE FROM progress WHERE session = ?")?.execute(key)?;
        let statement = "DELETE FROM deliveries WHERE session = ? RETURNING message";
        released_message_ids.extend(query_integers(connection, statement, key)?);
    }
    for SessionChange { client_key, record, queue } in changes {
        let key = *client_key as i64;
        if let Some(record) = record {
            replace_row(connection, SESSIONS_TABLE, &[key.into(), encode_json(record)])?;
        }
        if let Some(progress) = &queue.progress {
            replace_row(connection, PROGRESS_TABLE, &[key.into(), encode_json(progress)])?;
        }
        for sequence in &queue.removed_sequences {
            let statement = "DELETE FROM deliveries WHERE session = ? AND sequence = ? RETURNING message";
            released_message_ids.extend(query_integers(connection, statement, [key, *sequence as i64])?);
        }
        for delivery in &queue.added_deliveries {
            insert_delivery(connection, key, delivery, clock)?;
        }
    }
    let statement =
        "DELETE FROM messages WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM deliveries WHERE message = ?1)";
    for message_id in released_message_ids {
        connection.prepare_cached(statement)?.execute([message_id])?;
    }
    Ok(())
}

fn query_integers(
    connection: &Connection,
    statement: &str,
    parameters: impl Params,
) -> rusqlite::Result<Vec<i64>> {
    connection.prepare_cached(statement)?.query_map(parameters, |row| row.get(0))?.collect()
}

fn insert_delivery(
    connection: &Connection,
    client_key: i64,
    delivery: &Delivery,
    clock: &ExpiryClock,
) -> rusqlite::Result<()> {
    let message = &delivery.message;
    if !connection.prepare_cached("SELECT 1 FROM messages WHERE id = ?")?.exists([message.id])? {
        replace_row(connection, MESSAGES_TABLE, &encode_message_row(message.id.into(), message, clock))?;
    }
    let record = DeliveryRecord {
        qos: delivery.qos as u8,
        retain: delivery.retain,
        subscription_ids: delivery.subscription_ids.clone(),
        shared_filter: delivery.shared_filter.clone(),
    };
    let row = [client_key.into(), (delivery.sequence as i64).into(), message.id.into(), encode_json(&record)];
    replace_row(connection, DELIVERIES_TABLE, &row)
}
