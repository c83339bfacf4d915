//! An in-process source: the real outbox and publisher, with readings that the test supplies.

use std::{path::Path, sync::Arc};

use tidemill_bus::{Outbox, OutboxPublisher, Priority, Readings};
use tidemill_core::{Column, Event, Point, Timestamp};
use tidemill_runtime::Clock;
use tidemill_service::{CancellationToken, Telemetry};
use tidemill_wire::Source;

use crate::{RUNTIME, format_loopback_address, now, wait_until};

const HOLD_TIMEOUT_MS: u32 = 600_000;

pub struct TestProducer {
    pub outbox: Arc<Outbox>,
    name: String,
    shutdown: CancellationToken,
}

impl TestProducer {
    /// Opens the outbox `<directory>/<name>.sqlite`. Nothing is published until [`TestProducer::connect`].
    pub fn offline(directory: &Path, name: &str) -> TestProducer {
        let outbox = Arc::new(Outbox::open(&directory.join(format!("{name}.sqlite"))).unwrap());
        TestProducer { outbox, name: name.to_owned(), shutdown: CancellationToken::new() }
    }

    pub fn start(directory: &Path, name: &str, mqtt_port: u16) -> TestProducer {
        let producer = TestProducer::offline(directory, name);
        producer.connect(mqtt_port);
        producer
    }

    /// Publishes the outbox as the source `test/<name>` until the producer is dropped.
    pub fn connect(&self, mqtt_port: u16) {
        let _runtime_context = RUNTIME.enter();
        let source = Source::new("test", &self.name).unwrap();
        let broker_url = format!("mqtt://{}", format_loopback_address(mqtt_port)).parse().unwrap();
        let telemetry = Telemetry::new(Clock::system()).for_service("producer");
        let publisher = OutboxPublisher::new(self.outbox.clone(), source, broker_url, &telemetry);
        RUNTIME.spawn(publisher.run(self.shutdown.clone()));
    }

    pub fn commit(&self, readings: &Readings) {
        self.outbox.commit(readings, now(), Priority::Live).unwrap();
    }

    pub fn count_pending_batches(&self) -> u64 {
        self.outbox.read_backlog_stats().unwrap().batch_count
    }

    #[track_caller]
    pub fn wait_until_acknowledged(&self) {
        wait_until("every batch is acknowledged", || self.count_pending_batches() == 0);
    }
}

impl Drop for TestProducer {
    fn drop(&mut self) {
        self.shutdown.cancel();
    }
}

/// Builds one stream column with the unit °C. Each sample has a hold timeout of 10 minutes.
pub fn build_samples(series: &str, samples: impl IntoIterator<Item = (Timestamp, f64)>) -> Readings {
    let points = samples
        .into_iter()
        .map(|(time, value)| Point::sample(time, value, HOLD_TIMEOUT_MS).unwrap())
        .collect();
    Readings { streams: vec![Column::new(series.parse().unwrap(), "°C", points)], ..Readings::default() }
}

pub fn build_events(series: &str, events: impl IntoIterator<Item = Event>) -> Readings {
    let column = Column::new(series.parse().unwrap(), "", events.into_iter().collect());
    Readings { events: vec![column], ..Readings::default() }
}
