//! The JSON message that each service publishes on its retained status topic.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use tidemill_core::Timestamp;

pub const STATUS_REPORT_INTERVAL: Duration = Duration::from_secs(5);

/// The state of one service. The JSON field names are public.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StatusReport {
    /// The service's wall-clock time when it built the report.
    pub time: Timestamp,
    #[serde(default)]
    pub version: String,
    /// The error messages of the failing readiness checks.
    #[serde(default, rename = "faults")]
    pub errors: Vec<String>,
    /// Problems that need the operator's attention but do not stop the service.
    #[serde(default, rename = "notices")]
    pub warnings: Vec<String>,
    /// The value of each gauge, by its name without the `tidemill_<service>_` prefix.
    #[serde(default)]
    pub gauges: BTreeMap<String, i64>,
}

/// Returns `<hostname>-<pid>`, restricted to characters that are valid in one MQTT topic level.
pub fn get_instance_name() -> String {
    let system_info = rustix::system::uname();
    let hostname =
        system_info.nodename().to_string_lossy().replace(|character: char| !character.is_alphanumeric(), "-");
    format!("{hostname}-{}", std::process::id())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_field_names_are_stable() {
        let json = r#"{"time":7,"version":"0.1.0","faults":["a"],"notices":["b"],"gauges":{"bricklets":2}}"#;
        let report: StatusReport = serde_json::from_str(json).unwrap();
        assert_eq!(report.errors, ["a"]);
        assert_eq!(report.warnings, ["b"]);
        assert_eq!(serde_json::to_string(&report).unwrap(), json);
    }

    #[test]
    fn only_time_is_required() {
        assert_eq!(
            serde_json::from_str::<StatusReport>(r#"{"time":7}"#).unwrap().time,
            Timestamp::from_millis(7)
        );
    }
}
