//! A TCP proxy on loopback that injects network faults.

use std::{io, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::watch,
    task::{JoinHandle, JoinSet},
    time::sleep,
};

use crate::{RUNTIME, allocate_port, format_loopback_address};

const BUFFER_BYTES: usize = 64 << 10;
const THROTTLE_CHUNK_BYTES: usize = 1000;
const THROTTLE_DELAY: Duration = Duration::from_millis(50);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProxyMode {
    Forward,
    /// Discards all bytes. A direction of a connection that has lost bytes stays open, and forwards nothing
    /// even after the mode changes.
    Blackhole,
    /// Forwards about 20 KB/s in each direction of each connection.
    Throttle,
}

pub struct Proxy {
    pub port: u16,
    mode_sender: watch::Sender<ProxyMode>,
    reset_sender: watch::Sender<()>,
    accept_task: JoinHandle<()>,
}

impl Proxy {
    pub fn start(upstream_port: u16) -> Proxy {
        let port = allocate_port();
        let listener = RUNTIME.block_on(TcpListener::bind(format_loopback_address(port))).unwrap();
        let (mode_sender, mode) = watch::channel(ProxyMode::Forward);
        let reset_sender = watch::Sender::new(());
        let resets = reset_sender.clone();
        let accept_task = RUNTIME.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(proxy_connection(client, upstream_port, mode.clone(), resets.subscribe()));
                while connections.try_join_next().is_some() {}
            }
        });
        Proxy { port, mode_sender, reset_sender, accept_task }
    }

    pub fn set_mode(&self, mode: ProxyMode) {
        self.mode_sender.send_replace(mode);
    }

    /// Closes every connection with a TCP reset.
    pub fn reset_connections(&self) {
        self.reset_sender.send_replace(());
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.accept_task.abort();
    }
}

async fn proxy_connection(
    mut client: TcpStream,
    upstream_port: u16,
    mode: watch::Receiver<ProxyMode>,
    mut reset_receiver: watch::Receiver<()>,
) -> io::Result<()> {
    let mut upstream = TcpStream::connect(format_loopback_address(upstream_port)).await?;
    client.set_nodelay(true)?;
    upstream.set_nodelay(true)?;
    let (client_reader, client_writer) = client.split();
    let (upstream_reader, upstream_writer) = upstream.split();
    tokio::select! {
        result = forward_bytes(client_reader, upstream_writer, &mode) => result,
        result = forward_bytes(upstream_reader, client_writer, &mode) => result,
        // Closing a socket whose linger time is zero sends RST instead of FIN.
        _ = reset_receiver.changed() => client.set_zero_linger().and(upstream.set_zero_linger()),
    }
}

async fn forward_bytes(
    mut reader: ReadHalf<'_>,
    mut writer: WriteHalf<'_>,
    mode: &watch::Receiver<ProxyMode>,
) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    let mut is_discarding = false;
    loop {
        let is_throttled = *mode.borrow() == ProxyMode::Throttle;
        let read_limit = if is_throttled { THROTTLE_CHUNK_BYTES } else { BUFFER_BYTES };
        let byte_count = reader.read(&mut buffer[..read_limit]).await?;
        if byte_count == 0 {
            return Ok(());
        }
        is_discarding |= *mode.borrow() == ProxyMode::Blackhole;
        if !is_discarding {
            writer.write_all(&buffer[..byte_count]).await?;
        }
        if is_throttled {
            sleep(THROTTLE_DELAY).await;
        }
    }
}
