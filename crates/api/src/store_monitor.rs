//! Shares the results of the store's responsiveness probes with the requests in flight.

use tidemill_storage::StorageError;
use tokio::sync::watch;

/// Holds the error of the latest probe. Clones share it.
#[derive(Clone, Default)]
pub(crate) struct StoreMonitor(watch::Sender<Option<String>>);

impl StoreMonitor {
    pub fn record_probe(&self, result: &Result<(), StorageError>) {
        self.0.send_replace(result.as_ref().err().map(ToString::to_string));
    }

    /// Returns immediately unless the latest probe failed.
    pub async fn wait_until_responsive(&self) {
        let _ = self.0.subscribe().wait_for(Option::is_none).await;
    }

    /// Returns the error of the next probe that fails. An earlier failure does not count, because the store may
    /// have recovered since.
    pub async fn wait_for_failure(&self) -> String {
        let mut receiver = self.0.subscribe();
        loop {
            receiver.changed().await.expect("the monitor holds a sender");
            if let Some(message) = receiver.borrow_and_update().clone() {
                return message;
            }
        }
    }
}
