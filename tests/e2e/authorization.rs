//! Tries every operation of the OpenAPI description as everyone who must not get through.

use std::time::Duration;

use toolway_tests::fixture::{model, real};

use crate::{contract::assert_described, support::*};

/// What an outsider must find.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
    /// Needs no credential.
    Open,
    /// Needs no credential, but a secret in its query that cannot be guessed.
    Ticketed,
    Operator,
    /// The tenant's thing: absent for another tenant, the same for all of its users.
    Tenants,
    /// One user's thing: absent for another user too.
    Users,
    /// A list or a stream of the tenant's things, or of one user's, that must not show this text to the others.
    TenantsList(&'static str),
    UsersList(&'static str),
    /// Makes or changes only the caller's own things, whoever that is.
    Own,
}

const UNUSED: &str = "http://127.0.0.1/unused";
const ALL_SCOPES: [&str; 4] = ["call", "run", "approve", "manage"];

/// For each operation: its reach, the scopes that suffice, and the query and body to try it with.
fn expectation(operation: &str) -> (Reach, &'static str, &'static str, Value) {
    use Reach::*;
    let none = json!({});
    match operation {
        "get_health" | "get_readiness" | "get_openapi" => (Open, "", "", none),
        "show_login_outcome" | "get_client_metadata" => (Open, "", "", none),
        "start_login" => (Ticketed, "", "?ticket=acme.AAAA", none),
        "receive_callback" => (Ticketed, "", "?state=guessed&code=c", none),
        "put_shared_server" => (Operator, "", "", json!({"builtin": "demo"})),
        "put_shared_provider" => (Operator, "", "", json!({"kind": "openai_chat", "base_url": UNUSED})),
        "create_shared_webhook" => (Operator, "", "", json!({"url": UNUSED, "events": ["credential.failed"]})),
        "list_shared_servers" | "get_shared_server" | "patch_shared_server" | "delete_shared_server" => {
            (Operator, "", "", none)
        }
        "list_shared_providers" | "get_shared_provider" | "delete_shared_provider" => (Operator, "", "", none),
        "list_shared_webhooks" | "delete_shared_webhook" => (Operator, "", "", none),
        "create_token" => (Own, "manage", "", none),
        "delete_user" => (Own, "manage", "", none),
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
        "import_servers" => (Own, "manage", "", json!({"mcpServers": {}})),
        "delete_sessions" => (Own, "call manage", "", none),
        "list_keys" => (UsersList("alice"), "manage", "", none),
        "delete_key" => (Users, "manage", "", none),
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
        "create_run" => (Tenants, "run", "", json!({"model": "acmes/m", "input": "hi"})),
        "create_chat_completion" => {
            (Tenants, "run", "", json!({"model": "acmes/m", "messages": [{"role": "user", "content": "hi"}]}))
        }
        "list_models" => (TenantsList("acmes"), "run", "", none),
        "list_runs" => (UsersList("alice"), "run", "", none),
        "get_run" | "cancel_run" | "delete_run" | "stream_run_events" => (Users, "run", "", none),
        _ => panic!("the operation {operation} has no authorization test; add it here"),
    }
}

/// A stream is read only for a moment.
async fn try_as(api: &Api, method: &str, path: &str, body: &str) -> Reply {
    let mut response = api.request(method, path).body(body.to_owned()).send().await.unwrap();
    if response.headers().get("content-type").is_none_or(|media_type| media_type != "text/event-stream") {
        return Reply::read(response).await;
    }
    let mut bytes = Vec::new();
    while let Ok(Ok(Some(chunk))) = tokio::time::timeout(Duration::from_secs(1), response.chunk()).await {
        bytes.extend(chunk);
    }
    Reply { status: response.status().as_u16(), headers: response.headers().clone(), bytes: bytes.into() }
}

struct Peers {
    server: Served,
    protected: Fixture,
    model: model::Model,
    receiver: Receiver,
}

/// Gives `acme` and the operator one of each of their things, and its user `alice` one of each of hers. What it gives
/// fills their names and ids in.
async fn furnish(app: &App, peers: &Peers) -> impl Fn(&str) -> String + use<> {
    let (alice, operator) = (app.user("alice"), app.node.operator());
    let auth = json!({"type": "bearer", "per_user": true, "token": "t"});
    app.put("/v1/servers/acmes", json!({"url": peers.server.url("/mcp"), "require_approval": ["fail"], "auth": auth}))
        .await;
    app.put("/v1/servers/oauth", json!({"url": peers.protected.url(), "auth": {"type": "oauth", "per_user": true}}))
        .await;
    app.put("/v1/providers/acmes", peers.model.provider()).await;
    app.put("/v1/servers/acmes/pin", "").await;
    alice.put("/v1/servers/acmes/credential", json!({"token": "t"})).await;
    operator.put("/v1/shared/servers/common", json!({"builtin": "demo"})).await;
    operator.put("/v1/shared/providers/common", peers.model.provider()).await;
    let webhook = async |api: &Api, path: &str| {
        if api.column(path, "id").await.is_empty() {
            api.post(path, json!({"url": peers.receiver.url() + "/acmes"})).await.expect(201);
        }
        api.column(path, "id").await.remove(0)
    };
    let waiting = alice.call("acmes.fail", "").await.expect(409);
    let code = Browser::signed_in_as("alices").open(&alice.authorize("oauth").await).await.code();
    let ids = [
        ("/v1/keys/{id}", alice.post("/v1/keys", "").await.expect(201)["id"].clone()),
        ("/v1/calls/{id}", waiting["call_id"].clone()),
        ("/v1/actions/{id}", waiting["actions"][0]["id"].clone()),
        ("/v1/runs/{id}", alice.post("/v1/runs", json!({"model": "acmes/m", "input": "hi"})).await.ok()["id"].clone()),
        ("/v1/webhooks/{id}", webhook(app, "/v1/webhooks").await),
        ("/v1/shared/webhooks/{id}", webhook(&operator, "/v1/shared/webhooks").await),
    ];
    move |path| {
        let path =
            ids.iter().fold(path.to_owned(), |path, (route, id)| path.replace(route, &route.replace("{id}", text(id))));
        let name = if path.starts_with("/v1/shared/") { "common" } else { "acmes" };
        let server = if path.contains("/authorize") { "oauth" } else { "acmes" };
        [
            ("{server}", server),
            ("{name}", name),
            ("{tool}", "echo"),
            ("{prompt}", "review"),
            ("{user}", "alice"),
            ("{code}", &code),
        ]
        .iter()
        .fold(path, |path, (parameter, value)| path.replace(parameter, value))
    }
}

/// Everything of `acme`'s that an outsider could have changed.
async fn state_of(app: &App) -> Vec<Vec<Value>> {
    let lists = [
        ("servers", "revision"),
        ("providers", "updated_at"),
        ("keys?user=alice", "id"),
        ("sessions?user=alice", "id"),
        ("actions", "status"),
        ("runs", "id"),
        ("credentials?user=alice", "id"),
        ("webhooks", "id"),
        ("audit?user=alice", "id"),
    ];
    join_all(lists.map(async |(list, field)| app.column(&format!("/v1/{list}"), field).await)).await
}

#[tokio::test]
async fn no_operation_lets_in_a_stranger_another_tenant_another_user_or_too_small_a_scope() {
    let templates = file_with("[templates.acmes]\ncommand = 'true'\ntenants = ['acme']");
    let app = App::with(&[("TOOLWAY_TEMPLATES", path_of(&templates))]).await;
    let authority = Authority::start().await;
    let peers = Peers {
        server: real::serve_http().await,
        protected: authority.protected_server().await,
        model: model::Model::scripted([model::say("hello")]).await,
        receiver: Receiver::start().await,
    };
    let (nobody, rival) = (Api::new(&app.node.url), app.node.tenant("rival").await);
    app.node.operator().put("/v1/tenants/acmes", "").await.expect(201);
    let description = nobody.get("/openapi.json").await.ok();

    for (route, item) in description["paths"].as_object().unwrap() {
        for (method, operation) in item.as_object().unwrap() {
            let (id, method) = (text(&operation["operationId"]), method.to_uppercase());
            let (reach, scopes, query, body) = expectation(id);
            let fill = furnish(&app, &peers).await;
            let (path, body) = (fill(route) + query, fill(&body.to_string()));
            let before = state_of(&app).await;
            let attempt = async |api: &Api| {
                let reply = try_as(api, &method, &path, &body).await;
                assert_described(&description, operation, &reply).await;
                reply
            };
            assert_eq!(operation["security"].is_null(), matches!(reach, Reach::Open | Reach::Ticketed), "{id}");
            if operation["security"].is_null() {
                attempt(&nobody).await.expect(if reach == Reach::Open { 200 } else { 400 });
                continue;
            }

            for stranger in [nobody.clone(), nobody.with_token("tw_unknown"), nobody.with("Toolway-Tenant", "acme")] {
                assert_eq!(attempt(&stranger).await.status, 401, "{id} without a credential");
            }
            assert_eq!(attempt(&rival.with("Toolway-Tenant", "acme")).await.status, 403, "{id} naming another tenant");
            let lesser: Vec<_> = ALL_SCOPES.into_iter().filter(|scope| !scopes.contains(scope)).collect();
            assert_eq!(
                attempt(&app.new_key(json!({"scopes": lesser})).await).await.status,
                403,
                "{id} with only {lesser:?}"
            );
            let bobs_key = app.new_key(json!({"user": "bob", "scopes": ["call", "run", "approve"]})).await;
            assert_eq!(attempt(&bobs_key.user("alice")).await.status, 403, "{id} naming another user");

            // Webhooks are refused to whoever acts as a user.
            let as_alice = |api: &Api| if route.starts_with("/v1/webhooks") { api.clone() } else { api.user("alice") };
            let (as_rival, as_bob) = (attempt(&as_alice(&rival)).await, async || attempt(&app.user("bob")).await);
            match reach {
                Reach::Operator => assert_eq!((as_rival.status, as_bob().await.status), (403, 403), "{id}"),
                Reach::Tenants => assert_eq!(as_rival.status, 404, "{id}"),
                Reach::Users => assert_eq!((as_rival.status, as_bob().await.status), (404, 404), "{id}"),
                Reach::TenantsList(secret) => {
                    assert!(as_rival.status == 200 && !as_rival.text().contains(secret), "{id}")
                }
                Reach::UsersList(secret) => {
                    for reply in [attempt(&rival.user("carol")).await, as_bob().await] {
                        assert!(reply.status == 200 && !reply.text().contains(secret), "{id}");
                    }
                    assert!(!as_rival.text().contains("acmes") || id == "list_audit", "{id}");
                }
                Reach::Own if id == "delete_sessions" => drop(as_bob().await.expect(204)),
                Reach::Own if id == "delete_user" => assert_eq!((as_rival.status, as_bob().await.status), (204, 404)),
                Reach::Own | Reach::Open | Reach::Ticketed => assert!(as_rival.status < 300, "{id}"),
            }
            assert_eq!(state_of(&app).await, before, "{id} changed something");

            // The refusals above mean something only if the owner gets through, with the least scope.
            let least = json!({"scopes": scopes.split(' ').take(1).collect::<Vec<_>>()});
            let owner =
                if reach == Reach::Operator { app.node.operator() } else { as_alice(&app.new_key(least).await) };
            let audited = app.node.operator().column("/v1/audit?limit=1", "id").await;
            let reply = attempt(&owner).await;
            assert!(reply.status < 300, "{id} as its owner: {}", reply.text());
            if let Reach::TenantsList(secret) | Reach::UsersList(secret) = reach {
                assert!(reply.text().contains(secret), "{id} as its owner: {}", reply.text());
            }
            let is_audited = app.node.operator().column("/v1/audit?limit=1", "id").await != audited;
            let is_change = reply.status == 201 || (method == "DELETE" && id != "delete_sessions");
            assert!(is_audited || !is_change, "{id} leaves no entry in the audit log");
            join_all(["/v1/servers/acmes", "/v1/providers/acmes"].map(|path| rival.delete(path))).await;
            app.node.operator().put("/v1/tenants/acmes", "").await;
        }
    }
}
