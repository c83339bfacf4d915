//! A TCP listener with optional TLS.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use anyhow::anyhow;
use prometheus_client::metrics::counter::Counter;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket, TcpStream},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tracing::warn;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// At this limit, new connections wait in the kernel's accept queue.
const MAX_CONCURRENT_HANDSHAKES: usize = 4096;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_secs(1);

/// The length of the kernel's accept queue. Thousands of devices may reconnect at the same time.
const LISTEN_BACKLOG: u32 = 4096;

/// Binds `address`. The error names `flag`, the command-line flag that sets the address.
pub fn bind_tcp_listener(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
    let result = socket.and_then(|socket| {
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(LISTEN_BACKLOG)
    });
    result.map_err(|error| anyhow!("cannot listen on {address}: {error}; choose another address with {flag}"))
}

/// Returns the address that a client on this host connects to: loopback if `listen_address` is a wildcard.
pub fn get_local_connect_address(listen_address: SocketAddr) -> SocketAddr {
    match listen_address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => (Ipv4Addr::LOCALHOST, listen_address.port()).into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => (Ipv6Addr::LOCALHOST, listen_address.port()).into(),
        _ => listen_address,
    }
}

/// An accepted connection, with or without TLS.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

#[derive(Clone)]
pub(crate) struct TlsHandshaker {
    pub acceptor: TlsAcceptor,
    pub failed_handshakes: Counter,
}

impl TlsHandshaker {
    /// Returns `None` if the handshake fails or times out.
    async fn perform_handshake(self, tcp_stream: TcpStream) -> Option<Box<dyn Stream>> {
        let Ok(Ok(tls_stream)) = timeout(HANDSHAKE_TIMEOUT, self.acceptor.accept(tcp_stream)).await else {
            self.failed_handshakes.inc();
            return None;
        };
        Some(Box::new(tls_stream))
    }
}

pub struct Listener {
    tcp_listener: TcpListener,
    address: SocketAddr,
    tls: Option<TlsHandshaker>,
    handshakes: JoinSet<Option<Box<dyn Stream>>>,
    /// True if only this host can connect, in which case anonymous clients may be allowed.
    pub is_loopback_only: bool,
}

impl Listener {
    pub(crate) fn new(
        tcp_listener: TcpListener,
        tls: Option<TlsHandshaker>,
        is_loopback_only: bool,
    ) -> io::Result<Listener> {
        let address = tcp_listener.local_addr()?;
        Ok(Listener { tcp_listener, address, tls, handshakes: JoinSet::new(), is_loopback_only })
    }

    pub fn is_tls(&self) -> bool {
        self.tls.is_some()
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn local_connect_address(&self) -> SocketAddr {
        get_local_connect_address(self.address)
    }

    /// Returns the next established connection. TLS handshakes run concurrently, so that a slow client does not
    /// delay the others.
    pub async fn accept(&mut self) -> Box<dyn Stream> {
        loop {
            let result = tokio::select! {
                result = self.tcp_listener.accept(), if self.handshakes.len() < MAX_CONCURRENT_HANDSHAKES => result,
                Some(handshake) = self.handshakes.join_next() => match handshake {
                    Ok(Some(stream)) => return stream,
                    _ => continue,
                },
            };
            match result.and_then(|(stream, _)| stream.set_nodelay(true).map(|()| stream)) {
                Ok(stream) => {
                    let Some(tls) = self.tls.clone() else { return Box::new(stream) };
                    self.handshakes.spawn(tls.perform_handshake(stream));
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    warn!("cannot accept a connection on {}: {error}", self.address);
                    sleep(ACCEPT_RETRY_DELAY).await;
                }
            }
        }
    }
}
