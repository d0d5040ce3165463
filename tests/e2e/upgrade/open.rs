//! Migrates a release's database, and uses everything in it.

use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::Request,
    http::{HeaderMap, StatusCode},
    response::IntoResponse,
    routing::post,
};
use base64::{Engine, engine::general_purpose::STANDARD};
use hmac::{Hmac, KeyInit, Mac};
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use toolway_tests::fixture::{
    authority::{CLIENT_SECRET, bearer, said},
    model::{Model, say},
};

use super::*;

/// Restores a release's database, and shifts all of its timestamps as if it had been saved just now.
pub async fn restore(release: &Path, seconds: &Value) -> Database {
    let database = Database::create().await;
    let file = release.join("database.sql.gz");
    let statements = std::process::Command::new("gzip").arg("-dc").arg(file).output().unwrap().stdout;
    let mut owner = PgConnection::connect(&database.url()).await.unwrap();
    sqlx::raw_sql(AssertSqlSafe(String::from_utf8(statements).unwrap())).execute(&mut owner).await.unwrap();
    let shift = format!(
        "DO $$ DECLARE it record; BEGIN
           FOR it IN SELECT table_name AS t, column_name AS c, data_type = 'date' AS is_day FROM information_schema.columns
                     WHERE table_schema = 'public' AND (data_type LIKE 'timestamp%' OR data_type = 'date') LOOP
             EXECUTE format('UPDATE %I SET %I = %2$I + (%s)', it.t, it.c, CASE WHEN it.is_day
               THEN 'current_date - to_timestamp({seconds})::date' ELSE 'now() - to_timestamp({seconds})' END);
           END LOOP;
         END $$"
    );
    sqlx::raw_sql(AssertSqlSafe(shift)).execute(&mut database.superuser().await).await.unwrap();
    database
}

/// A logged call's age is read from its id, which [`restore`] cannot shift. So the tenant gets the longest retention.
async fn keep_calls_for_years(database: &Database, facts: &mut Value) {
    let change =
        "UPDATE tenants SET retention_days = 3650, settings = jsonb_set(settings::jsonb, '{retention_days}', '3650')
                  WHERE name = 'acme'";
    database.execute(change).await;
    facts["answers"]["/v1/tenants/acme"]["retention_days"] = json!(3650);
}

/// The stored URLs name ports that no longer exist, so the node gets a proxy that routes by path.
async fn proxy(server: &Fixture, model: &Model, receiver: &Receiver) -> Served {
    let to = |base: String| {
        let api = Api::new(&base);
        axum::routing::any(async move |request: Request| {
            let (head, body) = request.into_parts();
            let request = api.request(head.method.as_str(), head.uri.path()).headers(head.headers);
            let response = request.body(axum::body::to_bytes(body, usize::MAX).await.unwrap()).send().await.unwrap();
            (response.status(), response.headers().clone(), Body::from_stream(response.bytes_stream()))
        })
    };
    let refresh = async |headers: HeaderMap, form: Bytes| {
        let client = STANDARD.decode(headers["authorization"].to_str().unwrap().trim_start_matches("Basic ")).unwrap();
        assert!(
            client.ends_with(CLIENT_SECRET.as_bytes()) && str::from_utf8(&form).unwrap().contains("=hidden-refresh")
        );
        Json(json!({"token_type": "Bearer", "access_token": "refreshed"}))
    };
    let routes = Router::new()
        .route("/mcp", to(server.served.url("")))
        .route("/v1/{*rest}", to(model.served.url("")))
        .route("/hook", to(receiver.url().replace("/hook", "")))
        .route("/realm/tokens", post(refresh));
    Served::start(routes).await
}

/// Checks that `now` has everything that `then` had. Timestamps may differ.
fn assert_kept(then: &Value, now: &Value, place: &str) {
    match (then, now) {
        (Value::Object(then), Value::Object(now)) => {
            for (key, then) in then {
                let now = now.get(key).unwrap_or(&Value::Null);
                let place = format!("{place}/{key}");
                match key.ends_with("_at") || key == "day" {
                    true => assert_eq!(then.is_null(), now.is_null(), "{place}"),
                    false => assert_kept(then, now, &place),
                }
            }
        }
        (Value::Array(then), Value::Array(now)) if then.len() == now.len() => {
            then.iter().zip(now).for_each(|(then, now)| assert_kept(then, now, place));
        }
        _ => assert_eq!(then, now, "{place}"),
    }
}

async fn assert_all_is_read(node: &Node, facts: &Value) {
    let api = Api::new(&node.url).with_token(text(&facts["key"]));
    let operator = node.operator();
    for (path, then) in non_empty(facts["answers"].as_object().unwrap()) {
        assert_kept(then, &operator.with("Toolway-Tenant", "acme").get(path).await.ok(), path);
    }
    assert_eq!(api.column("/v1/runs?model=common/m", "id").await, [text(&facts["ended_run"])]);
    let events = api.stream("GET", &format!("/v1/runs/{}/events", text(&facts["ended_run"])), "").await.rest().await;
    assert_kept(&facts["events"], &events.iter().map(|it| json!([it.id, it.name, it.data])).collect(), "events");
}

/// Parts of what `record` stores: an error, a long result, a question, its answer, arguments, a transcript and a
/// webhook.
const PAYLOADS: [&str; 7] =
    ["bad credential", "xxxxxxxxxxxxxxxx", "Which colour?", "turquoise", r#"{"n":1}"#, "Done.", r#""timestamp":"#];

pub async fn open(release: &Path) {
    let mut facts = read_json(release.join("facts.json"));
    let database = restore(release, &facts["seconds"]).await.migrate().await;
    keep_calls_for_years(&database, &mut facts).await;
    assert!(database.number("SELECT count(*) FROM call_log").await > 0);
    assert_eq!(database.number("SELECT count(*) FROM calls WHERE caller IS NULL").await, 0);
    let model = Model::scripted([say("Still here.")]).await;
    let receiver = Receiver::start().await;
    let server = Fixture::start(json!({"tools": [{"name": "whoami", "inputSchema": {"type": "object"}}]})).await;
    server.intercept(|seen| match bearer(seen) {
        token if token.starts_with("hidden-access") => Some(StatusCode::UNAUTHORIZED.into_response()),
        // In capitals, since the token itself would be masked.
        token => seen.is_call().then(|| said(seen, &token.to_uppercase())),
    });
    receiver.answer_with(503);
    let proxy = proxy(&server, &model, &receiver).await;

    // An API node does no background work, so it reads the rows as the release has left them.
    assert_all_is_read(&Node::start(&database.url(), &[("TOOLWAY_ROLE", "api")]).await, &facts).await;
    let dump = database.dump().await;
    assert_eq!(PAYLOADS.map(|payload| is_in(&dump, payload)), [true; PAYLOADS.len()]);
    let node = Node::start(&database.url(), &[("TOOLWAY_EGRESS_PROXY", &proxy.url(""))]).await;
    let unsealed = "SELECT count(*) FROM tenants WHERE has_plain_payloads";
    until("the payloads are sealed", async || database.number(unsealed).await == 0).await;
    let dump = database.dump().await;
    assert_eq!(PAYLOADS.map(|payload| is_in(&dump, payload)), [false; PAYLOADS.len()]);
    assert_all_is_read(&node, &facts).await;

    let api = Api::new(&node.url).with_token(text(&facts["key"]));
    let operator = node.operator();
    let alice = api.user("alice");
    let bob = api.user("bob");
    let replayed = alice.with("Idempotency-Key", "long").call("plain.big", json!({"bytes": 1_500_000})).await;
    assert_eq!(replayed.bytes.len(), 1_500_000);

    // Each sealed secret reaches the one that it is for, and the rights and the pin still hold.
    let users_key = api.with_token(text(&facts["users_key"]));
    assert_eq!(users_key.call("plain.echo", "").await.said(), "ALICES-TOKEN");
    assert_eq!(api.call("plain.echo", "").await.said(), "THE-TENANTS-TOKEN");
    users_key.call("oauth.whoami", "").await.expect(404);
    // The exceptions of this key have blanks and commas, and had no effect in the release.
    let sloppy_key = api.with_token(text(&facts["sloppy_key"]));
    sloppy_key.call("plain.echo", "").await.ok();
    for excepted in ["plain.count", "plain.raw", "plain.big"] {
        api.get(&format!("/v1/servers/{}", excepted.replace('.', "/tools/"))).await.ok();
        sloppy_key.call(excepted, "").await.expect(404);
    }
    api.call("plain.whoami", "").await.problem(409, "tool_changed", "");
    bob.complete("oauth", text(&facts["login_code"])).await.ok();
    for user in [&alice, &bob] {
        assert_eq!(user.call("oauth.whoami", "").await.said(), "REFRESHED");
    }
    let child = json!({"command": "true", "env": {"TOKEN": "the-childs-token"}, "disabled": true});
    let unchanged = operator.with("Toolway-Tenant", "acme").put("/v1/servers/child", child).await.ok();
    assert!(facts["answers"]["/v1/servers"]["data"][0]["revision"] == unchanged["revision"], "{unchanged}");
    receiver.answer_with(200);
    database.execute("UPDATE deliveries SET due_at = now()").await;
    receiver.first("run.completed").await;
    let secret = STANDARD.decode(text(&facts["webhook_secret"]).trim_start_matches("whsec_")).unwrap();
    for delivery in receiver.deliveries() {
        let [id, time, signature] = ["id", "timestamp", "signature"]
            .map(|name| delivery.headers[&format!("webhook-{name}")].to_str().unwrap().to_owned());
        let mac = Hmac::<sha2::Sha256>::new_from_slice(&secret)
            .unwrap()
            .chain_update(format!("{id}.{time}.{}", delivery.text));
        assert_eq!(signature, format!("v1,{}", STANDARD.encode(mac.finalize().into_bytes())));
    }

    // Waiting work survives a rotation of its key, and a harmless edit of its server.
    let keys = api.get("/v1/keys").await.ok();
    let first_key = text(&keys["data"].as_array().unwrap().last().unwrap()["id"]);
    api.post(&format!("/v1/keys/{first_key}/rotate"), "").await.ok();
    api.patch("/v1/servers/demo", json!({"metadata": {"owner": "platform"}})).await.ok();
    let call = &facts["waiting_call"];
    let run = &facts["waiting_run"];
    for waiting in [call, run] {
        alice.answer(&waiting["actions"][0], json!({"approve": true})).await.ok();
    }
    assert_eq!(alice.ended(&call["call_id"]).await["status"], "succeeded");
    assert_eq!(alice.run_reaching(run, "completed").await["output_text"], "Still here.");
    assert!(model.results().len() == 2 && model.results()[0].contains(r#""n":1"#), "{:?}", model.results());
    let next = json!({"model": "common/m", "input": "Again.", "previous_run": facts["ended_run"], "servers": ["demo"]});
    assert_eq!(alice.post("/v1/runs", next).await.ok()["output_text"], "Still here.");
    assert!(model.requests().pop().unwrap().to_string().contains("Done."));
    assert_eq!(node.log_lines().into_iter().find(|line| line["level"] == "ERROR"), None);
}
