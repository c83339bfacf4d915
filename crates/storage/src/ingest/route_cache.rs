//! The fast path of ingest, for a column that needs only its partition and no catalog lookup.

use std::{collections::HashSet, ops::Range};

use tidemill_core::{PackedColumn, SeriesName, Timestamp};
use tokio::time::Instant;

use crate::{catalog::SeriesMetadata, partition::PartitionId};

struct Route {
    partition: PartitionId,
    /// The positions of the series' name and unit in [`RouteCache::text`].
    name: Range<usize>,
    unit: Range<usize>,
    /// No mutation affects a column that was accepted after this and has no record before `min_time`.
    mutated_until: Timestamp,
    min_time: Timestamp,
    /// When the series' catalog entry was read.
    read_at: Instant,
}

/// Maps one source's series to their partitions. The routes share their partition IDs and one string,
/// because an allocation per route would cost a CPU cache miss per column.
#[derive(Default)]
pub(super) struct RouteCache {
    routes: Vec<Route>,
    text: String,
    partitions: HashSet<PartitionId>,
    indexes_by_name: foldhash::HashMap<SeriesName, usize>,
    /// A source usually lists its series in the same order, so this index is tried before the hash map.
    next_index: usize,
}

impl RouteCache {
    /// `series` must be of the appended kind, and must list `partition`.
    pub fn insert(&mut self, series: &SeriesMetadata, partition: &PartitionId, read_at: Instant) {
        let index = *self.indexes_by_name.entry(series.name.clone()).or_insert(self.routes.len());
        let [name, unit] = match self.routes.get(index) {
            Some(route) if self.text[route.unit.clone()] == series.unit => {
                [route.name.clone(), route.unit.clone()]
            }
            _ => [series.name.as_str(), &series.unit].map(|text| {
                self.text.push_str(text);
                self.text.len() - text.len()..self.text.len()
            }),
        };
        self.partitions.insert(partition.clone());
        let mutations = &series.mutations;
        let route = Route {
            partition: self.partitions.get(partition).unwrap_or(partition).clone(),
            name,
            unit,
            mutated_until: if mutations.is_deleted {
                Timestamp::MAX
            } else {
                mutations.min_next_tombstone_time()
            },
            min_time: mutations.min_write_time.unwrap_or(Timestamp::MIN).max(mutations.min_sample_time()),
            read_at,
        };
        match self.routes.get_mut(index) {
            Some(old_route) => *old_route = route,
            None => self.routes.push(route),
        }
    }

    /// Returns `None` if the catalog entry must be consulted, or was read before `valid_after`.
    pub fn find_partition<R>(
        &mut self,
        column: &PackedColumn<R>,
        accepted_at: Timestamp,
        valid_after: Instant,
    ) -> Option<&PartitionId> {
        let name = column.series.as_str();
        let is_next =
            self.routes.get(self.next_index).is_some_and(|route| self.text[route.name.clone()] == *name);
        let index = if is_next { self.next_index } else { *self.indexes_by_name.get(name)? };
        self.next_index = if index + 1 < self.routes.len() { index + 1 } else { 0 };
        let route = &self.routes[index];
        let is_storable_unchanged = column.labels.is_none()
            && is_same_text(column.unit, &self.text[route.unit.clone()])
            && accepted_at > route.mutated_until
            && column.min_time >= route.min_time;
        (is_storable_unchanged && route.read_at >= valid_after).then_some(&route.partition)
    }
}

/// Avoids `memcmp` on empty strings. With AVX-512 it takes a hundred cycles on their dangling pointers.
fn is_same_text(left: &str, right: &str) -> bool {
    left.len() == right.len() && (left.is_empty() || left == right)
}
