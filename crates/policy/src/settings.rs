//! The settings of each materialized view.

use serde::{Deserialize, Serialize};

use crate::{
    retention::RetentionPeriod,
    width::{SlotWidth, WindowWidth},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HoursSettings {
    #[serde(rename = "slot")]
    pub slot: SlotWidth,
    /// Whether a slot without a sample contains the held value instead of null.
    #[serde(rename = "fill")]
    pub fill: bool,
    #[serde(rename = "keep")]
    pub retention: RetentionPeriod,
}

impl Default for HoursSettings {
    fn default() -> HoursSettings {
        HoursSettings { slot: SlotWidth(100), fill: false, retention: RetentionPeriod::Forever }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BinsSettings {
    #[serde(rename = "window")]
    pub window: WindowWidth,
    #[serde(rename = "keep")]
    pub retention: RetentionPeriod,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ChangesSettings {
    #[serde(rename = "keep")]
    pub retention: RetentionPeriod,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FleetSettings {
    #[serde(rename = "window")]
    pub window: WindowWidth,
    /// The label to group by: each of its values defines one group.
    #[serde(rename = "by")]
    pub group_by: Option<String>,
    /// The maximum number of members in one document.
    #[serde(rename = "page")]
    pub page_size: u16,
    #[serde(rename = "keep")]
    pub retention: RetentionPeriod,
}

impl FleetSettings {
    /// Keeps a page below MongoDB's document limit of 16 MB, even with names and units of maximum length.
    pub const MAX_PAGE_SIZE: u16 = 15_000;
}

impl Default for FleetSettings {
    fn default() -> FleetSettings {
        FleetSettings {
            window: WindowWidth::default(),
            group_by: None,
            page_size: 5000,
            retention: RetentionPeriod::Forever,
        }
    }
}

/// A set of series that share the documents of the `fleet` view.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FleetGroup {
    #[serde(rename = "name")]
    pub name: String,
    #[serde(rename = "fleet")]
    pub fleet: FleetSettings,
}
