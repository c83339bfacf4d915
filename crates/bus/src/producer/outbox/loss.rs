//! The durable record of what damage to an outbox has destroyed.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize, Serializer};
use tidemill_core::{Timestamp, format_rfc3339};

/// One incident of damage. The field names are stored on disk.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutboxLoss {
    /// Every lost batch is in one of these ranges, which may also contain delivered batches. Empty if all batches
    /// were salvaged.
    pub ranges: Vec<LostRange>,
    /// `None` if both copies of the outbox's counters were destroyed.
    pub reading_count: Option<u64>,
    /// If false, `reading_count` is an estimate, because it is unknown which batches had been acknowledged.
    #[serde(default)]
    pub is_count_exact: bool,
    /// The file that contains the damaged data.
    #[serde(serialize_with = "serialize_path")]
    pub quarantined_path: PathBuf,
}

/// Consecutive batches. All bounds are inclusive. The times are the corrected ingest times of the adjacent
/// batches, or `None` if they are unknown.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct LostRange {
    pub first_sequence: u64,
    pub last_sequence: u64,
    pub accepted_from: Option<Timestamp>,
    pub accepted_to: Option<Timestamp>,
}

impl fmt::Display for OutboxLoss {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        if let (Some(first), Some(last)) = (self.ranges.first(), self.ranges.last()) {
            match self.reading_count {
                Some(count) if self.is_count_exact => write!(formatter, "{count} readings were lost")?,
                Some(count) => write!(formatter, "about {count} readings were lost")?,
                None => write!(formatter, "an unknown number of readings was lost")?,
            }
            if let Some(time) = first.accepted_from {
                write!(formatter, " from {}", format_rfc3339(time))?;
            }
            if let Some(time) = last.accepted_to {
                write!(formatter, " until {}", format_rfc3339(time))?;
            }
        } else {
            write!(formatter, "no reading was lost")?;
        }
        write!(formatter, ". The damaged data is quarantined in {}", self.quarantined_path.display())
    }
}

/// The default serializer fails for a path that is not UTF-8.
fn serialize_path<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}
