//! Parses the text of one field as a number or an on/off state.

use tidemill_parsers::{
    is_missing_value,
    numbers::{DecimalSeparator, NumberLiteral, SeparatorEvidence},
    parse_state,
};

use crate::{
    mapping::{DecimalMark, FieldMapping},
    update::ReadingValue,
};

#[derive(Debug, thiserror::Error)]
pub(crate) enum ValueError {
    /// The text is empty or a placeholder such as `null`.
    #[error("the value is missing")]
    Missing,
    #[error("the value is neither a number nor an on or off word")]
    Unrecognized,
    #[error(
        "the comma in the number is ambiguous; in the mapping or preset, set decimal = \"comma\" if it is the \
         decimal mark, or decimal = \"point\" if it separates thousands"
    )]
    AmbiguousComma,
    /// The text is NaN, an infinity or Arduino's `ovf`, or scaling overflowed.
    #[error("the value is not a finite number")]
    NotFinite,
    #[error("the value is below {minimum}, the minimum of the field's valid range")]
    BelowRange { minimum: f64 },
    #[error("the value is above {maximum}, the maximum of the field's valid range")]
    AboveRange { maximum: f64 },
}

pub(crate) fn contains_ignoring_case(candidates: &[impl AsRef<str>], text: &str) -> bool {
    candidates.iter().any(|candidate| candidate.as_ref().eq_ignore_ascii_case(text))
}

/// Returns the value and the unit that follows it in `text`, which may be empty. `decimal_mark` is that of
/// the mapping.
pub(crate) fn parse_value<'a>(
    field: &FieldMapping,
    text: &'a str,
    decimal_mark: Option<DecimalMark>,
) -> Result<(ReadingValue, &'a str), ValueError> {
    let has_custom_states = !field.on_values.is_empty() || !field.off_values.is_empty();
    let state = match text {
        _ if contains_ignoring_case(&field.on_values, text) => Some(true),
        _ if contains_ignoring_case(&field.off_values, text) => Some(false),
        _ if has_custom_states => None,
        "0" | "1" if field.is_event => Some(text == "1"),
        _ => parse_state(text),
    };
    if let Some(is_on) = state {
        return Ok((ReadingValue::State(is_on), ""));
    }
    let parse_hexadecimal = || {
        let digits = text.strip_prefix("0x").filter(|_| !field.has_recursive_wildcard())?;
        Some((u32::from_str_radix(digits, 16).ok()?.into(), ""))
    };
    if has_custom_states || field.is_event {
        return Err(classify_invalid_text(text));
    }
    let decimal = parse_decimal(text, field.decimal_mark.or(decimal_mark))?;
    let (raw_number, unit) = decimal.or_else(parse_hexadecimal).ok_or_else(|| classify_invalid_text(text))?;
    let number = scale_number(field, raw_number)?;
    match field.valid_range {
        Some([minimum, _]) if number < minimum => Err(ValueError::BelowRange { minimum }),
        Some([_, maximum]) if number > maximum => Err(ValueError::AboveRange { maximum }),
        _ => Ok((ReadingValue::Number(number), unit)),
    }
}

/// Returns `None` if `text` is not a decimal number. A lone point is always the decimal mark, as in JSON.
fn parse_decimal(text: &str, decimal_mark: Option<DecimalMark>) -> Result<Option<(f64, &str)>, ValueError> {
    let Some(literal) = NumberLiteral::parse(text) else { return Ok(None) };
    let separator = match literal.separator_evidence() {
        SeparatorEvidence::Certain(separator) => separator,
        SeparatorEvidence::Ambiguous(DecimalSeparator::Comma) => match decimal_mark {
            Some(DecimalMark::Comma) => DecimalSeparator::Comma,
            Some(DecimalMark::Point) => DecimalSeparator::Point,
            None => return Err(ValueError::AmbiguousComma),
        },
        SeparatorEvidence::Ambiguous(DecimalSeparator::Point) | SeparatorEvidence::None => {
            DecimalSeparator::Point
        }
    };
    Ok(literal.to_f64(separator).map(|number| (number, literal.unit)))
}

fn classify_invalid_text(text: &str) -> ValueError {
    if text.parse::<f64>().is_ok_and(|number| !number.is_finite()) || text == "ovf" {
        ValueError::NotFinite
    } else if is_missing_value(text) {
        ValueError::Missing
    } else {
        ValueError::Unrecognized
    }
}

fn scale_number(field: &FieldMapping, raw_number: f64) -> Result<f64, ValueError> {
    if field.scale.is_none() && field.offset.is_none() {
        return Ok(raw_number);
    }
    let scaled = raw_number * field.scale.unwrap_or(1.0) + field.offset.unwrap_or(0.0);
    // Rounding to 13 significant digits removes the floating-point error, so that 2137 × 0.01 is 21.37. A
    // large counter keeps all of its digits.
    let raw_digit_count = raw_number.abs().log10().floor() as usize + 1;
    format!("{scaled:.*e}", raw_digit_count.clamp(13, 17) - 1)
        .parse()
        .ok()
        .filter(|number: &f64| number.is_finite())
        .ok_or(ValueError::NotFinite)
}
