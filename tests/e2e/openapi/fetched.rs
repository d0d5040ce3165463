//! Descriptions that are fetched from a URL.

use super::*;

#[tokio::test]
async fn a_new_operation_can_be_called_at_once_and_listeners_hear_of_it() {
    let (app, rest) = setup(shop(), json!({})).await;
    let receiver = app.webhook().await;
    let client = Mcp::connect(&app, "/mcp", MODERN, json!({})).await;
    assert_eq!(tools(&app).await, ["get_order", "create_order"]);
    let mut stream = client.listen(&[]).await;
    until("the list is known", async || app.database.number("SELECT count(*) FROM seen_tools").await == 1).await;

    rest.describe(shop_with("/stock", json!({})));
    assert_eq!(app.call("shop.get_stock", "").await.ok()["structuredContent"]["target"], "/stock");
    stream.find("tools/list_changed").await;
    until("the webhook is sent", async || !receiver.of_type("server.tools_changed").is_empty()).await;
}

#[tokio::test]
async fn calls_alone_keep_it_fresh() {
    let (app, rest) = setup(shop(), json!({})).await;
    get_order(&app, "1").await.ok();
    rest.describe(merged(shop(), json!({"servers": [{"url": "/v2"}]})));
    until("the new base is used", async || {
        get_order(&app, "1").await.ok()["structuredContent"]["target"] == "/v2/orders/1"
    })
    .await;
    assert_eq!(rest.fetches().len(), 2);
}

#[tokio::test]
async fn all_users_share_one_fetch_and_an_etag_saves_the_next() {
    let (app, rest) = setup(shop(), json!({})).await;
    rest.intercept(|seen| {
        let is_known = seen.headers.get("if-none-match").is_some_and(|etag| etag == "\"1\"");
        Some(if is_known {
            StatusCode::NOT_MODIFIED.into_response()
        } else {
            ([("etag", "\"1\"")], shop().to_string()).into_response()
        })
    });
    let users = ["ann", "bob", "cat"].map(|user| app.user(user));
    assert!(join_all(users.iter().map(tools)).await.iter().all(|tools| tools.len() == 2));
    assert_eq!(rest.fetches().len(), 1);

    assert_eq!(pick(&check(&app).await, "ok tools"), json!([true, 2]));
    assert!(rest.fetches()[1].headers.contains_key("if-none-match"));
}

#[tokio::test]
async fn the_last_good_one_serves_while_its_host_is_down_also_after_a_restart() {
    let (mut app, rest) = setup(shop(), json!({})).await;
    tools(&app).await;
    rest.describe("{\n  \"openapi\": ");
    let report = check(&app).await;
    assert_eq!(pick(&report, "ok tools"), json!([false, 2]));
    let detail = text(&report["error"]["detail"]);
    assert!(detail.contains("line 2 column 13") && detail.contains("still in use"), "{detail}");

    rest.fail_description(StatusCode::SERVICE_UNAVAILABLE);
    app.restart(Signal::KILL).await;
    assert_eq!((tools(&app).await.len(), get_order(&app, "1").await.status), (2, 200));

    app.delete("/v1/servers/shop").await.expect(204);
    assert_eq!(app.database.number("SELECT count(*) FROM descriptions").await, 0);
}

#[tokio::test]
async fn without_a_good_one_the_error_names_the_cause() {
    let (app, rest) = setup(json!({"detail": "Not Found"}), json!({})).await;
    app.get("/v1/servers/shop/tools").await.problem(502, "upstream_error", "no OpenAPI description");

    rest.fail_description(StatusCode::NOT_FOUND);
    let report = check(&app).await;
    assert!(
        text(&report["stages"][0]["detail"]).contains("description cannot be fetched: the server answered HTTP 404")
    );
    assert_eq!(report["stages"][1]["status"], "skipped");

    rest.intercept(|_| Some(" ".repeat(32 * 1024 * 1024 + 1).into_response()));
    assert!(text(&check(&app).await["error"]["detail"]).contains("larger than the limit"));
}

#[tokio::test]
async fn check_says_why_an_operation_was_skipped() {
    let (app, _rest) =
        setup(shop_with("/odd", json!({"parameters": [{"$ref": "common.yaml#/page"}]})), json!({})).await;
    let report = check(&app).await;
    assert_eq!(pick(&report, "ok tools server_info"), json!([true, 2, {"name": "Shop", "version": "1"}]));
    assert_eq!(pick(&report["skipped"][0], "operation name"), json!(["GET /odd", "get_odd"]));
    assert!(text(&report["skipped"][0]["reason"]).contains("common.yaml"));
}

#[tokio::test]
async fn the_egress_guard_covers_the_description_its_redirects_and_its_servers() {
    let rest = Rest::start(shop()).await;
    let hidden = Rest::start(shop()).await;
    let app = App::with(&[("TOOLWAY_EGRESS_ALLOW", "localhost")]).await;
    let allowed = json!({"openapi": rest.description_url().replace("127.0.0.1", "localhost")});

    app.add_server("direct", hidden.settings()).await;
    app.get("/v1/servers/direct/tools").await.problem(422, "egress_denied", "");

    rest.describe(merged(shop(), json!({"servers": [{"url": hidden.served.url("")}]})));
    app.add_server("shop", allowed.clone()).await;
    get_order(&app, "1").await.problem(422, "egress_denied", "");

    let target = hidden.description_url();
    rest.intercept(move |_| redirect(StatusCode::FOUND, &target));
    app.add_server("redirected", allowed).await;
    app.get("/v1/servers/redirected/tools").await.problem(422, "egress_denied", "");
    assert_eq!(hidden.served.connections(), 0);
}

#[tokio::test]
async fn the_query_of_its_url_is_a_secret_that_only_the_descriptions_host_gets() {
    let app = App::start().await;
    let rest = Rest::start(shop()).await;
    app.add_server("shop", json!({"openapi": rest.description_url() + "?token=hidden-in-query"})).await;
    let shown = app.get("/v1/servers/shop").await.ok();
    assert_eq!(pick(&shown, "openapi secrets"), json!([rest.description_url(), ["openapi.query"]]));

    app.put("/v1/servers/shop", merged(shown, json!({"timeout_seconds": 9}))).await.ok();
    get_order(&app, "1").await.ok();
    assert_eq!(
        [&rest.fetches()[0].target, &rest.calls()[0].target],
        ["/openapi.json?token=hidden-in-query", "/orders/1"]
    );
}

#[tokio::test]
async fn tenants_use_a_shared_service_without_learning_where_it_is() {
    let app = App::start().await;
    let (_socket, closed) = refusing_port();
    let rest = Rest::start(merged(shop(), json!({"servers": [{"url": format!("http://{closed}")}]}))).await;
    app.node.operator().put("/v1/shared/servers/shop", rest.settings()).await.expect(201);

    assert_eq!((tools(&app).await.len(), tools(&app.node.tenant("rival").await).await.len()), (2, 2));
    assert_eq!(rest.fetches().len(), 1);
    let seen =
        [app.get("/v1/servers/shop").await.text(), get_order(&app, "1").await.text(), check(&app).await.to_string()];
    assert!(seen.iter().all(|text| !text.contains("127.0.0.1")), "{seen:?}");
}
