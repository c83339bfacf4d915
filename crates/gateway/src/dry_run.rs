//! Describes what a message would be recorded as, without storing anything.

use std::{collections::BTreeSet, fmt::Write};

use tidemill_core::{ONLINE_METRIC, Timestamp, boundaries::Step, format_rfc3339};

use crate::{
    discovery_registry::DiscoveryRegistry,
    mapper::MessageMapper,
    recorder::Recorder,
    settings::Settings,
    update::{DeviceUpdate, ReadingValue, Rejection},
};

/// Returns the description of a message that is received at `now`. The description is returned as `Err` if
/// no reading, availability or discovered mapping would be recorded.
pub fn dry_run(settings: &Settings, topic: &str, payload: &[u8], now: Timestamp) -> Result<String, String> {
    let mapper = MessageMapper::new(settings);
    let Some(mut result) = mapper.map_message(topic, payload, now) else {
        return Err(format!(
            "No mapping applies to {topic:?} with this payload. Devices that announce themselves are not known here.\n"
        ));
    };
    let mut output = String::new();
    describe_discovered_mappings(&mapper.read_discovery_registry(), &mut output);
    // The recorder adds the rejections for invalid times, names, labels and units, and for the series limits.
    let mut recorder = Recorder::new(settings.series_limits, [], now);
    recorder.date_updates(&mut result, now);
    let updates = result.updates.clone();
    recorder.record_updates(&mut result, now);
    let readings = recorder.take_readings();
    let stream_names = readings.streams.iter().map(|column| column.series.as_str());
    let recorded_series =
        BTreeSet::from_iter(stream_names.chain(readings.events.iter().map(|column| column.series.as_str())));
    for mut update in updates {
        let device_key = format!("{}/{}", update.site, update.device.as_deref().unwrap_or_default());
        let is_recorded = |metric: &str| recorded_series.contains(format!("{device_key}/{metric}").as_str());
        update.readings.retain(|reading| is_recorded(&reading.metric));
        // An availability of other devices than this message's is valid without being recorded here.
        let is_rejected = result.rejections.iter().any(|rejection| rejection.series == device_key);
        update.availability.take_if(|_| is_rejected && !is_recorded(ONLINE_METRIC));
        describe_update(&update, &mut output);
    }
    let would_record = !output.is_empty();
    for series in &result.rounded_series {
        let _ = writeln!(output, "The integer for {series} is beyond 2^53, and is rounded.");
    }
    if let Some(reason) = result.timestamp_fallback_reason {
        let _ = writeln!(output, "It is dated by its arrival, because {reason}.");
    }
    for Rejection { series, reason } in &result.rejections {
        let _ =
            writeln!(output, "Rejected{}{series}: {reason}", if series.is_empty() { "" } else { " for " });
    }
    if would_record {
        Ok(output)
    } else if output.is_empty() {
        Err("Its mapping records none of its fields.\n".to_owned())
    } else {
        Err(output)
    }
}

fn describe_discovered_mappings(registry: &DiscoveryRegistry, output: &mut String) {
    for topic in registry.topics() {
        for mapping in registry.get_mappings(topic, None) {
            let site = mapping.site.as_deref().unwrap_or_default();
            let device = mapping.device.as_deref().unwrap_or_default();
            let metric =
                mapping.fields.first().and_then(|field| field.metric.as_deref()).unwrap_or(ONLINE_METRIC);
            let _ = writeln!(output, "{topic} would be recorded as {site}/{device}/{metric}");
        }
    }
}

fn describe_update(update: &DeviceUpdate, output: &mut String) {
    let site = &update.site;
    let device = update.device.as_deref().unwrap_or("*");
    let time = update.device_time.map_or("its arrival".to_owned(), format_rfc3339);
    let labels: String = update.labels.iter().map(|(name, value)| format!(", {name}={value}")).collect();
    if let Some(availability) = update.availability {
        let state = if availability.is_online { "online" } else { "offline, and a gap begins" };
        let _ = writeln!(output, "{site}/{device} is {state}");
    }
    for reading in &update.readings {
        let value = match reading.value {
            ReadingValue::Number(number) => format!("{number} {}", reading.unit),
            ReadingValue::State(is_on) => if is_on { "on" } else { "off" }.to_owned(),
            ReadingValue::Unknown => continue,
        };
        let hold_timeout = reading
            .hold_timeout
            .map(|timeout| format!(", holds for {}", Step::Fixed(timeout.as_millis().into())))
            .unwrap_or_default();
        let _ = writeln!(
            output,
            "{site}/{device}/{} = {} at {time}{hold_timeout}{labels}",
            reading.metric,
            value.trim_end()
        );
    }
}
