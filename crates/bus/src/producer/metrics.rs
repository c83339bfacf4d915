//! The metrics of an outbox publisher.

use tidemill_service::{Counter, Gauge, Histogram, Telemetry};

pub(super) struct PublisherMetrics {
    pub timed_out_batches: Counter,
    pub rejected_readings: Counter,
    pub backlog_readings: Gauge,
    pub dropped_readings: Gauge,
    pub backlog_batches: Gauge,
    pub backlog_age_seconds: Gauge,
    pub ack_latency: Histogram,
}

impl PublisherMetrics {
    pub fn register(telemetry: &Telemetry) -> PublisherMetrics {
        PublisherMetrics {
            timed_out_batches: telemetry
                .register_counter("overdue_batches", "Batches whose acknowledgement timed out"),
            rejected_readings: telemetry
                .register_counter("rejected_readings", "Readings that the writers rejected"),
            backlog_readings: telemetry.register_gauge("backlog_readings", "Readings in the outbox"),
            dropped_readings: telemetry.register_gauge(
                "outbox_dropped_readings",
                "Readings dropped because the outbox was full or their batch was corrupt",
            ),
            backlog_batches: telemetry.register_gauge("backlog_batches", "Batches in the outbox"),
            backlog_age_seconds: telemetry
                .register_gauge("backlog_age_seconds", "Age of the oldest batch in the outbox"),
            ack_latency: telemetry.register_duration_histogram(
                "ack_delay",
                "Time from publishing a batch to its acknowledgement",
            ),
        }
    }
}
