//! MQTT topic names and subscription filters. All of them are part of the public interface.

use std::fmt;

use tidemill_core::{NameError, SeriesKind, SeriesName, validate_name_segment};

pub const LIVE_PREFIX: &str = "tidemill/live/";
pub const STATUS_PREFIX: &str = "tidemill/status/";
pub const STATUS_FILTER: &str = "tidemill/status/#";
pub const CLAIM_FILTER: &str = "tidemill/claim/#";

/// The service name in the status topic of every source.
pub const SOURCE_SERVICE: &str = "source";

/// Appended to a source's status topic. The payload of the resulting topic is `true` or `false`.
pub const ONLINE_SUFFIX: &str = "/online";

/// Returns whether `outer_filter` matches every topic that `inner_filter` matches. A leading `$` gets no
/// special treatment.
pub fn filter_covers(outer_filter: &str, inner_filter: &str) -> bool {
    let mut inner_levels = inner_filter.split('/');
    for outer_level in outer_filter.split('/') {
        match (outer_level, inner_levels.next()) {
            ("#", _) => return true,
            ("+", Some(inner_level)) if inner_level != "#" => {}
            (_, inner_level) if inner_level == Some(outer_level) => {}
            _ => return false,
        }
    }
    inner_levels.next().is_none()
}

/// The name of a producer of batches: `<site>/<source>`.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Source(String);

impl Source {
    pub fn new(site: &str, name: &str) -> Result<Source, NameError> {
        validate_name_segment(site)?;
        validate_name_segment(name)?;
        Ok(Source(format!("{site}/{name}")))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// A parsed topic under `tidemill/v1`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Topic {
    Batch(SeriesKind, Source),
    Ack(Source),
}

impl Topic {
    pub fn parse(topic: &str) -> Option<Topic> {
        let (message_type, source) = topic.strip_prefix("tidemill/v1/")?.split_once('/')?;
        let (site, name) = source.split_once('/')?;
        let source = Source::new(site, name).ok()?;
        match message_type {
            "stream" => Some(Topic::Batch(SeriesKind::Stream, source)),
            "event" => Some(Topic::Batch(SeriesKind::Event, source)),
            "ack" => Some(Topic::Ack(source)),
            _ => None,
        }
    }
}

pub fn format_batch_topic(kind: SeriesKind, source: &Source) -> String {
    format!("tidemill/v1/{kind}/{source}")
}

pub fn format_ack_topic(source: &Source) -> String {
    format!("tidemill/v1/ack/{source}")
}

/// The shared subscription of all writers of `kind`. It also matches malformed batch topics, so that
/// their messages are recorded as rejections.
pub fn format_writer_group_filter(kind: SeriesKind) -> String {
    format!("$share/tidemill-{kind}/tidemill/v1/{kind}/#")
}

/// The topic of a writer's retained ownership claim, which identifies the store that it writes to.
pub fn format_claim_topic(writer_id: u64) -> String {
    format!("tidemill/claim/{writer_id:016x}")
}

pub fn format_status_topic(service: &str, instance: &str) -> String {
    format!("{STATUS_PREFIX}{service}/{instance}")
}

pub fn format_alert_topic(rule: &str, subject: &str) -> String {
    format!("tidemill/alert/{rule}/{subject}")
}

pub fn format_live_topic(series: &SeriesName) -> String {
    format!("{LIVE_PREFIX}{series}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn topics_and_filters_keep_their_released_names() {
        let source = Source::new("lab", "edge-1").unwrap();
        let source_status_topic = format_status_topic(SOURCE_SERVICE, source.as_str());
        let names = [
            format_batch_topic(SeriesKind::Stream, &source),
            format_batch_topic(SeriesKind::Event, &source),
            format_ack_topic(&source),
            format_writer_group_filter(SeriesKind::Stream),
            format_writer_group_filter(SeriesKind::Event),
            format_claim_topic(0xabc),
            CLAIM_FILTER.to_owned(),
            format_status_topic("stream-writer", "host-42"),
            source_status_topic.clone(),
            source_status_topic + ONLINE_SUFFIX,
            STATUS_FILTER.to_owned(),
            format_alert_topic("too-warm", "lab/fridge/temperature"),
            format_live_topic(&"lab/fridge/temperature".parse().unwrap()),
        ];
        insta::assert_snapshot!(names.join("\n"), @r"
        tidemill/v1/stream/lab/edge-1
        tidemill/v1/event/lab/edge-1
        tidemill/v1/ack/lab/edge-1
        $share/tidemill-stream/tidemill/v1/stream/#
        $share/tidemill-event/tidemill/v1/event/#
        tidemill/claim/0000000000000abc
        tidemill/claim/#
        tidemill/status/stream-writer/host-42
        tidemill/status/source/lab/edge-1
        tidemill/status/source/lab/edge-1/online
        tidemill/status/#
        tidemill/alert/too-warm/lab/fridge/temperature
        tidemill/live/lab/fridge/temperature
        ");
    }

    #[test]
    fn batch_and_ack_topics_round_trip() {
        let source = Source::new("lab", "edge-1").unwrap();
        for kind in SeriesKind::ALL {
            assert_eq!(
                Topic::parse(&format_batch_topic(kind, &source)),
                Some(Topic::Batch(kind, source.clone()))
            );
        }
        assert_eq!(Topic::parse(&format_ack_topic(&source)), Some(Topic::Ack(source)));
        assert_eq!(Topic::parse("tidemill/v1/stream/lab"), None);
    }
}
