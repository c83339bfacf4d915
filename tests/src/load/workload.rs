//! The readings that the load measurements publish.

use rand::{RngExt, rngs::StdRng};
use tidemill_bus::Readings;
use tidemill_core::{Column, Event, EventState, Point, SeriesKind, Timestamp};

const SERIES_PER_SOURCE: usize = 100;

/// Generates the readings of one source for the second that begins at `start`. Each series gets ten sound
/// samples with timestamp jitter, or one closed event.
pub fn generate_one_second(
    kind: SeriesKind,
    source_index: usize,
    start: Timestamp,
    rng: &mut StdRng,
) -> Readings {
    let mut readings = Readings::default();
    for series_index in 0..SERIES_PER_SOURCE {
        let series = format!("load/s{source_index}-{series_index}/{kind}").parse().unwrap();
        match kind {
            SeriesKind::Stream => {
                let points = (0..10).filter_map(|sample_index| {
                    let time = start + sample_index * 100 + rng.random_range(0..5_i64);
                    Point::sample(time, rng.random_range(28..52).into(), 150_000)
                });
                readings.streams.push(Column::new(series, "", points.collect()));
            }
            SeriesKind::Event => {
                let end = start + rng.random_range(1..900);
                let event = Event { start, end, state: EventState::Closed, hold_timeout: 0, revision: 0 };
                readings.events.push(Column::new(series, "", vec![event]));
            }
        }
    }
    readings
}
