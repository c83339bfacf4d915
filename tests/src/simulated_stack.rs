//! An in-process simulated brickd. The test sets its values, and disconnects or power-cycles its bricklets.

use std::sync::MutexGuard;

use tidemill_simulator::{BrickletModel, Sensor, SimulatedBrickd, Stack};
use tokio::{net::TcpListener, task::JoinHandle};

use crate::{RUNTIME, allocate_port, format_loopback_address};

pub struct SimulatedStack {
    pub address: String,
    brickd: SimulatedBrickd,
    server: JoinHandle<std::io::Result<()>>,
}

impl SimulatedStack {
    /// Each bricklet is a UID and a model. With `secret`, brickd requires authentication.
    pub fn start(bricklets: &[(&str, BrickletModel)], secret: Option<&str>) -> SimulatedStack {
        let build_sensor = |(uid, model): &(&str, BrickletModel)| Sensor {
            uid: (*uid).to_owned(),
            model: *model,
            label: String::new(),
        };
        let address = format_loopback_address(allocate_port());
        let listener = RUNTIME.block_on(TcpListener::bind(&address)).unwrap();
        let (brickd, server) = tidemill_simulator::create_manual_brickd(
            bricklets.iter().map(build_sensor).collect(),
            secret,
            listener,
        );
        SimulatedStack { address, brickd, server: RUNTIME.spawn(server) }
    }

    /// Locks the stack. The simulator is blocked until the guard is dropped.
    pub fn stack(&self) -> MutexGuard<'_, Stack> {
        self.brickd.lock_stack()
    }
}

impl Drop for SimulatedStack {
    fn drop(&mut self) {
        self.server.abort();
    }
}
