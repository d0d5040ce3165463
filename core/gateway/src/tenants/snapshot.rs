//! Everything about a tenant that a call needs, held in memory so that a warm call makes no query.

use std::{collections::BTreeMap, sync::Arc};

use sqlx::{Row, postgres::PgRow};
use tokio::sync::Semaphore;

use super::{
    Tenant, TenantId,
    definitions::{Definition, Stored},
};
use crate::{
    Error, Gateway, Name, Result, StartError, db::Columns, providers::Provider, servers::LiveServer, vault::SealingKey,
};

pub(crate) struct Snapshot {
    pub(crate) id: TenantId,
    pub(crate) name: Name,
    pub(crate) settings: Tenant,
    pub(crate) key: SealingKey,
    pub(crate) servers: BTreeMap<Name, Arc<LiveServer>>,
    pub(crate) providers: BTreeMap<Name, Arc<Stored<Provider>>>,
    /// The way out, with this tenant's allowlist.
    pub(crate) http: toolway_egress::Client,
    /// Its share of the database's connections.
    pub(crate) connections: Arc<Semaphore>,
    pub(crate) bytes: usize,
}

impl Gateway {
    pub(crate) async fn snapshot(&self, name: &str) -> Result<Option<Arc<Snapshot>>> {
        self.tenants.get(name, || self.load_snapshot(name)).await
    }

    async fn load_snapshot(&self, name: &str) -> Result<Option<Snapshot>> {
        let row = sqlx::query("SELECT * FROM tenants WHERE name = $1").bind(name);
        let Some(row) = row.fetch_optional(&mut *self.db.begin_system().await?).await? else { return Ok(None) };
        let (id, settings): (TenantId, _) = (row.word("tenant_id")?, Tenant::read(&row)?);
        let key = self.config.master_key.open_tenant_key(&id, row.try_get("data_key")?);
        let key = key.ok_or_else(|| Error::internal(format!("the master key does not open the tenant {name}")))?;
        let rows = sqlx::query("SELECT * FROM definitions").fetch_all(&mut *self.db.begin_for(&id).await?).await?;
        let sealed_bytes = |row: &PgRow| row.try_get::<&[u8], _>("settings").map_or(0, <[u8]>::len);
        Ok(Some(Snapshot {
            name: row.word("name")?,
            servers: by_name(&rows, &key),
            providers: by_name(&rows, &key),
            http: self.http_for(&settings).await?,
            connections: self.db.new_share(),
            bytes: 2048 + rows.iter().map(|row| 1024 + 2 * sealed_bytes(row)).sum::<usize>(),
            id,
            key,
            settings,
        }))
    }

    /// Tenants with the same allowlist share a client, and so its connections.
    async fn http_for(&self, tenant: &Tenant) -> Result<toolway_egress::Client> {
        if tenant.egress_allow.is_empty() {
            return Ok(self.http.clone());
        }
        let allow = tenant.allowlist()?;
        let build = || async {
            let mut options = self.config.egress.clone();
            options.allow = options.allow.union(&allow);
            toolway_egress::Client::new(&options).map_err(Error::internal)
        };
        self.tenant_http.get(&allow, |_| true, build).await
    }

    /// A node with the wrong key could read no secret, and would write ones that no other node can.
    pub(crate) async fn check_master_key(&self) -> Result<(), StartError> {
        let oldest =
            sqlx::query_as::<_, (String, Vec<u8>)>("SELECT tenant_id, data_key FROM tenants ORDER BY 1 LIMIT 1");
        let oldest = async { Ok::<_, Error>(oldest.fetch_optional(&mut *self.db.begin_system().await?).await?) };
        match oldest.await.map_err(StartError::new)? {
            Some((id, sealed)) if self.config.master_key.open_tenant_key(&id, &sealed).is_none() => {
                Err(StartError::new("TOOLWAY_MASTER_KEY is not the key that this database's secrets are sealed with"))
            }
            _ => Ok(()),
        }
    }
}

/// A definition that cannot be read is logged and left out, so that it does not take the others with it.
fn by_name<T: Definition>(rows: &[PgRow], key: &SealingKey) -> BTreeMap<Name, Arc<Stored<T>>> {
    let of_kind = rows.iter().filter(|row| row.try_get::<&str, _>("kind").is_ok_and(|kind| kind == T::KIND));
    of_kind.filter_map(|row| Stored::read(row, key).ok()).map(|it| (it.name.clone(), Arc::new(it))).collect()
}
