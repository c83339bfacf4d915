//! The TCP server of the simulated brickd, including its authentication handshake.

use std::{
    io,
    sync::{Arc, Mutex, MutexGuard},
};

use ring::hmac;
use tidemill_runtime::lock_mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::mpsc,
    task::JoinSet,
};

use crate::{
    packet::{HEADER_BYTES, Request},
    stack::Stack,
};

/// A client whose send queue reaches this length is disconnected.
const MAX_QUEUED_PACKETS: usize = 1 << 20;
const WRITE_BATCH_SIZE: usize = 1024;

/// The UID of brickd itself, to which authentication requests are addressed.
const DAEMON_UID: u32 = 1;
const FUNCTION_GET_AUTHENTICATION_NONCE: u8 = 1;
const FUNCTION_AUTHENTICATE: u8 = 2;

#[derive(Clone)]
pub struct SimulatedBrickd {
    stack: Arc<Mutex<Stack>>,
    /// `None` disables authentication.
    secret_key: Option<hmac::Key>,
}

impl SimulatedBrickd {
    pub(crate) fn new(stack: Stack, secret: Option<&str>) -> SimulatedBrickd {
        let secret_key =
            secret.map(|secret| hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, secret.as_bytes()));
        SimulatedBrickd { stack: Arc::new(Mutex::new(stack)), secret_key }
    }

    pub fn lock_stack(&self) -> MutexGuard<'_, Stack> {
        lock_mutex(&self.stack)
    }

    /// Returns only if `accept` fails. Dropping the future closes all connections.
    pub(crate) async fn accept_clients(&self, listener: TcpListener) -> io::Result<()> {
        let mut client_tasks = JoinSet::new();
        loop {
            let (stream, _) = listener.accept().await?;
            client_tasks.spawn(self.clone().serve_client(stream));
            while client_tasks.try_join_next().is_some() {}
        }
    }

    async fn serve_client(self, mut stream: TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        if let Some(secret_key) = &self.secret_key {
            authenticate_client(&mut stream, secret_key).await?;
        }
        let (reader, writer) = stream.into_split();
        let (packet_sender, packet_receiver) = mpsc::channel(MAX_QUEUED_PACKETS);
        // The stack holds the only strong sender, so that removing the client from it closes the connection.
        let response_sender = packet_sender.downgrade();
        self.lock_stack().add_client(packet_sender);
        tokio::select! {
            result = self.handle_requests(reader, response_sender) => result,
            result = write_packets(writer, packet_receiver) => result,
        }
    }

    async fn handle_requests(
        &self,
        reader: OwnedReadHalf,
        response_sender: mpsc::WeakSender<Vec<u8>>,
    ) -> io::Result<()> {
        let mut reader = BufReader::new(reader);
        loop {
            let request = read_request(&mut reader).await?;
            // Authentication is disabled or already complete, so an authentication request closes the connection.
            if request.uid == DAEMON_UID {
                return Err(io::ErrorKind::PermissionDenied.into());
            }
            // The response is queued under the lock, which preserves its order relative to callbacks.
            let mut stack = self.lock_stack();
            if let Some(response) = stack.handle_request(&request)
                && let Some(sender) = response_sender.upgrade()
            {
                sender.try_send(response).map_err(io::Error::other)?;
            }
        }
    }
}

async fn read_request(reader: &mut (impl AsyncReadExt + Unpin)) -> io::Result<Request> {
    let mut header = [0; HEADER_BYTES];
    reader.read_exact(&mut header).await?;
    let mut request = Request::from_header(header).ok_or(io::ErrorKind::InvalidData)?;
    reader.read_exact(&mut request.payload).await?;
    Ok(request)
}

/// Performs the challenge-response handshake, and ignores all other requests. A wrong secret is an error.
async fn authenticate_client(stream: &mut TcpStream, secret_key: &hmac::Key) -> io::Result<()> {
    let server_nonce: [u8; 4] = rand::random();
    loop {
        let request = read_request(stream).await?;
        match (request.uid, request.function_id, request.payload.split_at_checked(server_nonce.len())) {
            (DAEMON_UID, FUNCTION_GET_AUTHENTICATION_NONCE, _) => {
                stream
                    .write_all(&request.encode_response(Ok(server_nonce.to_vec())).unwrap_or_default())
                    .await?;
            }
            (DAEMON_UID, FUNCTION_AUTHENTICATE, Some((client_nonce, digest))) => {
                hmac::verify(secret_key, &[&server_nonce, client_nonce].concat(), digest)
                    .map_err(|_| io::ErrorKind::PermissionDenied)?;
                return stream.write_all(&request.encode_response(Ok(Vec::new())).unwrap_or_default()).await;
            }
            _ => {}
        }
    }
}

async fn write_packets(
    mut writer: OwnedWriteHalf,
    mut packet_receiver: mpsc::Receiver<Vec<u8>>,
) -> io::Result<()> {
    let mut batch = Vec::new();
    while packet_receiver.recv_many(&mut batch, WRITE_BATCH_SIZE).await > 0 {
        writer.write_all(&batch.concat()).await?;
        batch.clear();
    }
    Ok(())
}
