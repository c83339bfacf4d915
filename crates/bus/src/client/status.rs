//! Publishes a service's status: a retained report while it is connected, and a will for its disconnection.

use std::time::Duration;

use rumqttc::{AsyncClient, LastWill, QoS};
use tidemill_service::{STATUS_REPORT_INTERVAL, Telemetry, get_instance_name};
use tidemill_wire::{Source, topic};
use tokio::time::sleep;

/// Gives the service time to update its readiness checks for the new connection before the first report.
const FIRST_REPORT_DELAY: Duration = Duration::from_millis(100);

#[derive(Debug, Clone)]
pub enum StatusPublisher {
    /// The will sets `online` to false and keeps the last report, so that a dead source stays listed.
    Source(Source),
    /// One of any number of interchangeable replicas. The will clears its report.
    Process,
}

impl StatusPublisher {
    fn format_topic(&self, telemetry: &Telemetry) -> String {
        match self {
            StatusPublisher::Source(source) => {
                topic::format_status_topic(topic::SOURCE_SERVICE, source.as_str())
            }
            StatusPublisher::Process => topic::format_status_topic(telemetry.service(), &get_instance_name()),
        }
    }

    pub(super) fn build_will(&self, telemetry: &Telemetry) -> LastWill {
        let status_topic = self.format_topic(telemetry);
        match self {
            StatusPublisher::Source(_) => {
                LastWill::new(status_topic + topic::ONLINE_SUFFIX, "false", QoS::AtLeastOnce, true)
            }
            StatusPublisher::Process => LastWill::new(status_topic, "", QoS::AtLeastOnce, true),
        }
    }

    pub(super) async fn publish_status(&self, client: &AsyncClient, telemetry: &Telemetry) -> ! {
        let status_topic = self.format_topic(telemetry);
        sleep(FIRST_REPORT_DELAY).await;
        loop {
            telemetry.report_clock_step();
            let report = serde_json::to_vec(&telemetry.build_status_report())
                .expect("a status report serializes to JSON");
            let _ = client.try_publish(&status_topic, QoS::AtMostOnce, true, report);
            // `online` is republished with each report, because the broker may publish the will of an
            // earlier, half-open connection at any time.
            if let StatusPublisher::Source(_) = self {
                let online_topic = status_topic.clone() + topic::ONLINE_SUFFIX;
                let _ = client.try_publish(online_topic, QoS::AtMostOnce, true, "true");
            }
            sleep(STATUS_REPORT_INTERVAL).await;
        }
    }
}
