//! Applies one mapping to one message, and extracts the device updates.

use std::borrow::Cow;

use tidemill_core::Timestamp;
use tidemill_parsers::{
    is_missing_value,
    line_protocol::{FieldValue, Line},
    normalize_unit,
    numbers::is_rounded_integer,
    sanitize_name_segment,
};

use crate::{
    json::{Leaf, PATH_SEPARATOR, Payload},
    mapping::{AvailabilityMapping, FieldMapping, HoldTimeout, Mapping},
    patterns::{Captures, match_glob, render_template},
    timestamps::{parse_device_time, validate_device_time},
    update::{Availability, DeviceUpdate, MappingResult, Reading, ReadingValue, encode_position},
    values::{ValueError, contains_ignoring_case, parse_value},
};

const DEFAULT_ONLINE_VALUES: [&str; 3] = ["online", "true", "1"];
const DEFAULT_OFFLINE_VALUES: [&str; 3] = ["offline", "false", "0"];

/// A message whose topic matches `mapping`.
pub(crate) struct MatchedMessage<'a> {
    pub mapping: &'a Mapping,
    pub captures: &'a Captures<'a>,
    pub payload: &'a Payload<'a>,
}

impl MatchedMessage<'_> {
    /// Evaluates the mapping's `when` and `unless`.
    pub fn meets_conditions(&self) -> bool {
        let matches_any_pattern = |(name, patterns): (&String, &Vec<String>)| {
            self.get_variable(name)
                .is_some_and(|text| patterns.iter().any(|pattern| match_glob(pattern, text).is_some()))
        };
        self.mapping.required_matches.iter().all(matches_any_pattern)
            && !self.mapping.excluded_matches.iter().any(matches_any_pattern)
    }

    /// Adds the update for a JSON or scalar payload, which is at `element_index` of its message, to `result`.
    pub fn extract_json(&self, element_index: usize, received_at: Timestamp, result: &mut MappingResult) {
        let mut update = match self.create_update(!self.mapping.is_site_wide_availability()) {
            Ok(update) => update,
            Err(reason) => return result.reject_message(reason),
        };
        if let Some(time_mapping) = &self.mapping.time
            && let Some(text) =
                self.payload.get_value(&time_mapping.path).filter(|text| !is_missing_value(text))
        {
            update.set_time(text, parse_device_time(text, time_mapping, received_at));
        }
        match &self.mapping.availability {
            Some(availability) => update.availability = self.extract_availability(availability, result),
            None => self.extract_readings(&mut update, result),
        }
        for reading in &mut update.readings {
            reading.position |= encode_position(element_index, 0, 0);
        }
        result.updates.push(update);
    }

    /// Adds one update for each valid line of `text` to `result`.
    pub fn extract_line_protocol(&self, text: &str, result: &mut MappingResult) {
        for (line_index, line_text) in text.lines().enumerate() {
            let Some(line) = Line::parse_line(line_text) else { continue };
            let line_and_update =
                line.map_err(str::to_owned).and_then(|line| Ok((line, self.create_update(false)?)));
            let (line, mut update) = match line_and_update {
                Ok(line_and_update) => line_and_update,
                Err(reason) => {
                    result.reject_message(reason);
                    continue;
                }
            };
            if let Some(time) = line.time {
                let time_text = line_text.split_whitespace().next_back().unwrap_or_default();
                update.set_time(time_text, validate_device_time(time));
            }
            let device = update.device.insert(sanitize_name_segment(&line.device));
            update.labels.extend(line.labels);
            let rounded_metrics = line.rounded_fields.iter().map(|name| sanitize_name_segment(name));
            result
                .rounded_series
                .extend(rounded_metrics.map(|metric| format!("{}/{device}/{metric}", update.site)));
            for (field_index, (field_name, field_value)) in line.fields.into_iter().enumerate() {
                let metric = sanitize_name_segment(&field_name);
                let value = match field_value {
                    Ok(FieldValue::Number(number)) => ReadingValue::Number(number),
                    Ok(FieldValue::State(is_on)) => ReadingValue::State(is_on),
                    Err(reason) => {
                        result.reject_series(format!("{}/{device}/{metric}", update.site), reason);
                        continue;
                    }
                };
                let hold_timeout = self.mapping.hold_timeout;
                update.readings.push(Reading {
                    metric,
                    unit: String::new(),
                    hold_timeout,
                    off_delay: None,
                    position: encode_position(line_index, field_index, 0),
                    value,
                });
            }
            result.updates.push(update);
        }
    }

    fn get_capture(&self, name: &str) -> Option<&str> {
        self.captures.iter().find(|(capture_name, _)| *capture_name == name).map(|(_, text)| *text)
    }

    /// Returns the topic capture `name`, or else the payload's value at that path.
    fn get_variable(&self, name: &str) -> Option<&str> {
        self.get_capture(name).or_else(|| self.payload.get_value(name))
    }

    /// Returns the name of the site or device: `template` rendered, or else the variable `segment_kind`.
    fn resolve_name_segment(&self, template: Option<&str>, segment_kind: &str) -> Result<String, String> {
        let name = match template {
            Some(template) => render_template(template, |variable| self.get_variable(variable)),
            None => self.get_variable(segment_kind).map(str::to_owned).ok_or(segment_kind),
        };
        name.map(|name| sanitize_name_segment(&name))
            .map_err(|variable| format!("the message has no field {variable:?} to name the {segment_kind}"))
    }

    /// Creates an update that has no time, readings or availability yet.
    fn create_update(&self, needs_device: bool) -> Result<DeviceUpdate, String> {
        let Mapping { site, device, labels, is_fallback, .. } = self.mapping;
        let render_label = |(name, template): (&String, &String)| {
            Some((name.clone(), render_template(template, |variable| self.get_variable(variable)).ok()?))
        };
        Ok(DeviceUpdate {
            site: self.resolve_name_segment(site.as_deref(), "site")?,
            device: needs_device
                .then(|| self.resolve_name_segment(device.as_deref(), "device"))
                .transpose()?,
            labels: labels.iter().filter_map(render_label).filter(|(_, value)| !value.is_empty()).collect(),
            is_fallback: *is_fallback,
            is_delayed: self.mapping.is_delayed,
            ..DeviceUpdate::default()
        })
    }

    fn extract_availability(
        &self,
        availability: &AvailabilityMapping,
        result: &mut MappingResult,
    ) -> Option<Availability> {
        let text = self
            .payload
            .get_value(if self.payload.is_scalar { "" } else { &availability.path })
            .unwrap_or_default();
        let is_one_of = |configured_values: &[String], default_values: &[&str]| {
            if configured_values.is_empty() {
                contains_ignoring_case(default_values, text)
            } else {
                contains_ignoring_case(configured_values, text)
            }
        };
        let is_online = is_one_of(&availability.online_values, &DEFAULT_ONLINE_VALUES);
        if !is_online && !is_one_of(&availability.offline_values, &DEFAULT_OFFLINE_VALUES) {
            if !text.is_empty() && !availability.known_devices_only {
                result.reject_message("the availability payload is neither an online nor an offline value");
            }
            return None;
        }
        // A device's own will reports when it goes offline, so its online state may hold for the maximum
        // time. A bridge's will does not report a single device whose battery is empty.
        let hold_timeout =
            self.mapping.hold_timeout.or((!availability.is_site_wide).then_some(HoldTimeout::MAX));
        Some(Availability {
            is_online,
            hold_timeout,
            known_devices_only: availability.known_devices_only,
            is_delayed: availability.is_delayed,
        })
    }

    fn extract_readings(&self, update: &mut DeviceUpdate, result: &mut MappingResult) {
        let default_fields = [FieldMapping { path: "**".to_owned(), ..FieldMapping::default() }];
        let fields = if self.mapping.fields.is_empty() { &default_fields[..] } else { &self.mapping.fields };
        let path_prefix =
            self.get_capture("path").map(|levels| levels.replace('/', &PATH_SEPARATOR.to_string()));
        let initial_rejection_count = result.rejections.len();
        let constant_leaves: Vec<_> = fields
            .iter()
            .filter_map(|field| {
                Some(Leaf { path: field.path.clone(), text: Some(field.constant_value.as_deref()?.into()) })
            })
            .collect();
        let leaves = if constant_leaves.is_empty() { &self.payload.leaves } else { &constant_leaves };
        for (leaf_index, leaf) in leaves.iter().enumerate() {
            if self.mapping.time.as_ref().is_some_and(|time| match_glob(&time.path, &leaf.path).is_some()) {
                continue;
            }
            let path: Cow<str> = match &path_prefix {
                Some(prefix) if leaf.path.is_empty() => prefix.into(),
                Some(prefix) => format!("{prefix}{PATH_SEPARATOR}{}", leaf.path).into(),
                None => leaf.path.as_str().into(),
            };
            if let Some((field, wildcard_matches)) = find_field_mapping(fields, &path, leaf)
                && !field.is_skipped
            {
                let first_index = update.readings.len();
                self.extract_field(field, &path, &wildcard_matches, leaf, update, result);
                for (bit_index, reading) in (0..).zip(&mut update.readings[first_index..]) {
                    reading.position = encode_position(0, leaf_index, bit_index);
                }
            }
        }
        let is_blank =
            self.payload.leaves.iter().all(|leaf| leaf.text.as_deref().is_some_and(is_missing_value));
        let is_unexpected_scalar =
            self.payload.is_scalar && path_prefix.is_none() && fields.iter().any(|field| field.path == "**");
        if update.readings.is_empty()
            && result.rejections.len() == initial_rejection_count
            && (self.mapping.fields.is_empty() || is_unexpected_scalar)
            && !is_blank
        {
            result.reject_message("the payload contains no number and no on or off word");
        }
    }

    fn extract_field(
        &self,
        field: &FieldMapping,
        path: &str,
        wildcard_matches: &[&str],
        leaf: &Leaf,
        update: &mut DeviceUpdate,
        result: &mut MappingResult,
    ) {
        // In a field's templates, `{1}` is the text that the first wildcard of its path matched.
        let get_variable = |name: &str| {
            name.parse::<usize>()
                .ok()
                .and_then(|position| wildcard_matches.get(position.checked_sub(1)?).copied())
                .or_else(|| self.get_variable(name))
        };
        let metric = match &field.metric {
            Some(template) => render_template(template, get_variable),
            None if path.is_empty() => Ok(self.get_variable("metric").unwrap_or("value").to_owned()),
            None => Ok(path.to_owned()),
        };
        let unit = field.unit.as_deref().map(|template| render_template(template, get_variable)).transpose();
        let (metric, configured_unit) = match (metric, unit) {
            (Ok(metric), Ok(unit)) => (sanitize_name_segment(&metric), unit.filter(|unit| !unit.is_empty())),
            (Err(variable), _) | (_, Err(variable)) => {
                return result.reject_message(format!(
                    "the message has no field {variable:?} for the metric or the unit"
                ));
            }
        };
        let series = format!("{}/{}/{metric}", update.site, update.device.as_deref().unwrap_or_default());
        let mut add_reading = |metric: &str, unit: &str, value| {
            update.readings.push(Reading {
                metric: metric.to_owned(),
                unit: normalize_unit(unit).to_owned(),
                hold_timeout: field.hold_timeout.or(self.mapping.hold_timeout),
                off_delay: field.off_delay,
                position: 0,
                value,
            });
        };
        let Some(text) = leaf.text.as_deref().map(str::trim) else {
            return result.reject_series(series, "the payload is truncated inside the value");
        };
        let parsed = parse_value(field, text, self.mapping.decimal_mark);
        if parsed.is_ok() && is_rounded_integer(text) {
            result.rounded_series.push(series.clone());
        }
        match parsed {
            Ok((ReadingValue::Number(mask), _)) if !field.bit_metrics.is_empty() => {
                for (bit_index, bit_metric) in (0..64).zip(&field.bit_metrics) {
                    add_reading(bit_metric, "", ReadingValue::State(mask as u64 >> bit_index & 1 == 1));
                }
            }
            Ok((value, parsed_unit)) => {
                add_reading(&metric, configured_unit.as_deref().unwrap_or(parsed_unit), value)
            }
            Err(ValueError::Missing) if field.is_discovered && !text.is_empty() => {
                add_reading(&metric, "", ReadingValue::Unknown);
            }
            Err(ValueError::Missing) => {}
            Err(ValueError::Unrecognized) if field.ignores_text || field.has_recursive_wildcard() => {}
            Err(error @ ValueError::NotFinite) => {
                result.reject_series(series, error.to_string());
                add_reading(&metric, "", ReadingValue::Unknown);
            }
            Err(error) => result.reject_series(series, error.to_string()),
        }
    }
}

/// Returns the first of `fields` that matches `path`, and the text that each of its wildcards matched.
///
/// A field without a `metric` also matches the elements of an array at its path, because multi-channel
/// devices send an array where single-channel ones send a scalar.
fn find_field_mapping<'field, 'path>(
    fields: &'field [FieldMapping],
    path: &'path str,
    leaf: &Leaf,
) -> Option<(&'field FieldMapping, Vec<&'path str>)> {
    let array_path = path
        .rsplit_once(PATH_SEPARATOR)
        .filter(|(_, index)| index.parse::<u8>().is_ok() && !leaf.path.is_empty())
        .map(|(array_path, _)| array_path);
    fields.iter().find_map(|field| {
        let wildcard_matches = match_glob(&field.path, path)
            .or_else(|| match_glob(&field.path, array_path.filter(|_| field.metric.is_none())?))?;
        Some((field, wildcard_matches))
    })
}
