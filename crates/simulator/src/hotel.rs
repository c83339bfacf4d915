//! A seeded simulation of a hotel with an MQTT thermometer in every room.

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tidemill_core::{DurationMs, SECOND, Timestamp};

pub const READING_INTERVAL: DurationMs = 5 * SECOND;
const ROOMS_PER_FLOOR: u32 = 50;

/// One room in this many is an outlier, alternately too warm (heating stuck on) and too cold (window open).
const ROOMS_PER_OUTLIER: u32 = 40;

#[derive(Debug, Clone, Copy)]
pub struct Room {
    /// The floor, followed by two digits.
    pub number: u32,
    pub floor: u32,
    /// The mean to which the temperature reverts, in tenths of a degree Fahrenheit.
    baseline_tenths: i32,
    temperature_tenths: i32,
}

impl Room {
    /// The current temperature in °F.
    pub fn temperature(&self) -> f64 {
        f64::from(self.temperature_tenths) / 10.0
    }
}

pub struct Hotel {
    rng: StdRng,
    pub rooms: Vec<Room>,
}

impl Hotel {
    pub fn new(room_count: u32, seed: u64) -> Hotel {
        let mut rng = StdRng::seed_from_u64(seed);
        let create_room = |room_index: u32| {
            let floor = room_index / ROOMS_PER_FLOOR + 1;
            let number = floor * 100 + room_index % ROOMS_PER_FLOOR + 1;
            let baseline_tenths = match (room_index + 1) % (2 * ROOMS_PER_OUTLIER) {
                0 => 675,
                ROOMS_PER_OUTLIER => 805,
                _ => rng.random_range(705..760),
            };
            Room { number, floor, baseline_tenths, temperature_tenths: baseline_tenths }
        };
        Hotel { rooms: (0..room_count).map(create_room).collect(), rng }
    }

    /// Returns the MQTT topic and the JSON payload of each room's reading at `time`.
    pub fn build_messages(&self, time: Timestamp) -> impl Iterator<Item = (String, String)> {
        let time = time.to_jiff().unwrap_or_default();
        let event_time = time.strftime("%m/%d/%Y %I:%M:%S %p").to_string();
        let received_time = time.strftime("%m/%d/%Y %I:%M:%S%.3f %p").to_string();
        self.rooms.iter().map(move |room @ Room { number, floor, .. }| {
            let temperature = room.temperature();
            let topic = format!("hotel/floor/{floor}/room/{number}");
            let fields = format!(
                r#""deviceId":{number},"eventTimestamp":"{event_time}","temperature":{temperature:.1}"#
            );
            let payload =
                format!(r#"{{{fields},"unit":"Fahrenheit","receivedTimestamp":"{received_time}"}}"#);
            (topic, payload)
        })
    }

    /// Performs one step of a mean-reverting random walk: with probability 0.4, a temperature changes by a tenth.
    pub fn advance(&mut self) {
        for room in &mut self.rooms {
            if self.rng.random_ratio(2, 5) {
                let deviation = room.temperature_tenths - room.baseline_tenths;
                room.temperature_tenths += if self.rng.random_range(-100..100) >= deviation { 1 } else { -1 };
            }
        }
    }
}
