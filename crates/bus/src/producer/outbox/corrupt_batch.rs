//! Removes one batch that has a wrong checksum, without rebuilding the file.

use std::{fs, path::Path};

use rusqlite::OptionalExtension;
use tidemill_core::Timestamp;
use tidemill_sqlite::generate_quarantine_path;

use super::{
    batch_row::{OutboxTransaction, has_checksum},
    gap_markers::AffectedSeries,
    loss::{LostRange, OutboxLoss},
};

/// The number of preceding, and of following, batches whose series get a gap marker.
const ADJACENT_BATCH_COUNT: i64 = 8;

/// Quarantines the payload of the batch `sequence`, records the loss, and leaves gap markers.
pub(super) fn drop_corrupt_batch(
    transaction: &mut OutboxTransaction,
    sequence: u64,
    outbox_path: &Path,
) -> rusqlite::Result<()> {
    let (accepted_at_ms, payload): (i64, Vec<u8>) = transaction.sql.query_row(
        "SELECT accepted, payload FROM batches WHERE sequence = ?",
        [sequence as i64],
        |row| row.try_into(),
    )?;
    let quarantined_path = generate_quarantine_path(outbox_path);
    // The loss is recorded even if the disk has no space for the payload.
    let _ = fs::write(&quarantined_path, payload);
    let reading_count = Some(transaction.drop_batch(sequence)?);

    let mut affected_series = AffectedSeries::default();
    let query = "SELECT payload, checksum FROM batches WHERE sequence BETWEEN ?1 - ?2 AND ?1 + ?2";
    let adjacent_batches: Vec<(Vec<u8>, i64)> = transaction
        .sql
        .prepare(query)?
        .query_map([sequence as i64, ADJACENT_BATCH_COUNT], |row| row.try_into())?
        .collect::<Result<_, _>>()?;
    for (payload, _) in adjacent_batches.iter().filter(|(payload, checksum)| has_checksum(payload, *checksum))
    {
        affected_series.add_batch(payload);
    }
    let previous_accepted_at_ms: Option<i64> = transaction
        .sql
        .query_row("SELECT accepted FROM batches WHERE sequence = ? - 1", [sequence as i64], |row| row.get(0))
        .optional()?;
    let correct_time =
        |time_ms| Some(transaction.state.metadata.correct_time(sequence, Timestamp::from_millis(time_ms)));
    let range = LostRange {
        first_sequence: sequence,
        last_sequence: sequence,
        accepted_from: correct_time(previous_accepted_at_ms.unwrap_or(i64::MAX).min(accepted_at_ms)),
        accepted_to: correct_time(accepted_at_ms),
    };
    affected_series.insert_markers(transaction, &range)?;
    transaction.state.edit_metadata().add_loss(OutboxLoss {
        ranges: vec![range],
        is_count_exact: true,
        reading_count,
        quarantined_path,
    });
    Ok(())
}
