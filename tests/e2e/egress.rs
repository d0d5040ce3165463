//! The guard on outbound requests. Every address here is a server of the test's own, on loopback.

use axum::{http::StatusCode, response::IntoResponse};
use toolway_tests::fixture::model::{self, Model};

use crate::support::*;

const CLOSED: (&str, &str) = ("TOOLWAY_EGRESS_ALLOW", "");

#[tokio::test]
async fn loopback_is_refused_in_every_spelling_until_the_operator_opens_it_for_a_tenant() {
    let app = App::with(&[CLOSED]).await;
    let server = Fixture::start(json!({})).await;
    let relay = Relay::start(server.served.address, None).await;
    let at = |host| json!({"url": format!("http://{host}:{}/mcp", relay.address.port())});
    for host in ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"] {
        app.put("/v1/servers/s", at(host)).await;
        assert_eq!(
            app.call("s.echo", "").await.problem(422, "egress_denied", "TOOLWAY_EGRESS_ALLOW")["dispatched"],
            false
        );
    }
    let model = Model::scripted([model::say("hi")]).await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    assert_eq!(
        app.post("/v1/runs", json!({"model": "p/m", "input": "hi"})).await.ok()["error"]["code"],
        "egress_denied"
    );
    assert_eq!((relay.connections(), model.requests().len()), (0, 0));

    let rival = app.node.tenant("rival").await;
    join_all([&app.api, &rival].map(|tenant| tenant.put("/v1/servers/s", at("127.0.0.1")))).await;
    app.node.operator().patch("/v1/tenants/acme", json!({"egress_allow": ["127.0.0.1/32"]})).await.ok();
    app.call("s.echo", "").await.ok();
    rival.call("s.echo", "").await.problem(422, "egress_denied", "");
    app.node.operator().patch("/v1/tenants/acme", json!({"egress_allow": []})).await.ok();
    app.call("s.echo", "").await.problem(422, "egress_denied", "");
}

#[tokio::test]
async fn only_a_redirect_that_keeps_its_origin_and_method_is_followed() {
    let app = App::start().await;
    let server = Fixture::start(json!({})).await;
    let elsewhere = Fixture::start(json!({})).await;
    let foreign = elsewhere.url();
    server.intercept(move |seen| match seen.target.as_str() {
        "/same" => Some((StatusCode::TEMPORARY_REDIRECT, [("location", "/mcp")]).into_response()),
        "/found" => Some((StatusCode::FOUND, [("location", "/mcp")]).into_response()),
        "/away" => Some((StatusCode::TEMPORARY_REDIRECT, [("location", foreign.clone())]).into_response()),
        "/loop" => Some((StatusCode::PERMANENT_REDIRECT, [("location", "loop#again")]).into_response()),
        _ => None,
    });
    for name in ["same", "found", "away", "loop"] {
        app.add_server(name, json!({"url": server.served.url(&format!("/{name}"))})).await;
    }
    app.call("same.echo", "").await.ok();
    app.call("found.echo", "").await.problem(502, "upstream_error", "redirects to /mcp");
    app.call("loop.echo", "").await.problem(502, "upstream_error", "redirects to loop");
    app.call("away.echo", "").await.problem(502, "upstream_error", &elsewhere.url());
    assert!(elsewhere.seen("server/discover").is_empty() && elsewhere.seen("initialize").is_empty());
}

#[tokio::test]
async fn a_private_ca_and_a_proxy_work_and_the_guard_still_does() {
    let server = Fixture::start(json!({})).await;
    let certificate = Certificate::generate();
    let tls = Relay::start(server.served.address, Some(&certificate)).await;
    let proxy = Relay::start(tls.address, None).await;
    let proxy_url = format!("http://{}", proxy.address);
    let settings = [CLOSED, ("TOOLWAY_EGRESS_CA", path_of(&certificate.ca)), ("TOOLWAY_EGRESS_PROXY", &proxy_url)];
    let app = App::with(&settings).await;
    for (name, host) in [("named", "localhost"), ("s", "127.0.0.1")] {
        app.add_server(name, json!({"url": format!("https://{host}:{}/mcp", tls.address.port())})).await;
        app.call(&format!("{name}.echo"), "").await.problem(422, "egress_denied", host);
    }
    assert_eq!(proxy.connections(), 0);

    app.node.operator().patch("/v1/tenants/acme", json!({"egress_allow": ["127.0.0.1"]})).await.ok();
    app.call("s.echo", "").await.ok();
    assert!(proxy.connections() > 0 && proxy.connections() == tls.connections());

    proxy.set_cut(true);
    let direct =
        Node::start(&app.database.url(), &[&settings[..], &[("TOOLWAY_EGRESS_NO_PROXY", "127.0.0.1")]].concat()).await;
    app.at(&direct.url).user("with no session yet").call("s.echo", "").await.ok();
}

#[tokio::test]
async fn the_environments_proxy_is_not_used() {
    let server = Fixture::start(json!({})).await;
    let proxy = Relay::start(server.served.address, None).await;
    let url = format!("http://{}", proxy.address);
    let app = App::with(&[("http_proxy", &url), ("ALL_PROXY", &url), ("no_proxy", ""), ("NO_PROXY", "")]).await;
    app.add_server("s", json!({"url": server.url()})).await;
    app.call("s.echo", "").await.ok();
    assert_eq!(proxy.connections(), 0);
}
