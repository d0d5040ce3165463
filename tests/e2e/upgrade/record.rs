//! Stores one of every kind of thing, and saves the database.

use toolway_tests::fixture::{
    identity::IdentityProvider,
    model::{Model, call, say},
};

use super::*;

pub async fn record(folder: &Path) {
    let mut app = App::start().await;
    let authority = Authority::start().await;
    let receiver = Receiver::start().await;
    let server = Fixture::start(json!({})).await;
    let protected = authority.protected_server().await;
    let operator = app.node.operator();
    let alice = app.user("alice");
    let identity = IdentityProvider::start().await;
    let model = Model::scripted([call(&[("plain__echo", r#"{"n":1}"#), ("demo__now", "{}")]), say("Done.")]).await;
    let limits = json!({"concurrent_calls": 50, "per_user": {"requests_per_second": 1000}});
    app.change_tenant(json!({"metadata": {"plan": "gold"}, "limits": limits, "jwt": identity.trusted_for("acme")}))
        .await;
    operator.put("/v1/shared/servers/common", json!({"builtin": "demo"})).await.expect(201);
    operator.put("/v1/shared/providers/common", model.provider_of("anthropic")).await.expect(201);
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    app.add_server("demo", json!({"builtin": "demo", "require_approval": ["*"]})).await;
    let auth = json!({"type": "bearer", "per_user": true, "token": "the-tenants-token"});
    app.add_server("plain", json!({"url": server.url(), "auth": auth, "retry_safe": ["echo"]})).await;
    app.add_server("quiz", json!({"url": server.url(), "client_features": ["elicitation"]})).await;
    app.add_server("oauth", json!({"url": protected.url(), "auth": {"type": "oauth", "per_user": true}})).await;
    let child = json!({"command": "true", "env": {"TOKEN": "the-childs-token"}, "disabled": true});
    app.operator().add_server("child", child).await;
    app.put("/v1/servers/plain/pin", "").await.expect(201);
    let webhook = app.post("/v1/webhooks", json!({"url": receiver.url()})).await.expect(201);
    receiver.answer_with(503);

    let users_key = alice.new_key(json!({"scopes": ["call"], "allowed_tools": ["plain.*"]})).await;
    let sloppy_key =
        app.new_key(json!({"allowed_tools": ["plain.*", "!plain.count ", "!plain.raw, !plain.big"]})).await;
    alice.put("/v1/servers/plain/credential", json!({"token": "alices-token"})).await.expect(201);
    alice.connect("oauth", "alices-account").await;
    let code = Browser::signed_in_as("bobs-account").open(&app.user("bob").authorize("oauth").await).await.code();
    alice.call("plain.refuse", "").await.expect(502);
    alice.with("Idempotency-Key", "long").call("plain.big", json!({"bytes": 1_500_000})).await.ok();
    let question =
        json!({"method": "elicitation/create", "params": {"message": "Which colour?", "requestedSchema": {}}});
    let asked = alice.call("quiz.ask", json!({"requests": {"q": question}})).await.expect(409);
    let response = json!({"action": "accept", "content": {"colour": "turquoise"}});
    alice.answer(&asked["actions"][0], json!({"response": response})).await.ok();
    alice.ended(&asked["call_id"]).await;
    let waiting_call = alice.call("demo.now", "").await.expect(409);
    let start = async |model| {
        let request = json!({"model": model, "input": "Go.", "servers": ["plain", "demo"], "metadata": {"a": 1}});
        alice.post("/v1/runs", request).await.ok()
    };
    let waiting_run = start("p/m").await;
    let ended_run = start("common/m").await;
    alice.answer(&ended_run["actions"][0], json!({"approve": true})).await.ok();
    alice.run_reaching(&ended_run, "completed").await;
    // A stop writes the call log out.
    app.restart(Signal::TERM).await;

    let lists = "servers providers keys credentials webhooks calls actions runs audit usage".split(' ');
    let runs = [&waiting_run, &ended_run].map(|run| format!("/v1/runs/{}", text(&run["id"])));
    let others = ["/v1/tenants/acme", "/v1/shared/servers", "/v1/shared/providers"].map(String::from);
    let mut answers = json!({});
    for path in lists.map(|list| format!("/v1/{list}")).chain(runs).chain(others) {
        answers[&path] = app.operator().get(&path).await.ok();
    }
    let events = app.stream("GET", &format!("/v1/runs/{}/events", text(&ended_run["id"])), "").await.rest().await;
    let description = app.get("/openapi.json").await.bytes;
    let facts = json!({
        "seconds": app.database.number("SELECT extract(epoch FROM now())::bigint").await,
        "key": app.token(), "users_key": users_key.token(), "webhook_secret": webhook["secret"], "login_code": code,
        "sloppy_key": sloppy_key.token(),
        "waiting_call": waiting_call, "waiting_run": waiting_run, "ended_run": ended_run["id"],
        "events": events.iter().map(|event| json!([event.id, event.name, event.data])).collect::<Value>(),
        "answers": answers,
    });
    // A node that is killed leaves its row in `nodes`, so that table has one too.
    app.node.end(Signal::KILL).await;
    let dump = app.database.dump_with(&["--inserts", "--no-owner"]).await;
    for table in non_empty(dump.lines().filter_map(|line| line.strip_prefix("CREATE TABLE ")?.strip_suffix(" ("))) {
        assert!(dump.contains(&format!("INSERT INTO {table} ")), "{table} has no row; store something in it here");
    }
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("facts.json"), format!("{facts:#}\n")).unwrap();
    fs::write(folder.join("openapi.json"), description).unwrap();
    // Lines with a backslash are for psql.
    let statements: String = dump.split_inclusive('\n').filter(|line| !line.starts_with('\\')).collect();
    fs::write(folder.join("database.sql"), statements).unwrap();
    assert!(std::process::Command::new("gzip").arg("-9n").arg(folder.join("database.sql")).status().unwrap().success());
}
