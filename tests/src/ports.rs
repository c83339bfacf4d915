//! Loopback ports for test servers.

use std::{
    env,
    net::TcpListener,
    sync::{
        LazyLock,
        atomic::{AtomicU16, Ordering},
    },
};

/// Ports below the kernel's ephemeral range stay free while their server restarts.
const FIRST_PORT: u16 = 10_000;
const RANGE_COUNT: u32 = 20;
const PORTS_PER_RANGE: u16 = 1000;

/// Returns an unused port from this process's own range. nextest gives concurrent tests distinct slots, so
/// their ranges do not overlap.
pub fn allocate_port() -> u16 {
    // Two processes outside nextest can get the same range, so each starts at a random offset.
    static NEXT_OFFSET: LazyLock<AtomicU16> = LazyLock::new(|| rand::random_range(0..PORTS_PER_RANGE).into());
    let slot = env::var("NEXTEST_TEST_GLOBAL_SLOT").map_or(std::process::id(), |slot| slot.parse().unwrap());
    let range_start = FIRST_PORT + (slot % RANGE_COUNT) as u16 * PORTS_PER_RANGE;
    (0..PORTS_PER_RANGE)
        .map(|_| range_start + NEXT_OFFSET.fetch_add(1, Ordering::Relaxed) % PORTS_PER_RANGE)
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap_or_else(|| panic!("all {PORTS_PER_RANGE} ports from {range_start} are in use"))
}

pub fn format_loopback_address(port: u16) -> String {
    format!("127.0.0.1:{port}")
}
