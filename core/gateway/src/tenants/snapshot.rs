//! Everything about a tenant that a call needs, held in memory so that a warm call makes no query.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::future::BoxFuture;
use toolway_egress::Client;

use super::{
    Pins, Tenants,
    shares::TenantShares,
    store::{self, definitions::DefinitionRow},
};
use crate::{
    base::{Error, Name, Result, TenantId},
    cluster::Change,
    policy::Policy,
    records::outbox,
    settings::{Agent, Definition, Provider, Stored, StoredServer, Tenant, parse_allowlist},
    vault::{PayloadKey, SealingKey},
};

/// A tenant's configuration at one point in time. It never changes; an edit causes a new one to be loaded.
pub(crate) struct TenantSnapshot {
    pub(crate) id: TenantId,
    pub(crate) name: Name,
    pub(crate) settings: Tenant,
    /// The key that seals the tenant's secrets.
    pub(crate) key: SealingKey,
    pub(crate) payload_key: PayloadKey,
    /// The tenant's own servers and the shared ones. Its own hides a shared one of the same name.
    pub(crate) servers: BTreeMap<Name, Arc<StoredServer>>,
    /// The tenant's own providers and the shared ones, likewise.
    pub(crate) providers: BTreeMap<Name, Arc<Stored<Provider>>>,
    /// The tenant's own agents and the shared ones, likewise.
    pub(crate) agents: BTreeMap<Name, Arc<Stored<Agent>>>,
    /// The tenant's own rules, and the shared ones that bind it.
    pub(crate) policy: Policy,
    pub(crate) pins: Pins,
    /// Whether a webhook has subscribed to changes of the tools of the tenant's servers.
    pub(crate) watches_tools: bool,
    /// The HTTP client for outgoing requests, with the tenant's allowlist and its share of memory.
    pub(crate) http: Client,
    pub(crate) shares: TenantShares,
    /// An estimate of the memory that this snapshot takes.
    pub(super) bytes: usize,
}

impl TenantSnapshot {
    /// The change to commit after an edit, so that every node reloads the snapshots that the edit affects.
    pub(crate) fn change(&self) -> Change {
        if self.id.is_shared() { Change::Shared } else { Change::Tenant(self.name.clone()) }
    }

    fn add_shared_definitions(&mut self, shared: &Self) {
        add_shared(&mut self.servers, &shared.servers, &self.name);
        add_shared(&mut self.providers, &shared.providers, &self.name);
        add_shared(&mut self.agents, &shared.agents, &self.name);
        self.policy.add_shared(&shared.policy, &self.name);
        self.bytes +=
            64 * (shared.servers.len() + shared.providers.len() + shared.agents.len() + shared.policy.rules().len());
    }

    /// A tenant named `acme` that has these settings, and no servers, providers or pins.
    #[cfg(test)]
    pub(crate) fn for_test(settings: Tenant) -> Self {
        let config = crate::settings::Config::for_test();
        let id = TenantId::generate();
        let http = Client::new(&config.egress).expect("the default options are valid");
        let sealed_key = config.master_key.new_tenant_key(&id);
        let master_keys = crate::vault::MasterKeys::new(config.master_key.clone(), None);
        let key = master_keys.open_tenant_key(&id, &sealed_key).expect("the key has just been sealed");
        Self {
            name: "acme".parse().expect("a valid name"),
            settings,
            payload_key: PayloadKey::new(&key),
            key,
            servers: BTreeMap::new(),
            providers: BTreeMap::new(),
            agents: BTreeMap::new(),
            pins: Pins::default(),
            watches_tools: false,
            policy: Policy::new(Vec::new(), http.clone()),
            http,
            shares: super::NodeBudgets::new(&config).shares_of(&id),
            id,
            bytes: 0,
        }
    }

    /// Adds a server of the tenant's own.
    #[cfg(test)]
    pub(crate) fn with_server(mut self, name: &str, settings: crate::settings::Server) -> Self {
        let server = Stored::for_test(name, settings);
        self.servers.insert(server.name.clone(), Arc::new(server));
        self
    }
}

impl Tenants {
    /// The snapshot of the tenant with this name, from the cache if possible.
    pub(crate) async fn snapshot(&self, name: &str) -> Result<Option<Arc<TenantSnapshot>>> {
        // Anyone can ask for a name, and the cache would keep a long one.
        if name.len() > Name::MAX_LENGTH {
            return Ok(None);
        }
        let load = || async {
            let Some(mut tenant) = self.load_snapshot(name).await? else { return Ok(None) };
            if !tenant.id.is_shared() {
                let shared = self.shared_snapshot().await?;
                tenant.add_shared_definitions(&shared);
            }
            Ok(Some(tenant))
        };
        self.snapshots.get(name, load).await
    }

    /// The snapshot of what the operator shares with all tenants.
    pub(crate) async fn shared_snapshot(&self) -> Result<Arc<TenantSnapshot>> {
        let name = Name::shared();
        let shared = self.snapshots.get(&name, || self.load_snapshot(&name)).await?;
        shared.ok_or_else(|| Error::internal("the shared row of `tenants` has been deleted; restart the node"))
    }

    /// For work that knows its tenant only by id. This always makes a query.
    pub(crate) async fn snapshot_by_id(&self, id: &TenantId) -> Result<Option<Arc<TenantSnapshot>>> {
        let Some(name) = store::tenants::name_of(&self.db, id).await? else { return Ok(None) };
        // Meanwhile the tenant may have been deleted, and another created under its name.
        Ok(self.snapshot(&name).await?.filter(|tenant| tenant.id == *id))
    }

    /// Makes the next reader load this tenant's snapshot again.
    pub(crate) fn invalidate(&self, name: &Name) {
        self.snapshots.invalidate(name);
    }

    pub(crate) fn invalidate_all(&self) {
        // The shared snapshot goes first, so that no tenant is reloaded on top of the old shared definitions.
        self.snapshots.invalidate(&Name::shared());
        self.snapshots.invalidate_all();
    }

    /// The HTTP client for a tenant's `egress_allow`. Tenants with the same allowlist share a client, and so its
    /// connections.
    pub(crate) async fn http_for(&self, egress_allow: &[String]) -> Result<Client> {
        if egress_allow.is_empty() {
            return Ok(self.default_client.clone());
        }
        let allowlist = parse_allowlist(egress_allow)?;
        let build = || async {
            let mut options = self.config.egress.clone();
            options.allow = options.allow.union(&allowlist);
            Client::new(&options).map_err(Error::internal)
        };
        self.clients.get(&allowlist, |_| true, build).await
    }

    /// Reads a snapshot from the database, without the shared definitions.
    async fn load_snapshot(&self, name: &str) -> Result<Option<TenantSnapshot>> {
        // Postgres would refuse the whole batch over one NUL.
        if name.contains('\0') {
            return Ok(None);
        }
        match self.ids.get(name.to_owned(), |names| store::tenants::ids_by_name(&self.db, names)).await? {
            Some(id) => self.load_uncached(id).await,
            None => Ok(None),
        }
    }

    /// Like [`Tenants::load_snapshot`], but it also finds a tenant that is being deleted.
    pub(crate) fn load_uncached(&self, id: TenantId) -> BoxFuture<'_, Result<Option<TenantSnapshot>>> {
        Box::pin(async move {
            let mut tx = self.db.begin_for(&id).await?;
            let Some(row) = store::tenants::own_row(&mut tx).await? else { return Ok(None) };
            let name = row.name.clone();
            let key = self.master_keys.open_tenant_key(&id, &row.data_key)?;
            let settings = Tenant::from(row);

            let definitions = store::definitions::list_in_use(&mut tx).await?;
            let pins = store::pins::load_digests(&mut tx).await?;
            let watches_tools = outbox::watches_tools(&mut tx).await?;
            drop(tx);

            let shares = self.budgets.shares_of(&id);
            let http = self.http_for(&settings.egress_allow).await?.within(shares.work.memory.clone());
            let definition_bytes: usize = definitions.iter().map(|row| 1024 + 2 * row.settings.len()).sum();
            let rules = self.compile_rules(&definitions, &key).await;
            let rule_bytes: usize = rules.iter().map(|rule| rule.bytes()).sum();
            Ok(Some(TenantSnapshot {
                id,
                name,
                settings,
                servers: open_by_name(&definitions, &key),
                providers: open_by_name(&definitions, &key),
                agents: open_by_name(&definitions, &key),
                payload_key: PayloadKey::new(&key),
                key,
                bytes: 2048 + pins.bytes() + definition_bytes + rule_bytes,
                policy: Policy::new(rules, http.clone()),
                pins,
                watches_tools,
                http,
                shares,
            }))
        })
    }
}

type ByName<T> = BTreeMap<Name, Arc<Stored<T>>>;

/// Adds the shared definitions that `tenant` gets, unless it has its own under the same name.
fn add_shared<T: Definition>(own: &mut ByName<T>, shared: &ByName<T>, tenant: &str) {
    for (name, definition) in shared.iter().filter(|(_, definition)| definition.settings.binds(tenant)) {
        own.entry(name.clone()).or_insert_with(|| definition.clone());
    }
}

/// Unseals the definitions of one kind. One that cannot be read is logged and left out, so that the tenant's others
/// keep working.
fn open_by_name<T: Definition>(rows: &[DefinitionRow], key: &SealingKey) -> ByName<T> {
    let mut definitions = BTreeMap::new();
    for row in rows.iter().filter(|row| row.kind == T::KIND) {
        if let Ok(definition) = row.open(key) {
            definitions.insert(row.name.clone(), Arc::new(definition));
        } else {
            tracing::warn!(tenant_id = %row.tenant_id, name = %row.name, "an unreadable {} is left out", T::KIND);
        }
    }
    definitions
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::Server;

    #[test]
    fn a_tenants_own_server_hides_a_shared_one_of_the_same_name() {
        let disabled = || Server { disabled: true, ..Server::default() };
        let shared =
            TenantSnapshot::for_test(Tenant::default()).with_server("a", disabled()).with_server("b", disabled());
        let mut tenant = TenantSnapshot::for_test(Tenant::default()).with_server("a", Server::default());
        tenant.add_shared_definitions(&shared);
        assert_eq!([tenant.servers["a"].settings.disabled, tenant.servers["b"].settings.disabled], [false, true]);
    }
}
