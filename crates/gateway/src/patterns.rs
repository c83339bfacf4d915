//! The three pattern syntaxes of a mapping: topics with captures, paths with wildcards, and templates.

use serde::Deserialize;

use crate::json::PATH_SEPARATOR;

/// The name of each capture of a [`TopicPattern`], and the text that it matched.
pub(crate) type Captures<'a> = Vec<(&'a str, &'a str)>;

/// An MQTT filter in which `{name}` captures one level, and `{name...}` captures one or more.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct TopicPattern {
    pub text: String,
    /// The levels before the multi-level wildcard, or all levels if there is none.
    leading_levels: Vec<LevelPattern>,
    multi_level: Option<MultiLevelWildcard>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct MultiLevelWildcard {
    /// Empty for `#`.
    capture_name: String,
    trailing_levels: Vec<LevelPattern>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum LevelPattern {
    Literal(String),
    /// The name is empty for `+`.
    Capture(String),
}

impl TryFrom<String> for TopicPattern {
    type Error = String;

    fn try_from(text: String) -> Result<TopicPattern, String> {
        let mut pattern = TopicPattern::default();
        for level in text.split('/') {
            let capture_name =
                level
                    .strip_prefix('{')
                    .and_then(|level| level.strip_suffix('}'))
                    .or(["+", "#"].contains(&level).then_some(""));
            let multi_level_name =
                capture_name.and_then(|name| name.strip_suffix("...")).or((level == "#").then_some(""));
            let follows_hash =
                pattern.multi_level.as_ref().is_some_and(|wildcard| wildcard.capture_name.is_empty());
            if text.is_empty()
                || follows_hash
                || (multi_level_name.is_some() && pattern.multi_level.is_some())
                || (capture_name.is_none() && level.contains(['+', '#', '{', '}']))
            {
                return Err(format!(
                    "{text:?} is not a topic pattern: each level must be a literal, + or {{name}}, \
                     except for at most one {{name...}} or a final #"
                ));
            }
            let level_pattern = match capture_name {
                Some(name) => LevelPattern::Capture(name.to_owned()),
                None => LevelPattern::Literal(level.to_owned()),
            };
            match (multi_level_name, &mut pattern.multi_level) {
                (Some(name), _) => {
                    pattern.multi_level = Some(MultiLevelWildcard {
                        capture_name: name.to_owned(),
                        trailing_levels: Vec::new(),
                    });
                }
                (None, Some(wildcard)) => wildcard.trailing_levels.push(level_pattern),
                (None, None) => pattern.leading_levels.push(level_pattern),
            }
        }
        Ok(TopicPattern { text, ..pattern })
    }
}

impl TopicPattern {
    /// Returns an MQTT filter that matches at least the topics that this pattern matches.
    pub fn to_mqtt_filter(&self) -> String {
        let levels = self.leading_levels.iter().map(|level| match level {
            LevelPattern::Literal(text) => text,
            LevelPattern::Capture(_) => "+",
        });
        levels.chain(self.multi_level.as_ref().map(|_| "#")).collect::<Vec<_>>().join("/")
    }

    /// Returns `None` if `topic` does not match.
    pub fn match_topic<'a>(&'a self, topic: &'a str) -> Option<Captures<'a>> {
        let mut captures = Vec::new();
        let mut match_level = |pattern: &'a LevelPattern, level: &'a str| match pattern {
            LevelPattern::Literal(literal) => (literal == level).then_some(()),
            LevelPattern::Capture(name) => {
                captures.push((name.as_str(), level));
                Some(())
            }
        };
        // `remaining` is `None` once all levels are consumed, whereas `Some("")` is one empty level.
        let mut remaining = Some(topic);
        for pattern in &self.leading_levels {
            let levels = remaining?;
            let level;
            (level, remaining) =
                levels.split_once('/').map_or((levels, None), |(first, tail)| (first, Some(tail)));
            match_level(pattern, level)?;
        }
        let Some(wildcard) = &self.multi_level else { return remaining.is_none().then_some(captures) };
        for pattern in wildcard.trailing_levels.iter().rev() {
            let (head, level) = remaining?.rsplit_once('/')?;
            match_level(pattern, level)?;
            remaining = Some(head);
        }
        if !wildcard.capture_name.is_empty() {
            captures.push((&wildcard.capture_name, remaining?));
        }
        Some(captures)
    }
}

/// Returns the text that each wildcard of `pattern` matched, or `None` if `text` does not match.
///
/// `*` matches within one key of a path, and `**` across keys. Both are greedy. A `.` also matches
/// [`PATH_SEPARATOR`].
pub(crate) fn match_glob<'a>(pattern: &str, text: &'a str) -> Option<Vec<&'a str>> {
    let (literal, after_star) =
        pattern.split_once('*').map_or((pattern, None), |(literal, tail)| (literal, Some(tail)));
    let (text_prefix, remaining_text) = text.split_at_checked(literal.len())?;
    let is_prefix_equal = text_prefix
        .bytes()
        .zip(literal.bytes())
        .all(|(actual, expected)| actual == expected || (actual, expected) == (PATH_SEPARATOR as u8, b'.'));
    if !is_prefix_equal {
        return None;
    }
    let Some(after_star) = after_star else { return remaining_text.is_empty().then(Vec::new) };
    let (max_length, remaining_pattern) = match after_star.strip_prefix('*') {
        Some(after_double_star) => (remaining_text.len(), after_double_star),
        None => (remaining_text.find(PATH_SEPARATOR).unwrap_or(remaining_text.len()), after_star),
    };
    (0..=max_length).rev().filter(|length| remaining_text.is_char_boundary(*length)).find_map(|length| {
        let mut wildcard_matches = match_glob(remaining_pattern, &remaining_text[length..])?;
        wildcard_matches.insert(0, &remaining_text[..length]);
        Some(wildcard_matches)
    })
}

/// Replaces each `{name}` and `{name|default}` in `template`. The error is a name without a value or a
/// default.
pub(crate) fn render_template<'value, 'template>(
    template: &'template str,
    get_variable: impl Fn(&str) -> Option<&'value str>,
) -> Result<String, &'template str> {
    let mut rendered = String::new();
    let mut remaining = template;
    while let Some((literal, after_brace)) = remaining.split_once('{')
        && let Some((placeholder, tail)) = after_brace.split_once('}')
    {
        let (name, default) =
            placeholder.split_once('|').map_or((placeholder, None), |(name, default)| (name, Some(default)));
        rendered.push_str(literal);
        rendered.push_str(get_variable(name).map_or(default, Some).ok_or(name)?);
        remaining = tail;
    }
    Ok(rendered + remaining)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn multi_level_capture_may_precede_other_levels() {
        let pattern = TopicPattern::try_from("z/{device...}/availability".to_owned()).unwrap();
        assert_eq!(
            pattern.match_topic("z/floor 2/desk/availability"),
            Some(vec![("device", "floor 2/desk")])
        );
        assert_eq!(pattern.match_topic("z/availability"), None);
        assert_eq!(pattern.to_mqtt_filter(), "z/#");
    }

    #[test]
    fn invalid_topic_patterns_do_not_parse() {
        for text in ["a/#/b", "a{b}", "{a...}/{b...}", ""] {
            assert!(TopicPattern::try_from(text.to_owned()).is_err(), "{text:?}");
        }
    }

    #[test]
    fn single_star_matches_within_one_key() {
        let path = format!("params{PATH_SEPARATOR}switch:0{PATH_SEPARATOR}pm2.5");
        assert_eq!(match_glob("params.*:*.pm2.5", &path), Some(vec!["switch", "0"]));
        assert_eq!(match_glob("params.*", &path), None);
        assert!(match_glob("**", &path).is_some());
    }
}
