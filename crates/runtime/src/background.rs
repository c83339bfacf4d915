//! Moves long computations to separate threads, where they cannot delay the broker or short requests.

use std::{
    future::poll_fn,
    sync::LazyLock,
    task::Poll,
    time::{Duration, Instant},
};

use tokio::runtime::{Builder, Handle, Runtime, RuntimeFlavor};
use tokio_util::task::AbortOnDropHandle;

use crate::tasks::join_task;

/// Work that ends within this time never changes threads.
const FOREGROUND_DURATION: Duration = Duration::from_millis(25);

/// `None` if its threads cannot be started.
static BACKGROUND_RUNTIME: LazyLock<Option<Runtime>> =
    LazyLock::new(|| Builder::new_multi_thread().thread_name("background").enable_all().build().ok());

/// Polls `work` in the calling task at first. Once the operation that began at `started_at` has proved to be
/// long, `work` continues on the background runtime. It is aborted if the returned future is dropped.
pub async fn run_demotable<T: Send + 'static>(
    started_at: Instant,
    work: impl Future<Output = T> + Send + 'static,
) -> T {
    let mut work = Box::pin(work);
    // A single-threaded runtime may have paused time, which another runtime would not follow.
    let can_demote = Handle::current().runtime_flavor() != RuntimeFlavor::CurrentThread;
    let foreground_output = poll_fn(|context| {
        if can_demote && started_at.elapsed() >= FOREGROUND_DURATION {
            return Poll::Ready(None);
        }
        work.as_mut().poll(context).map(Some)
    });
    if let Some(output) = foreground_output.await {
        return output;
    }
    match &*BACKGROUND_RUNTIME {
        Some(runtime) => join_task(AbortOnDropHandle::new(runtime.spawn(work))).await,
        None => work.await,
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn only_long_work_moves_to_a_background_thread() {
        let is_in_background = || async { thread::current().name() == Some("background") };
        assert!(!run_demotable(Instant::now() + Duration::from_hours(1), is_in_background()).await);
        assert!(run_demotable(Instant::now() - FOREGROUND_DURATION, is_in_background()).await);
    }
}
