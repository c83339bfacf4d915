//! The stored records of alerting.
//!
//! | Key | Record |
//! |---|---|
//! | `state/<rule>/<subject>` | `AlertState` |
//! | `episode/<end time>/<rule>/<subject>` | An [`AlertInstance`] that has ended |
//! | `report/<name>` | [`ReportProgress`] |

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tidemill_core::{DAY, DurationMs, TimeRange, Timestamp};
use tidemill_storage::{AlertStateStore, StorageError};

use crate::alert::{AlertInstance, AlertStates, STATE_KEY_PREFIX};

const HISTORY_KEY_PREFIX: &str = "episode";
const HISTORY_RETENTION: DurationMs = 400 * DAY;
const MAX_RECORDS_PER_READ: u32 = 250_000;

#[derive(Clone, Serialize, Deserialize)]
struct ReportProgress {
    /// The end of the latest period whose report was sent.
    #[serde(rename = "until")]
    sent_until: Timestamp,
}

/// Typed access to the alert records of a store.
#[derive(Clone)]
pub struct AlertStore {
    records: AlertStateStore,
}

impl AlertStore {
    pub fn new(records: AlertStateStore) -> AlertStore {
        AlertStore { records }
    }

    /// Returns the alerts that overlap `range`, the most recently fired first.
    pub async fn list_alerts(&self, range: TimeRange) -> Result<Vec<AlertInstance>, StorageError> {
        let mut alerts: Vec<_> =
            self.load_states().await?.into_values().map(|state| state.instance).collect();
        let history_keys = format_history_key_start(range.from)..build_key_range(HISTORY_KEY_PREFIX).end;
        let history = self.records.list_records(history_keys, MAX_RECORDS_PER_READ).await?;
        alerts.extend(history.into_iter().map(|(_, alert)| alert));
        alerts.retain(|alert| {
            // An event of a source whose clock is fast starts after its alert has fired.
            alert.started_at.min(alert.fired_at) < range.to
                && alert.ended_at.is_none_or(|end| end >= range.from)
        });
        alerts.sort_by(|left, right| {
            (right.fired_at, &left.rule, &left.subject).cmp(&(left.fired_at, &right.rule, &right.subject))
        });
        // An alert that ended recently has both a state record and a history record.
        alerts.dedup_by(|left, right| {
            (left.fired_at, &left.rule, &left.subject) == (right.fired_at, &right.rule, &right.subject)
        });
        Ok(alerts)
    }

    /// Returns whether there is an alert state, or history that has not expired at `now`.
    pub(crate) async fn has_alerts(&self, now: Timestamp) -> Result<bool, StorageError> {
        let history_keys =
            format_history_key_start(now - HISTORY_RETENTION)..build_key_range(HISTORY_KEY_PREFIX).end;
        let history = self.records.list_records::<AlertInstance>(history_keys, 1).await?;
        Ok(!history.is_empty() || !self.load_states().await?.is_empty())
    }

    pub(crate) async fn load_states(&self) -> Result<AlertStates, StorageError> {
        let records =
            self.records.list_records(build_key_range(STATE_KEY_PREFIX), MAX_RECORDS_PER_READ).await?;
        Ok(records.into_iter().collect())
    }

    /// Writes the differences between `stored_states` and `new_states`.
    pub(crate) async fn save_states(
        &self,
        stored_states: &AlertStates,
        new_states: &AlertStates,
    ) -> Result<(), StorageError> {
        let changed_states = new_states
            .iter()
            .filter(|(key, state)| stored_states.get(*key) != Some(state))
            .map(|(key, state)| (key.clone(), state.clone()))
            .collect();
        self.records.put_records(&changed_states).await?;
        let removed_keys =
            stored_states.keys().filter(|key| !new_states.contains_key(*key)).cloned().collect();
        self.records.delete_records(removed_keys).await
    }

    /// Adds `ended_alerts` to the history, and then deletes the history that is older than
    /// [`HISTORY_RETENTION`] at `retention_time`.
    pub(crate) async fn append_history(
        &self,
        ended_alerts: &[AlertInstance],
        retention_time: Timestamp,
    ) -> Result<(), StorageError> {
        if ended_alerts.is_empty() {
            return Ok(());
        }
        let to_record = |alert: &AlertInstance| {
            let key_start = format_history_key_start(alert.ended_at.unwrap_or(alert.fired_at));
            (format!("{key_start}/{}/{}", alert.rule, alert.subject), alert.clone())
        };
        self.records.put_records(&ended_alerts.iter().map(to_record).collect()).await?;
        let expired_keys = format_history_key_start(Timestamp::UNIX_EPOCH)
            ..format_history_key_start(retention_time - HISTORY_RETENTION);
        let expired = self.records.list_records::<AlertInstance>(expired_keys, MAX_RECORDS_PER_READ).await?;
        self.records.delete_records(expired.into_iter().map(|(key, _)| key).collect()).await
    }

    /// Returns whether the report was sent for the period that ends at `period_end`, or for a later one.
    /// A period that ends after `max_time` was recorded by a clock that was ahead, and does not count.
    pub(crate) async fn is_report_sent(
        &self,
        report_name: &str,
        period_end: Timestamp,
        max_time: Timestamp,
    ) -> Result<bool, StorageError> {
        let key = format_report_key(report_name);
        let records = self.records.list_records::<ReportProgress>(key.clone()..format!("{key} "), 1).await?;
        Ok(records.iter().any(|(_, progress)| (period_end..=max_time).contains(&progress.sent_until)))
    }

    pub(crate) async fn record_report_sent(
        &self,
        report_name: &str,
        period_end: Timestamp,
    ) -> Result<(), StorageError> {
        let progress = ReportProgress { sent_until: period_end };
        self.records.put_records(&[(format_report_key(report_name), progress)].into()).await
    }
}

/// Returns the range of the keys that start with `prefix` and a slash. In ASCII, `0` follows `/`.
fn build_key_range(prefix: &str) -> Range<String> {
    format!("{prefix}/")..format!("{prefix}0")
}

/// The zero padding makes keys sort by `end_time`.
fn format_history_key_start(end_time: Timestamp) -> String {
    format!("{HISTORY_KEY_PREFIX}/{:014}", end_time.max(Timestamp::UNIX_EPOCH))
}

fn format_report_key(report_name: &str) -> String {
    format!("report/{report_name}")
}
