//! Opens connections, keeps the idle ones, and throws away those that may lead to the wrong server.
//!
//! sqlx's own pool is not used, because it waits without a deadline when a connection is returned, and because it serves
//! waiters in the order in which they came. Here [`Db`](super::Db) decides who gets a connection.

use std::{io, time::Duration};

use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use sqlx::{ConnectOptions, postgres::PgConnectOptions};
use tokio::{
    runtime::Handle,
    time::{Instant, sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use toolway_egress::Backoff;

use super::{ACQUIRE_TIMEOUT, connection::Connection};

const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// Connections are replaced now and then, so that they follow a change of address even if the old server still answers.
const MAX_AGE: Duration = Duration::from_secs(1800);
const CONNECT_BACKOFF: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(500));

const TOO_MANY_CONNECTIONS: &str = "53300";
const CANNOT_CONNECT_NOW: &str = "57P03";

pub(super) struct Pool {
    options: PgConnectOptions,
    /// Connections are opened here, because a socket is served by the runtime that has opened it.
    runtime: Handle,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each with the time at which it was returned. The most recently used is last.
    idle: Vec<(Connection, Instant)>,
    /// Connections that were opened before this are not used again.
    distrusted_before: Option<Instant>,
}

impl State {
    fn trusts(&self, connection: &Connection) -> bool {
        self.distrusted_before.is_none_or(|time| connection.opened_at > time)
    }
}

impl Pool {
    pub(super) fn new(options: PgConnectOptions) -> Self {
        Self { options, runtime: Handle::current(), state: Mutex::default() }
    }

    pub(super) fn take_idle(&self) -> Option<Connection> {
        self.state.lock().idle.pop().map(|(connection, _)| connection)
    }

    pub(super) fn connect(&self) -> BoxFuture<'static, sqlx::Result<Connection>> {
        let task = AbortOnDropHandle::new(self.runtime.spawn(connect(self.options.clone())));
        Box::pin(async { task.await.map_err(io::Error::other)? })
    }

    /// Takes back a connection that is not in a transaction.
    pub(super) fn put_back(&self, mut connection: Connection) {
        connection.memory = None;
        connection.shrink_buffers();
        let mut state = self.state.lock();
        if state.trusts(&connection) && connection.opened_at.elapsed() < MAX_AGE {
            state.idle.push((connection, Instant::now()));
        } else {
            tokio::spawn(connection.close());
        }
    }

    /// Stops using the connections that were opened before this time. What has made one connection silent or read-only,
    /// such as a failover, has most likely done the same to them, and finding that out would take a deadline each.
    pub(super) fn distrust_opened_before(&self, time: Instant) {
        let mut state = self.state.lock();
        state.distrusted_before = state.distrusted_before.max(Some(time));
        for (connection, _) in state.idle.extract_if(.., |(connection, _)| connection.opened_at <= time) {
            tokio::spawn(connection.close());
        }
    }

    pub(super) fn idle_count(&self) -> usize {
        self.state.lock().idle.len()
    }

    pub(super) fn close_unused(&self) {
        let mut state = self.state.lock();
        for (connection, _) in state.idle.extract_if(.., |(_, returned_at)| returned_at.elapsed() > IDLE_TIMEOUT) {
            tokio::spawn(connection.close());
        }
    }

    pub(super) async fn close(&self) {
        let idle = std::mem::take(&mut self.state.lock().idle);
        join_all(idle.into_iter().map(|(connection, _)| connection.close())).await;
    }
}

/// Opens a connection. It looks the host's name up anew, and waits for a server that is restarting or full.
async fn connect(options: PgConnectOptions) -> sqlx::Result<Connection> {
    let mut last_error = io::Error::new(io::ErrorKind::TimedOut, "no answer to a new connection").into();
    let attempts = async {
        let mut failures = 0;
        loop {
            let began_at = Instant::now();
            match options.connect().await {
                Ok(inner) => return Ok(Connection::new(inner, began_at)),
                Err(error) if passes_soon(&error) => last_error = error,
                Err(error) => return Err(error),
            }
            sleep(CONNECT_BACKOFF.delay(failures)).await;
            failures += 1;
        }
    };
    let outcome = timeout(ACQUIRE_TIMEOUT, attempts).await;
    outcome.unwrap_or(Err(last_error))
}

fn passes_soon(error: &sqlx::Error) -> bool {
    match error {
        sqlx::Error::Io(error) => error.kind() == io::ErrorKind::ConnectionRefused,
        sqlx::Error::Database(error) => {
            matches!(error.code().as_deref(), Some(TOO_MANY_CONNECTIONS | CANNOT_CONNECT_NOW))
        }
        _ => false,
    }
}
