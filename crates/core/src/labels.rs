//! Labels such as `floor=3`, by which queries filter and group series.

use std::collections::BTreeMap;

use crate::series::MAX_SEGMENT_BYTES;

const MAX_LABELS: usize = 32;

pub type Labels = BTreeMap<String, String>;

/// The messages omit the invalid text, because they become rejection reasons, which are counted by message.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum LabelError {
    #[error("a series can have at most {MAX_LABELS} labels")]
    TooMany,
    #[error("a label's name has 1 to {MAX_SEGMENT_BYTES} bytes, without = , * or control characters")]
    InvalidName,
    #[error("a label's value has 1 to {MAX_SEGMENT_BYTES} bytes, without control characters")]
    InvalidValue,
}

pub fn validate_labels(labels: &Labels) -> Result<(), LabelError> {
    let is_valid_text =
        |text: &str| (1..=MAX_SEGMENT_BYTES).contains(&text.len()) && !text.contains(char::is_control);
    if labels.len() > MAX_LABELS {
        Err(LabelError::TooMany)
    } else if labels.keys().any(|name| !is_valid_text(name) || name.contains(['=', ',', '*'])) {
        Err(LabelError::InvalidName)
    } else if labels.values().any(|value| !is_valid_text(value)) {
        Err(LabelError::InvalidValue)
    } else {
        Ok(())
    }
}
