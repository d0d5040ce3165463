//! Plants a marker in every kind of secret, uses each well and badly, and looks for the marker everywhere.

use base64::{Engine, engine::general_purpose::STANDARD};
use toolway_tests::fixture::{
    authority::CLIENT_SECRET,
    identity::IdentityProvider,
    model::{self, Model},
    sibling,
};

use crate::support::*;

const MARKER: &str = "hidden-";

/// The text of every response that the gateway has given.
#[derive(Default)]
struct Transcript(String);

impl Transcript {
    #[track_caller]
    fn keep(&mut self, status: u16, reply: Reply) -> Value {
        self.0 += &format!("{:?} {}\n", reply.headers, reply.text());
        reply.expect(status)
    }
}

/// These servers quote the secrets that they refuse.
async fn use_static_secrets(app: &App, server: &Fixture, said: &mut Transcript) {
    let bearer = json!({"type": "bearer", "token": "hidden-token", "per_user": true});
    let headers = json!({"type": "headers", "headers": {"Authorization": "Key hidden-header"}});
    for (api, path, settings) in [
        (&app.api, "servers/web", json!({"url": server.url() + "?key=hidden-query", "auth": bearer})),
        (&app.api, "servers/down", json!({"url": format!("http://{}/?key=hidden-query", refusing_port().1)})),
        (&app.api, "servers/template", json!({"template": "t", "variables": {"TOKEN": "hidden-variable"}})),
        (&app.operator(), "servers/child", merged(stdio::command(json!({})), json!({"env": {"A": "hidden-env"}}))),
        (&app.node.operator(), "shared/servers/common", json!({"url": server.url(), "auth": headers})),
    ] {
        said.keep(201, api.put(&format!("/v1/{path}"), settings).await);
    }
    let alice = app.user("alice");
    said.keep(201, alice.put("/v1/servers/web/credential", json!({"token": "hidden-users-token"})).await);
    said.keep(201, alice.put("/v1/servers/template/credential", json!({"variables": {"TOKEN": "hidden-users"}})).await);
    for (api, tool) in [(&app.api, "web.refuse"), (&alice, "web.refuse"), (&alice, "common.refuse")] {
        let refused = said.keep(502, api.with("Idempotency-Key", tool).call(tool, "").await);
        assert!(text(&refused["detail"]).contains("[redacted]") && refused["upstream"]["data"] == json!({"hint": 1}));
        // The excerpt of a long message is cut at each place in the token.
        for padding in 455..475 {
            said.keep(502, api.call(tool, json!({"padding": padding})).await);
        }
    }
    said.keep(502, app.call("down.any", "").await);
    for (api, server, secret) in [(&app.api, "child", "hidden-env"), (&alice, "template", "hidden-users")] {
        // A tool's own result is passed on as it is.
        api.call(&format!("{server}.inspect"), json!({"say": format!("I was given {secret}")})).await.ok();
        let check = said.keep(200, api.post(&format!("/v1/servers/{server}/check"), "").await);
        assert!(text(&check["stderr"]).contains("I was given [redacted]"));
    }
    for malformed in [json!({"token": ["hidden-a"]}), json!({"token": "hidden-a\nb"}), json!({"headers": "hidden-a"})] {
        said.keep(400, alice.put("/v1/servers/web/credential", malformed).await);
    }
    let misplaced = alice.put("/v1/servers/web/credential", json!({"headers": "hidden-a, expected b"})).await;
    misplaced.problem(400, "invalid_request", "headers: invalid type: string, expected a map");
    for malformed in
        [json!({"url": "http://user:hidden-a@127.0.0.1/"}), json!({"auth": "hidden-a"}), json!({"env": "hidden-a"})]
    {
        said.keep(400, app.put("/v1/servers/other", &malformed).await);
        said.keep(400, app.patch("/v1/servers/web", &malformed).await);
    }
}

/// Returns the secrets that the gateway generated during the login.
async fn use_oauth(app: &App, said: &mut Transcript) -> [String; 2] {
    let authority = Authority::start().await;
    let server = app.oauth_server("oauth", &authority).await;
    let alice = app.user("alice");
    let machine = json!({"type": "client_credentials", "client_id": "ours", "client_secret": CLIENT_SECRET});
    said.keep(201, app.put("/v1/servers/machine", json!({"url": server.url(), "auth": machine})).await);
    let sign_in = async || Browser::signed_in_as("alices").open(&alice.authorize("oauth").await).await;
    let completed = sign_in().await.code();
    let parked = sign_in().await.code();
    said.keep(200, alice.complete("oauth", &completed).await);
    for tool in ["oauth.refuse", "machine.refuse"] {
        said.keep(502, alice.call(tool, "").await);
        authority.ledger().revoke_access_tokens();
        assert!(text(&said.keep(502, alice.call(tool, "").await)["detail"]).contains("Bearer [redacted]"));
    }
    authority.ledger().revoke_access_tokens();
    authority.ledger().failure = Some((400, "invalid_grant"));
    for tool in ["oauth.whoami", "machine.whoami"] {
        said.keep(424, alice.with("Toolway-Session", "new").call(tool, "").await);
    }
    assert!(said.keep(303, sign_in().await.reply).is_null() && said.0.contains("error=invalid_grant"));
    [parked, authority.ledger().logins[0]["state"].clone()]
}

async fn use_models(app: &App, said: &mut Transcript) {
    let model = Model::scripted([model::call(&[("web__refuse", "")]), model::say("Done.")]).await;
    let wrong =
        json!({"kind": "openai_chat", "base_url": model.served.url("/v1?key=hidden-query"), "api_key": "hidden-key"});
    said.keep(201, app.node.operator().put("/v1/shared/providers/right", model.provider()).await);
    said.keep(201, app.put("/v1/providers/wrong", wrong).await);
    for (provider, status) in [("right", "completed"), ("wrong", "failed")] {
        let request = json!({"model": format!("{provider}/m"), "input": "Go.", "servers": ["web"]});
        assert_eq!(said.keep(200, app.post("/v1/runs", request).await)["status"], status);
    }
    said.0 += &json!(model.requests()).to_string();
}

#[tokio::test]
async fn no_secret_is_in_any_answer_delivery_log_line_or_dump() {
    let fixture = sibling("fixture");
    let templates = file_with(&format!(
        "[templates.t]\ncommand = {fixture:?}\nargs = ['scripted', '{{}}']\nread = [{fixture:?}]
        env = {{ FIXED = 'hidden-fixed' }}\nvariables = {{ TOKEN = {{ per_user = true }} }}"
    ));
    let mut app = App::with(&[("TOOLWAY_LOG", "debug"), ("TOOLWAY_TEMPLATES", path_of(&templates))]).await;
    let mut said = Transcript::default();
    let receiver = Receiver::start().await;
    let provider = IdentityProvider::start().await;
    receiver.answer_with(500);
    let webhook = app.post("/v1/webhooks", json!({"url": receiver.url() + "?key=hidden-hook"})).await.expect(201);
    let server = Fixture::start(json!({})).await;
    use_static_secrets(&app, &server, &mut said).await;
    let [code, state] = use_oauth(&app, &mut said).await;
    use_models(&app, &mut said).await;

    app.change_tenant(json!({"jwt": provider.trusted_for("acme")})).await;
    let minted = app.new_token(json!({"user": "alice"})).await;
    let issued = provider.key.sign(json!({}));
    for (key, token) in [("minted", minted.token()), ("issued", &issued)] {
        said.keep(200, app.with_token(token).with("Idempotency-Key", key).call("common.count", "").await);
        said.keep(401, app.with_token(&format!("{token}x")).get("/v1/calls").await);
    }
    said.keep(401, app.with_token("tw_hidden-key").get("/v1/calls").await);
    for list in
        "servers providers templates keys calls runs actions sessions credentials webhooks audit usage tools models"
            .split(' ')
    {
        said.keep(200, app.get(&format!("/v1/{list}")).await);
    }
    for list in ["shared/servers", "shared/providers", "tenants", "audit"] {
        said.keep(200, app.node.operator().get(&format!("/v1/{list}")).await);
    }
    for event in ["credential.failed", "run.completed", "run.failed"] {
        said.0 += &receiver.first(event).await.to_string();
    }
    app.node.end(Signal::TERM).await;

    let signing_key = &text(&webhook["secret"])["whsec_".len()..];
    let signatures = [minted.token(), &issued].map(|token| token.rsplit('.').next().unwrap());
    let secrets = [MARKER, model::KEY, app.token(), ADMIN_TOKEN, MASTER_KEY, signing_key, &code, &state];
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let keys = [MASTER_KEY, signing_key].map(|key| hex(&STANDARD.decode(key).unwrap()));
    let forms = secrets.into_iter().chain(signatures).flat_map(|it| [it.to_owned(), hex(it.as_bytes())]).chain(keys);
    let places = [("an answer", said.0), ("the log", app.node.log()), ("the dump", app.database.dump().await)];
    assert!(places[2].1.contains("credential.failed") && places[1].1.contains("a bearer token was refused"));
    for form in forms {
        for (place, content) in &places {
            assert_eq!(content.lines().find(|line| line.contains(&form)), None, "{form} is in {place}");
        }
    }
}

#[tokio::test]
async fn the_log_of_a_failed_connect_does_not_quote_the_server() {
    let app = App::start().await;
    let refuse = async || (axum::http::StatusCode::BAD_GATEWAY, "alice@example.com has no seat");
    let server = Served::start(axum::Router::new().fallback(refuse)).await;
    app.add_server("s", json!({"url": server.url("/mcp")})).await;
    app.call("s.count", "").await.problem(502, "upstream_unavailable", "no seat");
    assert_eq!(app.node.logged("cannot connect to a server").await["cause"], "HTTP 502 Bad Gateway");
    assert!(!app.node.log().contains("alice@"));
}
