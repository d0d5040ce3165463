//! A server's tools as subcommands. Shared behaviour is tested both on a direct connection and through a gateway.

use axum::{http::StatusCode, response::IntoResponse};
use toolway_tests::fixture::{http::refusal, real};

use super::*;

#[tokio::test]
async fn help_shows_the_tools_and_each_tools_flags_and_schemas() {
    let (_app, server, shells) = both_ways(json!({"tools": [forecast()], "page_size": 4})).await;
    for shell in shells {
        shell.run("s --help").await.shows(&["s TOOL [--flag value]", "forecast", "Tells the weather."]);
        assert_eq!(shell.run("s tools").await.rows().last().unwrap(), "forecast Tells the weather.");
        assert_eq!(shell.run("s tools --json").await.json()["tools"].as_array().unwrap().last(), Some(&forecast()));
        let help = shell.run("s forecast --help").await;
        help.shows(&["Tells the weather.", "--city <TEXT>", "Where to look [required]", "[values: celsius, kelvin]"]);
        help.shows(&["Input schema:", r#""maximum": 14"#, "Output schema:", "humidity"]);
        assert_eq!(shell.run("s help forecast").await.ok(), help.ok());
        shell.run("s Fore").await.ended(2, "did you mean `forecast`?");
        shell.run("s nothing").await.ended(2, "`s tools` lists them");
    }
    assert!(server.seen("tools/call").is_empty());
}

#[tokio::test]
async fn arguments_that_miss_the_schema_are_refused_here_by_their_flag() {
    let (app, server, shells) = both_ways(json!({"tools": [forecast()]})).await;
    app.patch("/v1/servers/s", json!({"validate_arguments": false})).await.ok();
    for shell in &shells {
        for (flags, cause) in [
            ("", "--city is required"),
            ("--city a --days many", "--days: `many` is not a number"),
            ("--city a --days 1.5", "--days: "),
            ("--city a --days 15", "14"),
            ("--city a --unit fahrenheit", "celsius"),
            ("--city a --city b", "--city"),
            ("--city a --dais 1", "--days"),
            ("--json '{\"city\": 5}'", "--city: "),
            ("--json '{\"city\": \"a\"}' --city b", "--json gives it too"),
            ("--json '{\"city\": \"a\", \"city\": \"b\"}'", "city"),
            ("--json '{city}'", "line 1 column 2"),
            ("--json '[]'", "not a JSON object"),
            ("--json @absent.json", "absent.json"),
            (r"--city $'\xff'", "not UTF-8"),
        ] {
            assert_eq!(shell.run(&format!("s forecast {flags}")).await.ended(2, cause).stdout, "");
        }
    }
    assert!(server.seen("tools/call").is_empty());
    for shell in &shells {
        assert_eq!(shell.run("s forecast --unit rankine --no-validate").await.echoed(), r#"{"unit":"rankine"}"#);
    }
}

#[tokio::test]
async fn each_kind_of_failure_has_its_exit_code() {
    let (_app, server, shells) = both_ways(json!({})).await;
    for shell in &shells {
        let failed = shell.run(r#"s raw --json '{"result": "{\"content\": [], \"isError\": true}"}'"#).await;
        assert_eq!(failed.ended(4, "has reported an error").stdout, "{\"content\":[],\"isError\":true}\n");
        shell.run("s refuse").await.ended(4, "bad credential");
        shell.run("s echo >/dev/full").await.ended(1, "stdout");
        let before = server.executions();
        shell.run("s crash").await.ended(3, "may have");
        assert_eq!(server.executions(), before + 1);
    }
    server.intercept(|_| Some(StatusCode::BAD_GATEWAY.into_response()));
    for shell in &shells {
        shell.run("s echo").await.ended(3, "502");
        shell.run("rm .toolway/configs/s.json; s echo").await.ended(5, "`s` is not installed");
    }
}

#[tokio::test]
async fn a_fault_that_the_gateway_calls_its_own_is_exit_code_6() {
    let app = App::start().await;
    sqlx::query("ALTER TABLE keys RENAME name TO lost").execute(&mut app.database.superuser().await).await.unwrap();
    Shell::at(&app).with("TOOLWAY_KEY", ADMIN_TOKEN).run("toolway keys --tenant acme").await.ended(6, "toolway: ");
}

#[tokio::test]
async fn a_direct_command_speaks_each_era_and_transport_and_ends_its_session() {
    let shell = Shell::new();
    for (revision, path) in [("2024-11-05", "/sse"), ("2025-11-25", "/mcp"), (MODERN, "/mcp")] {
        let server = Fixture::start(json!({"revision": revision})).await;
        shell.run(&format!("toolway install s --force --url {}", server.served.url(path))).await.ok();
        assert_eq!(shell.run("s count").await.said(), "1");
        assert_eq!(server.seen("DELETE").len(), usize::from(revision == "2025-11-25"));
    }
    let sdk = real::serve_http().await;
    shell.run(&format!("toolway install sdk --url {}", sdk.url("/mcp"))).await.ok();
    assert_eq!(shell.run("sdk add --a 40 --b 2").await.said(), "42");
}

#[tokio::test]
async fn a_direct_call_that_finds_its_session_forgotten_is_sent_once_more() {
    let server = Fixture::start(json!({})).await;
    let shell = Shell::straight_to(&server).await;
    let forgotten = || refusal(404, -32001, "Session not found");
    server.intercept(move |seen| (seen.is_call() && seen.session == "s0").then(forgotten));
    assert_eq!((shell.run("s count").await.said(), server.executions()), ("1".into(), 1));
    server.intercept(move |seen| seen.is_call().then(forgotten));
    shell.run("s count").await.ended(3, "session");
    assert_eq!(server.seen("tools/call").len(), 4);
}

#[tokio::test]
async fn a_direct_command_checks_certificates() {
    let server = Fixture::start(json!({})).await;
    let certificate = Certificate::generate();
    let relay = Relay::start(server.served.address, Some(&certificate)).await;
    let shell = Shell::new();
    shell.run(&format!("toolway install s --url https://{}/mcp", relay.address)).await.ok();
    shell.run("s count").await.ended(3, "certificate");
    assert_eq!(shell.with("TOOLWAY_EGRESS_CA", path_of(&certificate.ca)).run("s count").await.said(), "1");
}

#[tokio::test]
async fn a_long_wait_shows_a_spinner_at_a_terminal_and_ctrl_c_cancels_the_call() {
    let (_app, server, shells) = both_ways(json!({})).await;
    for (earlier, shell) in shells.iter().enumerate() {
        let mut terminal = shell.on_terminal(r#"s slow --json '{"steps": 100000, "step_ms": 50}'"#);
        terminal.sees("| Calling slow: ").await.sees("/ Calling slow: ").await.interrupt();
        assert!(terminal.ends(130).await.ends_with("\r\x1b[Ktoolway: interrupted\n"));
        until("the server hears of it", async || server.seen("notifications/cancelled").len() > earlier).await;
        assert_eq!(shell.run(r#"s slow --json '{"steps": 2, "step_ms": 400}'"#).await.ended(0, "").stderr, "");
    }
}

#[tokio::test]
async fn what_a_server_writes_cannot_control_the_terminal() {
    let hostile = "\x1b]0;title\x07\u{9b}2J\u{202e}";
    let properties = json!({"properties": {"a": {"enum": [hostile], "description": hostile}}});
    let server =
        Fixture::start(json!({"tools": [merged(tool("t", properties), json!({"description": hostile}))]})).await;
    let shell = Shell::straight_to(&server).await.with("HOSTILE", hostile);
    for line in ["s tools", "s t --help", "s t --a b", r#"s t --a "$HOSTILE""#] {
        let outcome = shell.run(line).await;
        let all = outcome.stdout + &outcome.stderr;
        assert!(all.contains(r"\u009b2J") && !all.contains(['\x1b', '\x07', '\u{9b}', '\u{202e}']), "{line}: {all:?}");
    }
    assert_eq!(shell.run(r#"s t --a "$HOSTILE""#).await.json()["structuredContent"]["a"], hostile);
}

#[tokio::test]
async fn a_long_result_arrives_whole_and_a_reader_may_stop_early() {
    let (_app, _server, shells) = both_ways(json!({})).await;
    for shell in shells {
        let call = r#"s big --json '{"bytes": 3500000}'"#;
        assert_eq!(shell.run(call).await.ok().len(), 3_500_001);
        let cut = shell.run(&format!("set -o pipefail; {call} | head -c 5")).await;
        assert_eq!((cut.ok(), &*cut.stderr), ("{\"con", ""));
    }
}

#[tokio::test]
async fn the_gateways_tools_and_resources_need_no_installing() {
    let app = App::start().await;
    let (_held, refusing) = refusing_port();
    app.add_server("demo", json!({"builtin": "demo"})).await;
    app.add_server("down", json!({"url": format!("http://{refusing}/mcp")})).await;
    let shell = Shell::at(&app);
    let all = shell.run("toolway tools").await;
    let rows = all.ended(0, "down is left out").rows();
    assert_eq!([&rows[0], &rows[2]], ["SERVER TOOL DESCRIPTION", "demo now Tell the current date and time in UTC."]);
    assert_eq!(shell.run("toolway tools --json").await.json()["errors"][0]["server"], "down");
    assert_eq!(shell.run("toolway tools demo --search time --json").await.json()["data"][0]["name"], "now");

    assert_eq!(shell.run("toolway call demo calculate --operation add --x 44 --y -2").await.said(), "42");
    shell.run("toolway call --pretty demo now").await.shows(&["{\n  \"content\": [\n"]);
    shell.run("toolway call demo --help").await.shows(&["calculate"]);
    shell.run("toolway call demo calculate --help").await.shows(&["toolway call demo calculate", "--operation"]);
    shell.run("toolway call absent now").await.ended(2, "absent");
    shell.run("toolway call .. keys").await.ended(2, "cannot be a name");
    shell.run("toolway call down now").await.ended(3, "refused");

    let sdk = real::serve_http().await;
    app.add_server("sdk", json!({"url": sdk.url("/mcp")})).await;
    assert_eq!(shell.run("toolway read sdk").await.rows()[1], "note://pixel pixel - -");
    assert_eq!(shell.run("toolway read sdk 'greeting://a&b'").await.json()["contents"][0]["text"], "Hello, a&b!");
    shell.run("toolway read sdk note://pixel --raw >pixel").await.ok();
    assert_eq!(std::fs::read(shell.path("pixel")).unwrap(), [0, 1, 254, 255]);
}
