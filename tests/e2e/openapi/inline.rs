//! Descriptions that are part of a server's settings.

use super::*;

const SHOP: &str = "/v1/servers/shop";

async fn setup_inline(openapi: Value) -> (App, Rest) {
    let app = App::start().await;
    let rest = Rest::start("").await;
    app.add_server("shop", json!({"openapi": openapi, "url": rest.served.url("/api")})).await;
    (app, rest)
}

#[tokio::test]
async fn it_may_be_yaml_text() {
    for line_end in ["\r\n", "\r"] {
        let (app, _rest) =
            setup_inline("\u{feff}swagger: '2.0'\npaths:\n  /stock:\n    get: {}\n".replace('\n', line_end).into())
                .await;
        assert_eq!(app.call("shop.get_stock", "").await.ok()["structuredContent"]["target"], "/api/stock");
    }
}

#[tokio::test]
async fn a_broken_one_is_refused_and_the_old_one_stays() {
    let (app, _rest) = setup_inline(shop()).await;
    app.patch(SHOP, json!({"openapi": "openapi: 3.1.0\npaths: [1\ninfo: {}"})).await.problem(
        400,
        "invalid_request",
        "line 3",
    );
    app.patch(SHOP, json!({"openapi": {"paths": {}}})).await.problem(400, "invalid_request", "no `openapi`");
    app.patch(SHOP, json!({"openapi": 3})).await.problem(400, "invalid_request", "expected a URL");
    app.put(SHOP, json!({"openapi": shop_with("/a", json!({}))})).await.problem(400, "invalid_request", "set `url`");
    app.patch(SHOP, json!({"transport": "sse"})).await.problem(400, "invalid_request", "`transport`");
    app.patch(&format!("{SHOP}?dry_run=true"), json!({"openapi": shop_with("/b", json!({}))})).await.ok();
    assert_eq!(app.get(&format!("{SHOP}/description")).await.ok(), shop());
}

#[tokio::test]
async fn what_a_get_shows_keeps_it_and_a_patch_replaces_it_whole() {
    let (mut app, _rest) = setup_inline(shop_with("/stock", json!({}))).await;
    let shown = app.get(SHOP).await.ok();
    assert_eq!(shown["openapi"]["title"], "Shop");
    app.put(SHOP, merged(shown.clone(), json!({"auth": {"type": "bearer", "token": "abc"}}))).await.ok();
    app.restart(Signal::TERM).await;
    assert_eq!(tools(&app).await.len(), 3);

    app.patch(SHOP, json!({"openapi": shop()})).await.ok();
    assert_eq!(tools(&app).await.len(), 2);
    app.put(SHOP, &shown).await.problem(400, "invalid_request", "send the description itself");
    app.put("/v1/servers/copy", &shown).await.problem(400, "invalid_request", "send the description itself");

    app.patch(SHOP, json!({"openapi": null})).await.ok();
    assert_eq!(app.database.number("SELECT count(*) FROM descriptions").await, 0);
}

#[tokio::test]
async fn its_base_url_cannot_be_forged_to_move_a_credential() {
    let app = App::start().await;
    let (rest, other) = (Rest::start("").await, Rest::start("").await);
    let at = |rest: &Rest| merged(shop(), json!({"servers": [{"url": rest.served.url("")}]}));
    app.add_server("shop", json!({"openapi": at(&rest), "auth": {"type": "bearer", "token": "the-secret-token"}}))
        .await;

    let forged = merged(app.get(SHOP).await.ok()["openapi"].take(), json!({"base_url": other.served.url("/")}));
    app.patch(SHOP, json!({"openapi": forged})).await.problem(400, "invalid_request", "");
    app.patch(SHOP, json!({"openapi": at(&other)})).await.ok();
    get_order(&app, "1").await.problem(424, "authorization_required", "");

    app.patch(SHOP, json!({"openapi": at(&rest)})).await.ok();
    get_order(&app, "1").await.ok();
    assert_eq!(
        (rest.calls()[0].headers["authorization"].to_str().unwrap(), other.calls().len()),
        ("Bearer the-secret-token", 0)
    );
}

#[tokio::test]
async fn it_may_have_32_mib_and_is_kept_out_of_the_settings() {
    let padded = |bytes: usize| merged(shop(), json!({"x-padding": "confidential ".repeat(bytes / 13)}));
    let (app, _rest) = setup_inline(padded(32 * 1024 * 1024 - 1000)).await;
    assert_eq!(tools(&app).await.len(), 2);
    assert!(app.database.number("SELECT max(length(settings))::int8 FROM definitions").await < 1000);
    assert!(!is_in(&app.database.dump().await, "confidential"));

    app.patch(SHOP, json!({"openapi": padded(32 * 1024 * 1024)})).await.problem(413, "too_large", "32 MiB");
    let other_settings = json!({"openapi": shop(), "metadata": {"a": "x".repeat(1024 * 1024)}});
    app.patch(SHOP, other_settings).await.problem(413, "too_large", "1 MiB");
}
