//! A client's user signs in to the gateway, and through it to a server.

use toolway_tests::fixture::identity::{ISSUER, IdentityProvider};

use super::*;

#[tokio::test]
async fn a_tenants_endpoint_names_its_identity_provider_and_takes_a_token_that_is_for_it() {
    let app = App::start().await;
    let provider = IdentityProvider::start().await;
    let nobody = Api::new(&app.node.url);
    let endpoint = format!("{}/t/acme/mcp", app.node.url);
    let greet = async |api: &Api, path| Mcp::new(api, path, LEGACY, json!({})).greet().await;
    assert_eq!(greet(&nobody, "/t/acme/mcp").await.header("www-authenticate"), Some("Bearer"));
    for tenant in ["acme", "unknown", "%00"] {
        let path = format!("/.well-known/oauth-protected-resource/t/{tenant}/mcp");
        nobody.get(&path).await.problem(404, "not_found", "no such tenant, or it has no identity provider");
    }

    app.change_tenant(json!({"jwt": provider.trusted_for(&endpoint)})).await;
    for server in ["one", "two"] {
        app.add_server(server, json!({"builtin": "demo"})).await;
    }
    for (path, tools) in [("/t/acme/mcp", 4), ("/t/acme/mcp/one", 2)] {
        let location = format!("/.well-known/oauth-protected-resource{path}");
        let resource = format!("{}{path}", app.node.url);
        let expired = app.with_token(&provider.key.sign(json!({"aud": resource, "exp": 1})));
        for caller in [&nobody, &expired] {
            let refusal = greet(caller, path).await;
            let challenge = format!(r#"Bearer resource_metadata="{}{location}""#, app.node.url);
            assert_eq!((refusal.status, refusal.header("www-authenticate")), (401, Some(&*challenge)));
        }
        let metadata = nobody.get(&location).await.ok();
        assert_eq!(pick(&metadata, "resource authorization_servers"), json!([resource, [ISSUER]]));
        let alice = app.with_token(&provider.key.sign(json!({"aud": resource})));
        greet(&alice, path).await.ok();
        // A token for one server reaches no other, by whichever route.
        assert_eq!(
            Mcp::connect(&alice, "/t/acme/mcp", MODERN, json!({})).await.list("tools", "name").await.len(),
            tools
        );
        assert_eq!(alice.column("/v1/tools", "name").await.len(), tools);
        assert_eq!(alice.get("/v1/runs").await.status, if path.ends_with("one") { 403 } else { 200 });
    }
    for foreign in [format!("{endpoint}/one/more"), format!("{endpoint}/*"), endpoint.replace("acme", "rival") + "/one"]
    {
        greet(&app.with_token(&provider.key.sign(json!({"aud": foreign}))), "/t/acme/mcp/one").await.expect(401);
    }
}

#[tokio::test]
async fn a_call_that_needs_a_login_sends_the_user_there_and_goes_on() {
    let app = App::start().await;
    let authority = Authority::start().await;
    let _server = app.oauth_server("s", &authority).await;
    for (user, revision, has_own_page) in
        [("a", LEGACY, false), ("b", MODERN, false), ("c", LEGACY, true), ("d", MODERN, true)]
    {
        app.change_tenant(json!({"return_urls": Vec::from_iter(has_own_page.then_some(APPLICATION))})).await;
        let caller = app.user(user);
        let mut code = String::new();
        let sign_in = async |question: &Value| {
            if let Some(url) = question["params"]["url"].as_str() {
                code = Browser::signed_in_as(user).open(url).await.code();
                if has_own_page {
                    caller.complete("s", &code).await.ok();
                }
            }
            json!({"action": "accept", "content": {"code": code}})
        };
        let client = Mcp::connect(&caller, "/mcp", revision, able()).await;
        let talk = client.talk("tools/call", json!({"name": "s__whoami"}), sign_in).await;
        assert_eq!((talk.said(), talk.questions.len()), (user, if has_own_page { 1 } else { 2 }));
    }

    // What has changed during a login holds for the call that waited.
    let sign_in = async |question: &Value| {
        let code = Browser::signed_in_as("f").open(text(&question["params"]["url"])).await.code();
        app.user("f").complete("s", &code).await.ok();
        app.patch("/v1/servers/s", json!({"disabled_tools": ["whoami"]})).await.ok();
        json!({"action": "accept"})
    };
    let client = Mcp::connect(&app.user("f"), "/mcp", MODERN, able()).await;
    client.talk("tools/call", json!({"name": "s__whoami"}), sign_in).await.error(-32602, "no tool `whoami`");
    app.patch("/v1/servers/s", json!({"disabled_tools": []})).await.ok();

    let link = format!("{}/oauth/start?ticket=", app.node.url);
    let client = Mcp::connect(&app.user("e"), "/mcp", MODERN, json!({"elicitation": {}})).await;
    client.call("s__whoami", json!({})).await.failure("authorization_required", &link);
    let client = Mcp::connect(&app.user("e"), "/mcp", LEGACY, able()).await;
    client
        .call_answering("s__whoami", json!({}), json!({"action": "decline"}))
        .await
        .failure("authorization_required", &link);
    let refusal = Mcp::new(&app.user("e"), "/mcp/s", LEGACY, able()).greet().await.ok();
    assert!(text(&refusal["error"]["message"]).contains(&link), "{refusal}");
}
