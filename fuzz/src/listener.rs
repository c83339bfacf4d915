//! Sends arbitrary bytes to a running broker as one client connection. This covers the handshake, the
//! dispatcher and the router.

#![no_main]

use std::sync::{Arc, LazyLock};

use libfuzzer_sys::fuzz_target;
use tempfile::TempDir;
use tidemill_broker::{Acceptor, Broker};
use tidemill_runtime::Clock;
use tidemill_service::{CancellationToken, SecurityContext, Telemetry};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, duplex},
    runtime::{Builder, Runtime},
};

/// No packet, and valid CONNECT packets for a clean 3.1.1, a persistent 3.1.1 and an MQTT 5 session.
const CONNECT_PACKETS: [&[u8]; 4] = [
    b"",
    b"\x10\x0d\0\x04MQTT\x04\x02\0\0\0\x01a",
    b"\x10\x0d\0\x04MQTT\x04\x00\0\0\0\x01b",
    b"\x10\x0e\0\x04MQTT\x05\x02\0\0\0\0\x01c",
];

struct RunningBroker {
    runtime: Runtime,
    acceptor: Acceptor,
    _data_directory: TempDir,
}

static BROKER: LazyLock<RunningBroker> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let data_directory = TempDir::new().unwrap();
    let acceptor = runtime.block_on(async {
        let security = SecurityContext::load(data_directory.path().to_owned(), false).unwrap();
        let listener = security.bind_plaintext(([127, 0, 0, 1], 0).into(), "").unwrap();
        let telemetry = Telemetry::new(Clock::system()).for_service("broker");
        let broker = Broker::open(data_directory.path(), security.users, Arc::new(()), &telemetry).unwrap();
        let acceptor = broker.acceptor();
        tokio::spawn(async { broker.serve(vec![listener], CancellationToken::new()).await.unwrap() });
        acceptor
    });
    RunningBroker { runtime, acceptor, _data_directory: data_directory }
});

// The first byte selects a CONNECT packet to send before the other bytes, so that most inputs get past the
// handshake.
fuzz_target!(|input: &[u8]| {
    let Some((selector, packets)) = input.split_first() else { return };
    let connect_packet = CONNECT_PACKETS[usize::from(*selector) % CONNECT_PACKETS.len()];
    BROKER.runtime.block_on(async {
        let (mut client_stream, server_stream) = duplex(1 << 20);
        let connection_task = tokio::spawn(BROKER.acceptor.clone().serve_connection(server_stream, true));
        client_stream.write_all(&[connect_packet, packets].concat()).await.unwrap();
        // Lets the dispatcher deliver the messages that the client published to its own subscriptions.
        for _ in 0..4 {
            tokio::task::yield_now().await;
        }
        client_stream.shutdown().await.unwrap();
        let _ = client_stream.read_to_end(&mut Vec::new()).await;
        connection_task.await.unwrap();
    });
});
