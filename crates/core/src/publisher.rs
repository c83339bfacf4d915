//! The login that sent a reading, which decides whether the reading may be stored.

use serde::{Deserialize, Serialize};

/// An edge or a device, as the broker authenticated it. Admins and anonymous clients have no `Publisher`,
/// because they may write to any device. The order of the fields is stored.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Publisher {
    pub login: String,
    /// `None` if the login is not restricted to one site.
    pub site: Option<String>,
}

impl Publisher {
    /// Returns whether `name`, which is a site, a device or a series, is within the login's site.
    pub fn is_within_site(&self, name: &str) -> bool {
        self.site.as_deref().is_none_or(|site| name.split('/').next() == Some(site))
    }
}

/// Who sent a column.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Attribution {
    pub publisher: Publisher,
    /// True if the column's device has a login of its own, or the gateway knows another that feeds it. The column
    /// then cannot claim the device.
    pub is_reserved: bool,
    /// The topic of the device message. The gateway sets it only if it knows that the device is not the login's.
    pub foreign_topic: Option<String>,
}

impl Attribution {
    pub fn new(publisher: Publisher) -> Attribution {
        Attribution { publisher, is_reserved: false, foreign_topic: None }
    }

    /// Returns true if `series` is known not to be the login's own, so that only an admin's grant can admit it.
    pub fn is_foreign(&self, series: &str) -> bool {
        self.is_reserved || self.foreign_topic.is_some() || !self.publisher.is_within_site(series)
    }
}

/// Returns the `<site>/<device>` of a series name.
pub fn get_device_key(series: &str) -> &str {
    series.rsplit_once('/').map_or(series, |(device_key, _)| device_key)
}
