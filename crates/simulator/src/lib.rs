//! A simulated brickd that implements Tinkerforge's TCP protocol, and scenarios that drive its bricklets.
//!
//! It shares no protocol code with the edge or the `tinkerforge` crate, so that one bug cannot affect both sides
//! of a test.

mod brickd;
mod bricklet;
mod firmware;
pub mod hotel;
mod office;
mod packet;
mod player;
mod recording;
mod scenario;
mod stack;

pub use brickd::SimulatedBrickd;
pub use firmware::BrickletModel;
pub use office::{BrickletSet, Office};
pub use player::{PlaybackOptions, create_manual_brickd, run_simulation};
pub use recording::Recording;
pub use scenario::{Frame, Scenario, Sensor};
pub use stack::Stack;
