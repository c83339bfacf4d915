//! Series names, kinds and patterns.

use std::{borrow::Borrow, fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

pub(crate) const MAX_SEGMENT_BYTES: usize = 200;

/// The metric that is 1 while its device is online.
pub const ONLINE_METRIC: &str = "online";

/// The serialized names are stored and public.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum SeriesKind {
    #[serde(rename = "stream")]
    Stream,
    #[serde(rename = "event")]
    Event,
}

impl SeriesKind {
    pub const ALL: [SeriesKind; 2] = [SeriesKind::Stream, SeriesKind::Event];

    pub fn as_str(self) -> &'static str {
        match self {
            SeriesKind::Stream => "stream",
            SeriesKind::Event => "event",
        }
    }
}

impl fmt::Display for SeriesKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// The messages omit the invalid name, because they become rejection reasons, which are counted by message.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum NameError {
    #[error("a series name has three parts, site/device/metric")]
    WrongSegmentCount,
    #[error("a name cannot be empty")]
    Empty,
    #[error("a name cannot be longer than {MAX_SEGMENT_BYTES} bytes")]
    TooLong,
    #[error("a name cannot contain {0:?}")]
    ForbiddenCharacter(char),
}

pub fn is_forbidden_in_names(character: char) -> bool {
    character.is_control() || "/+#*".contains(character)
}

/// Validates the name of a site, device, metric or source. It must be usable as one MQTT topic level.
pub fn validate_name_segment(segment: &str) -> Result<(), NameError> {
    if segment.is_empty() {
        return Err(NameError::Empty);
    }
    if segment.len() > MAX_SEGMENT_BYTES {
        return Err(NameError::TooLong);
    }
    // Fast path: none of these ASCII characters is forbidden.
    if segment.bytes().all(|byte| matches!(byte, b'0'..=b'~' | b'-' | b'.')) {
        return Ok(());
    }
    match segment.chars().find(|character| is_forbidden_in_names(*character)) {
        Some(character) => Err(NameError::ForbiddenCharacter(character)),
        None => Ok(()),
    }
}

/// A validated name of the form `site/device/metric`. Clones share the text.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct SeriesName(Arc<str>);

impl SeriesName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the name of the [`ONLINE_METRIC`] series of the same device.
    pub fn online_series(&self) -> SeriesName {
        let device_prefix = &self.0[..self.0.len() - self.metric().len()];
        SeriesName(format!("{device_prefix}{ONLINE_METRIC}").into())
    }

    pub fn metric(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }
}

impl Borrow<str> for SeriesName {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for SeriesName {
    type Error = NameError;

    fn try_from(name: String) -> Result<Self, NameError> {
        name.parse()
    }
}

impl FromStr for SeriesName {
    type Err = NameError;

    fn from_str(name: &str) -> Result<Self, NameError> {
        SeriesNameRef::new(name).map(SeriesName::from)
    }
}

impl fmt::Display for SeriesName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A borrowed [`SeriesName`], validated without allocating.
#[derive(Debug, Clone, Copy)]
pub struct SeriesNameRef<'a>(pub(crate) &'a str);

impl<'a> SeriesNameRef<'a> {
    pub fn new(name: &'a str) -> Result<Self, NameError> {
        let mut segment_lengths = name.as_bytes().split(|byte| *byte == b'/').map(<[u8]>::len);
        let [Some(site_length), Some(_), Some(metric_length), None] =
            [(); 4].map(|()| segment_lengths.next())
        else {
            return Err(NameError::WrongSegmentCount);
        };
        let metric_start = name.len() - metric_length;
        [&name[..site_length], &name[site_length + 1..metric_start - 1], &name[metric_start..]]
            .into_iter()
            .try_for_each(validate_name_segment)?;
        Ok(SeriesNameRef(name))
    }

    pub fn as_str(self) -> &'a str {
        self.0
    }
}

impl From<SeriesNameRef<'_>> for SeriesName {
    fn from(name: SeriesNameRef) -> SeriesName {
        SeriesName(name.0.into())
    }
}

/// A glob over series names. `*` matches within one segment, and omitted trailing segments match anything.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String")]
pub struct SeriesPattern(String);

impl From<String> for SeriesPattern {
    fn from(pattern: String) -> Self {
        SeriesPattern::new(&pattern)
    }
}

impl SeriesPattern {
    /// A trailing `/` of `pattern` is ignored.
    pub fn new(pattern: &str) -> Self {
        SeriesPattern(
            pattern.strip_suffix('/').filter(|stripped| !stripped.is_empty()).unwrap_or(pattern).to_owned(),
        )
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the literal prefix that every matching name starts with.
    pub fn prefix(&self) -> &str {
        self.0.split('*').next().unwrap_or_default()
    }

    pub fn matches(&self, name: &str) -> bool {
        let mut segments = name.split('/');
        self.0.is_empty()
            || self
                .0
                .split('/')
                .all(|glob| segments.next().is_some_and(|segment| matches_glob(glob, segment)))
    }
}

fn matches_glob(glob: &str, text: &str) -> bool {
    let Some((prefix, after_prefix)) = glob.split_once('*') else { return glob == text };
    let (infixes, suffix) = after_prefix.rsplit_once('*').unwrap_or(("", after_prefix));
    let inner_text = text.strip_circumfix(prefix, suffix);
    infixes.split('*').fold(inner_text, |remaining, infix| Some(remaining?.split_once(infix)?.1)).is_some()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn serialized_forms_are_stable() {
        assert_eq!(json!(SeriesKind::ALL), json!(["stream", "event"]));
        assert_eq!(json!("a/b/c".parse::<SeriesName>().unwrap()), json!("a/b/c"));
        assert_eq!(json!(SeriesPattern::new("a/*")), json!("a/*"));
    }

    #[test]
    fn non_ascii_names_are_valid() {
        assert_eq!("état/厨房/θερμοκρασία".parse::<SeriesName>().unwrap().metric(), "θερμοκρασία");
    }

    #[test]
    fn invalid_name_reports_the_violated_rule() {
        let get_error = |name: &str| name.parse::<SeriesName>().unwrap_err();
        assert_eq!(get_error("a/b"), NameError::WrongSegmentCount);
        assert_eq!(get_error("a//c"), NameError::Empty);
        assert_eq!(get_error("a/b#/c"), NameError::ForbiddenCharacter('#'));
        assert_eq!(get_error("a/b/\n"), NameError::ForbiddenCharacter('\n'));
        assert_eq!(get_error(&format!("a/b/{}", "c".repeat(201))), NameError::TooLong);
    }

    #[test]
    fn wildcard_matches_within_one_segment() {
        let is_match = |pattern| SeriesPattern::new(pattern).matches("hotel/room101/temperature");
        for pattern in ["", "*", "hotel", "hotel/", "hotel/*/temperature", "*/r*1*1/temp*", "hotel/*101"] {
            assert!(is_match(pattern), "{pattern}");
        }
        for pattern in ["hot", "*/temperature", "hotel/room10*01", "*/*/*/*", "h*e"] {
            assert!(!is_match(pattern), "{pattern}");
        }
    }
}
