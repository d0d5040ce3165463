//! Everything that the fault run starts: its own Postgres and Redis, four nodes, their peers, and the tenants.

use std::{
    sync::{Arc, Mutex, RwLock},
    time::Instant,
};

use sqlx::{Connection, PgConnection};
use tokio::task::block_in_place;
use toolway_tests::fixture::model::Model;

use super::{
    client::User,
    load::Told,
    neighbours::{MAX_REQUESTS, QuietUser},
    peers::{self, TIMEOUT_SECONDS},
};
use crate::support::*;

const DATABASE: &str = "faults";
const TENANTS: [&str; 2] = ["acme", "rival"];
pub const LEASE_SECONDS: u64 = 2;

pub struct Stage {
    pub cluster: Cluster,
    pub relay: PostgresRelay,
    pub postgres: Postgres,
    pub standby: Standby,
    /// The URL for a connection that no fault touches and that row-level security does not bind.
    pub superuser_url: Arc<Mutex<String>>,
    /// The URLs of the API nodes, as far as the clients know them.
    pub doors: Arc<RwLock<Vec<String>>>,
    pub users: Vec<User>,
    pub operator: User,
    pub quiet: QuietUser,
    /// The greedy tenant, and the quiet tenant's greedy user.
    pub greedy: [User; 2],
    pub greedy_calls: Vec<Told>,
    /// When API nodes were killed, each with the calls that it had not logged yet.
    pub api_kills: Vec<Instant>,
    pub record: peers::Shared,
    pub receivers: [(&'static str, Receiver); 2],
    pub authority: Authority,
    /// The errors that killed nodes had logged.
    pub errors: Vec<Value>,
    _peers: ([Fixture; 4], Model),
}

impl Stage {
    pub async fn set() -> Self {
        let postgres = block_in_place(Postgres::start);
        postgres.create_migrated(DATABASE).await;
        let relay = PostgresRelay::to(postgres.address()).await;
        let (lease, max_requests) = (LEASE_SECONDS.to_string(), MAX_REQUESTS.to_string());
        let settings = [
            ("TOOLWAY_LEASE_SECONDS", &*lease),
            ("TOOLWAY_MAX_REQUESTS", &max_requests),
            ("TOOLWAY_DATABASE_CONNECTIONS", "10"),
        ];
        let cluster = Cluster::start_with_log_pipes(&postgres.url_at(relay.port, DATABASE), 2, 2, &settings).await;
        let record = peers::Shared::default();
        let authority = Authority::start().await;
        authority.ledger().lifetime = 2;
        let legacy = peers::server(LEGACY, record.clone()).await;
        let modern = peers::server(MODERN, record.clone()).await;
        let protected = authority.protected_server().await;
        let model = peers::model(record.clone()).await;
        let receivers = [(TENANTS[0], Receiver::start().await), (TENANTS[1], Receiver::start().await)];

        let doors = Arc::new(RwLock::new(vec![cluster.apis[0].url.clone()]));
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

        let user_of = |tenant, api| User { tenant, account: tenant.into(), api, doors: doors.clone() };
        let [quiet, greedy] = [cluster.apis[0].tenant("quiet").await, cluster.apis[0].tenant("greedy").await];
        let well_behaved = Fixture::start(json!({})).await;
        quiet.add_server("own", json!({"url": well_behaved.url()})).await;
        greedy.add_server("modern", json!({"url": modern.url(), "auth": {"type": "bearer", "token": "greedy"}})).await;
        for tenant in [&quiet, &greedy] {
            tenant.add_server("idle", json!({"builtin": "demo"})).await;
        }

        let stage = Self {
            standby: Standby::of(&postgres).await,
            superuser_url: Arc::default(),
            operator: user_of("operator", cluster.apis[0].operator()),
            quiet: QuietUser::start(user_of("quiet", quiet.user("alice"))),
            greedy: [user_of("greedy", greedy), user_of("quiet", quiet.user("mallory"))],
            greedy_calls: Vec::new(),
            api_kills: Vec::new(),
            errors: Vec::new(),
            _peers: ([legacy, modern, protected, well_behaved], model),
            cluster,
            relay,
            postgres,
            doors,
            users,
            record,
            receivers,
            authority,
        };
        stage.publish_doors();
        stage.publish_postgres();
        stage
    }

    /// Makes new connections go to the primary, wherever it listens now.
    pub fn publish_postgres(&self) {
        self.relay.retarget(self.postgres.address());
        *self.superuser_url.lock().unwrap() = self.postgres.url_at(self.postgres.address().port(), DATABASE);
    }

    pub fn publish_doors(&self) {
        *self.doors.write().unwrap() = self.cluster.apis.iter().map(|node| node.url.clone()).collect();
    }

    pub async fn superuser(&self) -> PgConnection {
        let url = self.superuser_url.lock().unwrap().clone();
        PgConnection::connect(&url).await.unwrap()
    }
}

pub fn errors_of(node: &Node) -> impl Iterator<Item = Value> + use<> {
    node.log_lines().into_iter().filter(|line| line["level"] == "ERROR")
}
