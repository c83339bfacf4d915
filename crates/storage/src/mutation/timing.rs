//! Dates a new tombstone so that it covers every earlier batch, even if this process's clock is behind.

use std::collections::HashMap;

use tidemill_core::{SeriesName, Timestamp, mutations::DeletionTime};

use crate::{
    catalog::Catalog,
    clock::{StoreClock, ignore_undecodable},
    error::StorageError,
    journal::get_last_write_time,
};

pub(super) struct TombstoneTiming {
    pub deletion_time: DeletionTime,
    /// No batch in a series' journal has a later position than the series' last write.
    last_write_times: HashMap<SeriesName, Timestamp>,
}

impl TombstoneTiming {
    pub async fn read(catalog: &Catalog, names: Vec<&SeriesName>) -> Result<TombstoneTiming, StorageError> {
        let database = catalog.database();
        let mut times_by_partition = HashMap::new();
        let mut last_write_times = HashMap::new();
        for (name, series) in catalog.get_series_including_deleted(names).await? {
            let mut last_write_time = None;
            for partition in series.partitions {
                let key = (series.kind, partition);
                if !times_by_partition.contains_key(&key) {
                    let time = ignore_undecodable(get_last_write_time(database, key.0, &key.1).await)?;
                    times_by_partition.insert(key.clone(), time);
                }
                last_write_time = last_write_time.max(times_by_partition[&key]);
            }
            last_write_times.extend(last_write_time.map(|time| (name, time)));
        }
        let reading = StoreClock::new(database).read().await?;
        let deletion_time = DeletionTime { stated: reading.ingest_time(), known: reading.retention_time() };
        Ok(TombstoneTiming { deletion_time, last_write_times })
    }

    /// Returns the earliest `created_at` for the tombstone of the series `name`.
    pub fn get_min_position(&self, name: &SeriesName) -> Timestamp {
        self.last_write_times
            .get(name)
            .map_or(self.deletion_time.stated, |time| self.deletion_time.stated.max(*time))
    }
}
