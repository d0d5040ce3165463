//! `serve` and `migrate`, and a node's life.

use crate::support::*;

/// Returns the message with which `serve` refuses to start. An empty value in `changes` leaves that setting out.
pub async fn refusal(database_url: &str, changes: &[(&str, &str)]) -> String {
    let good =
        [("DATABASE_URL", database_url), ("TOOLWAY_ADMIN_TOKEN", ADMIN_TOKEN), ("TOOLWAY_MASTER_KEY", MASTER_KEY)];
    let mut serve = toolway();
    serve
        .arg("serve")
        .envs(good)
        .envs(["TOOLWAY_LISTEN", "TOOLWAY_INTERNAL_LISTEN"].map(|it| (it, "127.0.0.1:0")))
        .envs(changes.iter().copied());
    let output = tokio::time::timeout(PATIENCE, serve.output()).await.expect("it started").unwrap();
    assert!(!output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

#[tokio::test]
async fn a_missing_or_malformed_setting_is_named_and_a_secret_is_not_quoted() {
    let database = Database::migrated().await;
    let not_toml = file_with("[templates.a]\ncomand = 1");
    let (_port, closed) = refusing_port();
    for (variable, value) in [
        ("DATABASE_URL", ""),
        ("DATABASE_URL", "mysql://hunter2"),
        ("DATABASE_URL", &format!("postgres://u:hunter2@{closed}/d")),
        ("TOOLWAY_ADMIN_TOKEN", ""),
        ("TOOLWAY_ADMIN_TOKEN", "hunter2"),
        ("TOOLWAY_MASTER_KEY", ""),
        ("TOOLWAY_MASTER_KEY", "hunter2"),
        ("TOOLWAY_LISTEN", "8080"),
        ("TOOLWAY_LISTEN", &database.address().to_string()),
        ("TOOLWAY_INTERNAL_LISTEN", &database.address().to_string()),
        ("TOOLWAY_ADVERTISE_URL", "10.0.0.7:8081"),
        ("TOOLWAY_ROLE", "both"),
        ("REDIS_URL", "memcached://:hunter2@host"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "collector"),
        ("TOOLWAY_EGRESS_ALLOW", "10.0.0.0/33"),
        ("TOOLWAY_EGRESS_CA", path_of(&not_toml)),
        ("TOOLWAY_EGRESS_PROXY", "hunter2"),
        ("TOOLWAY_TEMPLATES", path_of(&not_toml)),
        ("TOOLWAY_ALLOW_COMMANDS", "perhaps"),
        ("TOOLWAY_LEASE_SECONDS", "0"),
    ] {
        let message = refusal(&database.url(), &[(variable, value)]).await;
        assert!(message.contains(variable) && !message.contains("hunter2"), "{variable}={value}: {message}");
    }
}

#[tokio::test]
async fn serve_needs_migrate_which_can_run_twice_at_once_as_any_owner() {
    for is_superuser in [false, true] {
        let database = Database::create().await;
        let url = if is_superuser { database.superuser_url() } else { database.url() };
        assert!(refusal(&url, &[]).await.contains("toolway migrate"));
        for _ in 0..2 {
            let outputs = join_all([(); 2].map(|()| toolway().arg("migrate").env("DATABASE_URL", &url).output())).await;
            assert!(outputs.into_iter().all(|output| output.unwrap().status.success()));
        }
        let node = Node::start(&url, &[]).await;
        node.tenant("a").await.add_server("demo", json!({"builtin": "demo"})).await;
        assert_eq!(node.tenant("b").await.column("/v1/keys", "id").await.len(), 1);
        assert_eq!(Api::new(&node.url).get("/healthz").await.ok(), Api::new(&node.url).get("/readyz").await.ok());
    }
}

#[tokio::test]
async fn serve_refuses_another_master_key_and_a_table_without_row_level_security() {
    let app = App::start().await;
    let other_key = [("TOOLWAY_MASTER_KEY", &*MASTER_KEY.replace('A', "B"))];
    assert!(refusal(&app.database.url(), &other_key).await.contains("TOOLWAY_MASTER_KEY is not the key"));
    app.database.execute("ALTER TABLE calls DISABLE ROW LEVEL SECURITY").await;
    assert!(
        refusal(&app.database.url(), &[])
            .await
            .contains("row-level security does not bind the role toolway_tenant on calls")
    );
}

#[tokio::test]
async fn each_request_is_a_json_line_with_its_id() {
    let app = App::start().await;
    assert_eq!(
        app.api.with("X-Request-Id", "mine").get("/v1/servers/none").await.problem(404, "not_found", "")["request_id"],
        "mine"
    );
    let line = || app.node.log_lines().into_iter().find(|line| line["request_id"] == "mine");
    until("the request is logged", async || line().is_some()).await;
    let line = line().unwrap();
    assert_eq!(
        [&line["path"], &line["status"], &line["tenant"]],
        [&json!("/v1/servers/none"), &json!(404), &json!("acme")]
    );

    // A line from within a request has its id too, and a caller's text stays text.
    let odd = r#"a","level":"\"#;
    assert_eq!(app.with_token("wrong").with("X-Request-Id", odd).get("/v1/servers").await.status, 401);
    let lines = || app.node.log_lines().into_iter().filter(|line| line["request_id"] == odd).collect::<Vec<_>>();
    until("both lines are logged", async || lines().len() == 2).await;
    assert_eq!([&lines()[0]["message"], &lines()[0]["level"]], ["a bearer token was refused", "INFO"]);
    assert_eq!(app.node.log_lines().len(), app.node.log().lines().count());
}

#[tokio::test]
async fn a_stopping_node_finishes_its_calls_ends_its_streams_and_writes_its_log() {
    let mut app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let events = app.stream("GET", "/v1/events", "").await;
    let stop = async {
        until("the call arrives", async || server.executions() == 1).await;
        app.node.signal(Signal::TERM);
        assert_eq!(events.rest().await.pop().unwrap().data["code"], "unavailable");
        server.release.send_replace(true);
    };
    assert_eq!(tokio::join!(app.call("s.held", ""), stop).0.said(), "1");
    assert!(app.node.exited().await.success());
    assert_eq!(server.seen("DELETE").len(), 1);
    assert_eq!(app.database.number("SELECT count(*) FROM plain_calls WHERE status = 'succeeded'").await, 1);
}

#[tokio::test]
async fn a_warm_call_needs_no_database_and_is_logged_once_that_is_back() {
    let database = Database::migrated().await;
    let relay = Relay::start(database.address(), None).await;
    let node = Node::start(&database.url_at(relay.address.port()), &[]).await;
    let acme = node.tenant("acme").await;
    let server = Fixture::start(json!({})).await;
    acme.add_server("s", json!({"url": server.url()})).await;
    assert_eq!(acme.call("s.count", "").await.said(), "1");

    relay.set_cut(true);
    assert_eq!(acme.call("s.count", "").await.said(), "2");
    assert_eq!(names(&acme.stream_call("s.count", "").await.rest().await), ["result"]);
    let refused = acme.with("Idempotency-Key", "k").call("s.count", "").await;
    assert_eq!(refused.problem(503, "unavailable", "database")["retryable"], true);
    assert_eq!((refused.header("retry-after"), server.executions()), (Some("1"), 3));

    relay.set_cut(false);
    until("the log is written", async || database.number("SELECT count(*) FROM plain_calls").await == 3).await;
}

#[tokio::test]
async fn a_change_reaches_other_nodes() {
    let app = App::start().await;
    let other = app.another_node().await;
    let key = app.new_key(json!({"name": "short-lived"})).await;
    let there = key.at(&other.url);
    there.call("demo.now", "").await.problem(404, "not_found", "demo");
    app.add_server("demo", json!({"builtin": "demo"})).await;
    until("the server is there", async || there.call("demo.now", "").await.status == 200).await;
    app.delete(&format!("/v1/keys/{}", text(&app.column("/v1/keys", "id").await[0]))).await.expect(204);
    key.call("demo.now", "").await.problem(401, "unauthenticated", "deleted");
    until("the key is gone there", async || there.call("demo.now", "").await.status == 401).await;
}

#[tokio::test]
async fn a_restored_backup_has_its_keys_secrets_and_waiting_calls() {
    let mut app = App::start().await;
    let settings = json!({"auth": {"type": "bearer", "token": "sealed"}, "require_approval": ["count"]});
    let server = app.fixture("s", json!({}), settings).await;
    let waiting = app.call("s.count", "").await.problem(409, "action_required", "");
    let copy = app.database.restored().await;
    app.node.end(Signal::TERM).await;
    let node = Node::start(&copy.url_as_owner_of(&app.database), &[]).await;
    let api = app.at(&node.url);
    api.answer(&waiting["actions"][0], json!({"approve": true})).await.ok();
    assert_eq!(api.ended(&waiting["call_id"]).await["status"], "succeeded");
    assert_eq!(server.seen("tools/call")[0].headers["authorization"], "Bearer sealed");
}

#[tokio::test]
async fn a_worker_needs_an_address_to_advertise_and_traces_need_their_protocol() {
    let database = Database::migrated().await;
    let worker = [("TOOLWAY_ROLE", "worker"), ("TOOLWAY_INTERNAL_LISTEN", "0.0.0.0:0")];
    assert!(refusal(&database.url(), &worker).await.contains("TOOLWAY_ADVERTISE_URL"));
    let grpc = [("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:4317"), ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")];
    assert!(refusal(&database.url(), &grpc).await.contains("OTEL_EXPORTER_OTLP_PROTOCOL can only be http/protobuf"));
}
