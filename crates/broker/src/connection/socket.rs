//! A connection's socket I/O and timeouts, from the CONNECT packet until the socket closes.

use std::{io, time::Duration};

use bytes::BytesMut;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    time::{Instant, sleep_until, timeout},
};

use crate::{
    adapter::{
        MAX_PACKET_BYTES,
        packet::{ConnAck, ConnectReturnCode, DisconnectReasonCode, Packet},
    },
    connection::{
        context::{CloseReason, ConnectionContext},
        handshake::{Handshake, HandshakeError},
        packets::Connection,
        receipts::ReceiptTracker,
    },
    dispatcher::{Command, ConnectResponse, DisconnectRequest},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

/// The read timeout for a keep-alive of zero: 20 years, since adding `Duration::MAX` to an `Instant`
/// overflows.
const UNLIMITED_READ_TIMEOUT: Duration = Duration::from_secs(86_400 * 365 * 20);

/// The read size adapts between these bounds, so that thousands of idle connections need little memory.
const MIN_READ_BYTES: usize = 1 << 10;
const MAX_READ_BYTES: usize = 64 << 10;

/// An input or output buffer that has grown to this capacity is freed once it is empty.
const MAX_IDLE_BUFFER_BYTES: usize = MAX_READ_BYTES * 4;

/// Reading pauses while the output buffer has this size, which bounds the memory for a client that sends
/// packets but does not read the responses.
const MAX_OUTPUT_BYTES: usize = MAX_PACKET_BYTES + (1 << 20);

/// Serves one client until its connection closes. With `is_loopback`, the client needs no credentials.
pub(crate) async fn serve_client(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    is_loopback: bool,
    context: &ConnectionContext,
) {
    let mut input = BytesMut::with_capacity(MIN_READ_BYTES);
    let mut handshake = match timeout(CONNECT_TIMEOUT, read_connect(&mut stream, &mut input)).await {
        Ok(Ok(Some(handshake))) => handshake,
        Ok(Ok(None)) => return,
        Ok(Err(error)) => return reject_connection(&mut stream, error, context).await,
        Err(_) => {
            context.metrics.connect_timeouts.inc();
            return;
        }
    };
    let (login, permissions) = match handshake.authenticate_client(is_loopback, &context.users).await {
        Ok(identity) => identity,
        Err(error) => return reject_connection(&mut stream, error, context).await,
    };
    let Handshake { request, keep_alive, connack_properties, .. } = handshake;
    let handle = request.connection.clone();
    let receipts = ReceiptTracker::new(&request.client_id, keep_alive);
    let Ok(ConnectResponse { client_key, session, session_present }) =
        context.send_request(|reply| Command::Connect { request: Box::new(request), reply }).await
    else {
        return;
    };
    let mut connection = Connection {
        context,
        client_key,
        session,
        version: handle.version,
        handle,
        input,
        output: BytesMut::new(),
        pending_messages: Vec::new(),
        pending_hook_messages: Vec::new(),
        pending_qos_2_ids: Vec::new(),
        receipts,
        has_uncommitted_acks: false,
        permissions,
        user_name_to_log: login.as_ref().map(|login| login.name.clone()),
    };
    let connack = ConnAck { session_present, code: ConnectReturnCode::Success };
    connection.queue_packet(Packet::ConnAck(connack, Some(connack_properties)));

    let revocation = async {
        match &login {
            Some(login) => context.users.wait_for_revocation(login).await,
            None => std::future::pending().await,
        }
    };
    let (mut reader, mut writer) = tokio::io::split(stream);
    let close_reason = tokio::select! {
        close_reason = run_io_loop(&mut connection, &mut reader, &mut writer, keep_alive) => close_reason,
        () = revocation => CloseReason::LoginRevoked,
    };
    close_connection(connection, close_reason, &mut writer).await;
}

/// Returns `None` if the socket closes before a complete packet has arrived.
async fn read_connect(
    stream: &mut (impl AsyncRead + Unpin),
    input: &mut BytesMut,
) -> Result<Option<Handshake>, HandshakeError> {
    while let Ok(1..) = stream.read_buf(input).await {
        if let Some(handshake) = Handshake::decode(input)? {
            return Ok(Some(handshake));
        }
    }
    Ok(None)
}

async fn reject_connection(
    stream: &mut (impl AsyncWrite + Unpin),
    error: HandshakeError,
    context: &ConnectionContext,
) {
    match error {
        HandshakeError::Decode(error) => {
            context.metrics.record_decode_error(error);
        }
        HandshakeError::Refused(version, code) => {
            context.metrics.refused_connections.inc();
            let mut output = BytesMut::new();
            version
                .encode_packet(Packet::ConnAck(ConnAck { session_present: false, code }, None), &mut output);
            flush_and_close(stream, &output).await;
        }
    }
}

/// Reads and writes concurrently, because a client may finish all its writes before it reads, or the reverse.
async fn run_io_loop(
    connection: &mut Connection<'_>,
    reader: &mut (impl AsyncRead + Unpin),
    writer: &mut (impl AsyncWrite + Unpin),
    keep_alive: Duration,
) -> CloseReason {
    let context = connection.context;
    let read_timeout = if keep_alive.is_zero() { UNLIMITED_READ_TIMEOUT } else { keep_alive * 3 / 2 };
    let mut last_read_at = Instant::now();
    let mut last_write_at = Instant::now();
    let mut is_writable = true;
    let mut needs_flush = false;
    let mut read_size = MIN_READ_BYTES;
    loop {
        let was_output_idle = connection.output.is_empty() && !needs_flush;
        let processing_started_at = Instant::now();
        if let Err(close_reason) = connection.process_input().await {
            return close_reason;
        }
        // Both timeouts exclude the broker's processing time. The write timeout also excludes time without
        // output.
        let processing_time = processing_started_at.elapsed();
        last_read_at += processing_time;
        last_write_at = if was_output_idle { processing_started_at } else { last_write_at } + processing_time;
        if is_writable {
            let dropped_count = connection.session.lock().encode_deliveries(
                &connection.handle,
                &context.clock,
                &mut connection.output,
            );
            if dropped_count > 0 {
                context.metrics.undeliverable_messages.inc_by(dropped_count);
            }
        } else {
            // After a write error, keep reading the packets that the client sent before it closed its socket.
            connection.output.clear();
        }
        let should_read = connection.output.len() < MAX_OUTPUT_BYTES;
        let should_write = !connection.output.is_empty() || needs_flush;
        if connection.input.is_empty() && connection.input.try_reclaim(MAX_IDLE_BUFFER_BYTES) {
            connection.input = BytesMut::new();
        }
        connection.input.reserve(read_size);
        let read_deadline = last_read_at + read_timeout;
        let deadline =
            if should_write { read_deadline.min(last_write_at + WRITE_TIMEOUT) } else { read_deadline };
        tokio::select! {
            () = connection.handle.detached.cancelled() => {
                return CloseReason::ServerDisconnect(DisconnectReasonCode::SessionTakenOver);
            }
            result = write_or_flush(writer, &mut connection.output), if should_write => {
                is_writable = result.is_ok();
                needs_flush = result.unwrap_or(false);
                last_write_at = Instant::now();
            }
            result = reader.read_buf(&mut connection.input), if should_read => match result {
                Ok(byte_count @ 1..) => {
                    last_read_at = Instant::now();
                    read_size = (byte_count * 2).clamp(MIN_READ_BYTES, MAX_READ_BYTES);
                }
                _ => return CloseReason::ConnectionLost,
            },
            () = connection.handle.delivery_available.notified() => {}
            () = sleep_until(deadline) => {
                context.metrics.timed_out_connections.inc();
                return CloseReason::ServerDisconnect(DisconnectReasonCode::KeepAliveTimeout);
            }
            () = context.commands.closed() => {
                return CloseReason::ServerDisconnect(DisconnectReasonCode::ServerShuttingDown);
            }
        }
    }
}

/// Writes a part of `output`, or flushes `writer` if `output` is empty. Returns whether a flush is still
/// needed.
async fn write_or_flush(writer: &mut (impl AsyncWrite + Unpin), output: &mut BytesMut) -> io::Result<bool> {
    if output.is_empty() {
        return writer.flush().await.map(|()| false);
    }
    writer.write_buf(output).await?;
    if output.is_empty() && output.capacity() > MAX_IDLE_BUFFER_BYTES {
        *output = BytesMut::new();
    }
    Ok(true)
}

/// Forwards the client's remaining messages, detaches the session, and sends the final packets.
async fn close_connection(
    mut connection: Connection<'_>,
    close_reason: CloseReason,
    writer: &mut (impl AsyncWrite + Unpin),
) {
    // If a commit failed or was interrupted, the buffered acknowledgements must not reach the client.
    let had_uncommitted_acks = connection.has_uncommitted_acks;
    if connection.forward_messages().await.is_err() || had_uncommitted_acks {
        connection.output.clear();
    }
    connection.handle.finished.cancel();
    let Connection { context, client_key, handle, version, mut output, .. } = connection;
    let (publish_will, session_expiry) = match close_reason {
        CloseReason::ClientDisconnect { publish_will, session_expiry } => (publish_will, session_expiry),
        CloseReason::ConnectionLost => (true, None),
        CloseReason::LoginRevoked => {
            version.encode_disconnect(DisconnectReasonCode::NotAuthorized, &mut output);
            (false, Some(Duration::ZERO))
        }
        CloseReason::ServerDisconnect(reason_code) => {
            version.encode_disconnect(reason_code, &mut output);
            (true, None)
        }
    };
    let request = DisconnectRequest { connection: handle, publish_will, session_expiry };
    let _ = context.send_command(Command::Disconnect { client_key, request }).await;
    flush_and_close(writer, &output).await;
}

/// Ignores errors and aborts after [`SHUTDOWN_TIMEOUT`], since the peer may already have disconnected.
async fn flush_and_close(stream: &mut (impl AsyncWrite + Unpin), final_packets: &[u8]) {
    let write_and_shut_down = async {
        let _ = stream.write_all(final_packets).await;
        let _ = stream.shutdown().await;
    };
    let _ = timeout(SHUTDOWN_TIMEOUT, write_and_shut_down).await;
}

#[cfg(test)]
mod tests {
    use std::{path::Path, sync::Arc};

    use tidemill_core::Timestamp;
    use tidemill_runtime::Clock;
    use tidemill_service::{Telemetry, users::UserRegistry};
    use tokio::{
        io::{DuplexStream, duplex},
        sync::{Semaphore, mpsc},
        time::sleep,
    };

    use super::*;
    use crate::{connection::context::ConnectionMetrics, expiry_clock::ExpiryClock, live::LiveFilters};

    /// Creates a context whose dispatcher is a stub that accepts every client. The real dispatcher waits for
    /// the router's thread, and paused time would advance during that wait.
    fn create_context(users_directory: &Path) -> Arc<ConnectionContext> {
        let (command_sender, mut command_receiver) = mpsc::channel(1);
        tokio::spawn(async move {
            while let Some(command) = command_receiver.recv().await {
                if let Command::Connect { reply, .. } = command {
                    let _ = reply.send(ConnectResponse {
                        client_key: 1,
                        session: Arc::default(),
                        session_present: false,
                    });
                }
            }
        });
        let telemetry = Telemetry::new(Clock::simulated(Timestamp::UNIX_EPOCH)).for_service("broker");
        Arc::new(ConnectionContext {
            commands: command_sender,
            live_filters: LiveFilters::default(),
            hook: Arc::new(()),
            users: UserRegistry::watch_directory(users_directory).unwrap(),
            clock: ExpiryClock::resume(telemetry.clock(), None),
            connection_permits: Semaphore::new(0),
            metrics: ConnectionMetrics::register(&telemetry),
        })
    }

    async fn connect_client(context: &Arc<ConnectionContext>, keep_alive_seconds: u8) -> DuplexStream {
        let (mut client, server_stream) = duplex(1024);
        let context = context.clone();
        tokio::spawn(async move { serve_client(server_stream, true, &context).await });
        let connect_packet =
            [b"\x10\x0d\0\x04MQTT\x04\x02\0", &[keep_alive_seconds][..], b"\0\x01a"].concat();
        client.write_all(&connect_packet).await.unwrap();
        assert_eq!(client.read_u32().await.unwrap(), 0x2002_0000, "expected a successful CONNACK");
        client
    }

    #[tokio::test(start_paused = true)]
    async fn idle_time_counts_towards_the_keep_alive_timeout_but_not_the_write_timeout() {
        let users_directory = tempfile::tempdir().unwrap();
        let context = create_context(users_directory.path());
        // `select!` chooses randomly between a ready write and an expired deadline, so one client could pass
        // by chance.
        let mut idle_clients = Vec::new();
        for _ in 0..20 {
            idle_clients.push(connect_client(&context, 60).await);
        }
        let mut expired_client = connect_client(&context, 1).await;
        sleep(WRITE_TIMEOUT + Duration::from_secs(1)).await;

        for client in &mut idle_clients {
            for _ in 0..2 {
                client.write_all(b"\xC0\0").await.unwrap();
                assert_eq!(client.read_u16().await.unwrap(), 0xD000, "expected PINGRESP");
            }
        }
        assert_eq!(context.metrics.timed_out_connections.get(), 1);
        assert_eq!(expired_client.read_to_end(&mut Vec::new()).await.unwrap(), 0);
    }
}
