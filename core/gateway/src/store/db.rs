//! The ways to begin a transaction. Each says which rows it sees, whose share of the connections it counts towards, and
//! how long its statements may take.

use std::{sync::Arc, time::Duration};

use sqlx::postgres::PgConnectOptions;
use tokio::time::timeout;
use toolway_egress::{Budget, Reservation, Share};

use super::{
    ACQUIRE_TIMEOUT, Pace, Statement, Tx,
    connect::{connect_once, connect_options},
    payload_keys::PayloadKeys,
    pool::Pool,
    schema,
    timeouts::Timeouts,
    tx::{Database, View},
};
use crate::{
    base::{Code, Error, Result, StartError, TenantId},
    vault::MasterKeys,
};

/// The most connections that are kept for [vital](Db::begin_vital) work: one for each of its loops.
const MAX_RESERVED: usize = 3;

// Work that belongs to no tenant, or to none of a tenant's users, has a share under a name that none of them can have.
const NODE: &str = "\0node";
const ANONYMOUS: &str = "\0anonymous";
const BACKGROUND: &str = "\0background";

/// The rows that a request can see, and whom its use of the database counts against.
#[derive(Clone, Copy)]
pub(crate) struct RowScope<'a> {
    pub(crate) tenant: &'a TenantId,
    /// One end user, or the empty string for all of the tenant's rows.
    pub(crate) user: &'a str,
    /// Whether the request came through a management route.
    pub(crate) is_management: bool,
}

pub(crate) struct Db {
    database: Arc<Database>,
    /// The connections that tenants and the node's own work share.
    shared: Arc<Budget>,
    /// The connections that only vital work may use.
    reserved: Arc<Budget>,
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
        Ok(Self::new(options, schema, master_keys, connections as usize, lease))
    }

    fn new(
        options: PgConnectOptions,
        schema: String,
        master_keys: Arc<MasterKeys>,
        connections: usize,
        lease: Duration,
    ) -> Arc<Self> {
        let reserved = (connections / 5).clamp(1, MAX_RESERVED);
        let database =
            Database { pool: Pool::new(options), stall_timeout: lease, schema, keys: PayloadKeys::new(master_keys) };
        Arc::new(Self {
            database: Arc::new(database),
            shared: Budget::new(connections.saturating_sub(reserved).max(1)),
            reserved: Budget::new(reserved),
        })
    }

    /// A pool of five connections with no database behind it, for unit tests that make no query.
    #[cfg(test)]
    pub(crate) fn for_test() -> Arc<Self> {
        let master_key = format!("{}=", "A".repeat(43)).parse().expect("32 bytes in base64");
        let options = PgConnectOptions::new_without_pgpass().socket("/nonexistent");
        Self::new(options, String::new(), Arc::new(MasterKeys::new(master_key, None)), 5, Duration::from_secs(10))
    }

    /// A transaction for a request. It sees the rows that the caller may see.
    pub(crate) async fn begin<'a>(&self, scope: impl Into<RowScope<'a>>) -> Result<Tx> {
        self.begin_request(scope.into(), Timeouts::USUAL).await
    }

    /// A transaction for a request that lists things. The rows that it reads count against `memory` until it ends.
    pub(crate) async fn begin_list<'a>(&self, scope: impl Into<RowScope<'a>>, memory: &Share) -> Result<Tx> {
        let mut tx = self.begin_request(scope.into(), Timeouts::LONG).await?;
        tx.memory = Some(memory.reserve());
        Ok(tx)
    }

    async fn begin_request(&self, scope: RowScope<'_>, timeouts: Timeouts) -> Result<Tx> {
        let slot = wait_for(&self.share_of(scope), Code::Overloaded).await?;
        Tx::begin(&self.database, slot, View::Tenant(scope.tenant, scope.user), timeouts).await
    }

    /// A transaction across tenants, for a request. It counts towards the caller's share.
    pub(crate) async fn begin_system_for<'a>(&self, scope: impl Into<RowScope<'a>>) -> Result<Tx> {
        let slot = wait_for(&self.share_of(scope.into()), Code::Overloaded).await?;
        Tx::begin(&self.database, slot, View::System, Timeouts::USUAL).await
    }

    /// A transaction for one step of a run or a durable call, of which a tenant can have thousands. It sees all of the
    /// tenant's rows, and counts towards the share of `user`, which is empty for work without one.
    pub(crate) async fn begin_step(&self, tenant: &TenantId, user: &str) -> Result<Tx> {
        self.begin_as(&self.shared.share(tenant).of_user(user), View::Tenant(tenant, ""), Timeouts::USUAL).await
    }

    /// Like [`Db::begin`], for the writes of several requests. It fails instead of waiting long for a lock that only one
    /// of them needs.
    pub(crate) async fn begin_for_group<'a>(&self, scope: impl Into<RowScope<'a>>) -> Result<Tx> {
        self.begin_request(scope.into(), Timeouts::SKIPS_LOCKS).await
    }

    /// Like [`Db::begin_step`], for the steps of several calls. It too fails instead of waiting long for a lock.
    pub(crate) async fn begin_step_for_group(&self, tenant: &TenantId, user: &str) -> Result<Tx> {
        self.begin_as(&self.shared.share(tenant).of_user(user), View::Tenant(tenant, ""), Timeouts::SKIPS_LOCKS).await
    }

    /// A transaction that sees all of a tenant's rows, for work that has no `Caller`, such as filling a cache. It does
    /// not wait behind the tenant's requests and steps.
    pub(crate) async fn begin_for(&self, tenant: &TenantId) -> Result<Tx> {
        self.begin_background(Some(tenant), Timeouts::USUAL).await
    }

    /// A transaction across tenants. It cannot read payloads or tenants' secrets.
    pub(crate) async fn begin_system(&self) -> Result<Tx> {
        self.begin_background(None, Timeouts::USUAL).await
    }

    /// A transaction whose statements may read or delete many rows. Without a tenant, it runs across tenants.
    pub(crate) async fn begin_long(&self, tenant: Option<&TenantId>) -> Result<Tx> {
        self.begin_background(tenant, Timeouts::LONG).await
    }

    /// A transaction that fails instead of waiting long for a lock, for a loop that has other tenants' work to do.
    /// Without a tenant, it runs across tenants.
    pub(crate) async fn begin_skipping_locks(&self, tenant: Option<&TenantId>) -> Result<Tx> {
        self.begin_background(tenant, Timeouts::SKIPS_LOCKS).await
    }

    /// A transaction across tenants, for a client that has not been authenticated. All such clients have one share.
    pub(crate) async fn begin_anonymous(&self) -> Result<Tx> {
        self.begin_as(&self.shared.share(ANONYMOUS), View::System, Timeouts::USUAL).await
    }

    /// A transaction across tenants, for the work that keeps this node in its cluster: heartbeats, renewing leases and
    /// polling changes. It has connections of its own, and fails instead of waiting long for a lock.
    pub(crate) async fn begin_vital(&self) -> Result<Tx> {
        self.begin_as(&self.reserved.share(NODE), View::System, Timeouts::VITAL).await
    }

    /// Repeats a statement that changes a bounded number of rows until it changes none, and commits after each time.
    /// Without a tenant, it runs in transactions across tenants.
    pub(crate) async fn in_batches<'a>(
        &self,
        tenant: Option<&TenantId>,
        statement: impl Fn() -> Statement<'a>,
    ) -> Result<()> {
        while self.run_batch(tenant, statement()).await? {}
        Ok(())
    }

    /// Like [`Db::in_batches`], with a pause after each batch.
    pub(crate) async fn in_paced_batches<'a>(
        &self,
        tenant: &TenantId,
        pace: &mut Pace,
        statement: impl Fn() -> Statement<'a>,
    ) -> Result<()> {
        while self.run_batch(Some(tenant), statement()).await? {
            pace.pause().await;
        }
        Ok(())
    }

    /// Returns whether the statement has changed a row.
    async fn run_batch(&self, tenant: Option<&TenantId>, statement: Statement<'_>) -> Result<bool> {
        let mut tx = self.begin_long(tenant).await?;
        if statement.execute(&mut *tx).await?.rows_affected() == 0 {
            return Ok(false);
        }
        tx.commit().await?;
        Ok(true)
    }

    async fn begin_background(&self, tenant: Option<&TenantId>, timeouts: Timeouts) -> Result<Tx> {
        match tenant {
            Some(tenant) => {
                self.begin_as(&self.shared.share(tenant).of_user(BACKGROUND), View::Tenant(tenant, ""), timeouts).await
            }
            None => self.begin_as(&self.shared.share(NODE), View::System, timeouts).await,
        }
    }

    /// If the share stays full, the error is `unavailable`, so the work is retried as in an outage.
    async fn begin_as(&self, share: &Share, view: View<'_>, timeouts: Timeouts) -> Result<Tx> {
        Tx::begin(&self.database, wait_for(share, Code::Unavailable).await?, view, timeouts).await
    }

    fn share_of(&self, scope: RowScope<'_>) -> Share {
        let tenant = if scope.is_management { &scope.tenant.management_share() } else { scope.tenant.as_str() };
        self.shared.share(tenant).of_user(scope.user)
    }

    /// The number of busy connections, and the number of idle ones.
    pub(crate) fn connections(&self) -> (usize, usize) {
        (self.shared.used() + self.reserved.used(), self.database.pool.idle_count())
    }

    /// How many transactions wait for their turn to use a connection.
    pub(crate) fn waiting(&self) -> usize {
        self.shared.waiting()
    }

    /// Closes the connections, and drops the cached payload keys, that have not been used for a while.
    pub(crate) fn forget_unused(&self) {
        self.database.pool.close_unused();
        self.database.keys.forget_idle();
    }

    pub(crate) async fn close(&self) {
        self.database.pool.close().await;
    }
}

/// Waits for the right to use one connection. After the timeout, a tenant that holds most connections gets `code`.
async fn wait_for(share: &Share, code: Code) -> Result<Reservation> {
    timeout(ACQUIRE_TIMEOUT, share.take(1)).await.map_err(|_| {
        if 2 * share.holding().tenant > share.budget().limit() {
            Error::new(code, "this tenant is using its whole share of the database; try again")
        } else {
            Error::new(Code::Unavailable, "all of this node's connections to the database are busy; try again")
        }
    })
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;

    fn scope(tenant: &TenantId) -> RowScope<'_> {
        RowScope { tenant, user: "", is_management: false }
    }

    /// The error of a request that comes while the tenant `busy` holds all that it may.
    async fn refusal_beside_busy_tenant(request: RowScope<'_>) -> Option<Code> {
        let db = Db::for_test();
        let busy = db.share_of(scope(&"busy".into()));
        let _held: Vec<_> = iter::from_fn(|| busy.try_take(1).ok()).collect();
        wait_for(&db.share_of(request), Code::Overloaded).await.err().map(|error| error.code)
    }

    #[tokio::test(start_paused = true)]
    async fn a_tenant_that_holds_its_share_is_refused() {
        assert_eq!(refusal_beside_busy_tenant(scope(&"busy".into())).await, Some(Code::Overloaded));
    }

    #[tokio::test(start_paused = true)]
    async fn a_busy_tenant_does_not_hold_up_another() {
        assert_eq!(refusal_beside_busy_tenant(scope(&"quiet".into())).await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_busy_tenant_can_still_be_managed() {
        let tenant = "busy".into();
        assert_eq!(refusal_beside_busy_tenant(RowScope { is_management: true, ..scope(&tenant) }).await, None);
    }
}
