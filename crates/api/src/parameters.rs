//! Groups of query parameters that several routes share.
//!
//! The doc comments of their fields are the descriptions in the OpenAPI document.

use std::{fmt::Display, str::FromStr};

use jiff::tz::TimeZone;
use serde::{Deserialize, Deserializer, de::Error};
use tidemill_core::{
    SeriesName, SeriesPattern, Timestamp, VALID_TIME_RANGE, boundaries::Step, thresholds::Thresholds,
};
use tidemill_parsers::{parse_step, parse_time_zone, parse_timestamp};
use tidemill_query::{Binning, Selector, SeriesRequest, TimeBounds};
use utoipa::IntoParams;

use crate::{encoding::Format, error::ApiError};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct SeriesParameter {
    /// The name of one series, as site/device/metric
    #[serde(rename = "series", deserialize_with = "deserialize_from_str")]
    #[param(value_type = String)]
    pub name: SeriesName,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct SelectorParameters {
    /// The name of a series, as site/device/metric. Without series, match and label, all series are selected.
    #[serde(default, rename = "series")]
    names: Vec<String>,
    /// A pattern in which * matches within one segment, and omitted trailing segments match anything
    #[serde(default, rename = "match")]
    patterns: Vec<String>,
    /// A required label, such as floor=3, or floor=* for any value
    #[serde(default, rename = "label")]
    labels: Vec<String>,
}

impl SelectorParameters {
    /// Returns the name of a parameter of this group that the request contains.
    pub fn find_given_name(&self) -> Option<&'static str> {
        [("series", &self.names), ("match", &self.patterns), ("label", &self.labels)]
            .into_iter()
            .find_map(|(name, values)| (!values.is_empty()).then_some(name))
    }

    pub fn into_selector(self) -> Result<Selector, ApiError> {
        if let ([name], [], []) = (&self.names[..], &self.patterns[..], &self.labels[..])
            && !name.contains('*')
        {
            return name
                .parse()
                .map(Selector::Exact)
                .map_err(|error| ApiError::invalid_parameter("series", error));
        }
        let labels = self.labels.iter().map(|text| parse_label(text)).collect::<Result<_, _>>()?;
        let mut patterns: Vec<_> =
            self.names.into_iter().chain(self.patterns).map(SeriesPattern::from).collect();
        if patterns.is_empty() {
            patterns.push(SeriesPattern::default());
        }
        Ok(Selector::Matching(patterns, labels))
    }

    pub fn into_series_request(self, group: GroupParameter) -> Result<SeriesRequest, ApiError> {
        Ok(SeriesRequest { selector: self.into_selector()?, group_by: group.label })
    }
}

fn parse_label(text: &str) -> Result<(String, String), ApiError> {
    let (name, value) = text.split_once('=').ok_or_else(|| {
        ApiError::invalid_parameter(
            "label",
            format!("{text:?} is not of the form NAME=VALUE, such as floor=3"),
        )
    })?;
    Ok((name.to_owned(), value.to_owned()))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct GroupParameter {
    /// The label to group by, or * for a single group
    #[serde(rename = "group")]
    label: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct TimeZoneParameter {
    /// An IANA time zone or a UTC offset. It applies to day boundaries and to times without an offset.
    #[serde(default, rename = "tz", deserialize_with = "deserialize_time_zone")]
    #[param(value_type = Option<String>)]
    pub zone: Option<TimeZone>,
}

impl TimeZoneParameter {
    /// Parses `text`, the value of the parameter `name`, and clamps the result to the valid time range.
    pub fn parse_time(&self, name: &str, text: &str, now: Timestamp) -> Result<Timestamp, ApiError> {
        let time = parse_timestamp(&restore_offset_sign(text), now, self.zone.as_ref())
            .map_err(|error| ApiError::invalid_parameter(name, error))?;
        Ok(time.clamp(VALID_TIME_RANGE.from, VALID_TIME_RANGE.to))
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct RangeParameters {
    /// The start of the range: RFC 3339, epoch milliseconds, now, or relative such as -2h
    from: Option<String>,
    /// The exclusive end of the range, in the same formats as from
    to: Option<String>,
}

impl RangeParameters {
    pub fn to_bounds(&self, time_zone: &TimeZoneParameter, now: Timestamp) -> Result<TimeBounds, ApiError> {
        let parse = |name, text: &Option<String>| {
            text.as_deref().map(|text| time_zone.parse_time(name, text, now)).transpose()
        };
        Ok(TimeBounds { from: parse("from", &self.from)?, to: parse("to", &self.to)? })
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct BinningParameters {
    /// The width of a bin, such as 100ms, 1m, 6h, 1d, 1w or 1mo
    #[serde(default, deserialize_with = "deserialize_step")]
    #[param(value_type = Option<String>)]
    step: Option<Step>,
    /// Instead of step, the maximum number of bins
    #[serde(rename = "points")]
    max_points: Option<usize>,
}

impl BinningParameters {
    pub fn into_binning(self, time_zone: TimeZoneParameter) -> Binning {
        Binning { step: self.step, max_points: self.max_points, time_zone: time_zone.zone }
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct ThresholdParameters {
    /// Values below this are out of range
    below: Option<f64>,
    /// Values above this are out of range
    above: Option<f64>,
}

impl ThresholdParameters {
    /// Fails if neither threshold is given.
    pub fn to_thresholds(&self) -> Result<Thresholds, ApiError> {
        Thresholds::new(self.below, self.above).map_err(ApiError::bad_request)
    }

    pub fn to_thresholds_or_unbounded(&self) -> Result<Thresholds, ApiError> {
        if self.below.or(self.above).is_some() { self.to_thresholds() } else { Ok(Thresholds::UNBOUNDED) }
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct FormatParameter {
    /// The response format. rows is JSON with one object per row.
    #[serde(default, rename = "format")]
    #[param(inline)]
    pub value: Format,
}

/// URL decoding turns the unescaped `+` of a UTC offset into a space. This restores it.
fn restore_offset_sign(text: &str) -> String {
    match text.rsplit_once(' ') {
        Some((time, offset)) if offset.len() <= "hh:mm".len() && (time.is_empty() || time.contains(':')) => {
            format!("{time}+{offset}")
        }
        _ => text.to_owned(),
    }
}

pub(crate) fn deserialize_from_str<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    deserializer: D,
) -> Result<T, D::Error> {
    String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
}

fn deserialize_step<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Step>, D::Error> {
    parse_step(&String::deserialize(deserializer)?).map(Some).map_err(D::Error::custom)
}

fn deserialize_time_zone<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<TimeZone>, D::Error> {
    parse_time_zone(&restore_offset_sign(&String::deserialize(deserializer)?))
        .map(Some)
        .map_err(D::Error::custom)
}
