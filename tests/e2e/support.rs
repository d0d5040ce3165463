use std::ops::Deref;

pub use futures_util::future::join_all;
pub use rustix::process::Signal;
pub use serde_json::{Value, json};
pub use toolway_tests::{
    fixture::{MODERN, http::Fixture, stdio},
    harness::*,
};

/// A node with the tenant `acme`. It acts as that tenant's key.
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
        Self { api: node.tenant("acme").await, node, database, settings }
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

    /// Registers the scripted server on every transport, in each era that the transport has. Gives the names, each
    /// with its fixture unless that is a child process.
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

    /// The call, once it has ended.
    pub async fn ended(&self, call_id: &Value) -> Value {
        let mut call = Value::Null;
        until("the call ends", async || {
            call = self.get(&format!("/v1/calls/{}?wait=30", text(call_id))).await.ok();
            !call["finished_at"].is_null()
        })
        .await;
        call
    }

    pub async fn answer(&self, action: &Value, answer: Value) -> Reply {
        self.post(&format!("/v1/actions/{}", text(&action["id"])), answer).await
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

pub fn names(events: &[Event]) -> Vec<&str> {
    events.iter().map(|event| event.name.as_str()).collect()
}

pub fn file_with(content: &str) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    file
}

pub fn path_of(file: &impl AsRef<std::path::Path>) -> &str {
    file.as_ref().to_str().unwrap()
}
