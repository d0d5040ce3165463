use std::ops::Deref;

pub use futures_util::future::join_all;
pub use rustix::process::Signal;
pub use serde_json::{Value, json};
pub use toolway_tests::{
    fixture::{MODERN, authority::Authority, http::Fixture, receiver::Receiver, stdio},
    harness::*,
};

/// Makes every write to the call log fail with an error that is worth retrying, until the trigger `refuse` is dropped.
pub const REFUSE_CALL_LOG: &str = "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN RAISE serialization_failure; END';
    CREATE TRIGGER refuse BEFORE INSERT ON call_log EXECUTE FUNCTION refuse()";

/// One node on its own database, with the tenant `acme`. It dereferences to a client that uses that tenant's key.
pub struct App {
    pub api: Api,
    pub node: Node,
    pub database: Database,
    settings: Vec<(String, String)>,
}

impl Deref for App {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

impl App {
    pub async fn start() -> Self {
        Self::with(&[]).await
    }

    pub async fn with(settings: &[(&str, &str)]) -> Self {
        let database = Database::migrated().await;
        let node = Node::start(&database.url(), settings).await;
        let settings = settings.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        Self { settings, ..Self::on(node, database).await }
    }

    /// Uses a node that the test has started itself.
    pub async fn on(node: Node, database: Database) -> Self {
        Self { api: node.tenant("acme").await, node, database, settings: Vec::new() }
    }

    /// The operator, acting for `acme`.
    pub fn operator(&self) -> Api {
        self.node.operator().with("Toolway-Tenant", "acme")
    }

    pub async fn another_node(&self) -> Node {
        let settings: Vec<_> = self.settings.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
        Node::start(&self.database.url(), &settings).await
    }

    pub async fn restart(&mut self, signal: Signal) {
        self.node.end(signal).await;
        self.node = self.another_node().await;
        self.api = self.api.at(&self.node.url);
    }

    /// Registers a scripted server on Streamable HTTP.
    pub async fn fixture(&self, name: &str, script: Value, settings: Value) -> Fixture {
        let fixture = Fixture::start(script).await;
        self.add_server(name, merged(json!({"url": fixture.url()}), settings)).await;
        fixture
    }

    /// Registers a server that each user signs in to.
    pub async fn oauth_server(&self, name: &str, authority: &Authority) -> Fixture {
        let server = authority.protected_server().await;
        self.add_server(name, json!({"url": server.url(), "auth": {"type": "oauth", "per_user": true}})).await;
        server
    }

    /// Makes a webhook for all events.
    pub async fn webhook(&self) -> Receiver {
        let receiver = Receiver::start().await;
        self.post("/v1/webhooks", json!({"url": receiver.url()})).await.expect(201);
        receiver
    }

    pub async fn change_tenant(&self, patch: Value) {
        self.node.operator().patch("/v1/tenants/acme", patch).await.ok();
    }

    /// Waits until the outbox is empty.
    pub async fn all_delivered(&self) {
        until("all is delivered", async || self.database.number("SELECT count(*) FROM deliveries").await == 0).await;
    }

    /// Registers the scripted server on every transport, in each era that the transport supports. Returns each server's
    /// name, with its fixture unless the server is a child process.
    pub async fn on_every_transport(&self, settings: Value) -> Vec<(&'static str, Option<Fixture>)> {
        let mut servers = Vec::new();
        for (name, revision, transport) in [
            ("legacy-stream", "2025-11-25", "/mcp"),
            ("legacy-json", "2025-06-18", "/mcp"),
            ("modern-stream", MODERN, "/mcp"),
            ("sse", "2024-11-05", "/sse"),
            ("legacy-stdio", "2025-03-26", ""),
            ("modern-stdio", MODERN, ""),
        ] {
            let script = json!({"revision": revision, "json_replies": name.ends_with("json")});
            let fixture = if transport.is_empty() { None } else { Some(Fixture::start(script.clone()).await) };
            let place =
                fixture.as_ref().map_or_else(|| stdio::command(script), |it| json!({"url": it.served.url(transport)}));
            self.operator().add_server(name, merged(place, settings.clone())).await;
            servers.push((name, fixture));
        }
        servers
    }

    /// The methods of the messages that a scripted server's current session has got.
    pub async fn methods_seen(&self, server: &str) -> Vec<String> {
        let lines = self.call(&format!("{server}.seen"), "").await.ok()["lines"].take();
        let method =
            |line: &Value| serde_json::from_str::<Value>(text(line)).unwrap()["method"].as_str().map(str::to_owned);
        lines.as_array().unwrap().iter().filter_map(method).collect()
    }
}

/// A cluster with the tenant `acme`. It dereferences to a client that uses that tenant's key at the first API node.
pub struct Fleet {
    pub api: Api,
    pub cluster: Cluster,
    pub database: Database,
}

impl Deref for Fleet {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

impl Fleet {
    pub async fn start(apis: usize, workers: usize, settings: &[(&str, &str)]) -> Self {
        let database = Database::for_cluster().await;
        let cluster = Cluster::start(&database.url(), apis, workers, settings).await;
        Self { api: cluster.apis[0].tenant("acme").await, cluster, database }
    }

    /// The tenant's client, at the API node with this index. The index wraps around.
    pub fn on(&self, turn: usize) -> Api {
        self.api.at(&self.cluster.apis[turn % self.cluster.apis.len()].url)
    }

    /// Makes a change, and waits until every API node shows it.
    pub async fn set(&self, method: &str, path: &str, body: Value) {
        let as_operator = |node: &Node| node.operator().with("Toolway-Tenant", "acme");
        assert!(as_operator(&self.cluster.apis[0]).send(method, path, body).await.status < 300);
        // Nodes apply changes in order, so a node that knows this marker server also knows the change before it.
        let marker = format!("/v1/servers/marker{}", self.database.number("SELECT nextval('revisions')").await);
        as_operator(&self.cluster.apis[0]).put(&marker, json!({"builtin": "demo", "disabled": true})).await.expect(201);
        for node in &self.cluster.apis {
            until("the change is known", async || as_operator(node).get(&marker).await.status == 200).await;
        }
    }

    pub async fn fixture(&self, name: &str, script: Value, settings: Value) -> Fixture {
        let fixture = Fixture::start(script).await;
        self.set("PUT", &format!("/v1/servers/{name}"), merged(json!({"url": fixture.url()}), settings)).await;
        fixture
    }

    /// Waits until exactly one worker has a value other than zero for this gauge, and returns that worker's index.
    pub async fn worker_with(&self, gauge: &str) -> usize {
        let mut found = Vec::new();
        until(&format!("one worker has {gauge}"), async || {
            let values = join_all(self.cluster.workers.iter().map(|it| it.metric(gauge))).await;
            found = (0..values.len()).filter(|place| values[*place] != Some(0.0)).collect();
            found.len() == 1
        })
        .await;
        found[0]
    }
}

pub fn merged(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

/// Fails the test if the value is null or missing. Two missing members would compare as equal.
#[track_caller]
pub fn present(value: &Value) -> &Value {
    assert!(!value.is_null(), "the value is null or missing");
    value
}

/// Fails the test if there are no items. A loop or an `all` over nothing would check nothing.
#[track_caller]
pub fn non_empty<I: IntoIterator>(items: I) -> impl Iterator<Item = I::Item> {
    let mut items = items.into_iter().peekable();
    assert!(items.peek().is_some(), "there is nothing to check");
    items
}

pub fn names(events: &[Event]) -> Vec<&str> {
    events.iter().map(|event| event.name.as_str()).collect()
}

/// Whether a database dump contains this text, either as it is or hex-encoded in a `bytea` column.
pub fn is_in(dump: &str, text: &str) -> bool {
    dump.contains(text) || dump.contains(&text.bytes().map(|byte| format!("{byte:02x}")).collect::<String>())
}

pub fn file_with(content: &str) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    file
}

pub fn path_of(file: &impl AsRef<std::path::Path>) -> &str {
    file.as_ref().to_str().unwrap()
}

/// The values of some fields of an object, as an array. `fields` has their names, separated by spaces.
pub fn pick(object: &Value, fields: &str) -> Value {
    fields.split(' ').map(|field| object[field].clone()).collect()
}

/// Checks that the reply is the 401 that every bad token gets, whatever is wrong with it.
#[track_caller]
pub fn assert_refused(reply: &Reply) {
    assert_refused_with(reply, json!({}));
}

/// Like [`assert_refused`], for a route that adds these members to the problem.
#[track_caller]
pub fn assert_refused_with(reply: &Reply, members: Value) {
    let mut problem = reply.problem(401, "unauthenticated", "");
    problem["request_id"].take();
    let detail = "the bearer token is unknown, has expired, or its key has been deleted";
    let expected = json!({"type": "about:blank", "title": "Unauthorized", "status": 401, "code": "unauthenticated",
        "detail": detail, "retryable": false, "request_id": null});
    assert_eq!((problem, reply.header("www-authenticate")), (merged(expected, members), Some("Bearer")));
}
