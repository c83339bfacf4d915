//! The health of one dependency of a service, such as its broker connection or its disk.

use std::{
    fmt::Display,
    mem,
    sync::{Arc, Mutex},
};

use tidemill_runtime::lock_mutex;
use tracing::{info, warn};

enum CheckState {
    Pending,
    Healthy,
    /// Holds the latest error message.
    Unhealthy(String),
}

/// Tracks one dependency. It logs only the start and the end of an outage, regardless of the retry count.
#[derive(Clone)]
pub struct ReadinessCheck {
    pub(crate) service: &'static str,
    /// A noun phrase for messages, such as "connection to brickd".
    dependency: &'static str,
    state: Arc<Mutex<CheckState>>,
}

impl ReadinessCheck {
    pub(crate) fn new(service: &'static str, dependency: &'static str) -> ReadinessCheck {
        ReadinessCheck { service, dependency, state: Arc::new(Mutex::new(CheckState::Pending)) }
    }

    /// Returns the previous state.
    fn replace_state(&self, state: CheckState) -> CheckState {
        mem::replace(&mut *lock_mutex(&self.state), state)
    }

    pub fn set_healthy(&self) {
        if let CheckState::Unhealthy(_) = self.replace_state(CheckState::Healthy) {
            info!("{}: the {} has recovered", self.service, self.dependency);
        }
    }

    /// Marks the dependency as not ready without an error, for a failure that another check reports.
    pub fn set_pending(&self) {
        self.replace_state(CheckState::Pending);
    }

    pub fn set_unhealthy(&self, error: impl Display) {
        if !matches!(self.replace_state(CheckState::Unhealthy(error.to_string())), CheckState::Unhealthy(_)) {
            warn!("{}: {error}; retrying", self.service);
        }
    }

    /// Sets the state from the `result` of an attempt, and returns its `Ok` value.
    pub fn record_result<T>(&self, result: Result<T, impl Display>) -> Option<T> {
        result.inspect(|_| self.set_healthy()).map_err(|error| self.set_unhealthy(error)).ok()
    }

    /// The latest error, or `None` if the check is healthy or pending.
    pub fn error_message(&self) -> Option<String> {
        match &*lock_mutex(&self.state) {
            CheckState::Unhealthy(message) => Some(message.clone()),
            CheckState::Pending | CheckState::Healthy => None,
        }
    }

    /// Returns the check's line in the `/readyz` response, or `None` if the check is healthy.
    pub(crate) fn describe_failure(&self) -> Option<String> {
        match &*lock_mutex(&self.state) {
            CheckState::Healthy => None,
            CheckState::Pending => Some(format!("{}: waiting for the {}\n", self.service, self.dependency)),
            CheckState::Unhealthy(message) => Some(format!("{}: {message}\n", self.service)),
        }
    }
}
