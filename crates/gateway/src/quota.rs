//! Counts the series of each site against the configured limits.

use std::collections::HashMap;

use crate::{
    device::{SeriesCapacity, SeriesLimit},
    settings::SeriesLimits,
};

pub(crate) struct SeriesQuota {
    limits: SeriesLimits,
    count_by_site: HashMap<String, usize>,
    total_count: usize,
}

impl SeriesQuota {
    pub fn new(limits: SeriesLimits) -> SeriesQuota {
        SeriesQuota { limits, count_by_site: HashMap::new(), total_count: 0 }
    }

    /// Returns the smallest of the capacities that the three limits leave. On a tie, the narrowest scope is
    /// reported.
    pub fn compute_capacity(&self, site: &str, device_count: usize) -> SeriesCapacity {
        let to_capacity = |to_limit: fn(usize) -> SeriesLimit, max_count: usize, count| SeriesCapacity {
            remaining: max_count.saturating_sub(count),
            limit: to_limit(max_count),
        };
        let select_smaller =
            |left, right| std::cmp::min_by_key(left, right, |capacity: &SeriesCapacity| capacity.remaining);
        let device_capacity = to_capacity(SeriesLimit::PerDevice, self.limits.per_device, device_count);
        let site_capacity =
            to_capacity(SeriesLimit::PerSite, self.limits.per_site, self.get_site_count(site));
        let total_capacity = to_capacity(SeriesLimit::Total, self.limits.total(), self.total_count);
        select_smaller(select_smaller(device_capacity, site_capacity), total_capacity)
    }

    /// Whether at least half of a limit that applies to the device is used.
    pub fn is_low(&self, device_key: &str, device_count: usize) -> bool {
        2 * device_count >= self.limits.per_device
            || 2 * self.get_site_count(get_site(device_key)) >= self.limits.per_site
            || 2 * self.total_count >= self.limits.total()
    }

    /// Records that the number of series of a device has changed from `old_count` to `new_count`.
    pub fn replace_count(&mut self, device_key: &str, old_count: usize, new_count: usize) {
        let site_count = self.count_by_site.entry(get_site(device_key).to_owned()).or_default();
        *site_count = *site_count + new_count - old_count;
        self.total_count = self.total_count + new_count - old_count;
    }

    fn get_site_count(&self, site: &str) -> usize {
        self.count_by_site.get(site).copied().unwrap_or(0)
    }
}

fn get_site(device_key: &str) -> &str {
    device_key.split('/').next().unwrap_or_default()
}
