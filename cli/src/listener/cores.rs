//! A single-threaded runtime for each core.
//!
//! A connection stays on one of them, and so do the upstream connections that its calls use. On a runtime whose threads
//! take work from each other, a call costs more, because its memory moves between the cores' caches.

use std::{io, thread};

use tokio::runtime::{Builder, Handle};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

/// The runtimes that serve connections. Dropping it ends them.
pub(crate) struct Cores {
    cores: Vec<Core>,
    _stop: DropGuard,
}

struct Core {
    runtime: Handle,
    connections: TaskTracker,
}

impl Cores {
    /// Starts as many as the current runtime has workers, which is the number of cores or `TOKIO_WORKER_THREADS`.
    pub(crate) fn start() -> io::Result<Self> {
        let stop = CancellationToken::new();
        let start_one = |number| {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            let handle = runtime.handle().clone();
            let stopped = stop.clone().cancelled_owned();
            thread::Builder::new().name(format!("core-{number}")).spawn(move || runtime.block_on(stopped))?;
            Ok(handle)
        };
        let runtimes = (0..Handle::current().metrics().num_workers()).map(start_one).collect::<io::Result<_>>()?;
        Ok(Self::of(runtimes, stop))
    }

    /// Serves connections on the current runtime instead.
    pub(crate) fn none() -> Self {
        Self::of(vec![Handle::current()], CancellationToken::new())
    }

    fn of(runtimes: Vec<Handle>, stop: CancellationToken) -> Self {
        let cores = runtimes.into_iter().map(|runtime| Core { runtime, connections: TaskTracker::new() }).collect();
        Self { cores, _stop: stop.drop_guard() }
    }

    /// Serves a connection on the core that has the fewest.
    pub(super) fn spawn(&self, connection: impl Future<Output = ()> + Send + 'static) {
        let core = self.cores.iter().min_by_key(|core| core.connections.len()).expect("there is a core");
        core.connections.spawn_on(connection, &core.runtime);
    }
}
