//! The `discover` command, which lists the attached bricklets as a configuration file. It only reads from them.

use std::{
    collections::BTreeMap,
    fmt::Write,
    rc::Rc,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::anyhow;
use tinkerforge::{base58::Base58, ip_connection::EnumerateResponse};

use crate::{
    bricklets::{self, BrickletSpec, Metric, MetricKind},
    connection::{BrickdAddress, Connection},
    poller::{Arrival, BrickletPoller, POLL_INTERVAL, PollEvent},
    setting_keeper::SettingKeeper,
    site_config::SiteConfig,
};

/// How long enumeration responses are collected. The protocol does not mark the last one.
const ENUMERATION_DURATION: Duration = Duration::from_millis(1500);
const READ_TIMEOUT: Duration = Duration::from_secs(3);

/// The top-level keys that the output sets. The others are commented out, so that the output can be appended to a
/// file that already has them.
pub(crate) struct EnabledKeys {
    pub site: bool,
    pub brickd: bool,
}

/// Returns TOML with a `[devices.<uid>]` table for each supported bricklet, and its current values in a comment.
pub(crate) fn generate_config(
    addresses: &[BrickdAddress],
    site_config: &SiteConfig,
    keys: EnabledKeys,
) -> anyhow::Result<String> {
    let get_prefix = |is_enabled| if is_enabled { "" } else { "# " };
    let address_texts = Vec::from_iter(addresses.iter().map(BrickdAddress::to_string));
    let mut output = String::new();
    writeln!(output, "{}site = {:?}", get_prefix(keys.site), site_config.site())?;
    writeln!(output, "{}brickd = {address_texts:?}", get_prefix(keys.brickd))?;
    for address in addresses {
        let connection = Rc::new(
            Connection::open(address)
                .map_err(|error| anyhow!("cannot reach brickd at {address}: {error}"))?,
        );
        let devices = enumerate_devices(&connection);
        if devices.is_empty() {
            writeln!(
                output,
                "\n# {address} lists no device. If devices are attached, brickd requires a secret."
            )?;
        }
        for (uid, device) in devices {
            let location = format!(
                "at port {} of {} on {address}",
                device.position.escape_debug(),
                device.connected_uid.escape_debug()
            );
            if let Some(bricklet) = bricklets::find_by_identifier(device.device_identifier) {
                let settings = SettingKeeper::default();
                let poller =
                    BrickletPoller::new(&uid, bricklet, None, settings, Arrival::New, connection.clone());
                let values = describe_values(bricklet, poller);
                writeln!(output, "\n# {} {location}\n# {values}", bricklet.name)?;
                writeln!(output, "[devices.{uid}]\nname = {:?}", site_config.get_device_name(&uid))?;
            } else if let Some(name) = bricklets::describe_unsupported_device(device.device_identifier) {
                writeln!(output, "\n# {uid}, {name}, {location}, is not recorded.")?;
            }
        }
    }
    Ok(output)
}

/// Returns the devices that have a valid UID, by UID.
fn enumerate_devices(connection: &Connection) -> BTreeMap<String, EnumerateResponse> {
    let responses = connection.get_enumerate_callback_receiver();
    connection.enumerate();
    sleep(ENUMERATION_DURATION);
    responses
        .try_iter()
        .filter(|device| device.uid.base58_to_u32().is_ok())
        .map(|device| (device.uid.clone(), device))
        .collect()
}

/// Reads each metric once, and returns the values or the error as one line.
fn describe_values(bricklet: &BrickletSpec, mut poller: BrickletPoller) -> String {
    let mut latest_values = vec![None; bricklet.metrics.len()];
    let started_at = Instant::now();
    while !poller.has_responded && started_at.elapsed() < READ_TIMEOUT {
        sleep(POLL_INTERVAL);
        let result = poller.poll(|event| {
            if let PollEvent::Values { first_metric_index, raw_values, .. } = event {
                latest_values[first_metric_index..][..raw_values.len()].copy_from_slice(&raw_values);
            }
        });
        if let Err(error) = result {
            return format!("Error: {error}.");
        }
    }
    let descriptions =
        bricklet.metrics.iter().zip(latest_values).map(|(metric, value)| format_value(metric, value));
    Vec::from_iter(descriptions).join(", ")
}

fn format_value(Metric { name, kind }: &Metric, raw_value: Option<i64>) -> String {
    match (kind, raw_value) {
        (_, None) => format!("{name} unknown"),
        (MetricKind::Stream { unit, divisor }, Some(raw_value)) => {
            format!("{name} {} {unit}", raw_value as f64 / divisor).trim_end().to_owned()
        }
        (MetricKind::Event, Some(0)) => format!("{name} off"),
        (MetricKind::Event, Some(_)) => format!("{name} on"),
    }
}
