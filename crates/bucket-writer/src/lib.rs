//! The bucket-writer service: ingests events, and compacts them into buckets of a fixed size.

use tidemill_core::Event;
use tidemill_service::Supervisor;
pub use tidemill_storage::DEFAULT_BUCKET_SIZE;

pub struct Settings {
    pub writer: tidemill_writer::Settings,
    /// The number of events that a new bucket holds.
    pub bucket_size: u16,
}

pub fn start(Settings { writer, bucket_size }: Settings, supervisor: &mut Supervisor) {
    let compactor = writer.store.bucket_compactor(bucket_size);
    tidemill_writer::start::<Event>(writer, compactor, supervisor.telemetry("bucket-writer"), supervisor);
}
