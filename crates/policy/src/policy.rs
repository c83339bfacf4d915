//! Resolves the labels, views and retention of a series from all rules.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tidemill_core::{Labels, SeriesKind, SeriesName, SeriesPattern};

use crate::{
    bool_or_table::BoolOrTable,
    retention::RetentionPeriod,
    rule::{DEFAULT_RULES, InvalidRule, Rule},
    settings::FleetGroup,
    views::EnabledViews,
};

/// The configured rules and the contents of the labels file. It is stored as JSON.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    #[serde(rename = "rules")]
    rules: Vec<Rule>,
    /// Rows of the labels file that name one site, device or series.
    #[serde(rename = "named_labels")]
    labels_by_prefix: BTreeMap<String, Labels>,
    /// Rows of the labels file whose pattern contains `*` other than as trailing segments.
    #[serde(rename = "matched_labels")]
    labels_by_pattern: Vec<(SeriesPattern, Labels)>,
}

/// The result of applying a [`Policy`] to one series.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct EffectivePolicy {
    pub labels: Labels,
    pub views: EnabledViews,
    /// Older samples are downsampled to minute rollups.
    pub sample_retention: RetentionPeriod,
    /// Older samples, rollups and events are deleted.
    pub retention: RetentionPeriod,
}

impl Policy {
    /// `file_labels` holds the pattern and the labels of each row of the labels file.
    pub fn new(rules: Vec<Rule>, file_labels: Vec<(String, Labels)>) -> Result<Policy, InvalidRule> {
        for (index, rule) in rules.iter().enumerate() {
            rule.validate(index)?;
        }
        let mut policy = Policy { rules, ..Policy::default() };
        for (pattern, labels) in file_labels {
            match pattern.trim_end_matches("/*").trim_end_matches('/') {
                glob if glob.contains('*') => {
                    policy.labels_by_pattern.push((SeriesPattern::new(glob), labels))
                }
                prefix => policy.labels_by_prefix.entry(prefix.to_owned()).or_default().extend(labels),
            }
        }
        Ok(policy)
    }

    /// Takes the rules from `stored` if this policy has none, and likewise the rows of the labels file.
    pub fn fill_from(mut self, stored: &Policy) -> Policy {
        if self.rules.is_empty() {
            self.rules.clone_from(&stored.rules);
        }
        if self.labels_by_prefix.is_empty() && self.labels_by_pattern.is_empty() {
            self.labels_by_prefix.clone_from(&stored.labels_by_prefix);
            self.labels_by_pattern.clone_from(&stored.labels_by_pattern);
        }
        self
    }

    /// Returns the number of rules and of label rows, for a message.
    pub fn describe_size(&self) -> String {
        let row_count = self.labels_by_prefix.len() + self.labels_by_pattern.len();
        format!("{} [[series]] rules and {row_count} rows of labels", self.rules.len())
    }

    fn iter_rules(&self) -> impl DoubleEndedIterator<Item = &Rule> {
        DEFAULT_RULES.iter().chain(&self.rules)
    }

    /// Returns the labels of a series. The labels file overrides `source_labels`, and rules override both.
    pub fn resolve_labels(&self, name: &SeriesName, source_labels: &Labels) -> Labels {
        let full_name = name.as_str();
        let pattern_matches = self
            .labels_by_pattern
            .iter()
            .filter(|(pattern, _)| pattern.matches(full_name))
            .map(|(_, labels)| labels);
        let prefixes = full_name.match_indices('/').map(|(end, _)| &full_name[..end]).chain([full_name]);
        let prefix_matches = prefixes.filter_map(|prefix| self.labels_by_prefix.get(prefix));

        let mut labels = source_labels.clone();
        for file_labels in pattern_matches.chain(prefix_matches) {
            labels.extend(file_labels.clone());
        }
        for rule in self.rules.iter().filter(|rule| !rule.labels.is_empty()) {
            if rule.matches_series(name, &labels) {
                labels.extend(rule.labels.clone());
            }
        }
        labels
    }

    /// Applies every matching rule in order. Views and sample retention apply only to stream series.
    pub fn resolve(&self, name: &SeriesName, kind: SeriesKind, source_labels: &Labels) -> EffectivePolicy {
        let mut effective = EffectivePolicy {
            labels: self.resolve_labels(name, source_labels),
            ..EffectivePolicy::default()
        };
        let EffectivePolicy { labels, views, sample_retention, retention } = &mut effective;
        for rule in self.iter_rules().filter(|rule| rule.matches_series(name, labels)) {
            *retention = rule.retention.unwrap_or(*retention);
            if kind == SeriesKind::Stream {
                *sample_retention = rule.sample_retention.unwrap_or(*sample_retention);
                views.hours = rule.hours.as_ref().map_or(views.hours, |setting| setting.0);
                views.bins = rule.bins.as_ref().map_or(views.bins, |setting| setting.0);
                views.changes = rule.changes.as_ref().map_or(views.changes, |setting| setting.0);
                if let Some(BoolOrTable(fleet)) = &rule.fleet {
                    views.fleet = fleet.as_ref().and_then(|fleet| rule.resolve_group(fleet, labels));
                }
            }
        }
        effective
    }

    /// Returns the fleet group `name` and a pattern that matches all its members, from the last rule that
    /// defines the group.
    pub fn find_group(&self, name: &str) -> Option<(&SeriesPattern, FleetGroup)> {
        self.iter_rules().rev().find_map(|rule| {
            let fleet = rule.fleet.as_ref()?.0.as_ref()?;
            let prefix = rule.format_group_name(fleet.group_by.as_deref().map(|label| (label, "")));
            let is_match = if fleet.group_by.is_some() { name.starts_with(&prefix) } else { name == prefix };
            is_match.then(|| (&rule.pattern, FleetGroup { name: name.to_owned(), fleet: fleet.clone() }))
        })
    }

    /// Returns a log message for each finite retention period in the rules.
    pub fn describe_retention(&self) -> impl Iterator<Item = String> {
        self.rules.iter().flat_map(|rule| {
            let periods = [("samples", rule.sample_retention), ("summaries and events", rule.retention)];
            periods.into_iter().filter_map(|(subject, period)| {
                let period = period.filter(|period| *period != RetentionPeriod::Forever)?;
                Some(format!("{subject} of {} are dropped after {period}", rule.format_group_name(None)))
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use tidemill_core::{DAY, SECOND};

    use super::*;
    use crate::views::ViewKind;

    /// The first rule sets every key.
    const COMPLETE_RULES: &str = "
        [[series]]
        match = 'hotel'
        where = { floor = '2' }
        labels = { zone = 'north' }
        hours = { slot = '10s', fill = true, keep = '12h' }
        bins = { window = '5m', keep = '90min' }
        fleet = { window = '1h', by = 'wing', page = 7, keep = '1w' }
        changes = true
        keep_samples = '1mo'
        keep = '1y'
        [[series]]
        match = 'lab'
        bins = false";

    fn parse_policy(text: &str) -> Result<Policy, String> {
        let mut tables: BTreeMap<String, Vec<Rule>> =
            toml::from_str(text).map_err(|error| error.message().to_owned())?;
        let file_labels = vec![
            ("hotel/7/*".to_owned(), create_labels("floor", "2")),
            ("hotel/*/temperature".to_owned(), create_labels("wing", "east")),
        ];
        Policy::new(tables.remove("series").unwrap_or_default(), file_labels).map_err(|error| error.message)
    }

    fn create_labels(name: &str, value: &str) -> Labels {
        [(name.to_owned(), value.to_owned())].into()
    }

    fn resolve_stream(policy: &Policy, name: &str, source_labels: Labels) -> EffectivePolicy {
        policy.resolve(&name.parse().unwrap(), SeriesKind::Stream, &source_labels)
    }

    #[test]
    fn default_policy_enables_views_only_for_bricklets_and_the_hotel_and_expires_nothing() {
        let list_views = |name, source_labels| {
            let effective = resolve_stream(&Policy::default(), name, source_labels);
            assert_eq!(effective.retention, RetentionPeriod::Forever);
            assert_eq!(effective.sample_retention, RetentionPeriod::Forever);
            effective.views.kinds().collect::<Vec<_>>()
        };
        let bricklet = create_labels("bricklet", "x");
        assert_eq!(list_views("a/b/temperature", bricklet.clone()), [ViewKind::Hours, ViewKind::Bins]);
        assert_eq!(list_views("hotel/1/temperature", Labels::new()), [ViewKind::Bins, ViewKind::Fleet]);
        assert_eq!(list_views("a/b/online", bricklet), []);
        assert_eq!(list_views("a/b/c", Labels::new()), []);
    }

    #[test]
    fn later_rules_override_only_the_keys_that_they_set() {
        let policy = parse_policy(
            "series = [{ match = 'hotel', keep_samples = '1mo', fleet = { by = 'floor', window = '90s' } },
                       { match = 'hotel', where = { floor = '2' }, bins = false }]",
        )
        .unwrap();
        let effective = resolve_stream(&policy, "hotel/7/temperature", create_labels("floor", "1"));
        assert_eq!(effective.sample_retention, RetentionPeriod::For(31 * DAY));
        assert_eq!(effective.views.bins, None);
        assert_eq!(effective.views.refresh_interval(), Some(30 * SECOND));
        let group = effective.views.fleet.unwrap();
        assert_eq!(group.name, "hotel,floor=2");
        assert_eq!(policy.find_group(&group.name).unwrap().1, group);
    }

    #[test]
    fn invalid_rules_are_rejected_with_the_reason() {
        for (setting, expected) in [
            ("keep = '6m'", "could be minutes or months"),
            ("keep = '59s'", "is not a retention period"),
            ("hours = { slot = '7s' }", "is not a slot"),
            ("bins = { widow = '1m' }", "unknown field `widow`"),
            ("bins = { window = '7m' }", "divides a day"),
            ("changes = 'yes'", "true, false, or a table"),
            ("fleet = { page = 0 }", "fleet.page must be from 1 to 15000, not 0"),
        ] {
            let error = parse_policy(&format!("[[series]]\nmatch = 'a'\n{setting}")).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn stored_json_of_a_policy_is_stable() {
        let expected = concat!(
            r#"{"rules":[{"match":"hotel","where":{"floor":"2"},"labels":{"zone":"north"},"#,
            r#""hours":{"slot":"10s","fill":true,"keep":"12h"},"bins":{"window":"5m","keep":"5400s"},"#,
            r#""fleet":{"window":"1h","by":"wing","page":7,"keep":"7d"},"changes":{"keep":"forever"},"#,
            r#""keep_samples":"31d","keep":"366d"},"#,
            r#"{"match":"lab","where":{},"labels":{},"hours":null,"bins":false,"fleet":null,"changes":null,"#,
            r#""keep_samples":null,"keep":null}],"#,
            r#""named_labels":{"hotel/7":{"floor":"2"}},"#,
            r#""matched_labels":[["hotel/*/temperature",{"wing":"east"}]]}"#,
        );
        let policy = parse_policy(COMPLETE_RULES).unwrap();
        assert_eq!(serde_json::to_string(&policy).unwrap(), expected);
        assert_eq!(serde_json::from_str::<Policy>(expected).unwrap(), policy);
    }

    #[test]
    fn stored_fields_of_view_settings_are_stable() {
        let expected = concat!(
            r#"{"hours":{"slot":"10s","fill":true,"keep":"12h"},"bins":{"window":"5m","keep":"5400s"},"#,
            r#""fleet":{"name":"hotel,floor=2,wing=east","#,
            r#""fleet":{"window":"1h","by":"wing","page":7,"keep":"7d"}},"#,
            r#""changes":{"keep":"forever"}}"#,
        );
        let policy = parse_policy(COMPLETE_RULES).unwrap();
        let views = resolve_stream(&policy, "hotel/7/temperature", Labels::new()).views;
        assert_eq!(serde_json::to_string(&views).unwrap(), expected);
        assert_eq!(serde_json::from_str::<EnabledViews>(expected).unwrap(), views);
        assert_eq!(serde_json::to_string(&ViewKind::ALL).unwrap(), r#"["hours","bins","fleet","changes"]"#);
    }
}
