//! The way to Postgres.
//!
//! There is no query outside a [`Tx`], and a `Tx` always has a role that row-level security binds. A tenant's
//! queries therefore need no `WHERE tenant_id`.

mod columns;
mod connect;
mod grants;
mod roles;
mod schema;

use std::{
    ops::{Deref, DerefMut},
    sync::Arc,
    time::Duration,
};

use moka::sync::Cache;
use sqlx::{PgConnection, PgPool, Postgres, Transaction, postgres::PgPoolOptions};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

pub(crate) use self::columns::{Columns, from_stored, json, unreadable, word};
use self::connect::{connect_once, connect_options};
pub use self::schema::migrate;
use crate::{
    Code, Error, Result, StartError,
    access::Caller,
    tenants::TenantId,
    vault::{MasterKeys, PayloadKey},
};

const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than a transaction lasts.
const SHARE_MEMORY: Duration = Duration::from_secs(600);
const KEY_MEMORY: Duration = Duration::from_secs(600);

pub(crate) type Statement<'a> = sqlx::query::Query<'a, Postgres, sqlx::postgres::PgArguments>;

/// A subquery for the rows of a table whose column is in the array `$2`, with one look-up for each. For `= ANY`, a
/// planner that expects a tenant to have few rows reads them all. `OFFSET 0` keeps it from making a join of this.
macro_rules! rows_by {
    ($table:literal, $column:literal) => {
        concat!(
            "(SELECT found.* FROM unnest($2::text[]) AS wanted, LATERAL (SELECT * FROM ",
            $table,
            " WHERE ",
            $column,
            " = wanted OFFSET 0) AS found)"
        )
    };
}
pub(crate) use rows_by;

pub(crate) struct Db {
    pool: PgPool,
    shares: Cache<TenantId, Arc<Semaphore>>,
    /// A process that stalls in a transaction must not hold its locks past its leases.
    stall_timeout: String,
    /// Where the tables are. The `"$user"` of the default `search_path` would change with a transaction's role.
    schema: String,
    keys: Arc<PayloadKeys>,
}

/// The payload keys of the tenants in use. A tenant's key never changes, so nothing here goes out of date.
struct PayloadKeys {
    master_keys: Arc<MasterKeys>,
    by_tenant: Cache<TenantId, PayloadKey>,
}

pub(crate) struct Tx {
    inner: Transaction<'static, Postgres>,
    /// There is none in a transaction across tenants.
    tenant: Option<TenantId>,
    keys: Arc<PayloadKeys>,
    _share: Option<OwnedSemaphorePermit>,
}

impl Db {
    pub(crate) async fn open(
        url: &str,
        master_keys: Arc<MasterKeys>,
        connections: u32,
        lease: Duration,
    ) -> Result<Self, StartError> {
        let options = connect_options(url)?.application_name(&master_keys.application_name());
        let schema = schema::check(&mut connect_once(&options).await?).await?;
        let pool = PgPoolOptions::new().max_connections(connections).acquire_timeout(ACQUIRE_TIMEOUT);
        let shares = Cache::builder().time_to_idle(SHARE_MEMORY).build();
        let keys = Arc::new(PayloadKeys { master_keys, by_tenant: Cache::builder().time_to_idle(KEY_MEMORY).build() });
        Ok(Self {
            pool: pool.connect_lazy_with(options),
            shares,
            stall_timeout: lease.as_millis().to_string(),
            schema,
            keys,
        })
    }

    /// A tenant's share of the connections is half, so that it cannot starve the others.
    async fn take_share(&self, tenant: &TenantId, refusal: Code) -> Result<OwnedSemaphorePermit> {
        let new = || Arc::new(Semaphore::new(self.pool.options().get_max_connections().div_ceil(2) as usize));
        let share = timeout(ACQUIRE_TIMEOUT, self.shares.get_with_by_ref(tenant, new).acquire_owned()).await;
        let full = || Error::new(refusal, "this tenant is using its whole share of the database; try again");
        share.ok().and_then(Result::ok).ok_or_else(full)
    }

    /// A transaction that sees what `caller` may.
    pub(crate) async fn begin(&self, caller: &Caller) -> Result<Tx> {
        let _share = Some(self.take_share(&caller.tenant.id, Code::Overloaded).await?);
        Ok(Tx { _share, ..self.begin_with(Some(&caller.tenant.id), caller.user_column()).await? })
    }

    /// A transaction across tenants that `caller` has caused, and that counts towards its tenant's share.
    pub(crate) async fn begin_system_for(&self, caller: &Caller) -> Result<Tx> {
        let _share = Some(self.take_share(&caller.tenant.id, Code::Overloaded).await?);
        Ok(Tx { _share, ..self.begin_system().await? })
    }

    /// A transaction for a step of a run or a call, of which a tenant can have thousands. It counts towards its share,
    /// and a wait that is too long is retried as an outage is.
    pub(crate) async fn begin_step(&self, tenant: &TenantId) -> Result<Tx> {
        let _share = Some(self.take_share(tenant, Code::Unavailable).await?);
        Ok(Tx { _share, ..self.begin_for(tenant).await? })
    }

    /// A transaction for other work on a tenant's rows that no caller is waiting for.
    pub(crate) async fn begin_for(&self, tenant: &TenantId) -> Result<Tx> {
        self.begin_with(Some(tenant), "").await
    }

    /// A transaction across tenants, which can read no payload and no tenant's secret.
    pub(crate) async fn begin_system(&self) -> Result<Tx> {
        self.begin_with(None, "").await
    }

    /// Repeats a statement that changes a bounded number of rows until it finds none, committing each time. Without a
    /// tenant it works across all of them.
    pub(crate) async fn in_batches<'a>(
        &self,
        tenant: Option<&TenantId>,
        statement: impl Fn() -> Statement<'a>,
    ) -> Result<()> {
        loop {
            let mut tx = match tenant {
                Some(tenant) => self.begin_for(tenant).await?,
                None => self.begin_system().await?,
            };
            if statement().execute(&mut *tx).await?.rows_affected() == 0 {
                return Ok(());
            }
            tx.commit().await?;
        }
    }

    async fn begin_with(&self, tenant: Option<&TenantId>, user: &str) -> Result<Tx> {
        let (role, tenant_id) = tenant.map_or(("toolway_system", ""), |id| ("toolway_tenant", id));
        let begin = async {
            let mut tx = self.pool.begin().await?;
            // A plan that scans a table while it is small would be kept while the table grows.
            let settings = sqlx::query(
                "SELECT set_config('role', $1, true), set_config('toolway.tenant', $2, true),
                        set_config('toolway.end_user', $3, true), set_config('statement_timeout', '30s', true),
                        set_config('idle_in_transaction_session_timeout', $4, true), set_config('search_path', $5, true),
                        set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true)",
            );
            let settings = settings.bind(role).bind(tenant_id).bind(user);
            settings.bind(&self.stall_timeout).bind(&self.schema).execute(&mut *tx).await?;
            Ok::<_, sqlx::Error>(tx)
        };
        let inner = timeout(2 * ACQUIRE_TIMEOUT, Box::pin(begin)).await.unwrap_or(Err(sqlx::Error::PoolTimedOut))?;
        Ok(Tx { inner, tenant: tenant.cloned(), keys: self.keys.clone(), _share: None })
    }

    /// How many connections are busy, and how many idle.
    pub(crate) fn connections(&self) -> (usize, usize) {
        let idle = self.pool.num_idle();
        ((self.pool.size() as usize).saturating_sub(idle), idle)
    }

    pub(crate) async fn close(&self) {
        let _ = timeout(Duration::from_secs(1), self.pool.close()).await;
    }
}

impl Tx {
    pub(crate) async fn commit(self) -> Result<()> {
        Ok(self.inner.commit().await?)
    }

    /// The key that seals the payloads of this transaction's tenant.
    pub(crate) async fn payload_key(&mut self) -> Result<PayloadKey> {
        let tenant = self.tenant.as_ref().ok_or_else(|| Error::internal("a system transaction has no payload key"))?;
        if let Some(key) = self.keys.by_tenant.get(tenant) {
            return Ok(key);
        }
        let sealed = sqlx::query_scalar::<_, Vec<u8>>("SELECT data_key FROM tenants").fetch_optional(&mut *self.inner);
        let sealed = sealed.await?.ok_or_else(|| Error::new(Code::Conflict, "the tenant has just been deleted"))?;
        let key = PayloadKey::new(&self.keys.master_keys.open_tenant_key(tenant, &sealed)?);
        self.keys.by_tenant.insert(tenant.clone(), key);
        Ok(key)
    }

    /// Sees the rows of `user` from now on, or with the empty string those of all. Gives the user that it was before.
    pub(crate) async fn act_as(&mut self, user: &str) -> Result<String> {
        let swap = sqlx::query_scalar(
            "WITH before AS MATERIALIZED (SELECT current_setting('toolway.end_user') AS end_user)
             SELECT end_user, set_config('toolway.end_user', $1, true) FROM before",
        );
        Ok(swap.bind(user).fetch_one(&mut *self.inner).await?)
    }

    /// Waits for other transactions that have locked this name. A row lock would not cover two requests that both create.
    pub(crate) async fn lock_named(&mut self, name: &str) -> Result<()> {
        let lock = sqlx::query("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))").bind(name);
        Ok(lock.execute(&mut *self.inner).await.map(drop)?)
    }
}

impl Deref for Tx {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.inner
    }
}

impl DerefMut for Tx {
    fn deref_mut(&mut self) -> &mut PgConnection {
        &mut self.inner
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        let state = error.as_database_error().and_then(|error| error.code()).unwrap_or_default();
        let is_passing = match &error {
            // Connection, read-only standby, rollback, resources, and shutdown or timeout.
            sqlx::Error::Database(_) => ["08", "25", "40", "53", "57"].iter().any(|class| state.starts_with(class)),
            sqlx::Error::Io(_) | sqlx::Error::Tls(_) | sqlx::Error::PoolTimedOut | sqlx::Error::PoolClosed => true,
            _ => false,
        };
        match &*state {
            "22021" => Self::invalid("a name, id or filter holds a NUL character"),
            "22008" => Self::invalid("a date or time is out of range"),
            "23505" if error.as_database_error().and_then(|it| it.constraint()) == Some("one_tenant_per_audience") => {
                Self::new(Code::Conflict, "another tenant has this `jwt.issuer` and `jwt.audience`")
            }
            "23503" => Self::new(Code::Conflict, "something that this request needs has just been deleted"),
            _ if is_passing => {
                tracing::warn!(%error, "the database is unavailable");
                Self::new(Code::Unavailable, "the database is unavailable; try again")
            }
            _ => Self::internal(error),
        }
    }
}
