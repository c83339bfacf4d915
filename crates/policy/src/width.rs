//! The validated widths of view slots and windows.

use serde::{Deserialize, Serialize};
use tidemill_core::{DAY, DurationMs, HOUR, MINUTE, SECOND, boundaries::Step};
use tidemill_parsers::parse_positive_duration;

/// The width of a slot of the `hours` view.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct SlotWidth(pub DurationMs);

impl SlotWidth {
    pub fn width(self) -> DurationMs {
        self.0
    }
}

impl TryFrom<String> for SlotWidth {
    type Error = String;

    /// A document nests minutes, seconds and tenths, so a slot is a multiple of one unit and divides the next.
    fn try_from(text: String) -> Result<SlotWidth, String> {
        let is_valid = |width: DurationMs| {
            [(100, SECOND), (SECOND, MINUTE), (MINUTE, HOUR)]
                .iter()
                .any(|(unit, next_unit)| width % unit == 0 && next_unit % width == 0)
        };
        match parse_positive_duration(&text) {
            Ok(width) if is_valid(width) => Ok(SlotWidth(width)),
            _ => {
                Err(format!("{text:?} is not a slot such as 100ms, 1s, 10s or 1m that divides the next unit"))
            }
        }
    }
}

impl From<SlotWidth> for String {
    fn from(slot: SlotWidth) -> String {
        Step::Fixed(slot.0).to_string()
    }
}

/// The duration that one document of the `bins` or `fleet` view covers. Windows are aligned to UTC midnight.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct WindowWidth(pub DurationMs);

impl WindowWidth {
    pub fn width(self) -> DurationMs {
        self.0
    }
}

impl Default for WindowWidth {
    fn default() -> WindowWidth {
        WindowWidth(MINUTE)
    }
}

impl TryFrom<String> for WindowWidth {
    type Error = String;

    fn try_from(text: String) -> Result<WindowWidth, String> {
        match parse_positive_duration(&text) {
            Ok(width) if width % SECOND == 0 && DAY % width == 0 => Ok(WindowWidth(width)),
            _ => Err(format!(
                "{text:?} is not a window of whole seconds that divides a day, such as 10s, 1m or 1h"
            )),
        }
    }
}

impl From<WindowWidth> for String {
    fn from(window: WindowWidth) -> String {
        Step::Fixed(window.0).to_string()
    }
}
