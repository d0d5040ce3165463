//! OAuth. The browser is `curl`.

use super::*;

const TOKENS: &str = ".toolway/tokens/s.json";

async fn setup() -> (Authority, Fixture, Shell) {
    let authority = Authority::start().await;
    let shell = Shell::new();
    let server = authority.protected_server().await;
    shell.run(&format!("toolway install s --url {} --oauth", server.url())).await.ok();
    (authority, server, shell)
}

async fn listed(shell: &Shell) -> Value {
    shell.run("toolway list --json").await.json()["data"][0].take()
}

/// Leaves a login whose access token has expired.
async fn sign_in_briefly(authority: &Authority, shell: &Shell) {
    authority.ledger().lifetime = 1;
    shell.run("toolway login s").await.ended(0, "Signed in.");
    authority.ledger().lifetime = 3600;
    until("the token has expired", async || listed(shell).await["auth"] == "expired").await;
}

/// How many logins and refreshes there have been.
fn counts(authority: &Authority) -> (usize, usize) {
    let ledger = authority.ledger();
    (ledger.logins.len(), ledger.refreshes())
}

#[tokio::test]
async fn the_first_use_opens_the_browser_and_later_ones_take_the_private_cache() {
    let (authority, server, shell) = setup().await;
    assert_eq!(listed(&shell).await["auth"], "no-login");
    let first = shell.run("umask 0; s whoami").await;
    assert_eq!(first.ended(0, "/realm/sign-in?").said(), "alice");
    assert!(!first.stderr.contains("hidden-"));
    assert_eq!(authority.ledger().logins[0]["code_challenge_method"], "S256");
    assert_eq!((shell.mode(TOKENS), shell.mode(".toolway/tokens")), (0o600, 0o700));

    assert_eq!(shell.run("s whoami").await.said(), "alice");
    let registrations = authority.ledger().registrations;
    assert_eq!((counts(&authority), registrations), ((1, 0), 1));
    let minute = text(&listed(&shell).await["expires_at"])[..16].replace('T', " ");
    assert_eq!(shell.run("toolway list").await.rows()[1], format!("s yes valid {minute} {}", server.url()));

    shell.with_browser("user=bob").run("toolway login s").await.ok();
    assert_eq!(shell.run("s whoami").await.said(), "bob");
    assert_eq!(shell.run("toolway remove s && ls -A .toolway/tokens").await.ok(), "");
}

#[tokio::test]
async fn commands_that_run_at_once_share_one_login_and_one_refresh() {
    let (authority, _server, shell) = setup().await;
    let all_at_once = async || {
        for outcome in join_all((0..6).map(|_| shell.run("s whoami"))).await {
            assert_eq!(outcome.said(), "alice");
        }
    };
    all_at_once().await;
    assert_eq!(counts(&authority), (1, 0));
    sign_in_briefly(&authority, &shell).await;
    all_at_once().await;
    assert_eq!((counts(&authority), shell.mode(TOKENS)), ((2, 1), 0o600));
    authority.ledger().revoke_access_tokens();
    all_at_once().await;
    assert_eq!(counts(&authority), (2, 2));
}

#[tokio::test]
async fn a_refresh_that_is_refused_signs_in_again_and_one_that_fails_keeps_the_login() {
    let (authority, _server, shell) = setup().await;
    sign_in_briefly(&authority, &shell).await;
    let stored = shell.read(TOKENS);
    authority.ledger().failure = Some((503, "temporarily_unavailable"));
    assert!(!shell.run("s whoami").await.ended(3, "cannot refresh the login").stderr.contains("hidden-"));
    assert_eq!((shell.read(TOKENS), counts(&authority).0), (stored.clone(), 1));
    authority.ledger().failure = None;
    assert_eq!((shell.run("s whoami").await.said(), counts(&authority).0), ("alice".into(), 1));

    // Its refresh token has now been used.
    shell.write(TOKENS, stored);
    assert_eq!(shell.with_browser("user=bob").run("s whoami").await.said(), "bob");
    shell.write(TOKENS, "{torn");
    assert_eq!((shell.run("s whoami").await.said(), counts(&authority).0), ("alice".into(), 3));
}

#[tokio::test]
async fn a_tool_that_needs_another_scope_gets_a_login_for_both() {
    let (authority, _server, shell) = setup().await;
    assert_eq!(shell.run("s admin").await.said(), "alice");
    let scopes: Vec<_> = authority.ledger().logins.iter().map(|login| login["scope"].clone()).collect();
    assert_eq!(scopes, ["read", "admin read"]);
}

#[tokio::test]
async fn a_login_takes_only_its_own_return_and_reports_a_refusal() {
    let (_authority, _server, shell) = setup().await;
    shell.with_browser("consent=no").run("s whoami").await.ended(3, "access_denied");
    assert!(!shell.path(TOKENS).exists());

    let mut terminal = shell.with("BROWSER", "true").on_terminal("s whoami");
    let screen = terminal.sees("Waiting for the login").await.screen();
    let link = screen.split_whitespace().find(|word| word.starts_with("http")).unwrap();
    let back =
        reqwest::Url::parse(link).unwrap().query_pairs().find(|it| it.0 == "redirect_uri").unwrap().1.into_owned();
    Browser::default().open(&format!("{back}?code=forged&state=guessed")).await.reply.expect(400);
    Browser::signed_in_as("carol").open(link).await.reply.ok();
    assert!(terminal.ends(0).await.contains(r#""text":"carol""#));
}

#[tokio::test]
async fn a_token_is_not_sent_to_the_next_server_of_the_same_name() {
    let (authority, _server, shell) = setup().await;
    shell.run("s whoami").await.ok();
    let other = authority.protected_server().await;
    shell.run(&format!("toolway install s --force --oauth --url {}", other.url())).await.ok();
    assert_eq!(shell.with_browser("user=bob").run("s whoami").await.said(), "bob");
    assert_eq!(counts(&authority), (2, 0));
}

#[tokio::test]
async fn login_all_signs_in_where_that_is_needed_and_goes_on_after_a_failure() {
    let (authority, server, shell) = setup().await;
    let (_held, refusing) = refusing_port();
    let shell = shell.with("URL", &server.url());
    shell
        .run("toolway login s; toolway install t --url $URL --oauth; toolway install u --url $URL --token a")
        .await
        .ok();
    shell.run(&format!("toolway install down --url http://{refusing}/mcp --oauth")).await.ok();
    shell.run("toolway login-all").await.ended(3, "t is signed in").ended(3, "not signed in: down\n");
    assert_eq!((shell.run("t whoami").await.said(), counts(&authority)), ("alice".into(), (2, 0)));
    shell.run("toolway login u").await.ended(5, "nothing to sign in to");
    shell.run("u whoami").await.ended(3, "check `auth.token`");
}

#[tokio::test]
async fn a_file_that_is_not_installed_keeps_its_login_and_can_name_its_own_client() {
    let (authority, server, shell) = setup().await;
    let auth = json!({"type": "oauth", "client_id": "ours", "client_secret": "${SECRET}", "scopes": ["admin"]});
    shell.write("code.json", json!({"name": "code", "server": {"url": server.url()}, "auth": auth}).to_string());
    let shell = shell.with("SECRET", toolway_tests::fixture::authority::CLIENT_SECRET);
    shell.run("toolway login --config code.json").await.ok();
    assert_eq!(shell.run("toolway --config code.json admin").await.said(), "alice");
    let ledger = authority.ledger();
    assert_eq!((ledger.logins.len(), ledger.registrations, &*ledger.logins[0]["client_id"]), (1, 0, "ours"));
}

fn write_config(shell: &Shell, server: &Fixture, auth: Value) {
    shell.write("code.json", json!({"name": "code", "server": {"url": server.url()}, "auth": auth}).to_string());
}

#[tokio::test]
async fn a_file_can_replace_discovery() {
    let (authority, server, shell) = setup().await;
    authority.ledger().metadata.insert("issuer".into(), "https://other.example".into());
    let params = json!({"scopes": ["read", "offline_access"], "authorization_params": {"max_age": 0, "prompt": null}});
    write_config(&shell, &server, merged(authority.configured(), params));
    shell.run("toolway login --config code.json").await.ok();
    assert_eq!(shell.run("toolway --config code.json whoami").await.said(), "alice");
    let login = authority.ledger().logins[0].clone();
    assert_eq!((login["max_age"].as_str(), login.get("prompt")), ("0", None));
}

#[tokio::test]
async fn a_login_is_not_refreshed_once_its_file_names_another_token_endpoint() {
    let (first, server, shell) = setup().await;
    let second = Authority::start().await;
    write_config(&shell, &server, first.configured());
    shell.run("toolway login --config code.json").await.ok();
    first.ledger().revoke_access_tokens();
    write_config(&shell, &server, second.configured());
    // The server does not accept the tokens of the second.
    shell.run("toolway --config code.json whoami").await;
    assert_eq!(counts(&first), (1, 0));
    assert!(!second.ledger().logins.is_empty());
}

#[tokio::test]
async fn a_file_cannot_change_a_reserved_parameter() {
    let (authority, server, shell) = setup().await;
    write_config(&shell, &server, merged(authority.configured(), json!({"authorization_params": {"state": "mine"}})));
    let ran = shell.run("toolway login --config code.json").await;
    ran.ended(5, "cannot change `state`");
}

#[tokio::test]
async fn a_login_that_release_0_1_has_stored_is_read() {
    let server = Fixture::start(json!({})).await;
    let shell = Shell::new();
    let url = server.url();
    shell.run(&format!("toolway install s --url {url} --oauth")).await.ok();
    let stored = json!({
        "terms": {
            "issuer": url, "token_endpoint": url, "resource": url, "scopes": ["read"],
            "client": {"id": "registered", "secret": null, "posts_secret": false},
        },
        "access_token": "stored", "refresh_token": "later",
        "issued_at": {"secs_since_epoch": 4_102_444_800_u64, "nanos_since_epoch": 0},
        "lifetime": {"secs": 3600, "nanos": 0},
    });
    shell.write(TOKENS, stored.to_string());
    shell.run("s echo").await.ok();
    assert_eq!(server.seen("tools/call")[0].headers["authorization"], "Bearer stored");
    assert_eq!(pick(&listed(&shell).await, "expires_at refreshable"), json!(["2100-01-01T01:00:00Z", true]));
}

#[tokio::test]
async fn a_login_to_the_gateways_server_is_kept_at_the_gateway_for_its_user() {
    let app = App::start().await;
    let authority = Authority::start().await;
    let _server = app.oauth_server("s", &authority).await;
    let [ann, ben, cy] = ["ann", "ben", "cy"]
        .map(|user| Shell::at(&app).with("TOOLWAY_USER", user).with_browser(&format!("user={user}")));
    ann.run("toolway call s whoami").await.ended(3, "run `toolway login s`");
    ann.run("toolway login s").await.ended(0, "Signed in.");
    assert!(ben.on_terminal("toolway call s whoami").ends(0).await.contains(r#""text":"ben""#));
    cy.run("toolway install s && toolway login-all").await.ended(0, "s is signed in");
    assert_eq!(listed(&cy).await["auth"], "valid");
    for user in ["ann", "ben", "cy"] {
        assert_eq!(app.user(user).call("s.whoami", "").await.said(), user);
    }
    assert!(!ann.path(".toolway").exists());
    ann.with_browser("consent=no").run("toolway login s").await.ended(3, "the login has failed");
}

#[tokio::test]
async fn removing_a_command_revokes_its_login() {
    let (authority, _server, shell) = setup().await;
    shell.run("toolway login s && toolway remove s --keep-config").await.ok();
    assert_eq!(authority.ledger().live_tokens(), 2);
    shell.run("toolway remove s").await.ok();
    assert_eq!(authority.ledger().live_tokens(), 0);
}

#[tokio::test]
async fn a_command_is_removed_while_its_issuer_is_down_and_says_that_the_login_lives_on() {
    let (authority, _server, shell) = setup().await;
    shell.run("toolway login s").await.ok();
    authority.ledger().failure = Some((503, "temporarily_unavailable"));
    shell.run("toolway remove s").await.ended(0, "could not be revoked");
    assert_eq!(shell.run("ls -A .toolway/tokens").await.ok(), "");
}

#[tokio::test]
async fn a_token_that_a_result_quotes_is_masked() {
    let (_authority, server, shell) = setup().await;
    shell.run("toolway login s").await.ok();
    let token = serde_json::from_str::<Value>(&shell.read(TOKENS)).unwrap()["access_token"].take();
    shell.run(&format!("toolway install fixed --url {} --token {token}", server.url())).await.ok();
    for command in ["s", "fixed"] {
        let printed = shell.run(&format!(r#"{command} echo --json '{{"quoted":{token}}}'"#)).await;
        assert_eq!(printed.echoed(), r#"{"quoted":"[redacted]"}"#);
    }
}
