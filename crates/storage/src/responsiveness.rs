//! Detects a store that has stopped responding, long before the timeouts of its operations expire.
//!
//! A slow operation cannot be told from a hung one, so the detection uses a separate probe that does no work
//! and bypasses the connection pool and the migration. The operations themselves keep their long timeouts.

use std::time::Duration;

use tidemill_core::SeriesKind;
use tokio::time::sleep;

use crate::{
    backend::{Collection, Probe},
    database::Database,
    error::StorageError,
};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

/// The timeout is counted in steps, so that a pause of this process uses up only one of them.
const TIMEOUT_STEP_COUNT: u32 = 12;

/// Probes the parts of a store that a service depends on.
#[derive(Clone)]
pub struct ResponsivenessProbe {
    database: Database,
    probe: Probe,
    collections: Vec<Collection>,
}

impl ResponsivenessProbe {
    pub(crate) fn new(database: &Database, probe: Probe, kinds: &[SeriesKind]) -> ResponsivenessProbe {
        let collections =
            kinds.iter().copied().map(Collection::Journal).chain([Collection::Series]).collect();
        ResponsivenessProbe { database: database.clone(), probe, collections }
    }

    /// Fails only if the store does not respond. An error is a response, which the operations report themselves.
    pub async fn run_once(&self) -> Result<(), StorageError> {
        let wait_for_timeout = async {
            for _ in 0..TIMEOUT_STEP_COUNT {
                sleep(PROBE_TIMEOUT / TIMEOUT_STEP_COUNT).await;
            }
        };
        tokio::select! {
            biased;
            () = self.database.wait_for_response(self.probe, &self.collections) => Ok(()),
            () = wait_for_timeout => Err(StorageError::Unavailable {
                store: self.database.name().to_owned(),
                cause: format!("no response within {} s; it is frozen, locked or cut off", PROBE_TIMEOUT.as_secs()),
            }),
        }
    }

    /// Passes the result of each probe to `on_result`. After a failure, the next probe starts immediately.
    pub async fn run_forever(self, mut on_result: impl FnMut(Result<(), StorageError>)) {
        loop {
            let result = self.run_once().await;
            let delay = if result.is_ok() { PROBE_INTERVAL } else { Duration::ZERO };
            on_result(result);
            sleep(delay).await;
        }
    }
}
