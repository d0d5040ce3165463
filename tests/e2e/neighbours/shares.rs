//! Greedy tenants and users are refused, and only they are. No limit is configured for any of them.

use axum::{http::StatusCode, response::IntoResponse};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::*;

/// Opens event streams until one is refused. Returns them with the refusal.
async fn open_all_streams(api: &Api) -> (Vec<Events>, Reply) {
    let mut streams = Vec::new();
    loop {
        let response = api.request("GET", "/v1/events").send().await.unwrap();
        if response.status() != 200 {
            return (streams, Reply::read(response).await);
        }
        streams.push(Events::of(response));
    }
}

#[tokio::test]
async fn a_token_that_holds_all_the_streams_it_can_stops_nobody_else() {
    let app = App::with(&[("TOOLWAY_MAX_REQUESTS", "40")]).await;
    let greedy = app.new_token(json!({"user": "mallory"})).await;
    let (streams, refusal) = open_all_streams(&greedy).await;
    assert_eq!(streams.len(), 30);
    assert_eq!(refusal.problem(503, "overloaded", "this user holds 30 of this node's 40 requests")["retryable"], true);
    assert_eq!(refusal.header("retry-after"), Some("1"));
    assert_eq!(app.node.refusals("node_requests").await, 1.0);

    // The count outlasts a change to the tenant.
    app.change_tenant(json!({"metadata": {"a": 1}})).await;
    greedy.get("/v1/tools").await.problem(503, "overloaded", "this user");
    app.user("alice").get("/v1/tools").await.ok();
    app.get("/v1/tools").await.ok();
    quiet_tenant(&app.node).await.call("demo.now", "").await.ok();

    drop(streams);
    until("there is room", async || greedy.get("/v1/tools").await.status == 200).await;
}

#[tokio::test]
async fn each_message_of_a_batch_counts_as_a_request() {
    let app = App::with(&[("TOOLWAY_MAX_REQUESTS", "40")]).await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let client = Mcp::connect(&app.user("greedy"), "/mcp/s", "2025-03-26", json!({})).await;
    let batch: Value = (0..100).map(|_| client.message("tools/call", json!({"name": "held"}))).collect();

    let mut replies = client.post(&batch).await;
    for _ in 0..70 {
        assert_eq!(replies.next().await.unwrap()["error"]["data"]["toolway/error"]["code"], "overloaded");
    }
    until("the others have arrived", async || server.executions() == 30).await;
    app.user("quiet").call("s.echo", "").await.ok();
}

#[tokio::test]
async fn a_tenant_whose_users_fill_its_share_can_still_be_managed() {
    let app = App::with(&[("TOOLWAY_MAX_REQUESTS", "40")]).await;
    let users = (0..35).map(|user| app.user(&format!("user{user}")));
    let _streams = join_all(users.map(async |user| user.stream("GET", "/v1/events", "").await)).await;
    app.user("one-more").get("/v1/tools").await.problem(503, "overloaded", "this tenant holds 35");

    app.get("/v1/keys").await.ok();
    app.put("/v1/servers/demo", json!({"builtin": "demo", "disabled": true})).await.expect(201);
    app.get("/readyz").await.ok();
    quiet_tenant(&app.node).await.call("demo.now", "").await.ok();
}

#[tokio::test]
async fn the_largest_holders_streams_are_ended_to_make_room() {
    let app = App::with(&[("TOOLWAY_MAX_REQUESTS", "40")]).await;
    let (mut first_streams, _) = open_all_streams(&app.user("first")).await;
    let (second_streams, _) = open_all_streams(&app.user("second")).await;
    assert!(second_streams.len() >= 15, "the second user got {}", second_streams.len());
    assert_eq!(pick(&first_streams.pop().unwrap().find("error").await, "code retryable"), json!(["overloaded", true]));

    let mut more_streams = Vec::new();
    for user in 0..15 {
        more_streams.push(open_all_streams(&app.user(&format!("greedy{user}"))).await);
    }
    until("the ended streams are gone", async || app.node.metric("toolway_requests_in_flight").await <= Some(35.0))
        .await;
    app.user("alice").get("/v1/tools").await.ok();
}

#[tokio::test]
async fn a_quiet_tenant_keeps_its_session_while_two_others_fill_the_node() {
    let app = App::with(&[("TOOLWAY_MAX_SESSIONS", "16")]).await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let [second, quiet] = [app.node.tenant("second").await, app.node.tenant("quiet").await];
    for tenant in [&second, &quiet] {
        tenant.add_server("s", json!({"url": server.url()})).await;
    }
    assert_eq!(quiet.call("s.count", "").await.said(), "1");

    for tenant in [&app.api, &second] {
        for user in 0..20 {
            tenant.user(&format!("user{user}")).call("s.count", "").await.ok();
        }
    }
    assert_eq!(quiet.call("s.count", "").await.said(), "2");
    let held = join_all([&app.api, &second].map(async |tenant| tenant.column("/v1/sessions", "id").await.len())).await;
    assert!(held[0].abs_diff(held[1]) <= 1, "{held:?}");
}

#[tokio::test]
async fn a_quiet_user_keeps_their_session_while_another_opens_many() {
    for scope in ["user", "tenant"] {
        let app = App::with(&[("TOOLWAY_MAX_SESSIONS", "16")]).await;
        let _server = app.fixture("s", json!({}), json!({"session_scope": scope})).await;
        assert_eq!(app.user("alice").call("s.count", "").await.said(), "1");
        for conversation in 0..20 {
            app.user("mallory").with("Toolway-Session", &conversation.to_string()).call("s.count", "").await.ok();
        }
        let again = app.user("alice").call("s.count", "").await;
        assert_eq!((again.said().as_str(), again.header("toolway-session-reset")), ("2", None), "{scope}");
    }
}

#[tokio::test]
async fn a_server_that_fails_for_one_user_of_a_shared_session_is_paused_for_that_user_alone() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({"session_scope": "tenant"})).await;
    server.intercept(|seen| (seen.json["params"]["name"] == "count").then(|| StatusCode::BAD_GATEWAY.into_response()));

    // The quiet user's answers in between do not end the other's series of failures either.
    until("the failing user is held back", async || {
        let is_held_back = app.user("failing").call("s.count", "").await.text().contains("this one was not sent");
        app.user("quiet").call("s.echo", "").await.ok();
        is_held_back
    })
    .await;
}

#[tokio::test]
async fn sessions_that_only_listen_make_room_for_smaller_holders() {
    let app = App::with(&[("TOOLWAY_MAX_SESSIONS", "8")]).await;
    for number in 0..8 {
        app.add_server(&format!("s{number}"), json!({"builtin": "demo"})).await;
    }
    let refusals = async || app.node.metric(r#"toolway_refusals_total{limit="node_sessions"}"#).await;
    let _stream = app.user("mallory").stream("GET", "/v1/events", "").await;
    until("the listener has all that it can get", async || refusals().await == Some(2.0)).await;

    for user in ["alice", "bob", "carol"] {
        let mut events = app.user(user).stream("GET", "/v1/events?server=s0", "").await;
        assert_eq!(events.next().await.unwrap().name, "server.connected", "for {user}");
        tokio::spawn(async move { while events.next().await.is_some() {} });
    }
    app.user("dave").call("s0.now", "").await.ok();
}

/// Sends a `GET`, and reads only its status.
async fn get_without_reading(app: &App, user: &str, path: &str) -> (TcpStream, String) {
    let mut stream = TcpStream::connect(app.node.url.trim_start_matches("http://")).await.unwrap();
    let token = app.token();
    let request =
        format!("GET {path} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {token}\r\nToolway-User: {user}\r\n\r\n");
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut start = [0; "HTTP/1.1 200".len()];
    stream.read_exact(&mut start).await.unwrap();
    (stream, String::from_utf8_lossy(&start[start.len() - 3..]).into_owned())
}

#[tokio::test]
async fn lists_that_are_not_read_stay_within_their_users_share_of_memory() {
    const BUDGET: f64 = (64 << 20) as f64;
    let app = App::with(&[("TOOLWAY_MAX_BUFFERED_BYTES", "67108864"), ("TOOLWAY_MAX_RESULT_BYTES", "8388608")]).await;
    app.change_tenant(json!({"log_payloads": "all"})).await;
    let _server = app.fixture("s", json!({}), json!({})).await;
    let arguments = json!({"text": "x".repeat(60_000)});
    for _ in 0..100 {
        app.user("mallory").call("s.echo", &arguments).await.ok();
    }
    assert_eq!(app.user("mallory").column("/v1/calls?limit=100", "id").await.len(), 100);

    let lists = join_all([(); 30].map(|()| get_without_reading(&app, "mallory", "/v1/calls?limit=100"))).await;
    assert!(lists.iter().any(|(_, status)| status == "503"));
    assert!(lists.iter().all(|(_, status)| status == "200" || status == "503"));
    assert!(app.node.metric("toolway_buffered_bytes").await.unwrap() <= BUDGET);
    app.user("alice").call("s.big", json!({"bytes": 2_000_000})).await.ok();
}

#[tokio::test]
async fn the_arguments_of_asynchronous_calls_count_until_the_calls_end() {
    let app = App::with(&[("TOOLWAY_MAX_BUFFERED_BYTES", "33554432"), ("TOOLWAY_MAX_RESULT_BYTES", "4194304")]).await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let greedy = app.user("mallory").with("Prefer", "respond-async");
    greedy.call("s.echo", "").await.expect(202);

    let arguments = json!({"text": "x".repeat(2 << 20)});
    let mut accepted = 0;
    let refusal = loop {
        let reply = greedy.call("s.held", &arguments).await;
        if reply.status != 202 {
            break reply;
        }
        accepted += 1;
        assert!(accepted < 16, "the node holds more than its budget");
    };
    assert_eq!(refusal.problem(503, "overloaded", "bytes of memory")["dispatched"], false);
    app.user("alice").call("s.echo", json!({"text": "x".repeat(100_000)})).await.ok();

    server.release.send_replace(true);
    until("the bytes are given back", async || app.node.metric("toolway_buffered_bytes").await == Some(0.0)).await;
    assert_eq!(server.executions(), accepted);
}

#[tokio::test]
async fn a_childs_long_line_is_refused_when_its_user_has_no_room_for_it() {
    let app = App::with(&[("TOOLWAY_MAX_BUFFERED_BYTES", "33554432"), ("TOOLWAY_MAX_RESULT_BYTES", "8388608")]).await;
    app.operator().add_server("s", stdio::command(json!({}))).await;
    let server = app.fixture("http", json!({}), json!({})).await;
    let greedy = app.user("mallory");
    for _ in 0..3 {
        let arguments = json!({"text": "x".repeat(6_000_000)});
        greedy.with("Prefer", "respond-async").call("http.held", arguments).await.expect(202);
    }
    until("the calls have reached their server", async || server.executions() == 3).await;

    let long_result = json!({"bytes": 8_000_000});
    assert_eq!(greedy.call("s.big", &long_result).await.problem(503, "overloaded", "this user")["dispatched"], true);
    greedy.call("s.echo", "").await.ok();
    app.user("alice").call("s.big", json!({"bytes": 1_000_000})).await.ok();
}
