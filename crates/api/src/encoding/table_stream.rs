//! Sends a table while its query is still reading later series.

use axum::response::Response;
use tidemill_query::{Backpressure, DamagedRange, QueryEngine, QueryError, RowSet, RowSink, RowSource};
use tokio::sync::mpsc;

use super::{
    damage::describe_damage,
    format::Format,
    streaming::{ChunkWriter, stream_body},
    table::{JsonLayout, RowKey, Table, TableEncoder},
};
use crate::{context::RequestContext, error::ApiError};

enum Message<Row> {
    /// The rows so far belong to an attempt that a concurrent mutation invalidated.
    BeginAttempt,
    Rows(RowSet<Row>),
}

/// Queues rows for the encoder. The query observes the backpressure, which bounds the queue.
pub(crate) struct TableSink<Row> {
    sender: mpsc::UnboundedSender<Message<Row>>,
    backpressure: Backpressure,
    /// A columnar layout needs all rows of a series before it can finish the first column.
    is_columnar: bool,
}

impl<Row> TableSink<Row> {
    pub fn begin_attempt(&self) -> TableSink<Row> {
        // Sending fails only after the encoder has failed, which also ends the query.
        let _ = self.sender.send(Message::BeginAttempt);
        TableSink { sender: self.sender.clone(), backpressure: self.backpressure.clone(), ..*self }
    }
}

impl<Row> RowSink<Row> for TableSink<Row> {
    fn add_rows(&mut self, source: RowSource<'_>, rows: Vec<Row>) {
        self.backpressure.add_queued_rows(rows.len());
        let _ = self.sender.send(Message::Rows(RowSet::new(source, rows)));
    }

    fn get_backpressure(&self) -> Option<Backpressure> {
        Some(self.backpressure.clone())
    }

    fn accepts_pages(&self) -> bool {
        !self.is_columnar
    }
}

impl<Row: Send + Sync> Table<Row> {
    /// Streams the rows that `query` adds to the sinks from [`TableSink::begin_attempt`].
    pub async fn stream_query<F>(
        &'static self,
        context: &RequestContext,
        format: Format,
        row_key: RowKey,
        query: impl FnOnce(QueryEngine, TableSink<Row>) -> F,
    ) -> Result<Response, ApiError>
    where
        F: Future<Output = Result<TableSink<Row>, QueryError>> + Send + 'static,
    {
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let backpressure = Backpressure::default();
        let is_columnar = self.layout == JsonLayout::Columns && format == Format::Json;
        let query = query(
            context.engine.clone(),
            TableSink { sender, backpressure: backpressure.clone(), is_columnar },
        );
        let run_query = async { query.await.map(drop).map_err(ApiError::from) };
        let encode = move |mut writer: ChunkWriter| async move {
            let mut encoder = TableEncoder::new(self, format, row_key);
            while let Some(message) = receiver.recv().await {
                match message {
                    Message::BeginAttempt => {
                        writer.restart()?;
                        encoder.write_header(&mut writer.buffer);
                    }
                    Message::Rows(row_set) => {
                        encoder.stream_row_set(&row_set, &mut writer).await?;
                        backpressure.remove_queued_rows(row_set.rows.len());
                    }
                }
            }
            encoder.write_footer(&mut writer.buffer);
            Ok::<_, ApiError>(writer)
        };
        let run_both =
            |writer| async { tokio::try_join!(biased; run_query, encode(writer)).map(|((), writer)| writer) };
        Ok(format.build_response(stream_body(context, run_both).await?))
    }

    /// Streams `rows` without key columns.
    pub async fn stream_rows(
        &'static self,
        context: &RequestContext,
        format: Format,
        rows: Vec<Row>,
    ) -> Result<Response, ApiError> {
        self.stream_rows_with_damage(context, format, rows, |_| None).await
    }

    /// As [`Table::stream_rows`], for rows that may each name the damage that affects them. The damage must have
    /// been logged, so that the response header names it.
    pub async fn stream_rows_with_damage(
        &'static self,
        context: &RequestContext,
        format: Format,
        rows: Vec<Row>,
        get_damage: fn(&Row) -> Option<&DamagedRange>,
    ) -> Result<Response, ApiError> {
        let encode = move |mut writer: ChunkWriter| async move {
            let mut encoder = TableEncoder::new(self, format, RowKey::None);
            encoder.write_header(&mut writer.buffer);
            for chunk in
                rows.chunk_by(|left, right| get_damage(left) == get_damage(right)).collect::<Vec<_>>()
            {
                encoder.error = describe_damage(get_damage(&chunk[0]).cloned().as_slice());
                encoder.stream_rows(&[], chunk, &mut writer).await?;
            }
            encoder.write_footer(&mut writer.buffer);
            Ok(writer)
        };
        Ok(format.build_response(stream_body(context, encode).await?))
    }
}
