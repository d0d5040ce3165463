//! Servers and providers that the operator defines once for all tenants.

use toolway_tests::fixture::model::{Model, call, say};

use crate::{
    credentials::{mirror, whoami},
    support::*,
};

#[tokio::test]
async fn every_tenant_runs_on_the_one_model_key_with_sessions_and_usage_of_its_own() {
    let app = App::start().await;
    let model = Model::scripted([call(&[("s__count", "")]), say("Done.")]).await;
    let operator = app.node.operator();
    let server = Fixture::start(json!({})).await;
    let other = app.another_node().await;
    let rival = app.node.tenant("rival").await.at(&other.url);
    assert_eq!(rival.column("/v1/servers", "name").await, [""; 0]);
    operator.put("/v1/shared/providers/p", model.provider()).await.expect(201);
    operator.put("/v1/shared/servers/s", json!({"url": server.url()})).await.expect(201);
    until("the other node follows", async || rival.column("/v1/servers", "name").await == ["s"]).await;
    for tenant in [&app.api, &rival] {
        assert_eq!(tenant.post("/v1/runs", json!({"model": "p/m", "input": "Go."})).await.ok()["output_text"], "Done.");
        assert_eq!(model.results(), ["1"]);
        assert_eq!(tenant.column("/v1/usage?group_by=tenant", "total_tokens").await, [30]);
        assert_eq!(pick(&tenant.get("/v1/servers/s").await.ok(), "shared url"), json!([true, null]));
        assert_eq!(pick(&tenant.get("/v1/providers/p").await.ok(), "shared base_url"), json!([true, null]));
    }
    assert_eq!(operator.column("/v1/shared/servers", "url").await, [server.url()]);
    assert_eq!(operator.column("/v1/tenants", "name").await, ["acme", "rival"]);

    operator.delete("/v1/shared/servers/s").await.expect(204);
    app.call("s.count", "").await.problem(404, "not_found", "server");
    until("the other node follows", async || rival.column("/v1/sessions", "id").await.is_empty()).await;
}

#[tokio::test]
async fn a_tenants_own_name_wins_and_never_inherits_the_operators_secret() {
    let app = App::start().await;
    let server = mirror().await;
    let model = Model::scripted([say("Hello.")]).await;
    let operator = app.node.operator();
    let rival = app.node.tenant("rival").await;
    let settings = json!({"url": server.url(), "auth": {"type": "bearer", "token": "operators"}});
    operator.put("/v1/shared/servers/s", settings).await.expect(201);
    operator.put("/v1/shared/providers/p", model.provider()).await.expect(201);
    for refused in [
        app.patch("/v1/servers/s", json!({"disabled": true})).await,
        app.delete("/v1/servers/s").await,
        app.delete("/v1/providers/p").await,
        app.put("/v1/servers/s/credential", json!({"token": "mine"})).await,
    ] {
        refused.problem(403, "forbidden", "operator");
    }
    app.add_server("s", json!({"url": server.url(), "auth": {"type": "bearer"}})).await;
    app.call("s.whoami", "").await.expect(424);
    let own = app.put("/v1/providers/p", json!({"kind": "openai_chat", "base_url": model.served.url("/v1")})).await;
    assert_eq!(own.expect(201)["secrets"], json!([]));
    assert_eq!(whoami(&rival).await, "operators");
    app.delete("/v1/servers/s").await.expect(204);
    assert_eq!(whoami(&app).await, "operators");
}

#[tokio::test]
async fn users_of_two_tenants_connect_their_own_accounts_through_one_oauth_client() {
    let app = App::start().await;
    let authority = Authority::start().await;
    let operator = app.node.operator();
    let server = authority.protected_server().await;
    let settings = json!({"url": server.url(), "auth": {"type": "oauth", "per_user": true}});
    operator.put("/v1/shared/servers/s", settings).await.expect(201);
    let at_acme = app.user("alice");
    let at_rival = app.node.tenant("rival").await.user("alice");
    at_acme.connect("s", "acmes-alice").await;
    at_rival.call("s.whoami", "").await.expect(424);
    at_rival.connect("s", "rivals-alice").await;
    assert_eq!(whoami(&at_acme).await, "acmes-alice");
    assert_eq!(whoami(&at_rival).await, "rivals-alice");
    assert_eq!(authority.ledger().registrations, 1);

    let elsewhere = authority.protected_server().await;
    operator.patch("/v1/shared/servers/s", json!({"url": elsewhere.url()})).await.ok();
    for alice in [at_acme, at_rival] {
        alice.call("s.whoami", "").await.expect(424);
    }
}

#[tokio::test]
async fn no_tenant_can_be_the_owner_of_what_is_shared() {
    let app = App::start().await;
    let impostor = app.node.tenant("shared").await;
    impostor.add_server("s", json!({"builtin": "demo"})).await;
    assert_eq!(app.column("/v1/servers", "name").await, [""; 0]);
    let operator = app.node.operator();
    operator.with("Toolway-Tenant", "(shared)").get("/v1/servers").await.expect(404);
    operator.get("/v1/tenants/(shared)").await.expect(404);
    operator.delete("/v1/tenants/(shared)").await.expect(404);
}

#[tokio::test]
async fn params_are_no_way_round_the_choice_of_models() {
    let app = App::start().await;
    let model = Model::scripted([say("Hello.")]).await;
    app.node.operator().put("/v1/shared/providers/common", model.provider()).await.expect(201);
    app.put("/v1/providers/own", model.provider()).await.expect(201);
    let run = async |api: &Api, model: &str, params: Value| {
        api.post("/v1/runs", json!({"model": model, "input": "Go.", "params": params})).await
    };
    let limited = app.new_token(json!({"allowed_models": ["own/small"]})).await;
    for (api, model) in [(&app.api, "common/small"), (&limited, "own/small")] {
        run(api, model, json!({"models": ["big"]})).await.problem(403, "forbidden", "params.models");
        run(api, model, json!({"temperature": 0})).await.ok();
    }
    run(&app, "own/small", json!({"models": ["big"]})).await.ok();
    assert_eq!(model.refusals(), ["Unknown parameter: 'models'"], "only a router knows it");
}

#[tokio::test]
async fn a_shared_server_or_provider_reaches_only_the_tenants_that_it_lists() {
    let app = App::start().await;
    let model = Model::scripted([say("Hello.")]).await;
    let operator = app.node.operator();
    let rival = app.node.tenant("rival").await;
    let only_acme = json!({"tenants": ["ac*"]});
    operator.put("/v1/shared/servers/s", merged(json!({"builtin": "demo"}), only_acme.clone())).await.expect(201);
    operator.put("/v1/shared/providers/p", merged(model.provider(), only_acme)).await.expect(201);
    rival.add_server("set", json!({"tools": [{"tool": "s.now"}]})).await;

    let run = json!({"model": "p/m", "input": "Go.", "servers": []});
    assert_eq!([app.call("s.now", "").await.status, app.post("/v1/runs", &run).await.status], [200; 2]);
    for refused in [rival.call("s.now", "").await, rival.call("set.now", "").await, rival.post("/v1/runs", &run).await]
    {
        refused.expect(404);
    }
    for path in ["/v1/servers/s", "/v1/providers/p"] {
        assert_eq!(app.get(path).await.ok()["tenants"], Value::Null, "a tenant must not learn of the others");
        rival.get(path).await.expect(404);
    }

    operator.patch("/v1/shared/servers/s", json!({"tenants": ["*", "!acme"]})).await.ok();
    assert_eq!([app.call("s.now", "").await.status, rival.call("set.now", "").await.status], [404, 200]);
    until("its session is closed", async || app.column("/v1/sessions", "id").await.is_empty()).await;
}
