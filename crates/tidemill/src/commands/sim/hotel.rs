//! `tidemill sim hotel`.

use std::time::Duration;

use anyhow::{Context, bail};
use rumqttc::{AsyncClient, QoS};
use tidemill_bus::{BulkProducer, ConnectionEvent, MqttConnection, Priority, Readings};
use tidemill_core::{Column, MINUTE, Point, TimeRange, Timestamp, VALID_TIME_RANGE, boundaries::Step};
use tidemill_parsers::{parse_step, parse_timestamp};
use tidemill_runtime::Clock;
use tidemill_service::{
    ReadinessCheck, ShutdownStage, Supervisor,
    config::{ConfigFile, ServiceKind},
    flags::{BrokerArgs, HttpArgs},
};
use tidemill_simulator::hotel::{Hotel, READING_INTERVAL, Room};
use tidemill_wire::Source;

use crate::terminal::print_line;

/// Equals the hold timeout of the gateway's preset for these messages, so both modes store the same samples.
const HOLD_TIMEOUT_MS: u32 = 15_000;
const READINGS_PER_COMMIT: i64 = 500_000;

#[derive(clap::Args)]
pub struct HotelArgs {
    /// The number of rooms; each floor has 50
    #[arg(long = "rooms", value_name = "ROOMS", default_value_t = 1000)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    room_count: u32,

    /// Publish this duration of history as fast as possible, then exit [default: run in real time]
    #[arg(long, value_name = "TIME", value_parser = parse_step)]
    span: Option<Step>,

    /// The end of the history [default: the start of the current minute]
    #[arg(long, value_name = "TIME", requires = "span", allow_hyphen_values = true)]
    to: Option<String>,

    /// Publish the history as protobuf batches, which is much faster than one JSON message for each reading
    #[arg(long = "batches", requires = "span")]
    uses_batches: bool,

    /// The random seed; the same seed produces the same temperatures
    #[arg(long, default_value_t = 1)]
    seed: u64,

    #[command(flatten)]
    broker: BrokerArgs,

    #[command(flatten)]
    http: HttpArgs,
}

impl HotelArgs {
    pub async fn run(self, config: &ConfigFile, supervisor: &mut Supervisor) -> anyhow::Result<()> {
        let room_count = self.room_count;
        let hotel = Hotel::new(room_count, self.seed);
        let broker_url = self.broker.resolve(config)?;
        let telemetry = supervisor.telemetry("hotel");
        let clock = supervisor.clock();
        let Some(span) = self.span else {
            let connection = MqttConnection::open_publisher(broker_url, None, &telemetry);
            let broker_check = telemetry.register_readiness_check("broker");
            let task = publish_live_readings(hotel, connection, broker_check, clock);
            supervisor.spawn_interruptible(ShutdownStage::Source, task);
            return self.http.serve_health(ServiceKind::Sim, config, supervisor).await;
        };

        let range = resolve_history_range(span, self.to.as_deref(), clock.now())?;
        let reading_count =
            (range.duration() as u64).div_ceil(READING_INTERVAL as u64) * u64::from(room_count);
        if self.uses_batches {
            let producer =
                BulkProducer::start(Source::new("hotel", "simulator")?, broker_url, &telemetry).await?;
            let rejected_count = publish_history_batches(hotel, range, producer, &clock).await?;
            let stored_count = reading_count - rejected_count;
            print_line(&format!(
                "Stored {stored_count} readings of {room_count} rooms; {rejected_count} were rejected."
            ))
        } else {
            let connection = MqttConnection::open_publisher(broker_url, None, &telemetry);
            publish_history_messages(hotel, range, reading_count, connection).await?;
            print_line(&format!("The broker has accepted {reading_count} readings of {room_count} rooms."))
        }
    }
}

/// Returns the `span` before `to`, with its start rounded up to the time of a reading.
fn resolve_history_range(span: Step, to: Option<&str>, now: Timestamp) -> anyhow::Result<TimeRange> {
    let to = to.map_or(Ok(now.floor_to(MINUTE)), |text| parse_timestamp(text, now, None))?;
    let span_start = parse_timestamp(&format!("-{span}"), to, None)?;
    let from = span_start.ceil_to(READING_INTERVAL);
    TimeRange { from, to }
        .intersect(VALID_TIME_RANGE)
        .with_context(|| format!("--span {span} contains no reading"))
}

/// Advances the simulation by one interval and publishes one message for each room.
async fn publish_next_readings(hotel: &mut Hotel, time: Timestamp, client: &AsyncClient) {
    hotel.advance();
    for (topic, payload) in hotel.build_messages(time) {
        // Publishing fails only after a disconnection, which `MqttConnection` reports as an event.
        let _ = client.publish(topic, QoS::AtLeastOnce, false, payload).await;
    }
}

/// Like real thermometers, the rooms buffer no readings while the broker is unreachable.
async fn publish_live_readings(
    mut hotel: Hotel,
    mut connection: MqttConnection,
    broker_check: ReadinessCheck,
    clock: Clock,
) {
    let mut client = None;
    loop {
        let reading_time = clock.now().floor_to(READING_INTERVAL) + READING_INTERVAL;
        let delay = Duration::from_millis((reading_time - clock.now()).max(0) as u64 + 1);
        tokio::select! {
            event = connection.next_event() => match event {
                ConnectionEvent::Connected(new_client) => {
                    broker_check.set_healthy();
                    client = Some(new_client);
                }
                ConnectionEvent::Disconnected(error) => {
                    broker_check.set_unhealthy(error);
                    client = None;
                }
                ConnectionEvent::Message(_) => {}
            },
            () = tokio::time::sleep(delay) => {
                if let Some(client) = &client {
                    publish_next_readings(&mut hotel, reading_time, client).await;
                }
            }
        }
    }
}

/// Returns when the broker has acknowledged `message_count` messages. Fails at the first disconnection.
async fn publish_history_messages(
    mut hotel: Hotel,
    range: TimeRange,
    message_count: u64,
    mut connection: MqttConnection,
) -> anyhow::Result<()> {
    let first_event = connection.next_event().await;
    let mut puback_count = connection.puback_count.clone();
    let mut publish_range = async |client| {
        for time in range.step_by(READING_INTERVAL) {
            publish_next_readings(&mut hotel, time, &client).await;
        }
        puback_count.wait_for(|count| *count >= message_count).await.is_ok()
    };
    let last_event = match first_event {
        ConnectionEvent::Connected(client) => tokio::select! {
            true = publish_range(client) => return Ok(()),
            event = connection.next_event() => event,
        },
        event => event,
    };
    match last_event {
        ConnectionEvent::Disconnected(error) => bail!("{error}"),
        _ => bail!("the broker sent an unexpected message"),
    }
}

fn create_room_column(room: &Room) -> Column<Point> {
    let series =
        format!("hotel/{}/temperature", room.number).parse().expect("a number is a valid device name");
    Column {
        labels: [("floor".to_owned(), room.floor.to_string())].into(),
        ..Column::new(series, "°F", Vec::new())
    }
}

/// Returns the number of rejected readings, after the writers have acknowledged every batch.
async fn publish_history_batches(
    mut hotel: Hotel,
    range: TimeRange,
    producer: BulkProducer,
    clock: &Clock,
) -> anyhow::Result<u64> {
    let commit_duration = (READINGS_PER_COMMIT / hotel.rooms.len() as i64).max(1) * READING_INTERVAL;
    for commit_start in range.step_by(commit_duration) {
        let mut streams: Vec<_> = hotel.rooms.iter().map(create_room_column).collect();
        let commit_range = TimeRange { from: commit_start, to: range.to.min(commit_start + commit_duration) };
        for time in commit_range.step_by(READING_INTERVAL) {
            hotel.advance();
            for (column, room) in streams.iter_mut().zip(&hotel.rooms) {
                column.records.extend(Point::sample(time, room.temperature(), HOLD_TIMEOUT_MS));
            }
        }
        producer.send(Readings { streams, ..Readings::default() }, clock.now(), Priority::Backlog).await?;
    }
    Ok(producer.finish().await?.values().sum())
}
