//! The real `oidc-provider`, as a server's authorization server and as a tenant's identity provider.

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::*;

/// Goes through the provider's own login and consent pages.
async fn pass_pages(first: &str, account: &str) -> Visit {
    let mut browser = Browser::default();
    let login = browser.open(first).await;
    assert!(login.reply.text().contains("Sign-in"), "{}: {}", login.url, login.reply.text());
    let consent = browser.submit(&login, &format!("prompt=login&login={account}&password=any")).await;
    browser.submit(&consent, "prompt=consent").await
}

async fn sign_in(user: &Api, account: &str) {
    let credential = user.complete("s", &pass_pages(&user.authorize("s").await, account).await.code()).await.ok();
    assert_eq!(pick(&credential, "state refreshable"), json!(["connected", true]));
}

/// The claims of the token that the server was sent.
async fn whoami(user: &Api) -> Value {
    user.call("s.whoami", "").await.ok()["structuredContent"].take()
}

#[tokio::test]
#[ignore = "needs oidc-provider; run tests/outside.sh"]
async fn two_users_each_see_only_themselves_through_expiry_and_refresh() {
    let app = App::start().await;
    let peer = Program::start(&[&node(), &installed("node/oidc.js"), "PORT"]).await;
    let other = app.another_node().await;
    app.add_server("s", json!({"url": peer.url("/mcp"), "auth": {"type": "oauth", "per_user": true}})).await;
    let stays_themselves = async |name: &str| {
        let user = app.new_token(json!({"user": name})).await;
        let account = format!("account-of-{name}");
        user.call("s.whoami", "").await.problem(424, "authorization_required", "nobody has signed in");
        sign_in(&user, &account).await;
        let at_both_nodes = [user.at(&other.url), user];
        let mut tokens = std::collections::HashSet::new();
        until("the token has been refreshed twice", async || {
            for claims in join_all(at_both_nodes.iter().map(whoami)).await {
                assert_eq!(claims["sub"], account);
                tokens.insert(claims["jti"].to_string());
            }
            tokens.len() > 2
        })
        .await;
    };
    tokio::join!(stays_themselves("alice"), stays_themselves("bob"));
    app.user("carol").call("s.whoami", "").await.expect(424);

    let expired = "SELECT count(*) FROM credentials WHERE expires_at < now()";
    until("both tokens expire unused", async || app.database.number(expired).await == 2).await;
    assert_eq!(whoami(&app.user("bob")).await["sub"], "account-of-bob");

    let jwt = json!({"issuer": peer.url("/oidc"), "jwks_url": peer.url("/oidc/jwks"), "audience": peer.url("/mcp")});
    app.change_tenant(json!({"jwt": jwt})).await;
    let token: String = text(&whoami(&app.user("alice")).await["token"]).chars().rev().collect();
    let issued = app.with_token(&token);
    issued.put("/v1/servers/s/credential", json!({"token": "t"})).await.problem(400, "invalid_request", "a login");
    issued.call("s.whoami", "").await.expect(424);
    assert_eq!(issued.column("/v1/calls", "user").await, ["account-of-alice"]);
}

#[tokio::test]
#[ignore = "needs oidc-provider and TypeScript SDK 2; run tests/outside.sh"]
async fn an_official_client_that_knows_only_the_endpoint_signs_its_user_in() {
    let app = App::start().await;
    let endpoint = format!("{}/t/acme/mcp", app.node.url);
    let of_demo = format!("{}/t/acme/mcp/demo", app.node.url);
    let peer = Program::start(&[&node(), &installed("node/oidc.js"), "PORT", &of_demo]).await;
    let jwt = json!({"issuer": peer.url("/oidc"), "jwks_url": peer.url("/oidc/jwks"), "audience": endpoint,
        "scopes": ["identity"]});
    app.change_tenant(json!({"jwt": jwt})).await;
    app.add_server("demo", json!({"builtin": "demo"})).await;

    let mut client = Command::new(node());
    client.args([installed("node/sign_in.js"), of_demo]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut client = client.kill_on_drop(true).spawn().unwrap();
    let mut lines = BufReader::new(client.stdout.take().unwrap()).lines();
    let returned = pass_pages(&lines.next_line().await.unwrap().unwrap(), "alice").await;
    client.stdin.take().unwrap().write_all(returned.url.query().unwrap().as_bytes()).await.unwrap();
    assert_eq!(lines.next_line().await.unwrap().unwrap(), "calculate now");
}
