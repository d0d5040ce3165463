//! Everything that the fault run starts: its own Postgres and Redis, four nodes, their peers, and two tenants.

use std::sync::{Arc, RwLock};

use sqlx::{Connection, PgConnection};
use tokio::task::block_in_place;
use toolway_tests::fixture::model::Model;

use super::{
    client::User,
    commits::Commits,
    peers::{self, TIMEOUT_SECONDS},
};
use crate::support::*;

const DATABASE: &str = "faults";
const TENANTS: [&str; 2] = ["acme", "rival"];
pub const LEASE_SECONDS: u64 = 2;

pub struct Stage {
    pub cluster: Cluster,
    pub commits: Commits,
    pub postgres: Postgres,
    /// The URLs of the API nodes, as far as the clients know them.
    pub doors: Arc<RwLock<Vec<String>>>,
    pub users: Vec<User>,
    pub record: peers::Shared,
    pub receivers: [(&'static str, Receiver); 2],
    pub authority: Authority,
    /// The errors that killed nodes had logged.
    pub errors: Vec<Value>,
    _peers: ([Fixture; 3], Model),
}

impl Stage {
    pub async fn set() -> Self {
        let postgres = block_in_place(Postgres::start);
        postgres.create_migrated(DATABASE).await;
        let commits = Commits::relay_to(postgres.address()).await;
        let lease = LEASE_SECONDS.to_string();
        let url = postgres.url_at(commits.port, DATABASE);
        let cluster = Cluster::start(&url, 2, 2, &[("TOOLWAY_LEASE_SECONDS", &lease)]).await;
        let record = peers::Shared::default();
        let authority = Authority::start().await;
        authority.ledger().lifetime = 2;
        let legacy = peers::server(LEGACY, record.clone()).await;
        let modern = peers::server(MODERN, record.clone()).await;
        let protected = authority.protected_server().await;
        let model = peers::model(record.clone()).await;
        let receivers = [(TENANTS[0], Receiver::start().await), (TENANTS[1], Receiver::start().await)];

        let doors = Arc::<RwLock<_>>::default();
        let mut users = Vec::new();
        for (name, receiver) in &receivers {
            let tenant = cluster.apis[0].tenant(name).await;
            let rules =
                json!({"retry_safe": ["safe"], "require_approval": ["guarded"], "timeout_seconds": TIMEOUT_SECONDS});
            let own = json!({"type": "bearer", "per_user": true});
            let common = json!({"type": "bearer", "token": name});
            for (server, settings) in [
                ("legacy", json!({"url": legacy.url(), "auth": own})),
                ("modern", json!({"url": modern.url(), "auth": own})),
                ("shared", json!({"url": legacy.url(), "auth": common, "session_scope": "tenant"})),
                ("oauth", json!({"url": protected.url(), "auth": {"type": "oauth", "per_user": true}})),
            ] {
                tenant.add_server(server, merged(settings, rules.clone())).await;
            }
            tenant.put("/v1/providers/p", model.provider()).await.expect(201);
            tenant.post("/v1/webhooks", json!({"url": receiver.url()})).await.expect(201);
            for user in ["alice", "bob"] {
                let user = User {
                    tenant: name,
                    account: format!("{name}-{user}"),
                    api: tenant.user(user),
                    doors: doors.clone(),
                };
                for server in ["legacy", "modern"] {
                    let path = format!("/v1/servers/{server}/credential");
                    user.api.put(&path, json!({"token": user.account})).await.expect(201);
                }
                user.api.connect("oauth", &user.account).await;
                users.push(user);
            }
        }
        // This tenant's calls often wait for their turn, which they do under a lease and before they are sent.
        let limits = json!({"limits": {"per_user": {"concurrent_calls": 1}}});
        cluster.apis[0].operator().patch("/v1/tenants/rival", limits).await.ok();

        let errors = Vec::new();
        let _peers = ([legacy, modern, protected], model);
        let stage = Self { cluster, commits, postgres, doors, users, record, receivers, authority, errors, _peers };
        stage.publish_doors();
        stage
    }

    pub fn publish_doors(&self) {
        *self.doors.write().unwrap() = self.cluster.apis.iter().map(|node| node.url.clone()).collect();
    }

    /// A connection that no fault touches and that row-level security does not bind.
    pub async fn superuser(&self) -> PgConnection {
        PgConnection::connect(&self.postgres.url_at(self.postgres.address().port(), DATABASE)).await.unwrap()
    }
}

pub fn errors_of(node: &Node) -> impl Iterator<Item = Value> + use<> {
    node.log_lines().into_iter().filter(|line| line["level"] == "ERROR")
}
