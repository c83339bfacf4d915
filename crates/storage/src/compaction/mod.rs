//! Compaction moves a partition's records from the journal into blocks or buckets.

mod blocks;
mod buckets;
mod compactor;
mod page;

pub use buckets::DEFAULT_BUCKET_SIZE;
pub use compactor::Compactor;
pub use page::CompactionStats;
