//! A transaction under row-level security.

use std::{
    io,
    ops::{Deref, DerefMut},
    sync::Arc,
    time::Duration,
};

use futures_util::future::BoxFuture;
use sqlx::Executor;
use tokio::{runtime::Handle, time::Instant};
use toolway_egress::Reservation;

use super::{connection::Connection, payload_keys::PayloadKeys, pool::Pool, timeouts::Timeouts};
use crate::{
    base::{Code, Error, Result, TenantId},
    vault::PayloadKey,
};

/// Sets up a transaction, and says whether it can write. Sequential scans are off because a plan that scans a table
/// while it is small would stay cached while the table grows.
const SETTINGS: &str = "
    SELECT current_setting('transaction_read_only') = 'off', set_config('role', $1, true),
           set_config('toolway.tenant', $2, true), set_config('toolway.end_user', $3, true),
           set_config('statement_timeout', $4, true), set_config('lock_timeout', $5, true),
           set_config('idle_in_transaction_session_timeout', $6, true), set_config('search_path', $7, true),
           set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true)";

/// How long an idle connection has to answer `BEGIN`, before a new connection is tried instead.
const IDLE_CONNECTION_DEADLINE: Duration = Duration::from_secs(2);

/// What all transactions have in common.
pub(super) struct Database {
    pub(super) pool: Pool,
    /// How long a transaction may sit idle. It is the duration of a lease, so that a stalled process does not hold its
    /// locks after its work has been taken over.
    pub(super) stall_timeout: Duration,
    /// The schema that has the tables. The default `search_path` starts with `"$user"`, which would change with a
    /// transaction's role.
    pub(super) schema: String,
    pub(super) keys: PayloadKeys,
}

/// The rows that a transaction can see.
#[derive(Clone, Copy)]
pub(super) enum View<'a> {
    /// Those of one end user of a tenant, or with the empty string all of the tenant's.
    Tenant(&'a TenantId, &'a str),
    /// Those of all tenants, without their payloads and secrets.
    System,
}

/// A transaction. It dereferences to its connection, and rolls back if it is dropped before [`Tx::commit`].
pub(crate) struct Tx {
    /// `None` once the connection has been given back.
    connection: Option<Connection>,
    /// The right to use one connection.
    slot: Option<Arc<Reservation>>,
    database: Arc<Database>,
    /// `None` in a transaction across tenants.
    tenant: Option<TenantId>,
}

impl Tx {
    /// Begins on an idle connection. If that one turns out to be broken, silent or read-only, it tries the next, and at
    /// last a new one.
    pub(super) fn begin<'a>(
        database: &'a Arc<Database>,
        slot: Reservation,
        view: View<'a>,
        timeouts: Timeouts,
    ) -> BoxFuture<'a, Result<Self>> {
        let slot = Arc::new(slot);
        let tenant = match view {
            View::Tenant(tenant, _) => Some(tenant),
            View::System => None,
        };
        let on = move |connection| Self {
            connection: Some(connection),
            slot: Some(slot.clone()),
            database: database.clone(),
            tenant: tenant.cloned(),
        };

        // Boxed, so that the future of every query's caller stays small, and this code is compiled once.
        Box::pin(async move {
            while let Some(connection) = database.pool.take_idle() {
                if let Ok(tx) = on(connection).start(view, timeouts, IDLE_CONNECTION_DEADLINE).await {
                    return Ok(tx);
                }
            }
            let connection = database.pool.connect().await?;
            Ok(on(connection).start(view, timeouts, timeouts.deadline()).await?)
        })
    }

    /// After a failure, the connection is gone.
    async fn start(mut self, view: View<'_>, timeouts: Timeouts, deadline: Duration) -> sqlx::Result<Self> {
        let began_at = Instant::now();
        self.deadline.after = deadline;
        let error = match self.begin_and_configure(view, timeouts).await {
            Ok(true) => {
                self.deadline.after = timeouts.deadline();
                return Ok(self);
            }
            Ok(false) => {
                self.database.pool.distrust_opened_before(began_at);
                io::Error::other("it is read-only, as a standby is").into()
            }
            Err(error) => error,
        };
        if let Some(connection) = self.connection.take() {
            discard(&self.database.pool, connection);
        }
        Err(error)
    }

    /// Returns whether the transaction can write.
    async fn begin_and_configure(&mut self, view: View<'_>, timeouts: Timeouts) -> sqlx::Result<bool> {
        let (role, tenant, user) = match view {
            View::Tenant(tenant, user) => ("toolway_tenant", tenant.as_str(), user),
            View::System => ("toolway_system", "", ""),
        };
        let milliseconds = |duration: Duration| duration.as_millis().to_string();
        let settings = sqlx::query_scalar(SETTINGS)
            .bind(role)
            .bind(tenant)
            .bind(user)
            .bind(milliseconds(timeouts.statement))
            .bind(milliseconds(timeouts.lock))
            .bind(milliseconds(self.database.stall_timeout))
            .bind(self.database.schema.clone());

        self.execute("BEGIN").await?;
        settings.fetch_one(&mut **self).await
    }

    pub(crate) async fn commit(mut self) -> Result<()> {
        self.execute("COMMIT").await?;
        if let Some(connection) = self.connection.take() {
            self.database.pool.put_back(connection);
        }
        Ok(())
    }

    /// The key that seals the payloads of this transaction's tenant.
    pub(crate) async fn payload_key(&mut self) -> Result<PayloadKey> {
        let tenant = self.tenant.as_ref().ok_or_else(|| Error::internal("a system transaction has no payload key"))?;
        if let Some(key) = self.database.keys.get(tenant) {
            return Ok(key);
        }

        let tenant = tenant.clone();
        let sealed: Vec<u8> = sqlx::query_scalar("SELECT data_key FROM tenants")
            .fetch_optional(&mut **self)
            .await?
            .ok_or_else(|| Error::new(Code::Conflict, "the tenant has just been deleted"))?;
        self.database.keys.open(tenant, &sealed)
    }

    /// Changes the end user whose rows the transaction sees, and returns the previous one. The empty string stands for
    /// all users.
    pub(crate) async fn act_as(&mut self, user: &str) -> Result<String> {
        let swap = sqlx::query_scalar(
            "WITH before AS MATERIALIZED (SELECT current_setting('toolway.end_user') AS end_user)
             SELECT end_user, set_config('toolway.end_user', $1, true) FROM before",
        );
        Ok(swap.bind(user).fetch_one(&mut **self).await?)
    }

    /// Takes an advisory lock on a name until the transaction ends. Unlike a row lock, it also orders two requests that
    /// both create the row.
    pub(crate) async fn lock_named(&mut self, name: &str) -> Result<()> {
        sqlx::query("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))").bind(name).execute(&mut **self).await?;
        Ok(())
    }
}

impl Drop for Tx {
    fn drop(&mut self) {
        let (Some(mut connection), Ok(runtime)) = (self.connection.take(), Handle::try_current()) else { return };
        let slot = self.slot.take();
        let database = self.database.clone();
        // The slot stays taken until the connection is free, which a statement that was abandoned can delay.
        runtime.spawn(async move {
            let is_usable = connection.deadline.silent_since.is_none() && connection.execute("ROLLBACK").await.is_ok();
            if is_usable {
                database.pool.put_back(connection)
            } else {
                discard(&database.pool, connection)
            }
            drop(slot);
        });
    }
}

fn discard(pool: &Pool, connection: Connection) {
    if let Some(silent_since) = connection.deadline.silent_since {
        tracing::warn!("a connection to the database has gone silent; replacing it and those that are as old");
        pool.distrust_opened_before(silent_since);
    }
    tokio::spawn(connection.close());
}

const HAS_CONNECTION: &str = "only the methods that consume a transaction take its connection";

impl Deref for Tx {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        self.connection.as_ref().expect(HAS_CONNECTION)
    }
}

impl DerefMut for Tx {
    fn deref_mut(&mut self) -> &mut Connection {
        self.connection.as_mut().expect(HAS_CONNECTION)
    }
}
