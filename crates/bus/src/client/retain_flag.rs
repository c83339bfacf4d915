//! Tells a retained message that was published before a subscription from a live one.
//!
//! MQTT 3.1.1 clears the RETAIN flag of a live message, but some brokers, such as NanoMQ, leave it set. So after
//! each subscription, a connection sends itself a probe: an empty message with the flag, which no broker stores. If
//! the probe returns with the flag, it marks the end of the stored messages, and later flags mean nothing.

use rumqttc::{AsyncClient, Publish, QoS};

pub(super) struct RetainFlagFilter {
    /// `None` if the connection's owner ignores the flag.
    probe_topic: Option<String>,
    pending_subscribe_count: usize,
    is_flag_trusted: bool,
}

impl RetainFlagFilter {
    pub fn new(probe_topic: Option<String>) -> RetainFlagFilter {
        RetainFlagFilter { probe_topic, pending_subscribe_count: 0, is_flag_trusted: true }
    }

    pub fn record_subscribe(&mut self) {
        self.pending_subscribe_count += 1;
        self.is_flag_trusted = true;
    }

    pub fn handle_suback(&mut self, client: &AsyncClient) {
        self.pending_subscribe_count = self.pending_subscribe_count.saturating_sub(1);
        if let Some(probe_topic) = self.probe_topic.as_ref().filter(|_| self.pending_subscribe_count == 0) {
            let _ = client.try_publish(probe_topic, QoS::AtLeastOnce, true, Vec::new());
        }
    }

    /// Clears the flag of `publish` if the message is known to be live.
    pub fn correct_flag(&mut self, publish: &mut Publish) {
        if publish.retain
            && self.pending_subscribe_count == 0
            && self.probe_topic.as_ref() == Some(&publish.topic)
        {
            self.is_flag_trusted = false;
        }
        publish.retain &= self.is_flag_trusted;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::testing::PublishRecorder;

    fn is_retained(filter: &mut RetainFlagFilter) -> bool {
        let mut publish = Publish { retain: true, ..Publish::new("a", QoS::AtLeastOnce, "21.5") };
        filter.correct_flag(&mut publish);
        publish.retain
    }

    #[test]
    fn flag_is_ignored_only_after_a_probe_has_returned_with_it() {
        let (mut recorder, client) = PublishRecorder::new();
        let mut filter = RetainFlagFilter::new(Some("probe".to_owned()));
        for is_flag_preserved in [true, false, true] {
            filter.record_subscribe();
            filter.handle_suback(&client);
            assert!(is_retained(&mut filter));
            let [probe] = &recorder.take_publishes()[..] else { panic!("expected one probe") };
            assert!(probe.retain && probe.payload.is_empty());
            filter.correct_flag(&mut Publish { retain: is_flag_preserved, ..probe.clone() });
            assert_eq!(is_retained(&mut filter), !is_flag_preserved);
        }
    }
}
