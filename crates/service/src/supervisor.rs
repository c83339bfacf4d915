//! Runs the services of one process and shuts them down in order.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, bail};
use axum::Router;
use futures_util::FutureExt;
use tidemill_runtime::Clock;
use tokio::{task::JoinSet, time::timeout};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use crate::{
    auth,
    server::{self, HttpConfig},
    telemetry::Telemetry,
};

/// The timeout of a stage that writes state to the local disk as it stops. Exceeding it is an error.
const PERSISTING_STAGE_TIMEOUT: Duration = Duration::from_secs(30);
/// The timeout of any other stage. It may wait for an unreachable peer, and loses nothing if it is aborted.
const STATELESS_STAGE_TIMEOUT: Duration = Duration::from_secs(3);

/// Stages shut down in declaration order, which follows the data flow, so that in-flight readings are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ShutdownStage {
    Source,
    Delivery,
    Writer,
    Server,
    Broker,
}

/// The services of one [`ShutdownStage`].
#[derive(Default)]
struct TaskGroup {
    cancellation: CancellationToken,
    tasks: JoinSet<anyhow::Result<()>>,
}

impl TaskGroup {
    /// Returns when all tasks have finished, or with the first error or panic.
    async fn join_tasks(&mut self) -> anyhow::Result<()> {
        while let Some(result) = self.tasks.join_next().await {
            result.context("a service task panicked")??;
        }
        Ok(())
    }

    /// Cancels the tasks, and aborts those that exceed the timeout of `stage`. A task that fails does not
    /// abort the others.
    async fn shut_down(mut self, stage: ShutdownStage) -> anyhow::Result<()> {
        let persists_state = matches!(stage, ShutdownStage::Source | ShutdownStage::Broker);
        let stage_timeout = if persists_state { PERSISTING_STAGE_TIMEOUT } else { STATELESS_STAGE_TIMEOUT };
        self.cancellation.cancel();
        let mut result = Ok(());
        let join_all_tasks = async {
            while let Err(error) = self.join_tasks().await {
                if result.is_ok() {
                    result = Err(error);
                }
            }
        };
        if timeout(stage_timeout, join_all_tasks).await.is_err() {
            if persists_state {
                bail!(
                    "the shutdown stage {stage:?} did not finish within {stage_timeout:?}, so its latest state may not be saved"
                );
            }
            warn!(
                "aborted the shutdown stage {stage:?} after {stage_timeout:?}; sources keep what is not acknowledged"
            );
        }
        result
    }
}

/// Owns the tasks, the clock and the telemetry of a process.
pub struct Supervisor {
    telemetry: Telemetry,
    stages: BTreeMap<ShutdownStage, TaskGroup>,
}

impl Supervisor {
    pub fn new(clock: Clock) -> Supervisor {
        Supervisor { telemetry: Telemetry::new(clock), stages: BTreeMap::new() }
    }

    pub fn clock(&self) -> Clock {
        self.telemetry.clock()
    }

    /// Returns the handle through which `service` registers its metrics and readiness checks.
    pub fn telemetry(&self, service: &'static str) -> Telemetry {
        self.telemetry.for_service(service)
    }

    /// Starts `service`, which must finish its current work and return once its token is cancelled. If it
    /// fails or panics, the process shuts down with that error.
    pub fn spawn<F>(&mut self, stage: ShutdownStage, service: impl FnOnce(CancellationToken) -> F)
    where
        F: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        let group = self.stages.entry(stage).or_default();
        group.tasks.spawn(service(group.cancellation.clone()));
    }

    /// Starts a `service` that retries its own errors.
    pub fn spawn_infallible<F>(&mut self, stage: ShutdownStage, service: impl FnOnce(CancellationToken) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.spawn(stage, |cancellation| service(cancellation).map(Ok));
    }

    /// Starts a cancellation-safe `task`, which is dropped at shutdown.
    pub fn spawn_interruptible(
        &mut self,
        stage: ShutdownStage,
        task: impl Future<Output = ()> + Send + 'static,
    ) {
        self.spawn_infallible(stage, |cancellation| cancellation.run_until_cancelled_owned(task).map(drop));
    }

    /// Serves `router` and the telemetry routes behind the authentication middleware. Returns the base URL of
    /// each listener.
    pub async fn serve_http(&mut self, config: &HttpConfig, router: Router) -> anyhow::Result<Vec<String>> {
        let router = router.merge(self.telemetry.build_router());
        let mut base_urls = Vec::new();
        for listener in config.bind_listeners(&self.telemetry("http"))? {
            let scheme = if listener.is_tls() { "https" } else { "http" };
            base_urls.push(format!("{scheme}://{}/", listener.local_connect_address()));
            let auth_state = auth::AuthState {
                users: config.security.users.clone(),
                clock: self.clock(),
                is_loopback_only: listener.is_loopback_only,
                is_tls: listener.is_tls(),
            };
            let router = auth::add_authentication(router.clone(), auth_state);
            self.spawn_infallible(ShutdownStage::Server, |cancellation| {
                server::serve_connections(listener, router, cancellation)
            });
        }
        Ok(base_urls)
    }

    /// Distinguishes a server, for which a signal is the normal exit, from a command, which a signal interrupts.
    pub(crate) fn has_services(&self) -> bool {
        !self.stages.is_empty()
    }

    /// Returns when a service fails, or when all services have finished.
    pub(crate) async fn wait_for_services(&mut self) -> anyhow::Result<()> {
        futures_util::future::try_join_all(self.stages.values_mut().map(TaskGroup::join_tasks))
            .await
            .map(drop)
    }

    /// Cancels and awaits one stage at a time. Returns the first error.
    pub(crate) async fn shut_down(self) -> anyhow::Result<()> {
        let mut result = Ok(());
        for (stage, group) in self.stages {
            result = result.and(group.shut_down(stage).await);
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use tidemill_core::Timestamp;
    use tokio::sync::mpsc;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn stages_shut_down_in_data_flow_order_even_if_one_hangs() {
        let mut supervisor = Supervisor::new(Clock::simulated(Timestamp::UNIX_EPOCH));
        let (sender, mut receiver) = mpsc::unbounded_channel();
        for stage in [ShutdownStage::Broker, ShutdownStage::Source, ShutdownStage::Writer] {
            let sender = sender.clone();
            supervisor.spawn_infallible(stage, async move |cancellation| {
                cancellation.cancelled().await;
                sender.send(stage).unwrap();
            });
        }
        supervisor.spawn_infallible(ShutdownStage::Delivery, |_| std::future::pending());

        supervisor.shut_down().await.unwrap();

        let order = Vec::from_iter(std::iter::from_fn(|| receiver.try_recv().ok()));
        assert_eq!(order, [ShutdownStage::Source, ShutdownStage::Writer, ShutdownStage::Broker]);
    }

    #[tokio::test(start_paused = true)]
    async fn slow_stage_finishes_saving_its_state_although_another_task_fails() {
        let mut supervisor = Supervisor::new(Clock::simulated(Timestamp::UNIX_EPOCH));
        let (sender, mut receiver) = mpsc::unbounded_channel();
        supervisor.spawn(ShutdownStage::Broker, async |_| bail!("disk is full"));
        supervisor.spawn_infallible(ShutdownStage::Broker, async move |_| {
            tokio::time::sleep(Duration::from_secs(8)).await;
            sender.send(()).unwrap();
        });
        assert_eq!(supervisor.shut_down().await.unwrap_err().to_string(), "disk is full");
        assert_eq!(receiver.try_recv(), Ok(()));
    }

    #[tokio::test(start_paused = true)]
    async fn stage_that_cannot_save_its_state_fails_the_shutdown() {
        let mut supervisor = Supervisor::new(Clock::simulated(Timestamp::UNIX_EPOCH));
        supervisor.spawn_infallible(ShutdownStage::Source, |_| std::future::pending());
        let error = supervisor.shut_down().await.unwrap_err().to_string();
        assert!(error.contains("stage Source did not finish"), "{error}");
    }
}
