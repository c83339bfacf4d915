//! A lenient parser for the InfluxDB line protocol.
//!
//! Its error messages omit the invalid text, because they become rejection reasons, which are counted by message.

use std::borrow::Cow;

use tidemill_core::{Labels, Timestamp};

use crate::{datetime::parse_epoch, numbers::is_rounded_integer};

const SYNTAX_ERROR: &str = "a line must look like measurement,tag=value field=1 1700000000000000000";

#[derive(Debug, Clone, PartialEq)]
pub struct Line {
    /// The measurement followed by its tags sorted by name, which is InfluxDB's series key.
    pub device: String,
    /// The tags that have a value.
    pub labels: Labels,
    /// The name of each field that is not a string, with its value or parse error.
    pub fields: Vec<(String, Result<FieldValue, &'static str>)>,
    /// The names of the string fields.
    pub text_fields: Vec<String>,
    /// The names of the fields whose integer was rounded to the nearest double.
    pub rounded_fields: Vec<String>,
    /// `Some(0)` if the timestamp is too small to come from a clock that was set.
    pub time: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum FieldValue {
    Number(f64),
    State(bool),
}

impl Line {
    /// Returns `None` for an empty line or a comment.
    pub fn parse_line(text: &str) -> Option<Result<Line, &'static str>> {
        Some(text.trim()).filter(|text| !text.is_empty() && !text.starts_with('#')).map(Line::parse_content)
    }

    fn parse_content(text: &str) -> Result<Line, &'static str> {
        let (series_key, after_key) = split_unescaped(text, b' ', false);
        let (measurement, tag_set) = split_unescaped(series_key, b',', false);
        let (field_set, timestamp) = split_unescaped(after_key.ok_or(SYNTAX_ERROR)?.trim_start(), b' ', true);

        let mut labels: Labels = split_pairs(tag_set, false)
            .map(|tag| tag.map(|(name, value)| (name.into_owned(), unescape(value).into_owned())))
            .collect::<Option<_>>()
            .ok_or(SYNTAX_ERROR)?;
        labels.retain(|_, value| !value.is_empty());
        let fields: Vec<_> = split_pairs(Some(field_set.trim_end_matches(',')), true)
            .collect::<Option<_>>()
            .ok_or(SYNTAX_ERROR)?;
        let (text_fields, fields): (Vec<_>, Vec<_>) =
            fields.into_iter().partition(|(_, value)| value.starts_with('"'));
        Ok(Line {
            device: labels.iter().fold(unescape(measurement).into_owned(), |device, (name, value)| {
                format!("{device},{name}={value}")
            }),
            labels,
            text_fields: text_fields.into_iter().map(|(name, _)| name.into_owned()).collect(),
            rounded_fields: fields
                .iter()
                .filter(|(_, value)| is_rounded_integer(value))
                .map(|(name, _)| name.to_string())
                .collect(),
            fields: fields
                .into_iter()
                .map(|(name, value)| (name.into_owned(), parse_field_value(value)))
                .collect(),
            time: timestamp.map(|timestamp| parse_line_timestamp(timestamp.trim())).transpose()?,
        })
    }
}

/// Splits `text` at the first `separator` that is not escaped. If `allow_quotes` is true, separators inside
/// double quotes are skipped too.
fn split_unescaped(text: &str, separator: u8, allow_quotes: bool) -> (&str, Option<&str>) {
    let mut is_escaped = false;
    let mut is_quoted = false;
    for (index, byte) in text.bytes().enumerate() {
        if byte == separator && !is_escaped && !is_quoted {
            return (&text[..index], Some(&text[index + 1..]));
        }
        is_quoted ^= allow_quotes && byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
    }
    (text, None)
}

/// Yields the unescaped name and the raw value of each comma-separated `name=value`, or `None` for a malformed pair.
fn split_pairs(text: Option<&str>, allow_quotes: bool) -> impl Iterator<Item = Option<(Cow<'_, str>, &str)>> {
    let mut remaining = text;
    std::iter::from_fn(move || {
        let pair;
        (pair, remaining) = split_unescaped(remaining?, b',', allow_quotes);
        let (name, value) = split_unescaped(pair, b'=', false);
        Some(value.filter(|_| !name.is_empty()).map(|value| (unescape(name), value)))
    })
}

fn unescape(text: &str) -> Cow<'_, str> {
    if text.contains('\\') {
        text.replace("\\ ", " ").replace("\\,", ",").replace("\\=", "=").into()
    } else {
        text.into()
    }
}

fn parse_field_value(text: &str) -> Result<FieldValue, &'static str> {
    match text {
        "t" | "T" | "true" | "True" | "TRUE" => Ok(FieldValue::State(true)),
        "f" | "F" | "false" | "False" | "FALSE" => Ok(FieldValue::State(false)),
        _ => {
            let number =
                text.trim_end_matches(['i', 'u']).parse().ok().filter(|number: &f64| number.is_finite());
            number.map(FieldValue::Number).ok_or("the value is not a number")
        }
    }
}

fn parse_line_timestamp(text: &str) -> Result<Timestamp, &'static str> {
    parse_epoch(text)
        .or(text.parse::<u32>().ok().map(|_| Timestamp::UNIX_EPOCH))
        .ok_or("the time is not an epoch time")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaped_and_quoted_separators_do_not_split_a_line() {
        let text =
            r#"air,room=north\ wing,a=1 temp=20.5,note="x, y=\" z",co2=612i,door=t 1773144000000000000"#;
        let line = Line::parse_line(text).unwrap().unwrap();
        let expected_fields = [
            ("temp", FieldValue::Number(20.5)),
            ("co2", FieldValue::Number(612.0)),
            ("door", FieldValue::State(true)),
        ];
        assert_eq!(line.device, "air,a=1,room=north wing");
        assert_eq!(line.time, Some(Timestamp::from_millis(1_773_144_000_000)));
        assert_eq!(line.fields, expected_fields.map(|(name, value)| (name.to_owned(), Ok(value))));
    }
}
