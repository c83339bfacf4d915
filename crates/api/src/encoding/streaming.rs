//! Response bodies that are sent while they are encoded, in constant memory.

use std::{mem::take, time::Duration};

use axum::body::{Body, Bytes};
use futures_util::{StreamExt, stream};
use serde::Serialize;
use tidemill_query::Reservation;
use tidemill_runtime::run_demotable;
use tokio::{
    sync::mpsc,
    task::{JoinSet, yield_now},
    time::timeout,
};
use tracing::warn;

use crate::{context::RequestContext, error::ApiError, limits::RequestLimits};

/// A response smaller than this is encoded completely before its status is sent.
pub(crate) const CHUNK_BYTES: usize = 1 << 20;

/// The memory of an encoder: its chunk, and the columns that it defers.
const STREAM_BUFFER_BYTES: usize = 16 << 20;

/// A response is aborted if its client takes longer than this to accept one chunk.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct ChunkWriter {
    pub buffer: Vec<u8>,
    sender: mpsc::Sender<Vec<u8>>,
    reservation: Reservation,
    pub has_sent_chunk: bool,
}

impl ChunkWriter {
    /// Sends the buffer if it has reached [`CHUNK_BYTES`]. Waits while the client applies backpressure.
    pub async fn flush_if_full(&mut self) -> Result<(), ApiError> {
        if self.buffer.len() < CHUNK_BYTES {
            return Ok(());
        }
        if !self.has_sent_chunk {
            self.reservation.reserve_stream_buffers(STREAM_BUFFER_BYTES).await?;
            self.has_sent_chunk = true;
        }
        if self.sender.send_timeout(take(&mut self.buffer), STALL_TIMEOUT).await.is_err() {
            let seconds = STALL_TIMEOUT.as_secs();
            return Err(ApiError::bad_request(format!("the client accepted no chunk within {seconds} s")));
        }
        yield_now().await;
        Ok(())
    }

    /// Discards what has been written, for another attempt of the query. Fails if a part has been sent.
    pub fn restart(&mut self) -> Result<(), ApiError> {
        if self.has_sent_chunk {
            return Err(ApiError::internal("a series was mutated while the response was being sent"));
        }
        self.buffer.clear();
        Ok(())
    }
}

/// The receiving end of a [`ChunkWriter`]. Dropping it aborts the encoder.
struct ChunkReader {
    receiver: mpsc::Receiver<Vec<u8>>,
    /// Holds one task, whose result is the last chunk.
    encoder: JoinSet<Result<Vec<u8>, ApiError>>,
    limits: RequestLimits,
}

impl ChunkReader {
    /// The response is complete only if the encoder returns successfully, so a panic cannot look like its end.
    async fn read_chunk(&mut self) -> Result<Option<Bytes>, ApiError> {
        let chunk = match self.receiver.recv().await {
            Some(chunk) => chunk,
            None => match self.encoder.join_next().await {
                Some(result) => result.map_err(|_| ApiError::internal("the response encoder panicked"))??,
                None => return Ok(None),
            },
        };
        Ok(Some(self.limits.track_buffer(chunk.into())))
    }
}

/// Runs `encode` in a new task, and streams what it writes. `encode` returns the writer with the last chunk.
///
/// An error before the first chunk is returned to the caller. A later error aborts the connection, so that
/// a client never mistakes a partial response for a complete one.
pub(crate) async fn stream_body<F>(
    context: &RequestContext,
    encode: impl FnOnce(ChunkWriter) -> F,
) -> Result<Body, ApiError>
where
    F: Future<Output = Result<ChunkWriter, ApiError>> + Send + 'static,
{
    let (sender, receiver) = mpsc::channel(1);
    let reservation = context.engine.reservation().clone();
    let encoding = encode(ChunkWriter { buffer: Vec::new(), sender, reservation, has_sent_chunk: false });
    let mut encoder = JoinSet::new();
    encoder.spawn(run_demotable(context.started_at, async { encoding.await.map(|writer| writer.buffer) }));
    let mut reader = ChunkReader { receiver, encoder, limits: context.app.limits.clone() };

    let first_chunk = reader.read_chunk().await?.unwrap_or_default();
    if reader.encoder.is_empty() {
        return Ok(first_chunk.into());
    }
    let later_chunks = stream::try_unfold(reader, |mut reader| async move {
        let result = timeout(reader.limits.timeout, reader.read_chunk()).await;
        match result.unwrap_or_else(|_| Err(reader.limits.build_timeout_error())) {
            Ok(chunk) => Ok(chunk.map(|chunk| (chunk, reader))),
            Err(error) => {
                warn!("api: aborted a response: {error}");
                Err(error)
            }
        }
    });
    Ok(Body::from_stream(stream::iter([Ok(first_chunk)]).chain(later_chunks)))
}

pub(crate) fn write_json(buffer: &mut Vec<u8>, prefix: &str, value: impl Serialize) {
    buffer.extend_from_slice(prefix.as_bytes());
    serde_json::to_writer(buffer, &value).expect("writing JSON to a Vec cannot fail");
}
