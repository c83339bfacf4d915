//! Carries the login of a batch or a column from the broker to the writers.

use prost::{Message, encoding};
use tidemill_core::{Attribution, Publisher};

use crate::proto;

/// The number of the field `Batch.login`, and its key as a length-delimited field.
const LOGIN_FIELD_NUMBER: u32 = 13;
const LOGIN_FIELD_KEY: u8 = (LOGIN_FIELD_NUMBER as u8) << 3 | 2;

pub(crate) fn convert_publisher(login: &str, site: &str) -> Option<Publisher> {
    (!login.is_empty())
        .then(|| Publisher { login: login.to_owned(), site: (!site.is_empty()).then(|| site.to_owned()) })
}

/// Returns the message that carries `publisher`.
pub fn encode_login(publisher: &Publisher) -> proto::Login {
    proto::Login {
        name: publisher.login.clone(),
        site: publisher.site.clone().unwrap_or_default(),
        ..Default::default()
    }
}

pub(crate) fn encode_attribution(attribution: &Attribution) -> proto::Login {
    proto::Login {
        is_reserved: attribution.is_reserved,
        foreign_topic: attribution.foreign_topic.clone().unwrap_or_default(),
        ..encode_login(&attribution.publisher)
    }
}

pub(crate) fn decode_attribution(login: &proto::Login) -> Option<Attribution> {
    Some(Attribution {
        publisher: convert_publisher(&login.name, &login.site)?,
        is_reserved: login.is_reserved,
        foreign_topic: (!login.foreign_topic.is_empty()).then(|| login.foreign_topic.clone()),
    })
}

/// Returns false only if `payload` has no `version` field, so that no writer stores any of it. The key of that field
/// is the varint 8, whose first byte has one of two values in any encoding.
pub fn can_be_batch(payload: &[u8]) -> bool {
    payload.iter().any(|byte| byte & 0x7f == 8)
}

/// Returns the batch `payload` with `publisher` as its first field. A suffix would not do: the payload could end
/// with the header of an unknown field whose length covers it.
pub fn prepend_login(payload: &[u8], publisher: &Publisher) -> Vec<u8> {
    let login = encode_login(publisher);
    let mut stamped = Vec::with_capacity(payload.len() + login.encoded_len() + 8);
    encoding::message::encode(LOGIN_FIELD_NUMBER, &login, &mut stamped);
    stamped.extend_from_slice(payload);
    stamped
}

/// Reverses [`prepend_login`]. Only the first field counts, so the publisher's own bytes cannot replace it.
pub(crate) fn split_login(payload: &[u8]) -> (Option<Publisher>, &[u8]) {
    if let [LOGIN_FIELD_KEY, remaining @ ..] = payload {
        let mut remaining = remaining;
        if let Ok(login) = proto::Login::decode_length_delimited(&mut remaining) {
            return (convert_publisher(&login.name, &login.site), remaining);
        }
    }
    (None, payload)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tidemill_core::{Column, Point, Timestamp};

    use super::*;
    use crate::{Batch, BatchId, decode_time_request, encode_batch, encode_time_request};

    const BATCH_ID: BatchId = BatchId { producer_id: 7, sequence: 1 };

    fn build_publisher(login: &str) -> Publisher {
        Publisher { login: login.to_owned(), site: Some("yard".to_owned()) }
    }

    fn encode_column(attribution: Option<Attribution>) -> Vec<u8> {
        let column = Column::new("a/b/c".parse().unwrap(), "", vec![Point::gap(Timestamp::UNIX_EPOCH)]);
        encode_batch(
            BATCH_ID,
            Timestamp::UNIX_EPOCH,
            &[Column { attribution: attribution.map(Arc::new), ..column }],
        )
    }

    fn decode_first_attribution(payload: &[u8]) -> Option<Attribution> {
        Batch::<Point>::decode(payload).unwrap().columns.to_columns()[0].attribution.as_deref().cloned()
    }

    #[test]
    fn column_attribution_round_trips_and_needs_version_2() {
        let attribution = Attribution {
            publisher: build_publisher("plug"),
            is_reserved: true,
            foreign_topic: Some("a/topic".to_owned()),
        };
        for (attribution, version) in [(Some(attribution), 2), (None, 1)] {
            let payload = encode_column(attribution.clone());
            assert_eq!(decode_first_attribution(&payload), attribution);
            assert_eq!(proto::Batch::decode(&payload[..]).unwrap().version, version);
        }
    }

    #[test]
    fn login_from_the_broker_overrides_any_that_the_publisher_states() {
        let stated_publisher = build_publisher("other");
        for payload in [
            encode_column(None),
            encode_column(Some(Attribution::new(stated_publisher.clone()))),
            prepend_login(&encode_column(None), &stated_publisher),
            [encode_column(None), prepend_login(&[], &stated_publisher)].concat(),
        ] {
            let stamped = prepend_login(&payload, &build_publisher("pi"));
            assert_eq!(decode_first_attribution(&stamped), Some(Attribution::new(build_publisher("pi"))));
        }
    }

    #[test]
    fn batch_is_recognized_even_with_a_padded_version_key() {
        let payload = encode_time_request(BATCH_ID);
        let padded_payload = [&[0x88, 0], &payload[1..]].concat();
        assert_eq!(decode_time_request(&padded_payload), Some(BATCH_ID));
        assert_eq!(
            [&payload[..], &padded_payload, b"text", b""].map(can_be_batch),
            [true, true, false, false]
        );
    }

    #[test]
    fn time_request_is_recognized_behind_a_long_login() {
        let stamped = prepend_login(&encode_time_request(BATCH_ID), &build_publisher(&"x".repeat(200)));
        assert_eq!(decode_time_request(&stamped), Some(BATCH_ID));
    }
}
