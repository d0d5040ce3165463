//! Logins to real servers on the official Python SDK, which are their own authorization servers.

use super::*;

/// An app whose server `s` is `tests/peers/protected.py`, run in one of the Python environments.
async fn setup(environment: &str) -> (App, Program) {
    let python = installed(&format!("{environment}/bin/python"));
    let script = in_peers("protected.py");
    let app = App::start().await;
    let peer = Program::start(&[&python, path_of(&script), "PORT"]).await;
    app.add_server("s", json!({"url": peer.url("/mcp"), "auth": {"type": "oauth", "per_user": true}})).await;
    (app, peer)
}

async fn about_token(user: &Api) -> Value {
    user.call("s.about_token", "").await.ok()["structuredContent"].take()
}

#[tokio::test]
#[ignore = "needs FastMCP 3; run tests/outside.sh"]
async fn a_login_to_fastmcp_3_on_sdk_1_is_refreshed() {
    let (app, _peer) = setup("python-old").await;
    let alice = app.user("alice");
    alice.connect("s", "any").await;
    let first = about_token(&alice).await;
    assert_eq!(pick(&first, "fastmcp sdk"), json!([3, 1]));
    alice.call("s.expire_token", "").await.ok();
    assert_ne!(present(&about_token(&alice).await["digest"]), present(&first["digest"]));
}

#[tokio::test]
#[ignore = "needs FastMCP 3; run tests/outside.sh"]
async fn a_login_to_fastmcp_3_on_sdk_1_is_revoked() {
    let (app, _peer) = setup("python-old").await;
    let alice = app.user("alice");
    let bob = app.user("bob");
    for user in [&alice, &bob] {
        user.connect("s", "any").await;
    }
    assert_eq!(about_token(&bob).await["logins"], 2);
    alice.delete("/v1/servers/s/credential").await.expect(204);
    until("the login is revoked", async || about_token(&bob).await["logins"] == 1).await;
}

#[tokio::test]
#[ignore = "needs Python SDK 2; run tests/outside.sh"]
async fn a_server_on_sdk_2_without_default_scopes_grants_the_scope_that_it_requires() {
    let (app, _peer) = setup("python").await;
    app.user("alice").connect("s", "any").await;
    assert_eq!(pick(&about_token(&app.user("alice")).await, "sdk scopes"), json!([2, ["tools"]]));
}
