//! No tenant, user, lock or dead connection stops the others.

mod database;
mod deletion;
mod full_size;
mod group_commit;
mod hang_ups;
mod locks;
mod logs;
mod servers;
mod shares;
mod tokens;

use sqlx::PgConnection;

use crate::support::*;

/// A tenant other than `acme`, with the demo server.
async fn quiet_tenant(node: &Node) -> Api {
    let quiet = node.tenant("quiet").await;
    quiet.add_server("demo", json!({"builtin": "demo"})).await;
    quiet
}

/// Starts a durable call of the scripted server `s` that lasts until the test releases it. Returns the call's id.
async fn start_held_call(api: &Api, server: &Fixture) -> Value {
    let before = server.executions();
    let id = api.with("Prefer", "respond-async").call("s.held", "").await.expect(202)["id"].take();
    until("the call has reached its server", async || server.executions() > before).await;
    id
}

/// Runs a statement that takes locks, which are held until the connection is dropped.
async fn hold_locks(database: &Database, statement: &'static str) -> PgConnection {
    let mut connection = database.superuser().await;
    for statement in ["BEGIN", statement] {
        sqlx::raw_sql(statement).execute(&mut connection).await.unwrap();
    }
    connection
}

/// Waits until a transaction is held at advisory lock 1.
async fn await_blocked(database: &Database) {
    until("a transaction waits for the lock", async || database.waiting_for_locks().await > 0).await;
}
