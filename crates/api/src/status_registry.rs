//! Tracks the status that sources and services publish on the broker.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, Mutex},
};

use tidemill_alerts::SourceBacklog;
use tidemill_bus::{ConnectionEvent, MqttConnection, StatusPublisher};
use tidemill_core::{DurationMs, SECOND, Timestamp, format_duration, validate_name_segment};
use tidemill_runtime::{Clock, Uptime, lock_mutex};
use tidemill_service::{ReadinessCheck, STATUS_REPORT_INTERVAL, StatusReport, Telemetry, address::BrokerUrl};
use tidemill_storage::{Diagnostics, StorageError, StoreClock};
use tidemill_wire::topic;

use crate::responses::{ComponentStatus, StatusResponse};

/// A broker that crashes publishes no wills, so a status report expires unless it is renewed.
const REPORT_TTL: DurationMs = 4 * STATUS_REPORT_INTERVAL.as_millis() as DurationMs;
const MAX_COMPONENTS: usize = 100_000;
const MAX_PAYLOAD_BYTES: usize = 8192;
const MAX_LISTED_REJECTIONS: usize = 10;
/// A smaller skew cannot be told from the transit time of a report.
const MIN_REPORTED_SKEW: DurationMs = 10 * SECOND;

/// A message on a status topic.
pub(crate) struct StatusMessage<'a> {
    pub topic: &'a str,
    pub payload: &'a [u8],
    pub is_retained: bool,
    pub received_at: Timestamp,
}

/// The latest report of a component, whose times refer to this process's clock when it arrived.
struct Registration {
    status: ComponentStatus,
    received_at: Timestamp,
    received_uptime: Uptime,
}

impl Registration {
    /// Returns the status at `now`. Its last contact follows any step of this process's clock, so that a step
    /// neither expires the report nor prolongs it.
    fn to_status(&self, now: Timestamp, uptime: Uptime) -> ComponentStatus {
        let age = uptime.duration_since(self.received_uptime).unwrap_or(0);
        let step = Some(now - age - self.received_at).filter(|step| step.abs() >= SECOND).unwrap_or(0);
        ComponentStatus {
            last_contact: self.status.last_contact.map(|time| time.saturating_add(step)),
            ..self.status.clone()
        }
    }
}

#[derive(Clone)]
pub(crate) struct StatusRegistry {
    /// Keyed by kind and name.
    components: Arc<Mutex<BTreeMap<(String, String), Registration>>>,
    broker_check: ReadinessCheck,
    clock: Clock,
}

impl StatusRegistry {
    pub fn new(telemetry: &Telemetry) -> StatusRegistry {
        StatusRegistry {
            components: Arc::default(),
            // Queries need only the store, so the API is ready without a broker.
            broker_check: telemetry.register_optional_check("broker"),
            clock: telemetry.clock(),
        }
    }

    /// Subscribes to all status topics, and records their messages until the future is dropped.
    pub async fn run_subscriber(self, broker: BrokerUrl, telemetry: Telemetry) {
        let filter = topic::STATUS_FILTER.to_owned();
        let mut connection =
            MqttConnection::open_subscriber(broker, filter, Some(StatusPublisher::Process), &telemetry);
        loop {
            match connection.next_event().await {
                ConnectionEvent::Connected(_) => self.broker_check.set_healthy(),
                ConnectionEvent::Disconnected(error) => self.broker_check.set_unhealthy(error),
                ConnectionEvent::Message(message) => self.record_message(&StatusMessage {
                    topic: &message.topic,
                    payload: &message.payload,
                    is_retained: message.is_retained,
                    received_at: message.received_at,
                }),
            }
        }
    }

    /// An empty payload removes the component. Malformed and oversized messages are ignored.
    pub fn record_message(&self, message: &StatusMessage) {
        let Some(StatusTopic { kind, name, is_online_flag }) = StatusTopic::parse(message.topic) else {
            return;
        };
        let key = (kind.to_owned(), name.to_owned());
        let mut components = lock_mutex(&self.components);
        if message.payload.is_empty() {
            components.remove(&key);
            return;
        }
        if message.payload.len() > MAX_PAYLOAD_BYTES
            || (components.len() >= MAX_COMPONENTS && !components.contains_key(&key))
        {
            return;
        }
        let (now, uptime) = (self.clock.now(), self.clock.read_uptime());
        let registration = components.entry(key).or_insert_with(|| Registration {
            status: ComponentStatus {
                kind: kind.to_owned(),
                name: name.to_owned(),
                ..ComponentStatus::default()
            },
            received_at: now,
            received_uptime: uptime,
        });
        let component = &mut registration.status;
        if is_online_flag {
            component.online = serde_json::from_slice(message.payload).ok();
        } else if let Ok(report) = serde_json::from_slice::<StatusReport>(message.payload) {
            // The sender's clock may be wrong, so it is used only for a retained report, whose age is unknown.
            component.last_contact = Some(if message.is_retained { report.time.min(now) } else { now });
            (registration.received_at, registration.received_uptime) = (now, uptime);
            component.skew =
                (!message.is_retained).then(|| report.time.saturating_duration_since(message.received_at));
            component.errors = report.errors;
            component.warnings = report.warnings;
            component.gauges = report.gauges;
        }
    }

    fn list_components(&self, now: Timestamp) -> Vec<ComponentStatus> {
        let uptime = self.clock.read_uptime();
        lock_mutex(&self.components)
            .values()
            .map(|registration| registration.to_status(now, uptime))
            .collect()
    }

    /// Returns the backlog of each source, according to its latest status report.
    pub fn list_backlogs(&self) -> Vec<SourceBacklog> {
        let now = self.clock.now();
        let to_backlog = |source: &ComponentStatus| {
            let backlog_age = source.gauges.get("backlog_age_seconds")?.saturating_mul(SECOND);
            let last_contact = source.last_contact?;
            let is_online = is_online(source, now);
            Some(SourceBacklog {
                source: source.name.clone(),
                queued_since: last_contact.saturating_sub(backlog_age),
                queued_until: if is_online { last_contact } else { now },
                is_online,
            })
        };
        self.list_components(now)
            .iter()
            .filter(|component| component.kind == topic::SOURCE_SERVICE)
            .filter_map(to_backlog)
            .collect()
    }

    /// Combines the status reports with the store's diagnostics. A storage failure is listed as an error.
    pub async fn collect_status(
        &self,
        diagnostics: &Diagnostics,
        store_clock: &StoreClock,
    ) -> StatusResponse {
        let now = self.clock.now();
        let errors = Vec::from_iter(self.broker_check.error_message());
        let mut status = StatusResponse { time: now, errors, ..StatusResponse::default() };
        for mut component in self.list_components(now) {
            component.online = Some(is_online(&component, now));
            if component.kind == topic::SOURCE_SERVICE {
                status.sources.push(component);
            } else if has_unexpired_report(&component, now) {
                status.services.push(component);
            }
        }
        if let Err(error) = add_storage_status(&mut status, diagnostics).await {
            status.errors.push(error.to_string());
        }
        add_skew_warnings(&mut status, store_clock).await;
        status
    }
}

struct StatusTopic<'a> {
    kind: &'a str,
    /// `<site>/<source>` for a source, and one topic level for a service.
    name: &'a str,
    /// Whether the topic carries a source's online flag instead of a status report.
    is_online_flag: bool,
}

impl StatusTopic<'_> {
    fn parse(topic_name: &str) -> Option<StatusTopic<'_>> {
        let (kind, suffix) = topic_name.strip_prefix(topic::STATUS_PREFIX)?.split_once('/')?;
        let (name, is_online_flag) = match (kind == topic::SOURCE_SERVICE, suffix.split('/').count()) {
            (true, 3) => (suffix.strip_suffix(topic::ONLINE_SUFFIX)?, true),
            (true, 2) | (false, 1) => (suffix, false),
            _ => return None,
        };
        name.split('/').chain([kind]).try_for_each(validate_name_segment).ok()?;
        Some(StatusTopic { kind, name, is_online_flag })
    }
}

fn has_unexpired_report(component: &ComponentStatus, now: Timestamp) -> bool {
    component
        .last_contact
        .is_some_and(|last_contact| now.saturating_duration_since(last_contact) < REPORT_TTL)
}

fn is_online(component: &ComponentStatus, now: Timestamp) -> bool {
    has_unexpired_report(component, now) && component.online != Some(false)
}

/// Adds the rejections, the disk usage, and the sources that have written data but publish no status.
async fn add_storage_status(
    status: &mut StatusResponse,
    diagnostics: &Diagnostics,
) -> Result<(), StorageError> {
    status.rejections = diagnostics.list_rejections().await?;
    status.disk = diagnostics.get_disk_usage().await?;
    status.rejections.truncate(MAX_LISTED_REJECTIONS);
    let reporting_sources: HashSet<&str> = status.sources.iter().map(|source| source.name.as_str()).collect();
    let last_write_times =
        diagnostics.get_last_write_times(|source| !reporting_sources.contains(source)).await?;
    status.sources.extend(last_write_times.into_iter().map(|(name, last_contact)| ComponentStatus {
        kind: topic::SOURCE_SERVICE.to_owned(),
        name,
        last_contact,
        ..ComponentStatus::default()
    }));
    status.sources.sort_by(|left, right| left.name.cmp(&right.name));
    status.quarantined_count = diagnostics.count_quarantined_documents().await?;
    status.loss_count = diagnostics.list_losses().await?.len();
    Ok(())
}

/// Names each skew in its component's notices. The writers' measurement of a source takes precedence over its
/// status reports, because it describes the times of the readings.
async fn add_skew_warnings(status: &mut StatusResponse, store_clock: &StoreClock) {
    // A failure of the store is already listed, and a second attempt would only delay the response.
    let source_skews =
        if status.errors.is_empty() { store_clock.list_source_skews().await.ok() } else { None };
    for component in status.sources.iter_mut().chain(&mut status.services) {
        let is_source = component.kind == topic::SOURCE_SERVICE;
        let batch_skew =
            source_skews.as_ref().filter(|_| is_source).and_then(|skews| skews.get(&component.name));
        let (skew, reference) = match (batch_skew, component.skew) {
            (Some(skew), _) => (skew.offset, "writers'"),
            (None, Some(skew)) if component.online == Some(true) => (skew, "API's"),
            _ => continue,
        };
        component.skew.get_or_insert(skew);
        if skew.saturating_abs() >= MIN_REPORTED_SKEW {
            let distance = format_duration(skew.saturating_abs().saturating_add(SECOND / 2));
            let direction = if skew > 0 { "ahead of" } else { "behind" };
            let ComponentStatus { kind, name, warnings, .. } = component;
            warnings.push(format!(
                "clock skew: the clock of the {kind} {name} is {distance} {direction} the {reference}"
            ));
        }
    }
}
