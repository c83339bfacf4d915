//! The configured size limit of an outbox.

use std::str::FromStr;

/// When an outbox exceeds its limit, it evicts its oldest batches.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub enum OutboxLimit {
    Bytes(u64),
    Readings(u64),
}

impl FromStr for OutboxLimit {
    type Err = String;

    fn from_str(text: &str) -> Result<OutboxLimit, String> {
        let digit_count = text.find(|character: char| !character.is_ascii_digit()).unwrap_or(text.len());
        let (digits, unit) = text.split_at(digit_count);
        match (digits.parse::<u32>().map(u64::from), unit.trim()) {
            (Ok(count @ 1..), "MB") => Ok(OutboxLimit::Bytes(count * 1_000_000)),
            (Ok(count @ 1..), "GB") => Ok(OutboxLimit::Bytes(count * 1_000_000_000)),
            (Ok(count @ 1..), "readings") => Ok(OutboxLimit::Readings(count)),
            _ => Err(format!("{text:?} is not a size such as 500MB, 4GB or \"100000 readings\"")),
        }
    }
}

impl TryFrom<String> for OutboxLimit {
    type Error = String;

    fn try_from(text: String) -> Result<OutboxLimit, String> {
        text.parse()
    }
}
