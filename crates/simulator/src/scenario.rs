//! The input of a simulation: a list of sensors, and their values over time.

use tidemill_core::Timestamp;

use crate::firmware::BrickletModel;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sensor {
    /// The bricklet's UID, in Base58.
    pub uid: String,
    pub model: BrickletModel,
    /// The sensor's location, or the header of the CSV column that it replays.
    pub label: String,
}

/// The values of all sensors at one time.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Frame {
    /// Playback uses only the differences between the times of frames.
    pub time: Timestamp,
    /// One raw value for each of [`Scenario::sensors`]. `None` keeps the previous value.
    pub values: Vec<Option<i32>>,
}

/// A sequence of frames in ascending time order.
pub trait Scenario: Iterator<Item = Frame> + Send + 'static {
    fn sensors(&self) -> Vec<Sensor>;
}
