//! Access to Postgres: the pool, transactions and migrations.
//!
//! - Every query runs in a [`Tx`], and every `Tx` has a role that row-level security applies to. A tenant's queries
//!   therefore need no `WHERE tenant_id`.
//! - Tenants and their users share the connections fairly. A few are kept for heartbeats and leases.
//! - Every statement has a deadline on our side. A connection that is silent or read-only is thrown away.

mod connect;
mod connection;
mod db;
mod error;
mod grants;
mod group_commit;
pub(crate) mod idempotency;
mod pace;
mod payload_keys;
mod pool;
mod roles;
mod row;
mod schema;
mod timeouts;
mod tx;

use std::time::Duration;

pub use self::schema::migrate;
pub(crate) use self::{
    db::{Db, RowScope},
    group_commit::GroupCommit,
    pace::Pace,
    row::{EmptyAsNone, JsonText, column, row},
    tx::Tx,
};

/// How long to wait for a turn to use a connection, and how long to wait for a new one.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(5);

/// A query with its parameters bound, whose rows are not read.
pub(crate) type Statement<'a> = sqlx::query::Query<'a, sqlx::Postgres, sqlx::postgres::PgArguments>;

/// Rounds a duration down to the microseconds of a Postgres `interval`. Binding a finer one is an error, so every
/// duration that was measured or has jitter goes through this.
pub(crate) fn interval(duration: Duration) -> Duration {
    Duration::new(duration.as_secs(), duration.subsec_micros() * 1000)
}

/// A subquery for the rows of a table whose column is in the array `$2`, with one index look-up for each element.
///
/// With `= ANY`, a planner that expects a tenant to have few rows reads all of them. `OFFSET 0` keeps it from turning
/// the look-ups back into a join. The inner `SELECT` hides the array's length: a plan for a short array would look
/// cheaper than the general one, so Postgres would plan anew each time, which takes ten times as long as the query.
macro_rules! rows_by {
    ($table:literal, $column:literal) => {
        concat!(
            "(SELECT found.* FROM unnest((SELECT $2::text[])) AS wanted, LATERAL (SELECT * FROM ",
            $table,
            " WHERE ",
            $column,
            " = wanted OFFSET 0) AS found)"
        )
    };
}
pub(crate) use rows_by;
