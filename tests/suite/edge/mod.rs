//! Tests of the edge against the simulator, and of the simulator against Tinkerforge's bindings.

mod bricklets;
mod clocks;
mod fixture;
mod outbox;
mod recovery;
mod simulator;
