//! Retries and discards kept rejects.
//!
//! A retry first replaces each message with the columns that it converts to, and stores that. Their times and
//! their tombstones are then fixed, so appending them again after an interruption adds nothing. It then appends
//! the columns like a writer, and at last removes those that were accepted.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::take,
};

use tidemill_core::{
    Event, PackedColumns, Point, Record, SeriesName, SeriesNameRef, VALID_TIME_RANGE,
    reject::{KeptReject, RejectContent},
};
use tidemill_storage::{Appender, KeptDocument, SourceBatch};

use crate::{
    error::AdminError,
    executor::{Context, Operation},
};

const DOCUMENTS_PER_PAGE: usize = 128;

/// Chooses the rejects of a retry, and converts them to columns.
pub trait RejectConverter: Send {
    fn is_selected(&self, reject: &KeptReject) -> bool;

    /// Returns the columns to store for `reject`, and whatever of it is still rejected. The calls are in order of
    /// arrival, and each result may depend only on the earlier calls.
    fn convert_reject(&mut self, reject: &KeptReject) -> Vec<KeptReject>;
}

/// Stores the selected rejects whose cause is fixed.
pub struct RetryRejects<C> {
    pub converter: C,
}

#[derive(Debug, Default)]
pub struct RetryResult {
    pub selected_count: usize,
    /// The number of readings that were appended to each series.
    pub stored_readings: BTreeMap<SeriesName, usize>,
    /// What is left of the selected rejects, with the present causes.
    pub remaining_rejects: Vec<KeptReject>,
    /// True if another process changed or evicted some of the selected rejects, which were then skipped.
    pub has_skipped_rejects: bool,
}

/// A document, and for each of its rejects whether it is part of the retry.
type SelectedDocument = (KeptDocument, Vec<bool>);

impl<C: RejectConverter> Operation for RetryRejects<C> {
    type Output = RetryResult;

    async fn apply(mut self, context: &Context<'_>) -> Result<RetryResult, AdminError> {
        let kept_rejects = context.storage.kept_rejects();
        let (mut documents, selected) =
            convert_documents(kept_rejects.list_documents().await?, &mut self.converter);
        let mut result = RetryResult { selected_count: selected.len(), ..RetryResult::default() };
        if selected.is_empty() {
            return Ok(result);
        }
        context.log_mutation("retry-rejects", format!("{} rejects", selected.len()));
        skip_conflicting_series(context, &mut documents).await?;

        // The newest come first. The messages that an interruption leaves unconverted then lack none of their
        // predecessors, on which the start of an event depends.
        let mut pages = Vec::new();
        while !documents.is_empty() {
            let mut page = documents.split_off(documents.len().saturating_sub(DOCUMENTS_PER_PAGE));
            let written = kept_rejects
                .replace_documents(page.iter().map(|(document, _)| document.clone()).collect())
                .await?;
            page.retain_mut(|(document, _)| {
                match written.iter().find(|written| written.key() == document.key()) {
                    Some(written) => {
                        document.clone_from(written);
                        true
                    }
                    None => {
                        result.has_skipped_rejects |= !document.rejects.is_empty();
                        false
                    }
                }
            });
            pages.push(page);
        }

        let mut appender = context.storage.appender();
        for mut page in pages.into_iter().rev() {
            let mut outcomes = append_columns::<Point>(&mut appender, &page, &mut result).await?;
            outcomes.extend(append_columns::<Event>(&mut appender, &page, &mut result).await?);
            for (document_index, (document, selection)) in page.iter_mut().enumerate() {
                for (index, reject) in take(&mut document.rejects).into_iter().enumerate() {
                    let remaining = outcomes.remove(&(document_index, index)).unwrap_or_else(|| vec![reject]);
                    if selection[index] {
                        result.remaining_rejects.extend_from_slice(&remaining);
                    }
                    document.rejects.extend(remaining);
                }
            }
            kept_rejects.replace_documents(page.into_iter().map(|(document, _)| document).collect()).await?;
        }
        remove_resolved_rejections(context, &selected).await?;
        Ok(result)
    }
}

/// Returns the converted documents that have a selected reject, and the selected rejects as they were.
fn convert_documents(
    documents: Vec<KeptDocument>,
    converter: &mut impl RejectConverter,
) -> (Vec<SelectedDocument>, Vec<KeptReject>) {
    let mut selected_rejects = Vec::new();
    for (document_index, document) in documents.iter().enumerate() {
        let selected =
            document.rejects.iter().enumerate().filter(|(_, reject)| converter.is_selected(reject));
        selected_rejects.extend(selected.map(|(index, reject)| ((document_index, index), reject.clone())));
    }
    selected_rejects.sort_by_key(|(_, reject)| reject.received_at);
    let mut conversions: BTreeMap<_, _> = selected_rejects
        .iter()
        .map(|(position, reject)| (*position, converter.convert_reject(reject)))
        .collect();

    let mut converted_documents = Vec::new();
    for (document_index, mut document) in documents.into_iter().enumerate() {
        let mut selection = Vec::new();
        let mut is_changed = false;
        for (index, reject) in take(&mut document.rejects).into_iter().enumerate() {
            let conversion = conversions.remove(&(document_index, index));
            let is_selected = conversion.is_some();
            is_changed |= is_selected;
            document.rejects.extend(conversion.unwrap_or_else(|| vec![reject]));
            selection.resize(document.rejects.len(), is_selected);
        }
        if is_changed {
            converted_documents.push((document, selection));
        }
    }
    (converted_documents, selected_rejects.into_iter().map(|(_, reject)| reject).collect())
}

/// Exempts each column that conflicted with its series from the deletion or rename that has since removed that
/// series. Later tombstones still apply.
async fn skip_conflicting_series(
    context: &Context<'_>,
    documents: &mut [SelectedDocument],
) -> Result<(), AdminError> {
    let mut columns = Vec::new();
    for (document, selection) in documents {
        for (reject, is_selected) in document.rejects.iter_mut().zip(selection.iter()) {
            if let RejectContent::Column(column) = &mut reject.content
                && column.has_conflict
                && *is_selected
            {
                columns.push(column);
            }
        }
    }
    let names = BTreeSet::from_iter(columns.iter().map(|column| column.series.clone()));
    let entries = context.storage.catalog().get_series_including_deleted(&names).await?;
    for column in columns {
        let mut tombstones =
            entries.get(&column.series).into_iter().flat_map(|series| &series.mutations.tombstones);
        if let Some(tombstone) = tombstones.find(|tombstone| {
            tombstone.created_at >= column.accepted_at && tombstone.range.covers(VALID_TIME_RANGE)
        }) {
            column.accepted_at = tombstone.created_at + 1;
            column.has_conflict = false;
        }
    }
    Ok(())
}

/// Appends the selected columns of the record type `R`. Returns what is still rejected of each, by the index of
/// its document in `page` and its own index in that document.
async fn append_columns<R: Record>(
    appender: &mut Appender,
    page: &[SelectedDocument],
    result: &mut RetryResult,
) -> Result<BTreeMap<(usize, usize), Vec<KeptReject>>, AdminError> {
    let mut inputs = Vec::new();
    for (document_index, (document, selection)) in page.iter().enumerate() {
        for (index, reject) in document.rejects.iter().enumerate() {
            if let RejectContent::Column(kept) = &reject.content
                && selection[index]
                && kept.kind == R::KIND
                && let Ok(column) = kept.to_column::<R>(reject.publisher.as_ref())
                && let Ok(name) = SeriesNameRef::new(kept.series.as_str())
            {
                let mut packed = PackedColumns::with_batch_capacity(0);
                packed.set_attribution(column.attribution);
                packed.push(
                    name,
                    &kept.unit,
                    Some(&kept.labels).filter(|labels| !labels.is_empty()),
                    &column.records,
                );
                inputs.push(((document_index, index), reject, kept, packed, column.records.len()));
            }
        }
    }
    if inputs.is_empty() {
        return Ok(BTreeMap::new());
    }
    let batches = Vec::from_iter(inputs.iter().map(|(_, reject, kept, columns, _)| SourceBatch {
        source: &reject.source,
        accepted_at: kept.accepted_at,
        columns,
    }));
    let outcome = appender.append(&batches).await?;

    let mut remaining_by_position = BTreeMap::new();
    let outcomes = outcome.rejected_columns.into_iter().zip(outcome.kept_rejects);
    for ((position, reject, kept, _, record_count), (rejected_columns, remaining)) in
        inputs.iter().zip(outcomes)
    {
        let rejected_count: usize = rejected_columns.iter().map(|column| column.record_count).sum();
        if *record_count > rejected_count {
            *result.stored_readings.entry(kept.series.clone()).or_default() += record_count - rejected_count;
        }
        let restore_origin = |remaining: KeptReject| KeptReject {
            received_at: reject.received_at,
            topic: reject.topic.clone(),
            ..remaining
        };
        remaining_by_position.insert(*position, remaining.into_iter().map(restore_origin).collect());
    }
    Ok(remaining_by_position)
}

/// Removes from the status each cause of `removed` that no kept reject has any more.
async fn remove_resolved_rejections(context: &Context<'_>, removed: &[KeptReject]) -> Result<(), AdminError> {
    let kept_rejects = context.storage.kept_rejects();
    let remaining = Vec::from_iter(
        kept_rejects.list_documents().await?.into_iter().flat_map(|document| document.rejects),
    );
    Ok(kept_rejects.remove_resolved_rejections(removed, &remaining).await?)
}

/// Deletes the rejects for which `is_selected` holds, without storing them. Executing it returns their number.
pub struct DiscardRejects<F> {
    pub is_selected: F,
}

impl<F: Fn(&KeptReject) -> bool + Send> Operation for DiscardRejects<F> {
    type Output = usize;

    async fn apply(self, context: &Context<'_>) -> Result<usize, AdminError> {
        let kept_rejects = context.storage.kept_rejects();
        let mut documents = kept_rejects.list_documents().await?;
        let mut discarded = Vec::new();
        documents.retain_mut(|document| {
            let previous_count = discarded.len();
            discarded.extend(document.rejects.extract_if(.., |reject| (self.is_selected)(reject)));
            discarded.len() > previous_count
        });
        context.log_mutation("discard-rejects", format!("{} rejects", discarded.len()));
        kept_rejects.replace_documents(documents).await?;
        remove_resolved_rejections(context, &discarded).await?;
        Ok(discarded.len())
    }
}

#[cfg(test)]
mod tests;
