//! Everything about a tenant that a call needs, held in memory so that a warm call makes no query.

use std::{collections::BTreeMap, sync::Arc};

use sqlx::{Row, postgres::PgRow};

use super::{
    Tenant, TenantId, allowlist,
    definitions::{Definition, Stored},
};
use crate::{
    Error, Gateway, Name, Result,
    catalog::Pins,
    db::Columns,
    limits::Tally,
    providers::Provider,
    servers::LiveServer,
    vault::{PayloadKey, SealingKey},
    webhooks,
};

pub(crate) struct Snapshot {
    pub(crate) id: TenantId,
    pub(crate) name: Name,
    pub(crate) settings: Tenant,
    pub(crate) key: SealingKey,
    pub(crate) payload_key: PayloadKey,
    /// Its own, and the shared ones of other names.
    pub(crate) servers: BTreeMap<Name, Arc<LiveServer>>,
    pub(crate) providers: BTreeMap<Name, Arc<Stored<Provider>>>,
    pub(crate) pins: Pins,
    /// Whether a webhook wants to hear of changes to its servers' tools.
    pub(crate) watches_tools: bool,
    /// The way out, with this tenant's allowlist.
    pub(crate) http: toolway_egress::Client,
    /// Its part of this node's load.
    pub(crate) tally: Arc<Tally>,
    pub(crate) bytes: usize,
}

impl Gateway {
    pub(crate) async fn snapshot(&self, name: &str) -> Result<Option<Arc<Snapshot>>> {
        let load = || async {
            let Some(mut tenant) = self.load_snapshot(name).await? else { return Ok(None) };
            if !tenant.id.is_shared() {
                let shared = self.shared_snapshot().await?;
                tenant.servers = shared.servers.clone().into_iter().chain(tenant.servers).collect();
                tenant.providers = shared.providers.clone().into_iter().chain(tenant.providers).collect();
                tenant.bytes += 64 * (shared.servers.len() + shared.providers.len());
            }
            Ok(Some(tenant))
        };
        self.tenants.get(name, load).await
    }

    pub(crate) async fn shared_snapshot(&self) -> Result<Arc<Snapshot>> {
        let name = Name::shared();
        let shared = self.tenants.get(&name, || self.load_snapshot(&name)).await?;
        shared.ok_or_else(|| Error::internal("the shared row of `tenants` has been deleted; restart the node"))
    }

    /// For work that knows its tenant only by id.
    pub(crate) async fn snapshot_by_id(&self, id: &TenantId) -> Result<Option<Arc<Snapshot>>> {
        let name = sqlx::query_scalar::<_, String>("SELECT name FROM tenants WHERE tenant_id = $1").bind(&**id);
        let Some(name) = name.fetch_optional(&mut *self.db.begin_system().await?).await? else { return Ok(None) };
        Ok(self.snapshot(&name).await?.filter(|tenant| tenant.id == *id))
    }

    async fn load_snapshot(&self, name: &str) -> Result<Option<Snapshot>> {
        let row = sqlx::query("SELECT * FROM tenants WHERE name = $1").bind(name);
        let Some(row) = row.fetch_optional(&mut *self.db.begin_system().await?).await? else { return Ok(None) };
        let (id, settings): (TenantId, _) = (row.word("tenant_id")?, Tenant::read(&row)?);
        let key = self.master_keys.open_tenant_key(&id, row.try_get("data_key")?)?;
        let mut tx = self.db.begin_for(&id).await?;
        let rows = sqlx::query("SELECT * FROM definitions WHERE set_aside_at IS NULL").fetch_all(&mut *tx).await?;
        let (pins, watches_tools) = (Pins::load(&mut tx).await?, webhooks::watch_tools(&mut tx).await?);
        drop(tx);
        let tally = self.load.tally_of(&id);
        let sealed_bytes = |row: &PgRow| row.try_get::<&[u8], _>("settings").map_or(0, <[u8]>::len);
        Ok(Some(Snapshot {
            name: if id.is_shared() { Name::shared() } else { row.word("name")? },
            servers: by_name(&rows, &key),
            providers: by_name(&rows, &key),
            http: self.http_for(&settings.egress_allow).await?.within(tally.bytes.clone()),
            tally,
            bytes: 2048 + pins.bytes() + rows.iter().map(|row| 1024 + 2 * sealed_bytes(row)).sum::<usize>(),
            pins,
            watches_tools,
            id,
            payload_key: PayloadKey::new(&key),
            key,
            settings,
        }))
    }

    /// Tenants with the same allowlist share a client, and so its connections.
    pub(crate) async fn http_for(&self, egress_allow: &[String]) -> Result<toolway_egress::Client> {
        if egress_allow.is_empty() {
            return Ok(self.http.clone());
        }
        let allow = allowlist(egress_allow)?;
        let build = || async {
            let mut options = self.config.egress.clone();
            options.allow = options.allow.union(&allow);
            toolway_egress::Client::new(&options).map_err(Error::internal)
        };
        self.tenant_http.get(&allow, |_| true, build).await
    }
}

/// A definition that cannot be read is logged and left out, so that it does not take the others with it.
fn by_name<T: Definition>(rows: &[PgRow], key: &SealingKey) -> BTreeMap<Name, Arc<Stored<T>>> {
    let of_kind = rows.iter().filter(|row| row.try_get::<&str, _>("kind").is_ok_and(|kind| kind == T::KIND));
    of_kind.filter_map(|row| Stored::read(row, key).ok()).map(|it| (it.name.clone(), Arc::new(it))).collect()
}
