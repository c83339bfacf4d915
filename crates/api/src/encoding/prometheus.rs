//! Encodes the latest values in the Prometheus text format.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    mem::{replace, take},
};

use axum::{
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};
use tidemill_core::Labels;
use tidemill_query::{LatestValue, SelectedSeries};

use super::streaming::{ChunkWriter, stream_body, write_json};
use crate::{context::RequestContext, error::ApiError};

const MEDIA_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

const VALUE_HEADER: &str = "# HELP tidemill_value The latest value of the series, until its hold timeout\n\
                            # TYPE tidemill_value gauge\n";
const LIVENESS_HEADER: &str = "# HELP tidemill_live 1 if the series has a current value, otherwise 0\n\
                               # TYPE tidemill_live gauge\n";
const DAMAGE_HEADER: &str = "# HELP tidemill_damaged 1 if the latest value of the series is unreadable\n\
                             # TYPE tidemill_damaged gauge\n";

pub(crate) async fn stream_latest_values(
    context: &RequestContext,
    latest_values: Vec<(SelectedSeries, LatestValue)>,
) -> Result<Response, ApiError> {
    let encode = |mut writer: ChunkWriter| async move {
        writer.buffer.extend(VALUE_HEADER.bytes());
        for (series, latest) in &latest_values {
            // An expired value is omitted, so that a failed sensor does not look like a constant one.
            if let Some(value) = latest.value.filter(|_| latest.is_live) {
                write_sample(&mut writer.buffer, "tidemill_value", series, value);
                writer.flush_if_full().await?;
            }
        }
        writer.buffer.extend(LIVENESS_HEADER.bytes());
        for (series, latest) in &latest_values {
            write_sample(&mut writer.buffer, "tidemill_live", series, u8::from(latest.is_live));
            writer.flush_if_full().await?;
        }
        let mut header = DAMAGE_HEADER;
        for (series, _) in &latest_values {
            if series.damage.is_some() {
                writer.buffer.extend(take(&mut header).bytes());
                write_sample(&mut writer.buffer, "tidemill_damaged", series, 1);
                writer.flush_if_full().await?;
            }
        }
        Ok(writer)
    };
    Ok(([(CONTENT_TYPE, MEDIA_TYPE)], stream_body(context, encode).await?).into_response())
}

fn write_sample(buffer: &mut Vec<u8>, metric: &str, series: &SelectedSeries, value: impl serde::Serialize) {
    let mut labels = convert_label_names(&series.labels);
    let built_in_values = series.metadata.name.as_str().split('/').chain([series.metadata.unit.as_str()]);
    labels.extend(["site", "device", "metric", "unit"].map(str::to_owned).into_iter().zip(built_in_values));
    buffer.extend(metric.bytes());
    let mut separator = "{";
    for (name, text) in labels {
        let escaped_text = text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        buffer.extend([replace(&mut separator, ","), &name, "=\"", &escaped_text, "\""].concat().bytes());
    }
    write_json(buffer, "} ", value);
    buffer.push(b'\n');
}

/// Prefixes and sanitizes the names, so that they are valid and differ from the built-in ones.
///
/// Of several names with the same result, one that was already valid keeps it, or else the last. In the others,
/// each invalid character is replaced by its code point, so `a-b` beside `a_b` becomes `label_a_2d_b`.
fn convert_label_names(labels: &Labels) -> BTreeMap<String, &str> {
    let is_valid = |character: char| character.is_ascii_alphanumeric() || character == '_';
    let (valid_labels, invalid_labels): (Vec<_>, Vec<_>) =
        labels.iter().rev().partition(|(name, _)| name.chars().all(is_valid));
    let mut converted = BTreeMap::new();
    let mut colliding_labels = Vec::new();
    for (name, value) in valid_labels.into_iter().chain(invalid_labels) {
        let sanitized_name = format!("label_{}", name.replace(|character| !is_valid(character), "_"));
        match converted.entry(sanitized_name) {
            Entry::Vacant(entry) => {
                entry.insert(value.as_str());
            }
            Entry::Occupied(_) => colliding_labels.push((name, value)),
        }
    }
    for (name, value) in colliding_labels {
        let escape = |character: char| {
            if is_valid(character) { character.to_string() } else { format!("_{:x}_", u32::from(character)) }
        };
        let mut escaped_name = format!("label_{}", String::from_iter(name.chars().map(escape)));
        while converted.contains_key(&escaped_name) {
            escaped_name.push('_');
        }
        converted.insert(escaped_name, value.as_str());
    }
    converted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_whose_sanitized_names_collide_all_appear() {
        let labels =
            Labels::from(["a-b", "a.b", "a_b", "a_2d_b", "x-y"].map(|name| (name.into(), name.into())));
        let expected = [
            ("label_a_2d_b", "a_2d_b"),
            ("label_a_2d_b_", "a-b"),
            ("label_a_2e_b", "a.b"),
            ("label_a_b", "a_b"),
            ("label_x_y", "x-y"),
        ];
        assert_eq!(
            convert_label_names(&labels),
            expected.map(|(name, value)| (name.to_owned(), value)).into()
        );
    }
}
