//! Tries every operation of the OpenAPI description as everyone who must not get through.

use crate::{
    contract::assert_described,
    operations::{Furnished, Peers, Reach, expectation, operations, try_as},
    support::*,
};

const ALL_SCOPES: [&str; 4] = ["call", "run", "approve", "manage"];

/// Everything of `acme`'s that an outsider could have changed.
async fn state_of(app: &App) -> Vec<Vec<Value>> {
    let lists = [
        ("servers", "revision"),
        ("providers", "updated_at"),
        ("rules", "updated_at"),
        ("agents", "updated_at"),
        ("keys?user=alice", "id"),
        // The sessions of a shared server that an earlier operation deleted are closed in the background.
        ("sessions?user=alice&server=acmes", "id"),
        ("actions", "status"),
        ("runs", "id"),
        ("credentials?user=alice", "id"),
        ("webhooks", "id"),
        ("audit?user=alice", "id"),
    ];
    let state = join_all(lists.map(async |(list, field)| app.column(&format!("/v1/{list}"), field).await)).await;
    assert!(non_empty(state.iter().flatten()).all(|value| !value.is_null()), "{state:?}");
    state
}

#[tokio::test]
async fn no_operation_lets_in_a_stranger_another_tenant_another_user_or_too_small_a_scope() {
    let templates = file_with("[templates.acmes]\ncommand = 'true'\ntenants = ['acme']");
    let app = App::with(&[("TOOLWAY_TEMPLATES", path_of(&templates))]).await;
    let peers = Peers::start().await;
    let nobody = Api::new(&app.node.url);
    let rival = app.node.tenant("rival").await;
    app.node.operator().put("/v1/tenants/acmes", "").await.expect(201);
    let description = nobody.get("/openapi.json").await.ok();

    let mut furnished = Furnished::default();
    for (method, route, operation) in operations(&description) {
        let id = text(&operation["operationId"]);
        let (reach, scopes, query, body) = expectation(id);
        let fill = furnished.for_method(&method, &app, &peers).await;
        let path = fill(route) + query;
        let body = fill(&body.to_string());
        let before = state_of(&app).await;
        let attempt_until = async |api: &Api, awaited: &str| {
            let reply = try_as(api, &method, &path, &body, awaited).await;
            assert_described(&description, operation, &reply).await;
            reply
        };
        let attempt = async |api: &Api| attempt_until(api, "").await;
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
            if scopes.is_empty() && reach != Reach::Operator { 200 } else { 403 },
            "{id} with only {lesser:?}"
        );
        let bobs_key = app.new_key(json!({"user": "bob", "scopes": ["call", "run", "approve"]})).await;
        assert_eq!(attempt(&bobs_key.user("alice")).await.status, 403, "{id} naming another user");

        // These routes refuse any caller that acts as a user.
        let is_for_whole_tenant = ["/v1/webhooks", "/v1/rules", "/v1/agents"].iter().any(|it| route.starts_with(it));
        let as_alice = |api: &Api| if is_for_whole_tenant { api.clone() } else { api.user("alice") };
        let as_rival = attempt(&as_alice(&rival)).await;
        let as_bob = async || attempt(&app.user("bob")).await;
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
        let least = match id {
            // Whoever changes a key also needs all of that key's scopes.
            "rotate_key" | "patch_key" => json!({"scopes": ["manage", "call", "run"]}),
            // A trial shows calls.
            "test_rule" => json!({"scopes": ["manage", "call"]}),
            _ => json!({"scopes": [scopes.split_whitespace().next().unwrap_or("call")]}),
        };
        let owner = if reach == Reach::Operator { app.node.operator() } else { as_alice(&app.new_key(least).await) };
        let audited = app.node.operator().column("/v1/audit?limit=1", "id").await;
        let secret = if let Reach::TenantsList(secret) | Reach::UsersList(secret) = reach { secret } else { "" };
        let reply = attempt_until(&owner, secret).await;
        assert!(reply.status < 300 && reply.text().contains(secret), "{id} as its owner: {}", reply.text());
        let is_audited = app.node.operator().column("/v1/audit?limit=1", "id").await != audited;
        let is_change = reply.status == 201 || (method == "DELETE" && id != "delete_sessions");
        assert!(is_audited || !is_change, "{id} leaves no entry in the audit log");
        let kinds = ["servers", "providers", "rules", "agents"];
        join_all(kinds.map(async |kind| rival.delete(&format!("/v1/{kind}/acmes")).await)).await;
        app.node.operator().put("/v1/tenants/acmes", "").await;
    }
}
