//! Replicas behind a balancer that is sticky by cookie.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use super::*;

struct Balanced {
    front: Served,
    replicas: [Fixture; 2],
}

impl Balanced {
    /// A request without the cookie goes to the next replica, and its response sets one that no other client has.
    async fn start(script: Value) -> Self {
        let replicas = [Fixture::start(script.clone()).await, Fixture::start(script).await];
        let upstreams = replicas.each_ref().map(|it| Api::new(&it.served.url("")));
        let turn = Arc::new(AtomicUsize::new(0));
        let route = async move |head: Parts, body: Bytes| {
            let cookies = head.headers.get("cookie").map_or("", |value| value.to_str().unwrap());
            let known = cookies.split("; ").find_map(|pair| pair.strip_prefix("route=")?.parse::<usize>().ok());
            let number = known.unwrap_or_else(|| turn.fetch_add(1, SeqCst));
            let mut response = pass_on(&upstreams[number % 2], head, body).await;
            for cookie in [format!("route={number}; Path=/; HttpOnly; Max-Age=600"), "other=x; Path=/elsewhere".into()]
            {
                response.headers_mut().append("set-cookie", cookie.parse().unwrap());
            }
            response
        };
        Self { front: Served::start(Router::new().fallback(route)).await, replicas }
    }

    /// The `Cookie` header of each call, sorted.
    fn cookies(&self) -> Vec<String> {
        let calls = self.replicas.iter().flat_map(|replica| replica.seen("tools/call"));
        let mut cookies: Vec<_> = calls.map(|seen| seen.headers["cookie"].to_str().unwrap().to_owned()).collect();
        cookies.sort();
        cookies
    }
}

#[tokio::test]
async fn a_session_stays_on_its_replica_on_every_http_transport() {
    let app = App::start().await;
    for (name, revision, path) in
        [("legacy", LEGACY, "/mcp"), ("modern", MODERN, "/mcp"), ("sse", "2024-11-05", "/sse")]
    {
        let balanced = Balanced::start(json!({"revision": revision})).await;
        app.add_server(name, json!({"url": balanced.front.url(path)})).await;
        for count in ["1", "2", "3"] {
            assert_eq!(app.call(&format!("{name}.count"), "").await.said(), count, "{name}");
        }
    }
}

#[tokio::test]
async fn no_two_sessions_share_a_cookie() {
    let app = App::start().await;
    let rival = app.node.tenant("rival").await;
    for (name, revision) in [("legacy", LEGACY), ("modern", MODERN)] {
        let balanced = Balanced::start(json!({"revision": revision})).await;
        for tenant in [&app.api, &rival] {
            tenant.add_server(name, json!({"url": balanced.front.url("/mcp")})).await;
        }
        let alice = app.user("alice");
        for caller in [alice.with("Toolway-Session", "2"), alice, app.user("bob"), rival.user("alice")] {
            caller.call(&format!("{name}.count"), "").await.ok();
        }
        assert_eq!(balanced.cookies(), ["route=0", "route=1", "route=2", "route=3"], "{name}");
    }
}

#[tokio::test]
async fn a_configured_cookie_is_sent_beside_the_balancers() {
    let app = App::start().await;
    let balanced = Balanced::start(json!({})).await;
    let auth = json!({"type": "headers", "headers": {"Cookie": "login=0123456789abcdef"}});
    app.add_server("s", json!({"url": balanced.front.url("/mcp"), "auth": auth})).await;
    app.call("s.count", "").await.ok();
    assert_eq!(balanced.cookies(), ["login=0123456789abcdef; route=0"]);
}

#[tokio::test]
async fn a_cookie_from_a_redirect_is_sent_to_its_target() {
    let app = App::start().await;
    let server = Fixture::start(json!({})).await;
    server.intercept(|seen| {
        let headers = [("location", "/mcp"), ("set-cookie", "route=a")];
        (!seen.headers.contains_key("cookie")).then(|| (StatusCode::TEMPORARY_REDIRECT, headers).into_response())
    });
    app.add_server("s", json!({"url": server.url()})).await;
    assert_eq!(app.call("s.count", "").await.said(), "1");
}
