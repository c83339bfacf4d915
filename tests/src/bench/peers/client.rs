//! Sends write requests to a peer concurrently.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use crate::{bench::system::Request, format_loopback_address};

pub const SAMPLES_PER_REQUEST: usize = 10_000;

/// Distributes `requests` over one thread per core. Each thread calls `connect` once.
pub fn send_in_parallel<Connection>(
    requests: &[Request],
    connect: impl Fn() -> Connection + Sync,
    send_request: impl Fn(&Connection, &Request) + Sync,
) {
    let next_index = AtomicUsize::new(0);
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                let connection = connect();
                while let Some(request) = requests.get(next_index.fetch_add(1, Ordering::Relaxed)) {
                    send_request(&connection, request);
                }
            });
        }
    });
}

pub fn post_requests(http_port: u16, requests: &[Request]) {
    send_in_parallel(requests, ureq::agent, |agent, request| {
        let url = format!("http://{}{}", format_loopback_address(http_port), request.destination);
        agent.post(url).send(&request.body[..]).unwrap();
    });
}
