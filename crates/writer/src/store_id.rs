//! Polls the store's ID, which changes when the database is dropped or restored.

use std::{mem, time::Duration};

use tidemill_service::ReadinessCheck;
use tidemill_storage::Diagnostics;
use tokio::{sync::watch, time::sleep};

const POLL_INTERVAL: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_millis(500);

/// Keeps `store_id` current. During an outage the last known ID stays, so that the writer keeps its ownership
/// claim on the broker.
pub(crate) async fn track_store_id(
    diagnostics: Diagnostics,
    store_id: watch::Sender<Option<String>>,
    store_check: ReadinessCheck,
) -> ! {
    let mut has_failed = false;
    loop {
        match diagnostics.get_store_id().await {
            Ok(current_id) => {
                if mem::take(&mut has_failed) {
                    store_check.set_healthy();
                }
                store_id
                    .send_if_modified(|known_id| known_id.replace(current_id.clone()) != Some(current_id));
            }
            Err(error) if store_id.borrow().is_none() => {
                has_failed = true;
                store_check.set_unhealthy(error);
            }
            Err(_) => {}
        }
        sleep(if has_failed { RETRY_DELAY } else { POLL_INTERVAL }).await;
    }
}
