//! Converts stream and event columns to and from their protobuf messages.

use std::mem::replace;

use prost::Message;
use tidemill_core::{Column, Event, EventState, Point, Record};

use crate::{
    login::encode_attribution,
    proto,
    validation::{ValidatedColumns, validate_timestamp},
};

/// The hold timeout of an open event whose column has `hold_ms == 0`.
const DEFAULT_EVENT_HOLD_TIMEOUT_MS: u32 = 300_000;

/// A record type that a batch can contain.
pub trait WireRecord: Record {
    type Column: Message + Default;

    /// The number of the repeated field of `tidemill.v1.Batch` that contains the columns of this type.
    const FIELD_NUMBER: u32;

    /// Appends `column` to `batch`, as one or more column messages.
    fn add_column(batch: &mut proto::Batch, column: &Column<Self>);

    /// Returns a batch that has only the column `message`.
    fn wrap_column(message: &Self::Column) -> proto::Batch;

    /// Adds the valid readings of `message` to `validated`, and rejections for the others.
    fn validate_column(message: &Self::Column, validated: &mut ValidatedColumns<Self>);
}

impl WireRecord for Point {
    type Column = proto::StreamColumn;
    const FIELD_NUMBER: u32 = 4;

    fn add_column(batch: &mut proto::Batch, column: &Column<Point>) {
        let build_empty_message = || proto::StreamColumn {
            series: column.series.to_string(),
            unit: column.unit.clone(),
            labels: column.labels.clone(),
            login: column.attribution.as_deref().map(encode_attribution),
            ..Default::default()
        };
        let mut message = build_empty_message();
        let mut previous_epoch_ms = 0;
        for point in &column.records {
            let Some(value) = point.value() else {
                message.gaps_ms.push(point.time.as_millis());
                continue;
            };
            // A message has a single hold timeout, so a different timeout starts a new message.
            if point.hold_timeout != message.hold_ms && !message.values.is_empty() {
                batch.streams.push(replace(&mut message, build_empty_message()));
                previous_epoch_ms = 0;
            }
            message.hold_ms = point.hold_timeout;
            message.time_deltas_ms.push(point.time.as_millis().wrapping_sub(previous_epoch_ms));
            message.values.push(value);
            previous_epoch_ms = point.time.as_millis();
        }
        batch.streams.push(message);
    }

    fn wrap_column(message: &proto::StreamColumn) -> proto::Batch {
        proto::Batch { streams: vec![message.clone()], ..Default::default() }
    }

    fn validate_column(message: &proto::StreamColumn, validated: &mut ValidatedColumns<Point>) {
        validated.set_column_login(message.login.as_ref());
        let mut epoch_ms = 0_i64;
        let samples = message.time_deltas_ms.iter().zip(&message.values).map(|(delta, value)| {
            epoch_ms = epoch_ms.wrapping_add(*delta);
            Point::sample(validate_timestamp(epoch_ms)?, *value, message.hold_ms)
                .ok_or("the value is not a finite number")
        });
        let gaps = message.gaps_ms.iter().map(|epoch_ms| validate_timestamp(*epoch_ms).map(Point::gap));
        let field_lengths = [message.time_deltas_ms.len(), message.values.len()];
        validated.add_column(
            &message.series,
            &message.unit,
            &message.labels,
            &field_lengths,
            samples.chain(gaps),
        );
    }
}

impl WireRecord for Event {
    type Column = proto::EventColumn;
    const FIELD_NUMBER: u32 = 5;

    fn add_column(batch: &mut proto::Batch, column: &Column<Event>) {
        let encode_state = |event: &Event| match event.state {
            EventState::Open => proto::EventState::Open,
            EventState::Lost => proto::EventState::Lost,
            EventState::Closed => proto::EventState::Closed,
            EventState::Retracted => proto::EventState::Retracted,
        };
        let events = column.records.iter();
        let mut revisions = Vec::new();
        if events.clone().any(|event| event.revision > 0) {
            revisions.extend(events.clone().map(|event| event.revision));
        }
        batch.events.push(proto::EventColumn {
            series: column.series.to_string(),
            labels: column.labels.clone(),
            login: column.attribution.as_deref().map(encode_attribution),
            hold_ms: events.clone().map(|event| event.hold_timeout).max().unwrap_or(0),
            starts_ms: events.clone().map(|event| event.start.as_millis()).collect(),
            lengths_ms: events.clone().map(|event| (event.end - event.start) as u64).collect(),
            revisions,
            states: events.map(|event| encode_state(event).into()).collect(),
        });
    }

    fn wrap_column(message: &proto::EventColumn) -> proto::Batch {
        proto::Batch { events: vec![message.clone()], ..Default::default() }
    }

    fn validate_column(message: &proto::EventColumn, validated: &mut ValidatedColumns<Event>) {
        validated.set_column_login(message.login.as_ref());
        let open_hold_timeout =
            if message.hold_ms == 0 { DEFAULT_EVENT_HOLD_TIMEOUT_MS } else { message.hold_ms };
        let updates = message.starts_ms.iter().zip(&message.lengths_ms).zip(&message.states);
        let events = updates.enumerate().map(|(index, ((start, duration), state))| {
            let revision = message.revisions.get(index).copied().unwrap_or(0);
            let (state, hold_timeout) = match proto::EventState::try_from(*state) {
                Ok(proto::EventState::Open) => (EventState::Open, open_hold_timeout),
                Ok(proto::EventState::Lost) => (EventState::Lost, 0),
                Ok(proto::EventState::Closed) => (EventState::Closed, 0),
                Ok(proto::EventState::Retracted) if revision > 0 => (EventState::Retracted, 0),
                _ => return Err("the event's state is not open, lost or closed"),
            };
            let end = validate_timestamp(start.saturating_add_unsigned(*duration))?;
            Ok(Event { start: validate_timestamp(*start)?, end, state, hold_timeout, revision })
        });
        let revision_count =
            if message.revisions.is_empty() { message.states.len() } else { message.revisions.len() };
        let field_lengths =
            [message.starts_ms.len(), message.lengths_ms.len(), message.states.len(), revision_count];
        validated.add_column(&message.series, "", &message.labels, &field_lengths, events);
    }
}
