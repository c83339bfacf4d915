//! Numbers with a decimal point or comma, optional thousands separators, and an optional trailing unit.

const MAX_UNIT_CHARS: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DecimalSeparator {
    Point,
    Comma,
}

impl DecimalSeparator {
    fn as_char(self) -> char {
        if self == DecimalSeparator::Point { '.' } else { ',' }
    }

    /// Returns the other separator, which groups thousands where `self` is the decimal separator.
    pub fn thousands_separator(self) -> DecimalSeparator {
        if self == DecimalSeparator::Point { DecimalSeparator::Comma } else { DecimalSeparator::Point }
    }
}

/// What one number indicates about the decimal separator of its source.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SeparatorEvidence {
    /// The number contains no point or comma.
    None,
    Certain(DecimalSeparator),
    /// The character could be the decimal separator or a thousands separator, as in `1,234`.
    Ambiguous(DecimalSeparator),
}

/// A tokenized number, whose value depends on which decimal separator is assumed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct NumberLiteral<'a> {
    is_negative: bool,
    /// The unsigned number, including its separators and exponent.
    digits: &'a str,
    /// Empty if the number has no unit.
    pub unit: &'a str,
}

/// Returns true for the spaces and apostrophes that some locales use as thousands separators.
fn is_group_separator(character: char) -> bool {
    matches!(character, ' ' | '\'' | '\u{2019}' | '\u{a0}' | '\u{202f}' | '\u{2009}')
}

/// Returns true if the `suffix` of a number is empty or a plausible unit. Any other suffix makes the text a
/// date, a version or an identifier. The only digits allowed are trailing exponents, as in `m3`.
fn is_unit(suffix: &str) -> bool {
    suffix.is_empty()
        || (suffix.starts_with(|c: char| c.is_alphabetic() || "%°‰\u{2103}\u{2109}".contains(c))
            && suffix.chars().count() <= MAX_UNIT_CHARS
            && !suffix
                .trim_end_matches(['2', '3'])
                .contains(|c: char| c.is_ascii_digit() || c.is_whitespace()))
}

/// Returns whether `text` is an integer beyond 2^53 that a double cannot represent exactly.
pub fn is_rounded_integer(text: &str) -> bool {
    const MAX_EXACT_INTEGER: f64 = (1_u64 << 53) as f64;
    const MIN_DIGIT_COUNT: usize = 16;
    let literal = Some(text).filter(|text| text.len() >= MIN_DIGIT_COUNT).and_then(NumberLiteral::parse);
    literal.filter(|literal| !literal.digits.contains(['e', 'E'])).is_some_and(|literal| {
        let magnitude = literal.to_f64_inferred().map_or(0.0, f64::abs);
        let digits = String::from_iter(literal.digits.chars().filter(char::is_ascii_digit));
        magnitude >= MAX_EXACT_INTEGER
            && !digits.trim_start_matches('0').starts_with(&format!("{magnitude:.0}"))
    })
}

impl<'a> NumberLiteral<'a> {
    /// Splits `text` into sign, digits and unit. Parentheses mean a negative number, as in accounting.
    pub fn parse(text: &'a str) -> Option<NumberLiteral<'a>> {
        let text = text.trim();
        let after_minus = text.strip_prefix(['-', '\u{2212}']).or_else(|| text.strip_circumfix('(', ')'));
        let unsigned = after_minus.or(text.strip_prefix('+')).unwrap_or(text);
        let after_mantissa = unsigned.trim_start_matches(|c: char| {
            c.is_ascii_digit() || c == '.' || c == ',' || is_group_separator(c)
        });
        let exponent = after_mantissa
            .strip_prefix(['e', 'E'])
            .map(|exponent| exponent.strip_prefix(['+', '-']).unwrap_or(exponent))
            .filter(|exponent| exponent.starts_with(|c: char| c.is_ascii_digit()));
        let unit = exponent
            .map_or(after_mantissa, |exponent| exponent.trim_start_matches(|c: char| c.is_ascii_digit()));
        let digits = unsigned[..unsigned.len() - unit.len()].trim_end_matches(is_group_separator);
        let is_hexadecimal = digits == "0" && unit.starts_with(['x', 'X']);
        let is_number = is_unit(unit) && !is_hexadecimal && digits.contains(|c: char| c.is_ascii_digit());
        is_number.then_some(NumberLiteral { is_negative: after_minus.is_some(), digits, unit })
    }

    pub fn separator_evidence(&self) -> SeparatorEvidence {
        let Some(index) = self.digits.rfind(['.', ',']) else { return SeparatorEvidence::None };
        let separator = if self.digits[index..].starts_with('.') {
            DecimalSeparator::Point
        } else {
            DecimalSeparator::Comma
        };
        let (before, after) = (&self.digits[..index], &self.digits[index + 1..]);
        let ends_with_group = after.len() == 3 && after.bytes().all(|byte| byte.is_ascii_digit());
        if before.contains(separator.as_char()) {
            // A repeated separator groups thousands, so the decimal separator is the other one.
            SeparatorEvidence::Certain(separator.thousands_separator())
        } else if ends_with_group && (1..=3).contains(&before.len()) && !before.starts_with('0') {
            SeparatorEvidence::Ambiguous(separator)
        } else {
            SeparatorEvidence::Certain(separator)
        }
    }

    /// Returns the value with the given decimal `separator`, or `None` if it is malformed or not finite.
    pub fn to_f64(&self, separator: DecimalSeparator) -> Option<f64> {
        let can_parse_directly = separator == DecimalSeparator::Point || !self.digits.contains('.');
        let plain_value = if can_parse_directly { self.digits.parse().ok() } else { None };
        let value: f64 = plain_value.or_else(|| {
            let (integer, fraction) =
                self.digits.split_once(separator.as_char()).unwrap_or((self.digits, ""));
            let groups: Vec<_> = integer
                .split(|c| c == separator.thousands_separator().as_char() || is_group_separator(c))
                .collect();
            let has_valid_groups = groups.len() == 1
                || ((1..=3).contains(&groups[0].len()) && groups[1..].iter().all(|group| group.len() == 3));
            format!("{}.{fraction}", groups.concat()).parse().ok().filter(|_| has_valid_groups)
        })?;
        value.is_finite().then_some(if self.is_negative { -value } else { value })
    }

    /// Returns the value without context: a single point or comma is the decimal
    /// separator.
    pub fn to_f64_inferred(&self) -> Option<f64> {
        self.to_f64(match self.separator_evidence() {
            SeparatorEvidence::Certain(separator) | SeparatorEvidence::Ambiguous(separator) => separator,
            SeparatorEvidence::None => DecimalSeparator::Point,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_number(text: &str) -> Option<f64> {
        NumberLiteral::parse(text)?.to_f64_inferred()
    }

    #[test]
    fn common_notations_give_the_same_value() {
        for text in [
            "-1234.5",
            " -1234,5 ",
            "\u{2212}1 234,5",
            "-1,234.50",
            "-1.234,5 °C",
            "-1.2345E+3",
            "(1234.5)",
            "-01234.5m3",
            "-1'234.5%",
        ] {
            assert_eq!(parse_number(text), Some(-1234.5), "{text}");
        }
    }

    #[test]
    fn dates_versions_and_identifiers_are_not_numbers() {
        for text in [
            "",
            "-",
            "1.2.3",
            "2024-01-05",
            "10:30",
            "192.168.1.20",
            "12 34",
            "1e999",
            "inf",
            "nan",
            "0316A279",
            "0x1F",
            "0xFF",
            "1,2,3",
        ] {
            assert_eq!(parse_number(text), None, "{text}");
        }
    }

    #[test]
    fn integer_is_rounded_only_if_no_double_equals_it() {
        for (text, expected) in [
            ("9007199254740992", false),
            ("9007199254740993", true),
            ("9007199254740994", false),
            ("-9,007,199,254,740,993 Wh", true),
            ("18446744073709551615u", true),
            ("9007199254740993.0", true),
            ("0.12345678901234567890", false),
            ("1.2345678901234567e30", false),
        ] {
            assert_eq!(is_rounded_integer(text), expected, "{text}");
        }
    }

    #[test]
    fn separator_is_ambiguous_only_if_it_could_group_thousands() {
        for (text, expected) in [
            ("1,234", SeparatorEvidence::Ambiguous(DecimalSeparator::Comma)),
            ("0,234", SeparatorEvidence::Certain(DecimalSeparator::Comma)),
            ("1234,567", SeparatorEvidence::Certain(DecimalSeparator::Comma)),
            ("1,234,567", SeparatorEvidence::Certain(DecimalSeparator::Point)),
            ("12", SeparatorEvidence::None),
        ] {
            assert_eq!(NumberLiteral::parse(text).unwrap().separator_evidence(), expected, "{text}");
        }
    }
}
