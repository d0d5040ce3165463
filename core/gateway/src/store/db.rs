//! The connection pool, and the ways to begin a transaction.

use std::{sync::Arc, time::Duration};

use sqlx::{
    PgPool,
    postgres::{PgConnectOptions, PgPoolOptions},
};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use super::{
    ACQUIRE_TIMEOUT, Statement, Tx,
    connect::{connect_once, connect_options},
    schema,
    tx::PayloadKeys,
};
use crate::{
    base::{Code, Error, Result, StartError, TenantId, WeakMap},
    vault::MasterKeys,
};

/// Sets up a transaction. Sequential scans are off because a plan that scans a table while it is small would stay
/// cached while the table grows.
const SETTINGS: &str = "
    SELECT set_config('role', $1, true), set_config('toolway.tenant', $2, true),
           set_config('toolway.end_user', $3, true), set_config('statement_timeout', '30s', true),
           set_config('idle_in_transaction_session_timeout', $4, true), set_config('search_path', $5, true),
           set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true)";

/// The rows that a transaction can see.
#[derive(Clone, Copy)]
pub(crate) struct RowScope<'a> {
    pub(crate) tenant: &'a TenantId,
    /// One end user, or the empty string for all of the tenant's rows.
    pub(crate) user: &'a str,
}

pub(crate) struct Db {
    pool: PgPool,
    /// Limits each tenant to half of the pool. A semaphore lives for as long as a transaction holds or awaits a permit.
    shares: WeakMap<TenantId, Semaphore>,
    /// How long a transaction may sit idle, in milliseconds. It is the duration of a lease, so that a stalled process
    /// does not hold its locks after its work has been taken over.
    stall_timeout: String,
    /// The schema that has the tables. The default `search_path` starts with `"$user"`, which would change with a
    /// transaction's role.
    schema: String,
    keys: Arc<PayloadKeys>,
}

impl Db {
    /// Checks that the database is migrated and safe to serve from, and creates the pool.
    pub(crate) async fn open(
        url: &str,
        master_keys: Arc<MasterKeys>,
        connections: u32,
        lease: Duration,
    ) -> Result<Arc<Self>, StartError> {
        let options = connect_options(url)?.application_name(&master_keys.application_name());
        let schema = schema::check(&mut connect_once(&options).await?).await?;
        Ok(Self::new(options, schema, master_keys, connections, lease))
    }

    fn new(
        options: PgConnectOptions,
        schema: String,
        master_keys: Arc<MasterKeys>,
        connections: u32,
        lease: Duration,
    ) -> Arc<Self> {
        let pool = PgPoolOptions::new().max_connections(connections).acquire_timeout(ACQUIRE_TIMEOUT);
        Arc::new(Self {
            pool: pool.connect_lazy_with(options),
            shares: WeakMap::default(),
            stall_timeout: lease.as_millis().to_string(),
            schema,
            keys: Arc::new(PayloadKeys::new(master_keys)),
        })
    }

    /// A pool of four connections with no database behind it, for unit tests that make no query.
    #[cfg(test)]
    pub(crate) fn for_test() -> Arc<Self> {
        let master_key = format!("{}=", "A".repeat(43)).parse().expect("32 bytes in base64");
        let options = PgConnectOptions::new_without_pgpass().socket("/nonexistent");
        Self::new(options, String::new(), Arc::new(MasterKeys::new(master_key, None)), 4, Duration::from_secs(10))
    }

    /// A transaction for a request. It sees the rows that the caller may see, and counts towards the tenant's share.
    pub(crate) async fn begin<'a>(&self, scope: impl Into<RowScope<'a>>) -> Result<Tx> {
        let scope = scope.into();
        let share = self.take_share(scope.tenant, Code::Overloaded).await?;
        Ok(self.begin_with(Some(scope)).await?.holding(share))
    }

    /// A transaction across tenants, for a request of `tenant`. It counts towards that tenant's share.
    pub(crate) async fn begin_system_for(&self, tenant: &TenantId) -> Result<Tx> {
        let share = self.take_share(tenant, Code::Overloaded).await?;
        Ok(self.begin_system().await?.holding(share))
    }

    /// A transaction for one step of a run or a durable call, of which a tenant can have thousands. It counts towards
    /// the tenant's share. If the share stays full, the error is `unavailable`, so the step is retried as in an outage.
    pub(crate) async fn begin_step(&self, tenant: &TenantId) -> Result<Tx> {
        let share = self.take_share(tenant, Code::Unavailable).await?;
        Ok(self.begin_for(tenant).await?.holding(share))
    }

    /// A transaction that sees all of a tenant's rows, and does not count towards the tenant's share. It is for
    /// background work, and for short steps that have no `Caller`, such as filling a cache.
    pub(crate) async fn begin_for(&self, tenant: &TenantId) -> Result<Tx> {
        self.begin_with(Some(RowScope { tenant, user: "" })).await
    }

    /// A transaction across tenants. It cannot read payloads or tenants' secrets.
    pub(crate) async fn begin_system(&self) -> Result<Tx> {
        self.begin_with(None).await
    }

    /// Repeats a statement that changes a bounded number of rows until it changes none, and commits after each time.
    /// Without a tenant, it runs in transactions across tenants.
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

    async fn begin_with(&self, scope: Option<RowScope<'_>>) -> Result<Tx> {
        let (role, tenant, user) = match scope {
            Some(scope) => ("toolway_tenant", scope.tenant.as_str(), scope.user),
            None => ("toolway_system", "", ""),
        };
        let begin = async {
            let mut tx = self.pool.begin().await?;
            sqlx::query(SETTINGS)
                .bind(role)
                .bind(tenant)
                .bind(user)
                .bind(&self.stall_timeout)
                .bind(&self.schema)
                .execute(&mut *tx)
                .await?;
            Ok::<_, sqlx::Error>(tx)
        };

        let inner = timeout(2 * ACQUIRE_TIMEOUT, Box::pin(begin)).await.unwrap_or(Err(sqlx::Error::PoolTimedOut))?;
        Ok(Tx::new(inner, scope.map(|scope| scope.tenant.clone()), self.keys.clone()))
    }

    /// Waits until the tenant uses less than half of the connections. After the timeout, it fails with `code`.
    async fn take_share(&self, tenant: &TenantId, code: Code) -> Result<OwnedSemaphorePermit> {
        match timeout(ACQUIRE_TIMEOUT, self.share_of(tenant).acquire_owned()).await {
            Ok(Ok(permit)) => Ok(permit),
            _ => Err(Error::new(code, "this tenant is using its whole share of the database; try again")),
        }
    }

    fn share_of(&self, tenant: &TenantId) -> Arc<Semaphore> {
        let half_of_pool = self.pool.options().get_max_connections().div_ceil(2) as usize;
        self.shares.get_or_insert_with(tenant.clone(), || Semaphore::new(half_of_pool))
    }

    /// The number of busy connections, and the number of idle ones.
    pub(crate) fn connections(&self) -> (usize, usize) {
        let idle = self.pool.num_idle();
        ((self.pool.size() as usize).saturating_sub(idle), idle)
    }

    /// Drops the cached payload keys of the tenants that have not been used for a while.
    pub(crate) fn forget_idle_keys(&self) {
        self.keys.forget_idle();
    }

    pub(crate) async fn close(&self) {
        let _ = timeout(Duration::from_secs(1), self.pool.close()).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn take_whole_share(db: &Db, tenant: &TenantId) -> [OwnedSemaphorePermit; 2] {
        [db.take_share(tenant, Code::Overloaded).await.unwrap(), db.take_share(tenant, Code::Overloaded).await.unwrap()]
    }

    #[tokio::test(start_paused = true)]
    async fn a_tenant_may_use_half_of_the_connections() {
        let db = Db::for_test();
        let tenant = TenantId::generate();
        let [first, _second] = take_whole_share(&db, &tenant).await;
        assert_eq!(db.take_share(&tenant, Code::Overloaded).await.unwrap_err().code, Code::Overloaded);

        drop(first);
        assert!(db.take_share(&tenant, Code::Overloaded).await.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn a_busy_tenant_does_not_hold_up_another() {
        let db = Db::for_test();
        let _busy = take_whole_share(&db, &TenantId::generate()).await;
        assert!(db.take_share(&TenantId::generate(), Code::Overloaded).await.is_ok());
    }
}
