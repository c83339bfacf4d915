//! The file of retained messages.

use std::sync::Arc;

use rusqlite::Connection;
use tidemill_sqlite::{FileFormat, replace_row};

use super::{
    file::{CLOCK_TABLE, CREATE_CLOCK_TABLE, FileLayout, Tables},
    rows::{decode_message_row, encode_message_row},
};
use crate::{expiry_clock::ExpiryClock, message::Message};

const RETAINED_TABLE: &str = "retained";

pub(crate) static RETAINED_FILE: FileLayout = FileLayout {
    name: "retained.sqlite",
    description: "file of retained messages",
    format: FileFormat {
        version: 2,
        schema: &[
            "CREATE TABLE retained (
                topic TEXT PRIMARY KEY, packet BLOB NOT NULL, expires INTEGER, checksum INTEGER NOT NULL)",
            CREATE_CLOCK_TABLE,
        ],
    },
    tables: &[RETAINED_TABLE, CLOCK_TABLE],
    tree_count: 3,
    format_1_table: Some(RETAINED_TABLE),
};

pub(crate) fn decode_retained_messages(mut tables: Tables) -> impl Iterator<Item = Message> {
    tables.take_rows(RETAINED_TABLE).filter_map(|row| decode_message_row(&row))
}

/// Each change is a topic and its new retained message, or `None` if the topic was cleared.
pub(crate) fn write_retained_changes(
    connection: &Connection,
    changes: Vec<(String, Option<Arc<Message>>)>,
    clock: &ExpiryClock,
) -> rusqlite::Result<()> {
    for (topic, message) in changes {
        match message {
            Some(message) => {
                replace_row(connection, RETAINED_TABLE, &encode_message_row(topic.into(), &message, clock))?
            }
            None => {
                _ = connection.prepare_cached("DELETE FROM retained WHERE topic = ?")?.execute([topic])?
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use rusqlite::types::Value;
    use tidemill_core::Timestamp;
    use tidemill_runtime::Clock;

    use super::*;
    use crate::adapter::packet::{PublishProperties, QoS};

    #[tokio::test(start_paused = true)]
    async fn message_is_stored_as_an_mqtt_5_publish_packet() {
        let clock = ExpiryClock::resume(Clock::simulated(Timestamp::from_millis(1_000_000)), None);
        let properties =
            PublishProperties { message_expiry_interval: Some(60), ..PublishProperties::default() };
        let mut message =
            Message::new("a/b".to_owned(), "on".into(), QoS::AtLeastOnce, true, Some(properties));
        message.start_expiry_interval(&clock);

        let row = encode_message_row(Value::Null, &Arc::new(message), &clock);
        assert_eq!(row[1], Value::Blob(b"\x33\x0f\0\x03a/b\0\x01\x05\x02\0\0\0\x3con".to_vec()));
        let loaded = decode_message_row(&row).unwrap();
        assert_eq!(loaded.payload, "on");
        assert_eq!(loaded.qos, QoS::AtLeastOnce);
        assert_eq!(loaded.expires_at, Some(Timestamp::from_millis(1_060_000)));
    }
}
