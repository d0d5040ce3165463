//! What a call of an operation sends and returns.

use axum::body::Body;

use super::*;

#[tokio::test]
async fn numbers_keep_their_digits_in_both_directions() {
    let (app, rest) = setup(shop(), json!({})).await;
    let answer = r#"{"id":123456789012345678901234567890,"total":1.10}"#;
    rest.intercept(move |seen| {
        (seen.target == "/orders").then(|| ([("content-type", "application/json")], answer).into_response())
    });

    let reply = app.call("shop.create_order", r#"{"item": "tea", "amount": 0.10}"#).await;
    assert_eq!(rest.calls()[0].text, r#"{"item":"tea","amount":0.10}"#);
    assert!(reply.said() == answer && reply.text().contains(&format!(r#""structuredContent":{answer}"#)));
}

#[tokio::test]
async fn a_status_outside_2xx_is_a_result_and_is_never_retried() {
    let (app, rest) = setup(shop(), json!({})).await;
    rest.intercept(|seen| {
        let status = StatusCode::from_bytes(seen.target.strip_prefix("/orders/")?.as_bytes()).unwrap();
        Some((status, r#"no luck"#).into_response())
    });
    for status in [400, 401, 403, 404, 429, 500, 503] {
        let result = get_order(&app, &status.to_string()).await.ok();
        assert_eq!(pick(&result, "isError structuredContent"), json!([true, {"status": status, "body": "no luck"}]));
    }
    assert_eq!(rest.calls().len(), 7);
}

#[tokio::test]
async fn arguments_that_would_change_the_path_are_refused_before_anyone_is_asked_to_approve() {
    let (app, rest) = setup(shop_with("/orders/export", json!({})), json!({"require_approval": ["*"]})).await;
    for id in ["..", "../admin", "export", ""] {
        assert_eq!(get_order(&app, id).await.problem(422, "invalid_arguments", "path")["dispatched"], false);
    }
    assert_eq!((rest.calls().len(), app.column("/v1/actions", "id").await.len()), (0, 0));
}

#[tokio::test]
async fn dispatched_says_whether_the_request_has_left() {
    let (app, rest) = setup(shop(), json!({"timeout_seconds": 1})).await;
    assert_eq!(get_order(&app, "hang").await.problem(504, "timeout", "")["dispatched"], true);

    let broken = || futures_util::stream::iter([Ok("{"), Err(std::io::Error::other("cut"))]);
    rest.intercept(move |seen| (seen.target == "/orders/cut").then(|| Body::from_stream(broken()).into_response()));
    assert_eq!(get_order(&app, "cut").await.problem(502, "outcome_unknown", "")["dispatched"], true);
    assert_eq!(rest.calls().len(), 2);

    let (_socket, closed) = refusing_port();
    app.patch("/v1/servers/shop", json!({"url": format!("http://{closed}")})).await.ok();
    assert_eq!(get_order(&app, "1").await.problem(502, "upstream_unavailable", "")["dispatched"], false);
}

#[tokio::test]
async fn only_a_read_follows_a_redirect_and_only_within_its_origin() {
    let (app, rest) = setup(shop(), json!({"auth": {"type": "bearer", "token": "the-secret-token"}})).await;
    let other = Rest::start("").await;
    let elsewhere = other.served.url("/file");
    rest.intercept(move |seen| match seen.target.as_str() {
        "/orders/old" | "/orders" => redirect(StatusCode::MOVED_PERMANENTLY, "/orders/new"),
        "/orders/away" => redirect(StatusCode::TEMPORARY_REDIRECT, &elsewhere),
        _ => None,
    });

    assert_eq!(get_order(&app, "old").await.ok()["structuredContent"]["target"], "/orders/new");
    assert_eq!(app.call("shop.create_order", json!({"item": "a"})).await.ok()["structuredContent"]["status"], 301);
    assert!(get_order(&app, "away").await.text().contains(&other.served.url("/file")));
    assert_eq!((rest.calls().len(), other.calls().len()), (4, 0));
}

#[tokio::test]
async fn a_result_that_is_too_large_says_that_the_call_was_sent() {
    let app = App::with(&[("TOOLWAY_MAX_RESULT_BYTES", "100000")]).await;
    let rest = Rest::start(shop()).await;
    app.add_server("shop", rest.settings()).await;
    rest.intercept(|seen| (!is_for_description(seen)).then(|| "x".repeat(200_000).into_response()));
    assert_eq!(get_order(&app, "1").await.problem(502, "result_too_large", "")["dispatched"], true);
}

#[tokio::test]
async fn an_api_node_calls_it_without_a_worker_or_a_session() {
    let fleet = Fleet::start(1, 0, &[]).await;
    let rest = Rest::start(shop()).await;
    fleet.add_server("shop", rest.settings()).await;

    assert_eq!(get_order(&fleet, "1").await.ok()["isError"], false);
    for client in Mcp::both(&fleet, "/mcp/shop", json!({})).await {
        assert_eq!(
            client.call("get_order", json!({"id": "2"})).await.result()["structuredContent"]["target"],
            "/orders/2"
        );
    }
    assert_eq!((check(&fleet).await["ok"].clone(), fleet.column("/v1/sessions", "id").await.len()), (json!(true), 0));
}

#[tokio::test]
async fn it_takes_no_place_from_live_sessions() {
    let app = App::with(&[("TOOLWAY_MAX_SESSIONS", "1")]).await;
    app.change_tenant(json!({"limits": {"sessions": 1}})).await;
    let rest = Rest::start(shop()).await;
    app.add_server("shop", rest.settings()).await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    app.call("demo.now", "").await.ok();
    let before = app.column("/v1/sessions", "id").await;

    for user in ["ann", "bob"] {
        get_order(&app.user(user), "1").await.ok();
    }
    assert_eq!((app.column("/v1/sessions", "id").await, before.len()), (before, 1));
}

#[tokio::test]
async fn it_has_no_resources_or_prompts() {
    let (app, _rest) = setup(shop(), json!({})).await;
    assert_eq!(pick(&app.get("/v1/resources").await.ok(), "data errors"), json!([[], []]));
    app.post("/v1/servers/shop/prompts/any", "").await.problem(404, "not_found", "OpenAPI service");
}

#[tokio::test]
async fn a_service_behind_a_failing_proxy_is_reported_as_failing() {
    let (app, rest) = setup(shop(), json!({})).await;
    rest.intercept(|seen| (!is_for_description(seen)).then(|| StatusCode::BAD_GATEWAY.into_response()));
    for _ in 0..5 {
        assert!(get_order(&app, "1").await.text().contains("may still have been carried out"));
    }
    until("it is failing", async || app.get("/v1/servers/shop").await.ok()["health"]["status"] == "failing").await;

    // A check calls no operation, so it proves nothing. Were it counted, the next failure would be the first.
    check(&app).await;
    get_order(&app, "1").await.ok();
    assert_eq!(app.node.metric(r#"toolway_servers_failing{owner="tenant"}"#).await, Some(1.0));
}

#[tokio::test]
async fn the_described_headers_of_a_response_are_shown_except_for_cookies() {
    let responses = json!({"200": {"headers": {"X-Total-Count": {}, "Set-Cookie": {}}}});
    let (app, rest) = setup(shop_with("/all", json!({"responses": responses})), json!({})).await;
    let headers = [("x-total-count", "9"), ("set-cookie", "a=b"), ("x-other", "1"), ("link", "</all?page=2>")];
    rest.intercept(move |seen| (seen.target == "/all").then(|| (headers, "[]").into_response()));

    let result = app.call("shop.get_all", "").await.ok();
    assert_eq!(result["_meta"]["toolway/response"]["headers"], json!({"link": "</all?page=2>", "x-total-count": "9"}));
    assert!(text(&result["content"][1]["text"]).contains("page=2"));
}
