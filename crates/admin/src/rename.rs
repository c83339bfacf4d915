//! Renames a series, a device or a site. The histories are merged where a new name already exists.

use tidemill_core::{SeriesKind, SeriesName, SeriesPattern};

use crate::{
    error::AdminError,
    executor::{Admin, Context, Operation},
};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SeriesRename {
    pub from: SeriesName,
    pub to: SeriesName,
    /// True if `to` exists. A merge cannot be undone.
    pub is_merge: bool,
}

/// A validated rename, from [`Admin::plan_rename`].
///
/// Executing it records the rename in the catalog. Readings that a source has accepted under an old name by
/// then are stored under the new name, whenever they arrive. The stored history is moved by
/// [`CompleteRename`], or else by a stream-writer.
#[derive(Debug, Clone)]
pub struct Rename {
    series: Vec<SeriesRename>,
}

impl Admin {
    /// Plans to replace the prefix `from` with `to` in series names. Both must be a site, a `site/device` or
    /// a full series name. Fails if no series matches, or if any of them cannot be merged into its target.
    pub async fn plan_rename(&self, from: &str, to: &str) -> Result<Rename, AdminError> {
        let [from, to] = [from, to].map(|prefix| prefix.trim_end_matches('/'));
        if from.is_empty() || from.contains('*') || from.split('/').count() != to.split('/').count() {
            return Err(AdminError::InvalidRenamePrefixes { from: from.to_owned(), to: to.to_owned() });
        }
        let mutator = self.storage.mutator();
        let mut renames = Vec::new();
        for series in self.storage.catalog().list_series(&SeriesPattern::new(from)).await? {
            let name = format!("{to}{}", &series.name.as_str()[from.len()..]);
            let new_name = name.parse().map_err(|source| AdminError::InvalidNewName { name, source })?;
            let is_merge = mutator.validate_rename(&series.name, &new_name).await?;
            renames.push(SeriesRename { from: series.name, to: new_name, is_merge });
        }
        if renames.is_empty() {
            return Err(AdminError::NoMatchingSeries { pattern: from.to_owned() });
        }
        Ok(Rename { series: renames })
    }
}

impl Rename {
    /// The affected series. Never empty.
    pub fn series(&self) -> &[SeriesRename] {
        &self.series
    }
}

impl Operation for Rename {
    type Output = ();

    async fn apply(self, context: &Context<'_>) -> Result<(), AdminError> {
        let mutator = context.storage.mutator();
        for SeriesRename { from, to, is_merge } in &self.series {
            context.log_mutation(if *is_merge { "merge" } else { "rename" }, format!("{from} -> {to}"));
            mutator.rename_series(from, to).await?;
        }
        Ok(())
    }
}

/// Moves the stored history of an executed [`Rename`] to the new names, without waiting for a stream-writer.
pub struct CompleteRename<'a> {
    pub rename: &'a Rename,
    /// The capacity of the event buckets that are created under the new names.
    pub bucket_size: u16,
}

impl Operation for CompleteRename<'_> {
    type Output = ();

    async fn apply(self, context: &Context<'_>) -> Result<(), AdminError> {
        let mutator = context.storage.mutator();
        for SeriesRename { from, to, .. } in &self.rename.series {
            // History moves through the journal. Compacting after each page bounds the journal's size.
            let mut has_more = true;
            while has_more {
                has_more = mutator.purge_next_page(from).await?;
                compact_series(context, from, self.bucket_size).await?;
                compact_series(context, to, self.bucket_size).await?;
            }
        }
        Ok(())
    }
}

async fn compact_series(
    context: &Context<'_>,
    name: &SeriesName,
    bucket_size: u16,
) -> Result<(), AdminError> {
    let storage = context.storage;
    let Some(series) = storage.catalog().get_series_including_deleted([name]).await?.remove(name) else {
        return Ok(());
    };
    let compactor = match series.kind {
        SeriesKind::Stream => storage.block_compactor(),
        SeriesKind::Event => storage.bucket_compactor(bucket_size),
    };
    for partition in &series.partitions {
        compactor.compact_until_empty(partition).await?;
    }
    Ok(())
}
