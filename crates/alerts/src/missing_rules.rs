//! The warning of a process that has no alert rules although its store has alerts.

use std::time::Duration;

use tidemill_service::{ShutdownStage, Supervisor, Telemetry};
use tidemill_storage::{Storage, StorageError};
use tokio::time::sleep;

use crate::{settings::AlertSettings, store::AlertStore};

const WARNING_KEY: &str = "missing_rules";
const WARNING: &str =
    "no alert rules are loaded, but the store has alerts; specify the file with the rules with --config";
const REFRESH_INTERVAL: Duration = Duration::from_secs(10);

/// Keeps a warning in the status while the store has alerts, unless `settings` has rules. It only reads the
/// store, because another process may be evaluating rules.
pub fn start_missing_rules_check(
    settings: Option<&AlertSettings>,
    storage: &Storage,
    telemetry: &Telemetry,
    supervisor: &mut Supervisor,
) {
    if settings.is_some_and(|settings| !settings.rules.is_empty()) {
        return;
    }
    let store = AlertStore::new(storage.alert_state());
    let telemetry = telemetry.clone();
    supervisor.spawn_infallible(ShutdownStage::Source, async move |shutdown| {
        let refresh_warning = async {
            // A warning expires unless it is set again. A storage error is retried.
            while report_missing_rules(&store, &telemetry).await.unwrap_or(true) {
                sleep(REFRESH_INTERVAL).await;
            }
        };
        shutdown.run_until_cancelled(refresh_warning).await;
    });
}

/// Sets the warning if `store` has alerts, and otherwise clears it. Returns whether it is set.
pub(crate) async fn report_missing_rules(
    store: &AlertStore,
    telemetry: &Telemetry,
) -> Result<bool, StorageError> {
    let has_alerts = store.has_alerts(telemetry.clock().now()).await?;
    if has_alerts {
        telemetry.set_warning(WARNING_KEY, WARNING);
    } else {
        telemetry.clear_warning(WARNING_KEY);
    }
    Ok(has_alerts)
}
