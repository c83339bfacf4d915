//! The kinds of materialized view, which of them a series has, and when their windows close.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use tidemill_core::{DAY, DurationMs, HOUR, MINUTE, SECOND, Timestamp};

use crate::settings::{BinsSettings, ChangesSettings, FleetGroup, HoursSettings};

/// Stored invalidations encode a variant by its index, so the order of the variants must not change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ViewKind {
    #[serde(rename = "hours")]
    Hours,
    #[serde(rename = "bins")]
    Bins,
    #[serde(rename = "fleet")]
    Fleet,
    #[serde(rename = "changes")]
    Changes,
}

impl ViewKind {
    pub const ALL: [ViewKind; 4] = [ViewKind::Hours, ViewKind::Bins, ViewKind::Fleet, ViewKind::Changes];

    /// The view's public name, which is also the name of its collection.
    pub fn as_str(self) -> &'static str {
        match self {
            ViewKind::Hours => "hours",
            ViewKind::Bins => "bins",
            ViewKind::Fleet => "fleet",
            ViewKind::Changes => "changes",
        }
    }
}

impl fmt::Display for ViewKind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}

impl FromStr for ViewKind {
    type Err = String;

    fn from_str(text: &str) -> Result<ViewKind, String> {
        let kind = ViewKind::ALL.into_iter().find(|kind| kind.as_str() == text);
        kind.ok_or_else(|| format!("{text:?} is not hours, bins, fleet or changes"))
    }
}

/// The settings of a view whose documents each belong to one series, which is every view except `fleet`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ViewSettings {
    Hours(HoursSettings),
    Bins(BinsSettings),
    Changes(ChangesSettings),
}

impl ViewSettings {
    /// The width of the view's windows. No document crosses a multiple of it.
    pub fn window(self) -> DurationMs {
        match self {
            ViewSettings::Hours(_) => HOUR,
            ViewSettings::Bins(bins) => bins.window.width(),
            ViewSettings::Changes(_) => DAY,
        }
    }

    /// The time before which the view's documents have expired.
    pub fn cutoff(self, now: Timestamp) -> Option<Timestamp> {
        let (ViewSettings::Hours(HoursSettings { retention, .. })
        | ViewSettings::Bins(BinsSettings { retention, .. })
        | ViewSettings::Changes(ChangesSettings { retention })) = self;
        retention.cutoff(now, self.window())
    }

    /// The time up to which the view's documents are complete. It advances in steps, to limit rewrites.
    pub fn watermark(self, now: Timestamp) -> Timestamp {
        let step = if let ViewSettings::Bins(bins) = self { bins.window.width() } else { MINUTE };
        EnabledViews::watermark(step, now)
    }
}

/// The materialized views of one series, with their settings.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EnabledViews {
    #[serde(rename = "hours")]
    pub hours: Option<HoursSettings>,
    #[serde(rename = "bins")]
    pub bins: Option<BinsSettings>,
    #[serde(rename = "fleet")]
    pub fleet: Option<FleetGroup>,
    #[serde(rename = "changes")]
    pub changes: Option<ChangesSettings>,
}

impl EnabledViews {
    /// A window closes this long after its end, by when its last readings are expected to be stored.
    pub const GRACE_PERIOD: DurationMs = 3 * SECOND;

    /// The end of the latest closed window of the width `window`.
    pub fn watermark(window: DurationMs, now: Timestamp) -> Timestamp {
        (now - EnabledViews::GRACE_PERIOD).floor_to(window)
    }

    /// The time at which the next window of the width `window` closes.
    pub fn next_window_close(window: DurationMs, now: Timestamp) -> Timestamp {
        EnabledViews::watermark(window, now) + window + EnabledViews::GRACE_PERIOD
    }

    /// Enables each disabled per-series view with its default settings, so that an export can preview it.
    pub fn with_defaults(self) -> EnabledViews {
        EnabledViews {
            hours: Some(self.hours.unwrap_or_default()),
            bins: Some(self.bins.unwrap_or_default()),
            changes: Some(self.changes.unwrap_or_default()),
            fleet: self.fleet,
        }
    }

    /// Lengthens the retention period of each per-series view.
    pub fn extend_retention(&mut self, extension: DurationMs) {
        let periods = [
            self.hours.as_mut().map(|hours| &mut hours.retention),
            self.bins.as_mut().map(|bins| &mut bins.retention),
            self.changes.as_mut().map(|changes| &mut changes.retention),
        ];
        periods.into_iter().flatten().for_each(|period| period.extend_by(extension));
    }

    /// Returns `None` for a disabled view, and always for [`ViewKind::Fleet`].
    pub fn get_settings(&self, kind: ViewKind) -> Option<ViewSettings> {
        match kind {
            ViewKind::Hours => self.hours.map(ViewSettings::Hours),
            ViewKind::Bins => self.bins.map(ViewSettings::Bins),
            ViewKind::Changes => self.changes.map(ViewSettings::Changes),
            ViewKind::Fleet => None,
        }
    }

    /// The kinds of the enabled views.
    pub fn kinds(&self) -> impl Iterator<Item = ViewKind> {
        self.diff(&EnabledViews::default()).into_iter()
    }

    /// Returns the views whose settings differ from those in `other`, including views that only one enables.
    pub fn diff(&self, other: &EnabledViews) -> Vec<ViewKind> {
        let differs = |kind: &ViewKind| match kind {
            ViewKind::Fleet => self.fleet != other.fleet,
            _ => self.get_settings(*kind) != other.get_settings(*kind),
        };
        ViewKind::ALL.into_iter().filter(differs).collect()
    }

    /// The greatest common divisor of one minute and the enabled windows: watermarks advance only at its
    /// multiples. `None` if no view is enabled.
    pub fn refresh_interval(&self) -> Option<DurationMs> {
        self.kinds().next()?;
        let windows = [
            self.bins.map(|bins| bins.window.width()),
            self.fleet.as_ref().map(|group| group.fleet.window.width()),
            Some(MINUTE),
        ];
        let divides_all =
            |interval: &DurationMs| windows.iter().flatten().all(|window| window % interval == 0);
        (1..=60).rev().map(|seconds| seconds * SECOND).find(divides_all)
    }
}
