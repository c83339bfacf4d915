//! Reads the buckets of an event series.

use tidemill_core::{Event, TimeRange, Timestamp, bucket::Bucket};

use super::reader::SeriesSnapshot;
use crate::{
    error::StorageError,
    history::bucket::{find_bucket_end_before, read_bucket_page},
};

impl SeriesSnapshot<Event> {
    /// Returns the first page of the buckets that overlap `range`, ordered by sequence number, and the
    /// time before which that page is complete.
    pub async fn read_buckets(&self, range: TimeRange) -> Result<(Vec<Bucket>, Timestamp), StorageError> {
        let on_damage = |error| self.tolerate_damage(error, range);
        let result = read_bucket_page(self.database(), self.series(), range, on_damage).await;
        let (buckets, complete_until) =
            result.or_else(|error| on_damage(error).map(|()| (Vec::new(), range.to)))?;
        self.validate_read((buckets.into_iter().map(|stored| stored.bucket).collect(), complete_until)).await
    }

    /// Returns the greatest end of a bucket that is less than `time`. A deletion does not reduce that end.
    pub async fn find_bucket_end_before(&self, time: Timestamp) -> Result<Option<Timestamp>, StorageError> {
        self.validate_read(find_bucket_end_before(self.database(), &self.series().name, time).await?).await
    }
}
