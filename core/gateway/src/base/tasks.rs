//! Tasks that run on the gateway's own runtime, from whichever runtime they are started.
//!
//! A server may serve each connection on a single thread. Work that outlasts a request must not stay there, where it
//! would hold up that thread's calls.

use futures_util::FutureExt;
use tokio::{runtime::Handle, task::JoinHandle};
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

#[derive(Clone)]
pub(crate) struct Tasks {
    tracker: TaskTracker,
    runtime: Handle,
}

impl Default for Tasks {
    /// Its tasks run on the current runtime.
    fn default() -> Self {
        Self { tracker: TaskTracker::new(), runtime: Handle::current() }
    }
}

impl Tasks {
    pub(crate) fn spawn<T: Send + 'static>(&self, task: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        // Boxed, so that tokio's code for a task is compiled once for each kind of output.
        self.tracker.spawn_on(task.boxed(), &self.runtime)
    }

    /// Counts as a task until it is dropped.
    pub(crate) fn token(&self) -> TaskTrackerToken {
        self.tracker.token()
    }

    /// How many tasks the runtime has, these and all others.
    pub(crate) fn count_all_on_runtime(&self) -> usize {
        self.runtime.metrics().num_alive_tasks()
    }

    /// Resolves when no task is left.
    pub(crate) async fn ended(&self) {
        self.tracker.close();
        self.tracker.wait().await;
    }
}
