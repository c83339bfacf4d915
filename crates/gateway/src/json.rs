//! A lenient JSON parser that flattens a payload to its scalar values. It accepts the invalid JSON that
//! firmware produces, and a syntax error affects only the field that contains it.

use std::borrow::Cow;

/// Separates the keys of a path. It is not `.`, because keys can contain dots.
pub(crate) const PATH_SEPARATOR: char = '\u{1f}';

const MAX_DEPTH: usize = 16;
const MAX_PATH_BYTES: usize = 400;
const MAX_VALUES: usize = 20_000;

/// The payload exceeds a limit of the parser.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error(
    "the JSON payload exceeds the limit of {MAX_DEPTH} nesting levels, {MAX_VALUES} values or \
     {MAX_PATH_BYTES} bytes in a path"
)]
pub(crate) struct PayloadTooComplex;

/// A scalar value and its path.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Leaf<'a> {
    pub path: String,
    /// The value without quotes, so a quoted number equals an unquoted one. `None` if the payload ends inside
    /// it.
    pub text: Option<Cow<'a, str>>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Payload<'a> {
    pub leaves: Vec<Leaf<'a>>,
    /// Whether the payload is a single scalar instead of an object or an array.
    pub is_scalar: bool,
}

impl Payload<'_> {
    /// Returns the value at `dotted_path`, in which `.` separates the keys.
    pub fn get_value(&self, dotted_path: &str) -> Option<&str> {
        let has_path = |leaf: &&Leaf| {
            leaf.path.len() == dotted_path.len()
                && leaf.path.chars().zip(dotted_path.chars()).all(|(actual, expected)| {
                    actual == expected || (actual, expected) == (PATH_SEPARATOR, '.')
                })
        };
        self.leaves.iter().find(has_path)?.text.as_deref()
    }
}

/// Returns one payload for each element of an array of objects, or for each of several concatenated objects.
/// Any other `text` is one payload.
pub(crate) fn parse_payloads(text: &str) -> Result<Vec<Payload<'_>>, PayloadTooComplex> {
    let text = text.trim_matches(|character: char| {
        character.is_whitespace() || character == '\0' || character == '\u{feff}'
    });
    if !text.starts_with(['{', '[']) {
        let leaf = Leaf { path: String::new(), text: Some(text.trim_matches('"').into()) };
        return Ok(vec![Payload { leaves: vec![leaf], is_scalar: true }]);
    }
    let is_object_array =
        text.strip_prefix('[').is_some_and(|elements| elements.trim_start().starts_with('{'));
    let remaining = if is_object_array { &text[1..] } else { text };
    let mut parser = Parser { remaining, path: String::new(), leaves: Vec::new(), value_count: 0 };
    let mut payloads = Vec::new();
    while let Some(next) = parser.skip_separators()
        && (next == '{' || payloads.is_empty() || (is_object_array && !"]}".contains(next)))
    {
        parser.parse_value(0, false)?;
        // A key after the end of the object means that a surplus bracket closed it early.
        while parser.skip_separators() == Some('"') {
            parser.parse_members(0, true)?;
        }
        payloads.push(Payload { leaves: std::mem::take(&mut parser.leaves), is_scalar: false });
    }
    Ok(payloads)
}

struct Parser<'a> {
    remaining: &'a str,
    /// The path of the value being parsed.
    path: String,
    leaves: Vec<Leaf<'a>>,
    value_count: usize,
}

impl<'a> Parser<'a> {
    /// Skips whitespace and commas, and returns the next character without consuming it.
    fn skip_separators(&mut self) -> Option<char> {
        self.remaining = self
            .remaining
            .trim_start_matches(|character: char| character.is_whitespace() || character == ',');
        self.remaining.chars().next()
    }

    fn consume_until(&mut self, delimiters: &[char]) -> &'a str {
        let token;
        (token, self.remaining) =
            self.remaining.split_at(self.remaining.find(delimiters).unwrap_or(self.remaining.len()));
        token.trim()
    }

    /// Returns `None` if the closing `quote` is missing.
    fn parse_string(&mut self, quote: u8) -> Option<Cow<'a, str>> {
        let mut is_next_escaped = false;
        let content_length = self.remaining.bytes().skip(1).position(|byte| {
            let is_escaped = is_next_escaped;
            is_next_escaped = byte == b'\\' && !is_escaped;
            byte == quote && !is_escaped
        });
        let quoted;
        (quoted, self.remaining) =
            self.remaining.split_at(content_length.map_or(self.remaining.len(), |length| length + 2));
        let content = &quoted[1..content_length? + 1];
        let unescaped = content.contains('\\').then(|| serde_json::from_str::<String>(quoted).ok()).flatten();
        Some(unescaped.map_or(content.into(), Cow::Owned))
    }

    fn parse_value(&mut self, depth: usize, is_in_object: bool) -> Result<(), PayloadTooComplex> {
        self.value_count += 1;
        if depth > MAX_DEPTH || self.path.len() > MAX_PATH_BYTES || self.value_count > MAX_VALUES {
            return Err(PayloadTooComplex);
        }
        self.remaining = self.remaining.trim_start();
        let text = match self.remaining.as_bytes().first() {
            Some(bracket @ (b'{' | b'[')) => {
                self.remaining = &self.remaining[1..];
                return self.parse_members(depth, *bracket == b'{');
            }
            Some(quote @ (b'"' | b'\'')) => self.parse_string(*quote),
            _ => self.parse_unquoted(is_in_object).map(Cow::Borrowed),
        };
        self.leaves.push(Leaf { path: self.path.clone(), text });
        Ok(())
    }

    /// Returns `None` if the input ends with the token, which may then be truncated.
    fn parse_unquoted(&mut self, is_in_object: bool) -> Option<&'a str> {
        let input = self.remaining;
        let token = self.consume_until(&[',', '}', ']', '"', '\n']);
        // In an object, digits that follow a number and a comma, and are not a key, are a decimal fraction.
        if let Some(after_comma) = self.remaining.strip_prefix(',')
            && is_in_object
            && token.ends_with(|character: char| character.is_ascii_digit())
        {
            let after_digits = after_comma.trim_start_matches(|character: char| character.is_ascii_digit());
            if after_digits.len() < after_comma.len() && !after_digits.trim_start().starts_with(':') {
                self.remaining = after_digits;
            }
        }
        (!self.remaining.is_empty()).then(|| input[..input.len() - self.remaining.len()].trim())
    }

    /// Parses the members of an object or the elements of an array, up to and including the closing bracket.
    fn parse_members(&mut self, depth: usize, is_object: bool) -> Result<(), PayloadTooComplex> {
        let parent_path_length = self.path.len();
        for index in 0.. {
            let key = match self.skip_separators() {
                None => break,
                Some('}' | ']') => {
                    self.remaining = &self.remaining[1..];
                    break;
                }
                Some(_) if !is_object => index.to_string().into(),
                Some(quote @ ('"' | '\'')) => self.parse_string(quote as u8).unwrap_or_default(),
                Some(_) => self.consume_until(&[':', ',', '}', ']']).into(),
            };
            if is_object {
                let Some(after_colon) = self.remaining.trim_start().strip_prefix(':') else { continue };
                self.remaining = after_colon;
            }
            self.path.extend((depth > 0).then_some(PATH_SEPARATOR));
            self.path.push_str(&key);
            self.parse_value(depth + 1, is_object)?;
            self.path.truncate(parent_path_length);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Formats each leaf as `path=text`, with `!` for a truncated value and `|` between payloads.
    fn format_leaves(text: &str) -> String {
        let format_leaf = |Leaf { path, text }: &Leaf| {
            format!("{}={}", path.replace(PATH_SEPARATOR, "."), text.as_deref().unwrap_or("!"))
        };
        let format_payload =
            |payload: &Payload| Vec::from_iter(payload.leaves.iter().map(format_leaf)).join(" ");
        Vec::from_iter(parse_payloads(text).unwrap().iter().map(format_payload)).join(" | ")
    }

    #[test]
    fn syntax_error_affects_only_its_own_field() {
        for (text, expected) in [
            (r#"{"t":nan,"h":41,"p":null}"#, "t=nan h=41 p=null"),
            ("\u{feff}{t: 21., 'h':'41',}\0", "t=21. h=41"),
            (r#"{"t":,"h":41}"#, "t= h=41"),
            (r#"{"t":21,5,"h":41,0}"#, "t=21,5 h=41,0"),
            (r#"{"t":21 "h":41}"#, "t=21 h=41"),
            (r#"{"a":{"b":[1,2]},"c\u00b0":"x\"y","h":4"#, "a.b.0=1 a.b.1=2 c°=x\"y h=!"),
            (r#"{"t":1],"h":{"x":2}},"z":3}"#, "t=1 h.x=2 z=3"),
            (r#"[{"t":1},{"t":2}]"#, "t=1 | t=2"),
            (" \"21.5\"\n", "=21.5"),
        ] {
            assert_eq!(format_leaves(text), expected, "{text}");
        }
    }
}
