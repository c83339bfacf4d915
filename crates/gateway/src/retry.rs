//! Converts kept rejects to columns again, under the present configuration. It needs no running gateway.

use std::collections::{HashMap, HashSet};

use tidemill_bus::Readings;
use tidemill_core::{
    Column, Event, EventState, Point, Publisher, Record, SeriesKind, SeriesName, Timestamp, get_device_key,
    reject::{KeptColumn, KeptMessage, KeptReject, RejectCause, RejectContent},
    validate_labels,
};
use tidemill_service::users::UserRegistry;
use tidemill_wire::validate_kept_column;

use crate::{
    device::{ReadingError, SeriesLimit},
    login_recorders::is_reserved,
    mapper::MessageMapper,
    recorder::Recorder,
    settings::{SeriesLimits, Settings},
    update::{DeviceUpdate, MappingResult, ReadingValue},
};

const NO_SETTINGS_REASON: &str = "the gateway's configuration is unknown here; name its file with --config";
const NO_MAPPING_REASON: &str = "no mapping applies to the topic and the payload";

/// The limits are checked against the catalog instead.
const UNLIMITED: SeriesLimits = SeriesLimits { per_device: usize::MAX, per_site: usize::MAX };

/// The series of the store, and those that the retry adds.
#[derive(Default)]
struct KnownSeries {
    kinds: HashMap<String, SeriesKind>,
    /// The number of series by `<site>/<device>` and by `<site>`.
    counts: HashMap<String, usize>,
}

impl KnownSeries {
    fn insert(&mut self, series: &str, kind: SeriesKind) {
        if self.kinds.insert(series.to_owned(), kind).is_none() {
            for scope in [get_device_key(series), get_device_key(get_device_key(series))] {
                *self.counts.entry(scope.to_owned()).or_default() += 1;
            }
        }
    }

    fn find_reached_limit(&self, device_key: &str, limits: SeriesLimits) -> Option<SeriesLimit> {
        let get_count = |scope| self.counts.get(scope).copied().unwrap_or(0);
        if get_count(device_key) >= limits.per_device {
            Some(SeriesLimit::PerDevice(limits.per_device))
        } else if get_count(get_device_key(device_key)) >= limits.per_site {
            Some(SeriesLimit::PerSite(limits.per_site))
        } else {
            (self.kinds.len() >= limits.total()).then_some(SeriesLimit::Total(limits.total()))
        }
    }
}

pub struct RetryConverter {
    /// `None` if the gateway's configuration is unknown, so that its messages must stay.
    mapper: Option<(MessageMapper, SeriesLimits)>,
    users: UserRegistry,
    known_series: KnownSeries,
    recorders: HashMap<Option<Publisher>, Recorder>,
}

impl RetryConverter {
    pub fn new(
        settings: Option<&Settings>,
        users: UserRegistry,
        stored_series: impl IntoIterator<Item = (SeriesName, SeriesKind)>,
    ) -> RetryConverter {
        let mut known_series = KnownSeries::default();
        for (name, kind) in stored_series {
            known_series.insert(name.as_str(), kind);
        }
        let mapper = settings.map(|settings| (MessageMapper::new(settings), settings.series_limits));
        RetryConverter { mapper, users, known_series, recorders: HashMap::new() }
    }

    /// Returns the names of the series and devices that `reject` concerns.
    pub fn list_series(&self, reject: &KeptReject) -> Vec<String> {
        let mut names = Vec::from_iter(reject.causes.iter().map(|cause| cause.series.clone()));
        if let RejectContent::Message(message) = &reject.content
            && let Some(result) = self.map_kept_message(reject, message)
        {
            names.extend(result.rejections.into_iter().map(|rejection| rejection.series));
            for update in &result.updates {
                let device = update.device.as_deref().unwrap_or_default();
                names.extend(
                    update
                        .readings
                        .iter()
                        .map(|reading| format!("{}/{device}/{}", update.site, reading.metric)),
                );
            }
        }
        names.retain(|name| !name.is_empty());
        names
    }

    /// Returns the columns to store for `reject`, and whatever of it is still rejected. The calls must be in order
    /// of arrival.
    ///
    /// `new_name` replaces the name of a column that was rejected for its name, its kind or its unit.
    pub fn convert_reject(&mut self, reject: &KeptReject, new_name: Option<&SeriesName>) -> Vec<KeptReject> {
        let mut converted = reject.clone();
        match &reject.content {
            RejectContent::Message(message) => return self.convert_message(reject, message),
            RejectContent::Column(column) => {
                if let Some(new_name) = new_name.filter(|_| column.has_conflict) {
                    let mut column = column.clone();
                    column.series = new_name.clone();
                    column.is_reserved = self.is_reserved(reject, new_name);
                    converted.content = RejectContent::Column(column);
                }
            }
            RejectContent::InvalidColumn(bytes) => {
                let streams = validate_kept_column::<Point>(bytes, new_name)
                    .map(|column| self.keep_column(reject, &column));
                let events = || {
                    validate_kept_column::<Event>(bytes, new_name)
                        .map(|column| self.keep_column(reject, &column))
                };
                converted = streams.or_else(events).unwrap_or(converted);
            }
        }
        vec![converted]
    }

    fn is_reserved(&self, reject: &KeptReject, series: &SeriesName) -> bool {
        let device_key = get_device_key(series.as_str());
        reject
            .publisher
            .as_ref()
            .is_some_and(|publisher| is_reserved(Some(&self.users), device_key, publisher))
    }

    fn keep_column<R: Record>(&self, reject: &KeptReject, column: &Column<R>) -> KeptReject {
        let own_cause = reject.causes.iter().find(|cause| cause.series == column.series.as_str());
        let conflict_reasons = [ReadingError::StateInStream, ReadingError::NumberInEventSeries];
        let mut kept = KeptColumn::new(column, &column.records, reject.received_at);
        kept.is_reserved = self.is_reserved(reject, &column.series);
        kept.has_conflict = own_cause
            .is_some_and(|cause| conflict_reasons.iter().any(|reason| reason.to_string() == cause.reason));
        KeptReject {
            received_at: reject.received_at,
            source: reject.source.clone(),
            topic: reject.topic.clone(),
            publisher: reject.publisher.clone(),
            causes: Vec::from_iter(own_cause.or(reject.causes.first()).cloned()),
            content: RejectContent::Column(kept),
        }
    }

    /// Returns the updates without the values that are already stored.
    fn map_kept_message(&self, reject: &KeptReject, message: &KeptMessage) -> Option<MappingResult> {
        let mapper = self.mapper.as_ref()?.0.with_empty_registry();
        for (discovery_topic, payload) in &message.discovery_messages {
            if mapper.is_discovery_topic(discovery_topic) {
                mapper.map_message(discovery_topic, payload.as_bytes(), reject.received_at);
            }
        }
        let mut result = mapper.map_message(&reject.topic, &message.payload, reject.received_at)?;
        let stored_positions: HashSet<_> = message.stored_positions.iter().collect();
        for update in &mut result.updates {
            update.readings.retain(|reading| !stored_positions.contains(&reading.position));
        }
        // A change of the time zone can have made the correction obsolete.
        if let Some(latest_time) = result.updates.iter().filter_map(|update| update.device_time).max()
            && let lag = reject.received_at - latest_time
            && lag.abs_diff(message.clock_correction) < lag.unsigned_abs()
        {
            for time in result.updates.iter_mut().filter_map(|update| update.device_time.as_mut()) {
                *time = Timestamp::from_millis(time.as_millis().saturating_add(message.clock_correction));
            }
        }
        Some(result)
    }

    fn convert_message(&mut self, reject: &KeptReject, message: &KeptMessage) -> Vec<KeptReject> {
        let keep_with_reason = |reason: &str| {
            let mut kept = reject.clone();
            kept.causes
                .retain(|cause| cause.reason != NO_SETTINGS_REASON && cause.reason != NO_MAPPING_REASON);
            kept.causes.push(RejectCause { series: String::new(), reason: reason.to_owned() });
            vec![kept]
        };
        let Some((mapper, limits)) = self.mapper.clone() else { return keep_with_reason(NO_SETTINGS_REASON) };
        // A discovery message has no readings, and takes effect only in the running gateway.
        if mapper.is_discovery_topic(&reject.topic) {
            return vec![reject.clone()];
        }
        let Some(mut result) = self.map_kept_message(reject, message) else {
            return keep_with_reason(NO_MAPPING_REASON);
        };
        let mut updates = std::mem::take(&mut result.updates);
        for update in &mut updates {
            self.check_against_catalog(update, limits, &mut result);
        }
        result.updates = updates;
        let Readings { streams, mut events, .. } = self.record_updates(reject, &mut result);
        // The state that ended an event may have been recorded when it arrived, so none can be known to be open.
        for event in events.iter_mut().flat_map(|column| &mut column.records) {
            if event.state == EventState::Open {
                *event = event.into_lost();
            }
        }

        let mut converted = Vec::from_iter(streams.iter().map(|column| self.keep_column(reject, column)));
        converted.extend(events.iter().map(|column| self.keep_column(reject, column)));
        if !result.rejections.is_empty() {
            let mut message = message.clone();
            message.stored_positions.extend(&result.recorded_positions);
            let content = RejectContent::Message(message);
            converted.push(KeptReject { causes: result.list_causes(), content, ..reject.clone() });
        }
        converted
    }

    fn record_updates(&mut self, reject: &KeptReject, result: &mut MappingResult) -> Readings {
        let received_at = reject.received_at;
        let recorder = self
            .recorders
            .entry(reject.publisher.clone())
            .or_insert_with(|| Recorder::new(UNLIMITED, [], received_at));
        // The kept messages are too few to estimate a skew from.
        recorder.device_clocks = Default::default();
        recorder.record_updates(result, received_at);
        recorder.take_readings()
    }

    /// Rejects what the running gateway would, which knows the kind of each series and their number.
    fn check_against_catalog(
        &mut self,
        update: &mut DeviceUpdate,
        limits: SeriesLimits,
        result: &mut MappingResult,
    ) {
        let Some(device) = &update.device else { return };
        let device_key = format!("{}/{device}", update.site);
        if let Err(error) = validate_labels(&update.labels) {
            result.reject_series(&device_key, format!("the labels are ignored: {error}"));
        }
        update.readings.retain_mut(|reading| {
            let series = format!("{device_key}/{}", reading.metric);
            let error = match (self.known_series.kinds.get(&series), reading.value) {
                _ if reading.as_online_state().is_some() => return true,
                (Some(SeriesKind::Stream), ReadingValue::State(_)) => ReadingError::StateInStream,
                (Some(SeriesKind::Event), ReadingValue::Number(number @ (0.0 | 1.0))) => {
                    reading.value = ReadingValue::State(number == 1.0);
                    return true;
                }
                (Some(SeriesKind::Event), ReadingValue::Number(_)) => ReadingError::NumberInEventSeries,
                (Some(_), _) | (None, ReadingValue::Unknown) => return true,
                (None, value) => {
                    if let Some(limit) = self.known_series.find_reached_limit(&device_key, limits) {
                        result.reject_series(&device_key, limit.to_string());
                        return false;
                    }
                    let is_state = matches!(value, ReadingValue::State(_));
                    self.known_series
                        .insert(&series, if is_state { SeriesKind::Event } else { SeriesKind::Stream });
                    return true;
                }
            };
            result.reject_series(series, error.to_string());
            false
        });
    }
}
