//! The stored names of collections, and of the fields that code accesses without a typed struct.

use tidemill_core::SeriesKind;
use tidemill_policy::ViewKind;

pub(crate) mod field {
    /// The key, a string. In a collection with a shard key it starts with the shard key and `#`.
    pub const ID: &str = "_id";
    pub const FORMAT: &str = "format";
    pub const REVISION: &str = "revision";
    pub const CHECKSUM: &str = "checksum";
    /// Present only in a document that is known to be corrupt, and holds the cause.
    pub const DAMAGE: &str = "_damage";
    /// The bulk of a document, which a projection can omit.
    pub const DATA: &str = "data";
    pub const SERIES: &str = "series";
    pub const START: &str = "start";
    pub const END: &str = "end";
    pub const EPOCH: &str = "epoch";
    pub const SEQUENCE: &str = "sequence";
    pub const PARTITION: &str = "lane";
    pub const WRITTEN_AT: &str = "written";
    pub const GROUP: &str = "group";
    pub const HOUR_START: &str = "timestamp_hour";
    pub const SLOT_WIDTH: &str = "slot_ms";

    /// Converts a field name to the type that raw BSON documents require.
    pub fn to_cstr(name: &'static str) -> &'static bson::raw::CStr {
        name.try_into().expect("a constant field name contains no NUL byte")
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Collection {
    Series,
    Owners,
    Rejections,
    KeptRejects,
    Metadata,
    Alerts,
    Quarantine,
    Sources(SeriesKind),
    Leases(SeriesKind),
    Journal(SeriesKind),
    Blocks,
    Rollups,
    Buckets,
    Invalidations,
    AppliedViewSettings,
    View(ViewKind),
}

impl Collection {
    /// The collections that cannot be rebuilt from others, in an order in which they can be copied while
    /// writers run: records move from the journals to the documents, and catalog entries are never removed.
    pub fn primary() -> impl Iterator<Item = Collection> {
        let journals = SeriesKind::ALL.into_iter().map(Self::Journal);
        // A retry moves kept rejects into the journals.
        [Self::KeptRejects]
            .into_iter()
            .chain(journals)
            .chain([Self::Blocks, Self::Rollups, Self::Buckets, Self::Series])
            .chain(SeriesKind::ALL.map(Self::Sources))
            .chain([Self::Owners, Self::Rejections, Self::Alerts, Self::Quarantine, Self::Metadata])
    }

    pub fn all() -> impl Iterator<Item = Collection> {
        Self::primary()
            .chain(SeriesKind::ALL.map(Self::Leases))
            .chain([Self::Invalidations, Self::AppliedViewSettings])
            .chain(ViewKind::ALL.map(Self::View))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Series => "series",
            Self::Owners => "owners",
            Self::Rejections => "rejects",
            Self::KeptRejects => "kept_rejects",
            Self::Metadata => "meta",
            Self::Alerts => "alerts",
            Self::Quarantine => "quarantine",
            Self::Sources(_) => "sources",
            Self::Leases(_) => "leases",
            Self::Journal(SeriesKind::Stream) => "stream_journal",
            Self::Journal(SeriesKind::Event) => "event_journal",
            Self::Blocks => "blocks",
            Self::Rollups => "summaries",
            Self::Buckets => "buckets",
            Self::Invalidations => "marks",
            Self::AppliedViewSettings => "adopted_models",
            Self::View(view) => view.as_str(),
        }
    }

    /// The field by which a MongoDB cluster shards the collection, or `None` if it is not sharded.
    pub fn shard_key_field(self) -> Option<&'static str> {
        match self {
            Self::View(ViewKind::Fleet) => Some(field::GROUP),
            Self::Blocks | Self::Rollups | Self::Buckets | Self::View(_) => Some(field::SERIES),
            Self::Journal(_) => Some(field::PARTITION),
            _ => None,
        }
    }

    /// Whether the documents have checksums. Those of the other views are written for users, and never read.
    pub fn has_checksums(self) -> bool {
        !matches!(self, Self::View(ViewKind::Hours | ViewKind::Bins | ViewKind::Changes))
    }

    pub fn holds_readings(self) -> bool {
        self.has_time_index() || matches!(self, Self::Journal(_))
    }

    /// Whether the services can continue without a damaged document of the collection.
    pub fn is_disposable(self) -> bool {
        !self.holds_readings() && self != Self::Series
    }

    /// Whether the collection is indexed by `series`, `start` and `end`.
    pub fn has_time_index(self) -> bool {
        matches!(self, Self::Blocks | Self::Rollups | Self::Buckets)
    }
}
