//! Helpers for tests that try every operation of the OpenAPI description.

use std::time::Duration;

use toolway_tests::fixture::{model, real};

use crate::support::*;

/// Who may use an operation, and so what everyone else must get from it.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// Needs no credential.
    Open,
    /// Needs no credential, but a secret in its query that cannot be guessed.
    Ticketed,
    Operator,
    /// The resource belongs to the tenant. Another tenant gets 404, and all of the tenant's users see the same.
    Tenants,
    /// The resource belongs to one user. Another tenant or another user gets 404.
    Users,
    /// A list or a stream of the tenant's things, or of one user's, that must not show this text to the others.
    TenantsList(&'static str),
    UsersList(&'static str),
    /// Makes or changes only the caller's own things, whoever that is.
    Own,
}

/// A placeholder that `furnish` replaces with an address that belongs to the tests.
const UNUSED: &str = "{unused}";

fn harmless_rule() -> Value {
    json!({"tools": ["*.unused"], "effect": "deny"})
}

/// For each operation: its reach, the scopes that suffice, and the query and body to try it with.
pub fn expectation(operation: &str) -> (Reach, &'static str, &'static str, Value) {
    use Reach::*;
    let none = json!({});
    match operation {
        "get_health" | "get_readiness" | "get_openapi" => (Open, "", "", none),
        "show_login_outcome" | "get_client_metadata" => (Open, "", "", none),
        "get_tenant_signing_keys" | "get_shared_signing_keys" => (Open, "", "", none),
        "put_shared_rule" => (Operator, "", "", harmless_rule()),
        "list_shared_rules" | "get_shared_rule" | "patch_shared_rule" | "delete_shared_rule" => {
            (Operator, "", "", none)
        }
        "put_shared_agent"
        | "list_shared_agents"
        | "get_shared_agent"
        | "patch_shared_agent"
        | "delete_shared_agent" => (Operator, "", "", none),
        "put_agent" => (Own, "manage", "", none),
        "list_agents" => (TenantsList("acmes"), "manage", "", none),
        "get_agent" | "patch_agent" | "delete_agent" => (Tenants, "manage", "", none),
        "start_login" => (Ticketed, "", "?ticket=acme.AAAA", none),
        "receive_callback" => (Ticketed, "", "?state=guessed&code=c", none),
        "put_shared_server" => (Operator, "", "", json!({"builtin": "demo"})),
        "put_shared_provider" => (Operator, "", "", json!({"kind": "openai_chat", "base_url": UNUSED})),
        "create_shared_webhook" => (Operator, "", "", json!({"url": UNUSED, "events": ["credential.failed"]})),
        "list_shared_servers" | "get_shared_server" | "patch_shared_server" | "delete_shared_server" => {
            (Operator, "", "", none)
        }
        "get_shared_server_description" => (Operator, "", "", none),
        "get_server_description" => (Tenants, "manage", "", none),
        "list_shared_providers" | "get_shared_provider" | "delete_shared_provider" => (Operator, "", "", none),
        "list_shared_webhooks" | "delete_shared_webhook" => (Operator, "", "", none),
        "get_me" => (UsersList("alice"), "", "", none),
        "create_token" => (Own, "manage", "", none),
        "delete_user" | "delete_user_tokens" => (Own, "manage", "", none),
        "create_webhook" => (Own, "manage", "", json!({"url": UNUSED, "events": ["credential.failed"]})),
        "list_webhooks" => (TenantsList("acmes"), "manage", "", none),
        "delete_webhook" | "put_pin" | "get_pin" | "delete_pin" => (Tenants, "manage", "", none),
        "list_audit" | "list_usage" => (UsersList("alice"), "manage", "", none),
        "list_credentials" => (UsersList("alice"), "call run manage", "", none),
        "put_credential" => (Tenants, "call run manage", "", json!({"token": "t"})),
        "get_credential" | "delete_credential" => (Users, "call run manage", "", none),
        "authorize" => (Tenants, "call run manage", "", none),
        "complete_authorization" => (Users, "call run manage", "", json!({"code": "{code}"})),
        "list_tenants" | "put_tenant" | "get_tenant" | "patch_tenant" | "delete_tenant" => (Operator, "", "", none),
        "create_key" => (Own, "manage", "", none),
        "put_server" => (Own, "manage", "", json!({"builtin": "demo"})),
        "put_provider" => (Own, "manage", "", json!({"kind": "openai_chat", "base_url": UNUSED})),
        "put_rule" | "test_rule" => (Own, "manage", "", harmless_rule()),
        "list_rules" => (TenantsList("acmes"), "manage", "", none),
        "get_rule" | "patch_rule" | "delete_rule" => (Tenants, "manage", "", none),
        "import_servers" => {
            (Own, "manage", "", json!({"mcpServers": {"imported": {"url": "https://mcp.example.com/mcp"}}}))
        }
        "delete_sessions" => (Own, "call manage", "", none),
        "list_keys" => (UsersList("alice"), "manage", "", none),
        "delete_key" | "rotate_key" | "patch_key" => (Users, "manage", "", none),
        "list_servers" | "list_providers" | "list_templates" => (TenantsList("acmes"), "manage", "", none),
        "get_server" | "patch_server" | "delete_server" | "check_server" | "get_provider" | "delete_provider" => {
            (Tenants, "manage", "", none)
        }
        "list_sessions" => (UsersList("alice"), "call manage", "", none),
        "list_tools" | "list_resources" | "list_resource_templates" | "list_prompts" | "stream_events" => {
            (TenantsList("acmes"), "call", "", none)
        }
        "list_server_tools"
        | "list_server_resources"
        | "list_server_resource_templates"
        | "list_server_prompts"
        | "get_tool" => (Tenants, "call", "", none),
        "describe_tools" => (Tenants, "call", "?servers=acmes", none),
        "call_tool" => (Tenants, "call", "", json!({"text": "hi"})),
        "read_resource" | "download_resource" => (Tenants, "call", "?uri=note://pixel", none),
        "get_prompt" => (Tenants, "call", "", json!({"code": "x"})),
        "complete" => (
            Tenants,
            "call",
            "",
            json!({"ref": {"type": "ref/prompt", "name": "review"}, "argument": {"name": "code", "value": ""}}),
        ),
        "list_calls" => (UsersList("alice"), "call", "", none),
        "get_call" | "cancel_call" => (Users, "call", "", none),
        "list_actions" => (UsersList("alice"), "call run approve", "", none),
        "get_action" => (Users, "call run approve", "", none),
        "answer_action" => (Users, "approve", "", json!({"approve": false})),
        "create_run" | "create_response" => (Tenants, "run", "", json!({"model": "acmes/m", "input": "hi"})),
        "create_chat_completion" => {
            (Tenants, "run", "", json!({"model": "acmes/m", "messages": [{"role": "user", "content": "hi"}]}))
        }
        "list_models" => (TenantsList("acmes"), "run", "", none),
        "list_runs" | "list_conversations" => (UsersList("alice"), "run", "", none),
        "get_run" | "cancel_run" | "delete_run" | "stream_run_events" => (Users, "run", "", none),
        "get_response" | "get_conversation" | "delete_conversation" => (Users, "run", "", none),
        _ => panic!("the operation {operation} has no authorization test; add it here"),
    }
}

/// Sends a request. If the answer is a stream, reads it until it contains `awaited`, and then until it is silent for a
/// moment.
pub async fn try_as(api: &Api, method: &str, path: &str, body: &str, awaited: &str) -> Reply {
    let mut response = api.request(method, path).body(body.to_owned()).send().await.unwrap();
    if response.headers().get("content-type").is_none_or(|media_type| media_type != "text/event-stream") {
        return Reply::read(response).await;
    }
    let mut bytes = Vec::new();
    let wait = |so_far: &[u8]| match String::from_utf8_lossy(so_far).contains(awaited) {
        true => Duration::from_secs(1),
        false => PATIENCE,
    };
    while let Ok(Ok(Some(chunk))) = tokio::time::timeout(wait(&bytes), response.chunk()).await {
        bytes.extend(chunk);
    }
    Reply { status: response.status().as_u16(), headers: response.headers().clone(), bytes: bytes.into() }
}

pub struct Peers {
    server: Served,
    protected: Fixture,
    pub model: model::Model,
    pub receiver: Receiver,
    _authority: Authority,
}

impl Peers {
    pub async fn start() -> Self {
        let authority = Authority::start().await;
        Self {
            server: real::serve_http().await,
            protected: authority.protected_server().await,
            model: model::Model::scripted([model::say("hello")]).await,
            receiver: Receiver::start().await,
            _authority: authority,
        }
    }
}

/// Each operation of a description, with its method and route.
pub fn operations(description: &Value) -> impl Iterator<Item = (String, &str, &Value)> {
    non_empty(description["paths"].as_object().unwrap()).flat_map(|(route, item)| {
        item.as_object().unwrap().iter().map(|(method, operation)| (method.to_uppercase(), route.as_str(), operation))
    })
}

/// Creates one resource of each kind for the operator, for `acme` and for its user `alice`. Returns a function that
/// replaces the placeholders in a text with their names and ids.
pub async fn furnish(app: &App, peers: &Peers) -> impl Fn(&str) -> String + use<> {
    let alice = app.user("alice");
    let operator = app.node.operator();
    let auth = json!({"type": "bearer", "per_user": true, "token": "t"});
    app.put("/v1/servers/acmes", json!({"url": peers.server.url("/mcp"), "require_approval": ["fail"], "auth": auth}))
        .await;
    app.put("/v1/servers/oauth", json!({"url": peers.protected.url(), "auth": {"type": "oauth", "per_user": true}}))
        .await;
    app.put("/v1/providers/acmes", peers.model.provider()).await;
    app.put("/v1/servers/acmes/pin", "").await;
    app.put("/v1/rules/acmes", harmless_rule()).await;
    operator.put("/v1/shared/rules/common", harmless_rule()).await;
    app.put("/v1/agents/acmes", "").await;
    operator.put("/v1/shared/agents/common", "").await;
    alice.put("/v1/servers/acmes/credential", json!({"token": "t"})).await;
    operator.put("/v1/shared/servers/common", json!({"builtin": "demo"})).await;
    let described = json!({"openapi": {"openapi": "3.1.0", "paths": {}}, "url": peers.receiver.url()});
    app.put("/v1/servers/described", &described).await;
    operator.put("/v1/shared/servers/described", merged(described, json!({"tenants": ["nobody"]}))).await;
    operator.put("/v1/shared/providers/common", peers.model.provider()).await;
    let webhook = async |api: &Api, path: &str| {
        if api.column(path, "id").await.is_empty() {
            api.post(path, json!({"url": peers.receiver.url() + "/acmes"})).await.expect(201);
        }
        api.column(path, "id").await.remove(0)
    };
    let waiting = alice.call("acmes.fail", "").await.expect(409);
    let code = Browser::signed_in_as("alices").open(&alice.authorize("oauth").await).await.code();
    let run = alice.post("/v1/runs", json!({"model": "acmes/m", "input": "hi"})).await.ok();
    let ids = [
        ("/v1/keys/{id}", alice.post("/v1/keys", "").await.expect(201)["id"].clone()),
        ("/v1/calls/{id}", waiting["call_id"].clone()),
        ("/v1/actions/{id}", waiting["actions"][0]["id"].clone()),
        ("/v1/runs/{id}", run["id"].clone()),
        ("/v1/responses/{id}", run["id"].clone()),
        ("/v1/conversations/{id}", run["conversation"].clone()),
        ("/v1/webhooks/{id}", webhook(app, "/v1/webhooks").await),
        ("/v1/shared/webhooks/{id}", webhook(&operator, "/v1/shared/webhooks").await),
    ];
    let unused = peers.receiver.url();
    move |path| {
        let path =
            ids.iter().fold(path.to_owned(), |path, (route, id)| path.replace(route, &route.replace("{id}", text(id))));
        let path = ["{server}", "{name}"]
            .iter()
            .fold(path, |path, it| path.replace(&format!("{it}/description"), "described/description"));
        let name = if path.starts_with("/v1/shared/") { "common" } else { "acmes" };
        let server = if path.contains("/authorize") { "oauth" } else { "acmes" };
        [
            ("{server}", server),
            ("{name}", name),
            ("{tool}", "echo"),
            ("{prompt}", "review"),
            ("{user}", "alice"),
            ("{tenant}", "acme"),
            ("{code}", &code),
            ("{unused}", &unused),
        ]
        .iter()
        .fold(path, |path, (parameter, value)| path.replace(parameter, value))
    }
}

type Fill = Box<dyn Fn(&str) -> String>;

/// Calls [`furnish`] again only if an operation may have changed what it made.
#[derive(Default)]
pub struct Furnished {
    fill: Option<Fill>,
    is_unchanged: bool,
}

impl Furnished {
    /// What [`furnish`] returns, for an operation with this method.
    pub async fn for_method(&mut self, method: &str, app: &App, peers: &Peers) -> &Fill {
        if !self.is_unchanged {
            self.fill = Some(Box::new(furnish(app, peers).await));
        }
        self.is_unchanged = method == "GET";
        self.fill.as_ref().unwrap()
    }
}
