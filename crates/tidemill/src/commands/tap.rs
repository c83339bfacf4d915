//! `tidemill tap`: prints each MQTT message as its topic followed by one line of JSON.

use std::io::{self, Write};

use anyhow::bail;
use serde_json::{Value, json};
use tidemill_bus::{ConnectionEvent, MqttConnection};
use tidemill_core::{Column, Event, Point, SeriesKind};
use tidemill_service::{CancellationToken, ShutdownStage, Supervisor, config::ConfigFile, flags::BrokerArgs};
use tidemill_wire::{Batch, Message, WireRecord, proto::Ack, topic::Topic};
use tracing::info;

use crate::terminal::sanitize_text;

#[derive(clap::Args)]
pub struct TapArgs {
    /// The MQTT topic filter to subscribe to
    #[arg(default_value = "tidemill/v1/#")]
    filter: String,

    #[command(flatten)]
    broker: BrokerArgs,
}

impl TapArgs {
    /// The command fails if its first connection attempt fails. It reconnects after any later disconnection.
    pub fn start(self, config: &ConfigFile, supervisor: &mut Supervisor) -> anyhow::Result<()> {
        let broker_url = self.broker.resolve(config)?;
        let filter = self.filter;
        let telemetry = supervisor.telemetry("tap");
        let mut connection =
            MqttConnection::open_subscriber(broker_url.clone(), filter.clone(), None, &telemetry);
        let broker_check = telemetry.register_readiness_check("broker");
        supervisor.spawn(ShutdownStage::Source, async move |shutdown: CancellationToken| {
            let mut has_connected = false;
            while let Some(event) = shutdown.run_until_cancelled(connection.next_event()).await {
                match event {
                    ConnectionEvent::Connected(_) if has_connected => broker_check.set_healthy(),
                    ConnectionEvent::Connected(_) => {
                        has_connected = true;
                        info!("tap: listening to {filter} at {broker_url}");
                    }
                    ConnectionEvent::Disconnected(error) if has_connected => {
                        broker_check.set_unhealthy(error)
                    }
                    ConnectionEvent::Disconnected(error) => bail!("{error}"),
                    ConnectionEvent::Message(message) => {
                        let payload = decode_payload(&message.topic, &message.payload);
                        if writeln!(io::stdout(), "{} {payload}", sanitize_text(&message.topic)).is_err() {
                            break;
                        }
                    }
                }
            }
            Ok(())
        });
        Ok(())
    }
}

/// Decodes batches and acks from protobuf, and any other payload as JSON or else as text.
fn decode_payload(topic: &str, payload: &[u8]) -> Value {
    let result = match Topic::parse(topic) {
        Some(Topic::Batch(SeriesKind::Stream, _)) => decode_batch(payload, encode_stream_column),
        Some(Topic::Batch(SeriesKind::Event, _)) => decode_batch(payload, encode_event_column),
        Some(Topic::Ack(_)) => Ack::decode(payload)
            .map(|ack| json!({ "outbox": format!("{:016x}", ack.outbox), "sequences": ack.sequences }))
            .map_err(|_| "the payload is not a tidemill.v1.Ack".to_owned()),
        None => {
            Ok(serde_json::from_slice(payload).unwrap_or_else(|_| String::from_utf8_lossy(payload).into()))
        }
    };
    result.unwrap_or_else(|error| json!({ "error": error, "bytes": payload.len() }))
}

fn decode_batch<R: WireRecord>(
    payload: &[u8],
    encode_column: fn(&Column<R>) -> Value,
) -> Result<Value, String> {
    let batch = Batch::<R>::decode(payload).map_err(|error| error.to_string())?;
    let rejected_columns = batch.column_rejections.iter().map(|rejection| {
        json!({ "series": rejection.series, "rejected": rejection.reading_count, "reason": rejection.reason })
    });
    let columns: Value =
        batch.columns.to_columns().iter().map(encode_column).chain(rejected_columns).collect();
    Ok(json!({
        "outbox": format!("{:016x}", batch.id.producer_id),
        "sequence": batch.id.sequence,
        "accepted": batch.accepted_at,
        "replay": tidemill_wire::is_replay(payload),
        "columns": columns,
    }))
}

/// A gap marker has the value `null`.
fn encode_stream_column(Column { series, unit, records, .. }: &Column<Point>) -> Value {
    let (times, values): (Vec<_>, Vec<_>) = records.iter().map(|point| (point.time, point.value())).unzip();
    json!({ "series": series.as_str(), "unit": unit, "time": times, "value": values })
}

fn encode_event_column(Column { series, records, .. }: &Column<Event>) -> Value {
    let (starts, ends, states): (Vec<_>, Vec<_>, Vec<_>) =
        records.iter().map(|event| (event.start, event.end, event.state)).collect();
    json!({ "series": series.as_str(), "start": starts, "end": ends, "state": states })
}
