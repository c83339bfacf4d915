//! Names the damaged data for which a response has gaps.

use axum::http::{HeaderName, HeaderValue};
use tidemill_storage::{DamageLog, DamagedRange};

/// The response header that lists the damaged series, percent-encoded and separated by commas.
pub const DAMAGE_HEADER: &str = "tidemill-damaged-series";

/// The field of a JSON object whose series or group is incomplete.
pub(crate) const ERROR_FIELD: &str = "error";

/// Proxies limit the size of the response headers to about 4 kB.
const MAX_HEADER_BYTES: usize = 2000;
const MAX_DESCRIBED_SERIES: usize = 10;

pub(crate) fn build_damage_header(damage_log: &DamageLog) -> Option<(HeaderName, HeaderValue)> {
    let mut names = Vec::new();
    let mut byte_count = 0;
    for DamagedRange { series, .. } in damage_log.summarize_all() {
        let name = String::from_iter(series.as_str().bytes().map(escape_byte));
        byte_count += name.len() + 2;
        if byte_count > MAX_HEADER_BYTES {
            names.push("...".to_owned());
            break;
        }
        names.push(name);
    }
    let value = HeaderValue::try_from(names.join(", ")).ok().filter(|value| !value.is_empty())?;
    Some((HeaderName::from_static(DAMAGE_HEADER), value))
}

fn escape_byte(byte: u8) -> String {
    if byte.is_ascii_alphanumeric() || b"/_-.".contains(&byte) {
        char::from(byte).into()
    } else {
        format!("%{byte:02X}")
    }
}

/// Returns the value of [`ERROR_FIELD`], or `None` without `damage`.
pub(crate) fn describe_damage(damage: &[DamagedRange]) -> Option<String> {
    let (first, others) = damage.split_first()?;
    let mut names =
        Vec::from_iter(others.iter().take(MAX_DESCRIBED_SERIES).map(|other| other.series.as_str()));
    names.extend((others.len() > names.len()).then_some("..."));
    Some(if names.is_empty() {
        first.to_string()
    } else {
        format!("{first}; also damaged: {}", names.join(", "))
    })
}
