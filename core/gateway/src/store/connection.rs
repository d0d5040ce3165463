//! A connection to Postgres on which every statement has a deadline on our side.
//!
//! Postgres's own `statement_timeout` cannot end the wait for an answer that the network has lost.

use std::{fmt, io, time::Duration};

use futures_util::{
    FutureExt, StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use sqlx::{
    Either, Execute, Executor, PgConnection, Postgres, Row, SqlStr,
    postgres::{PgQueryResult, PgRow, PgStatement, PgTypeInfo},
};
use tokio::time::{Instant, timeout};
use toolway_egress::Reservation;

/// A row is held as it was read, and once more as JSON.
const COPIES_OF_A_ROW: usize = 2;

pub(crate) struct Connection {
    inner: PgConnection,
    pub(super) opened_at: Instant,
    pub(super) deadline: Deadline,
    /// If it is set, the rows that are read count against it, and a statement fails once there is no room for them.
    pub(super) memory: Option<Reservation>,
}

pub(super) struct Deadline {
    /// How long Postgres may take to send each row or result.
    pub(super) after: Duration,
    /// When the wait began that Postgres did not end in time. Such a connection cannot be used again.
    pub(super) silent_since: Option<Instant>,
}

impl Deadline {
    async fn enforce<T>(&mut self, answer: impl Future<Output = T>) -> sqlx::Result<T> {
        let asked_at = Instant::now();
        timeout(self.after, answer).await.map_err(|_| {
            self.silent_since = Some(asked_at);
            io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {:?}", self.after)).into()
        })
    }
}

impl Connection {
    pub(super) fn new(inner: PgConnection, opened_at: Instant) -> Self {
        Self { inner, opened_at, deadline: Deadline { after: Duration::ZERO, silent_since: None }, memory: None }
    }

    /// Frees the buffers that a long row or parameter has left behind. No budget counts them.
    pub(super) fn shrink_buffers(&mut self) {
        sqlx::Connection::shrink_buffers(&mut self.inner);
    }

    /// Says goodbye to Postgres. A connection that is only dropped leaves a complaint in the server's log.
    pub(super) async fn close(self) {
        let _ = timeout(Duration::from_secs(1), sqlx::Connection::close(self.inner)).await;
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(formatter)
    }
}

fn count_row(memory: &Reservation, row: &PgRow) -> sqlx::Result<()> {
    let values = (0..row.len()).filter_map(|column| row.try_get_raw(column).ok()?.as_bytes().ok());
    let bytes: usize = values.map(<[u8]>::len).sum();
    memory.add(COPIES_OF_A_ROW * bytes).map_err(|exceeded| sqlx::Error::Decode(exceeded.into()))
}

impl<'c> Executor<'c> for &'c mut Connection {
    type Database = Postgres;

    fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> BoxStream<'e, sqlx::Result<Either<PgQueryResult, PgRow>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Postgres>,
    {
        let memory = self.memory.as_ref();
        let state = (self.inner.fetch_many(query), &mut self.deadline);
        let items = stream::try_unfold(state, move |(mut items, deadline)| async move {
            let Some(item) = deadline.enforce(items.next()).await?.transpose()? else { return Ok(None) };
            if let (Some(memory), Either::Right(row)) = (memory, &item) {
                count_row(memory, row)?;
            }
            Ok(Some((item, (items, deadline))))
        });
        items.boxed()
    }

    fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, sqlx::Result<Option<PgRow>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Postgres>,
    {
        let answer = self.inner.fetch_optional(query);
        self.deadline.enforce(answer).map(Result::flatten).boxed()
    }

    fn prepare_with<'e>(self, sql: SqlStr, parameters: &'e [PgTypeInfo]) -> BoxFuture<'e, sqlx::Result<PgStatement>>
    where
        'c: 'e,
    {
        let answer = self.inner.prepare_with(sql, parameters);
        self.deadline.enforce(answer).map(Result::flatten).boxed()
    }
}
