//! One `[[series]]` table of the configuration, and the built-in rules.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
use tidemill_core::{Labels, SeriesName, SeriesPattern, validate_labels};

use crate::{
    bool_or_table::BoolOrTable,
    retention::RetentionPeriod,
    settings::{BinsSettings, ChangesSettings, FleetGroup, FleetSettings, HoursSettings},
};

/// Settings for the series that match a pattern. An omitted key keeps the value from earlier rules.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    #[serde(rename = "match")]
    pub(crate) pattern: SeriesPattern,
    /// The labels that a series must have. The value `*` matches any value.
    #[serde(default, rename = "where")]
    label_filter: Labels,
    /// The labels that the rule adds.
    #[serde(default, rename = "labels")]
    pub(crate) labels: Labels,
    #[serde(rename = "hours")]
    pub(crate) hours: Option<BoolOrTable<HoursSettings>>,
    #[serde(rename = "bins")]
    pub(crate) bins: Option<BoolOrTable<BinsSettings>>,
    #[serde(rename = "fleet")]
    pub(crate) fleet: Option<BoolOrTable<FleetSettings>>,
    #[serde(rename = "changes")]
    pub(crate) changes: Option<BoolOrTable<ChangesSettings>>,
    #[serde(rename = "keep_samples")]
    pub(crate) sample_retention: Option<RetentionPeriod>,
    #[serde(rename = "keep")]
    pub(crate) retention: Option<RetentionPeriod>,
}

/// A validation error in a [`Rule`].
#[derive(Debug)]
pub struct InvalidRule {
    /// The index of the rule among the configured rules.
    pub index: usize,
    /// The configuration key whose value is invalid.
    pub key: &'static str,
    pub message: String,
}

/// The rules that apply before the configured rules.
pub(crate) static DEFAULT_RULES: LazyLock<[Rule; 3]> = LazyLock::new(|| {
    let create_bricklet_rule = |pattern, is_enabled: bool| Rule {
        pattern: SeriesPattern::new(pattern),
        label_filter: [("bricklet".to_owned(), "*".to_owned())].into(),
        hours: Some(is_enabled.into()),
        bins: Some(is_enabled.into()),
        ..Rule::default()
    };
    let hotel_rule = Rule {
        pattern: SeriesPattern::new("hotel/*/temperature"),
        bins: Some(true.into()),
        fleet: Some(true.into()),
        ..Rule::default()
    };
    [create_bricklet_rule("*", true), create_bricklet_rule("*/*/online", false), hotel_rule]
});

impl Rule {
    pub(crate) fn matches_series(&self, name: &SeriesName, labels: &Labels) -> bool {
        self.pattern.matches(name.as_str())
            && self.label_filter.iter().all(|(label, expected)| {
                labels.get(label).is_some_and(|actual| expected == "*" || actual == expected)
            })
    }

    /// Joins the pattern, the label filter and the name and value of `group_label` with commas.
    /// `#` is escaped because it terminates the group name in a document key.
    pub(crate) fn format_group_name(&self, group_label: Option<(&str, &str)>) -> String {
        self.label_filter
            .iter()
            .map(|(label, value)| (label.as_str(), value.as_str()))
            .chain(group_label)
            .fold(self.pattern.as_str().to_owned(), |name, (label, value)| format!("{name},{label}={value}"))
            .replace('#', "%23")
    }

    /// Returns the group of a series with `labels`, or `None` if it lacks the label that `fleet` groups by.
    pub(crate) fn resolve_group(&self, fleet: &FleetSettings, labels: &Labels) -> Option<FleetGroup> {
        let group_label = match &fleet.group_by {
            Some(label) => Some((label.as_str(), labels.get(label)?.as_str())),
            None => None,
        };
        Some(FleetGroup { name: self.format_group_name(group_label), fleet: fleet.clone() })
    }

    /// `index` identifies the rule in the error.
    pub(crate) fn validate(&self, index: usize) -> Result<(), InvalidRule> {
        let pattern = self.pattern.as_str();
        let create_error = |key, reason: &str| InvalidRule {
            index,
            key,
            message: format!("[[series]] for {pattern:?}: {reason}"),
        };
        if pattern.is_empty() || pattern.contains(['#', '+']) || pattern.split('/').count() > 3 {
            let reason =
                "match must be site, site/device or site/device/metric; * matches within one segment";
            return Err(create_error("match", reason));
        }
        if let Some(BoolOrTable(Some(FleetSettings { page_size, .. }))) = &self.fleet
            && !(1..=FleetSettings::MAX_PAGE_SIZE).contains(page_size)
        {
            let reason =
                format!("fleet.page must be from 1 to {}, not {page_size}", FleetSettings::MAX_PAGE_SIZE);
            return Err(create_error("fleet", &reason));
        }
        validate_labels(&self.labels).map_err(|error| create_error("labels", &error.to_string()))?;
        validate_labels(&self.label_filter).map_err(|error| create_error("where", &error.to_string()))
    }
}
