//! Writes to a [`StateFile`] on the blocking thread pool, so that routing never waits for the disk.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use rusqlite::Connection;
use tidemill_runtime::{lock_mutex, run_blocking};
use tidemill_service::{ReadinessCheck, Telemetry};
use tidemill_sqlite::list_quarantined_files;
use tokio::{task::JoinHandle, time::Instant};

use super::file::StateFile;
use crate::expiry_clock::ExpiryClock;

/// The write after a failure contains the whole state, so it is not repeated at every flush.
const RETRY_DELAY: Duration = Duration::from_secs(2);

pub(crate) struct Flusher {
    file: Arc<Mutex<StateFile>>,
    path: PathBuf,
    description: &'static str,
    /// The running write, which returns whether it succeeded.
    task: Option<JoinHandle<bool>>,
    /// Set if the file differs from the state in ways that are not tracked, as after a failed write.
    complete_write_at: Option<Instant>,
    clock: ExpiryClock,
    write_check: ReadinessCheck,
    telemetry: Telemetry,
}

impl Flusher {
    pub fn new(file: StateFile, clock: ExpiryClock, telemetry: &Telemetry) -> Flusher {
        let write_check = telemetry.register_readiness_check(file.layout.description);
        write_check.set_healthy();
        Flusher {
            path: file.path.clone(),
            description: file.layout.description,
            file: Arc::new(Mutex::new(file)),
            task: None,
            complete_write_at: None,
            clock,
            write_check,
            telemetry: telemetry.clone(),
        }
    }

    /// Returns whether [`Flusher::start_write`] may be called. It never waits for the disk.
    pub async fn is_ready(&mut self) -> bool {
        if self.task.as_ref().is_some_and(|task| !task.is_finished()) {
            return false;
        }
        self.wait_for_write().await;
        self.complete_write_at.is_none_or(|write_at| write_at <= Instant::now())
    }

    /// Whether the next write must contain the whole state instead of its changes.
    pub fn needs_complete_state(&self) -> bool {
        self.complete_write_at.is_some()
    }

    pub fn request_complete_write(&mut self) {
        self.complete_write_at = Some(Instant::now());
    }

    pub fn start_write(
        &mut self,
        write: impl FnOnce(&Connection, &ExpiryClock) -> rusqlite::Result<()> + Send + 'static,
    ) {
        let is_complete = self.needs_complete_state();
        let file = self.file.clone();
        let clock = self.clock.clone();
        let write_check = self.write_check.clone();
        self.task = Some(tokio::spawn(run_blocking(move || {
            let mut file = lock_mutex(&file);
            let result = file
                .write_changes(is_complete, &clock, |connection| write(connection, &clock))
                .map_err(|error| format!("cannot write {}: {error}", file.path.display()));
            write_check.record_result(result).is_some()
        })));
    }

    pub async fn wait_for_write(&mut self) {
        if let Some(task) = self.task.take() {
            self.complete_write_at = (!task.await.unwrap_or(false)).then(|| Instant::now() + RETRY_DELAY);
        }
    }

    /// Returns a function that reports damage in the status while a quarantined file exists. It blocks on disk I/O.
    pub fn create_damage_reporter(&self) -> impl FnOnce() + Send + use<> {
        let path = self.path.clone();
        let description = self.description;
        let telemetry = self.telemetry.clone();
        move || match list_quarantined_files(&path).last() {
            Some(quarantined_path) => {
                let warning = format!(
                    "the {description} {} was corrupt, and only its readable content was kept. It is quarantined in {}",
                    path.file_name().unwrap_or_default().display(),
                    quarantined_path.display()
                );
                telemetry.set_warning(description, &warning);
            }
            None => telemetry.clear_warning(description),
        }
    }
}
