//! Series rules: labels, retention and the settings of materialized views. No I/O and no clock.
//!
//! [`Policy`] and [`EnabledViews`] are stored, and [`Rule`] is also a table of the configuration file.
//! Every serialized field name is therefore pinned with `#[serde(rename)]`.

mod bool_or_table;
mod policy;
mod retention;
mod rule;
mod settings;
mod views;
mod width;

pub use policy::{EffectivePolicy, Policy};
pub use retention::RetentionPeriod;
pub use rule::{InvalidRule, Rule};
pub use settings::{BinsSettings, ChangesSettings, FleetGroup, FleetSettings, HoursSettings};
pub use views::{EnabledViews, ViewKind, ViewSettings};
pub use width::{SlotWidth, WindowWidth};
