//! mcp2cli's config files, with no gateway.

use toolway_tests::fixture::authority::bearer;

use super::*;

const CLEAN: &str = r#"{
  "name": "weather",
  "server": {
    "url": "${WEATHER_URL}",
    "transport": "streamable_http",
    "timeout_seconds": 30
  },
  "auth": {
    "type": "bearer",
    "token": "${WEATHER_TOKEN}"
  },
  "cli": {
    "description": "The sky, by city",
    "include_return_schema_in_help": true,
    "pretty_json": false
  }
}
"#;
/// A token with characters that would end a JSON string, and with text that looks like a variable.
const TOKEN: &str = r#"t0"ken\${HOME}"#;

async fn setup() -> (Fixture, Shell) {
    let server = Fixture::start(json!({"tools": [forecast()]})).await;
    let shell = Shell::new().with("WEATHER_URL", &server.url()).with("WEATHER_TOKEN", TOKEN);
    shell.write("w.json", CLEAN);
    (server, shell)
}

#[tokio::test]
async fn a_file_is_named_by_a_flag_or_a_variable_and_its_token_is_sent_and_never_shown() {
    let (server, shell) = setup().await;
    for start in
        ["toolway --config w.json", "toolway --config=w.json", "toolway -c w.json", "TOOLWAY_CONFIG=w.json toolway"]
    {
        shell.run(&format!("{start} --help")).await.shows(&["The sky, by city", "forecast"]);
        shell.run(&format!("{start} tools")).await.shows(&["Tells the weather."]);
        assert_eq!(shell.run(&format!("{start} forecast --city Oslo")).await.echoed(), r#"{"city":"Oslo"}"#);
        assert_eq!(bearer(&server.seen("tools/call").pop().unwrap()), TOKEN);
    }
    shell.run("TOOLWAY_CONFIG=w.json toolway list").await.shows(&["WRAPPER"]);
    let refused = shell.with("WEATHER_TOKEN", "hidden-token").run("toolway -c w.json refuse").await;
    assert!(!refused.ended(4, "bad credential").stderr.contains("hidden-token"));
}

#[tokio::test]
async fn the_cli_settings_and_the_timeout_are_honoured() {
    let (server, shell) = setup().await;
    shell.run("toolway -c w.json forecast --help").await.shows(&["humidity"]);
    shell.write(
        "w.json",
        CLEAN.replace(r#"help": true"#, r#"help": false"#).replace(r#"json": false"#, r#"json": true"#),
    );
    let help = shell.run("toolway -c w.json forecast --help").await.ok().to_owned();
    assert!(help.contains("--city") && !help.contains("humidity"), "{help}");
    assert_eq!(
        shell.run("toolway -c w.json echo").await.ok(),
        "{\n  \"content\": [],\n  \"structuredContent\": {}\n}\n"
    );
    let timed_out = with_enough_seconds(async |seconds| {
        shell.write("w.json", CLEAN.replace("30", &seconds.to_string()));
        let outcome = shell.run("toolway -c w.json held").await;
        (server.executions() > 0).then_some(outcome)
    });
    timed_out.await.ended(3, "the tool may have run");
}

#[tokio::test]
async fn a_file_as_windows_or_a_person_saves_it_reads_as_a_clean_one() {
    let (server, shell) = setup().await;
    let windows = format!("\u{feff}{}", CLEAN.replace('\n', "\r\n"));
    for file in [
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.into_bytes(),
        format!("// mine\n{}", CLEAN.replace("false", "false, /* so far */")).into(),
        CLEAN.replace("30", "${SECONDS_TO_WAIT}").into(),
        CLEAN.replace("${WEATHER_TOKEN}", "$WEATHER_TOKEN").replace("30", r#""${UNSET:-30}""#).into(),
        CLEAN.replace("bearer", "Bearer").replace("streamable_http", "streamable-http").into(),
    ] {
        shell.write("w.json", file);
        let outcome = shell.with("SECONDS_TO_WAIT", "30").run("toolway -c w.json forecast --city Oslo").await;
        assert_eq!((outcome.echoed(), &*outcome.stderr), (r#"{"city":"Oslo"}"#, ""));
        assert_eq!(bearer(&server.seen("tools/call").pop().unwrap()), TOKEN);
    }
}

#[tokio::test]
async fn a_mistake_gets_its_line_and_column_and_an_unset_variable_its_name() {
    let (server, shell) = setup().await;
    for (right, wrong, message) in [
        (r#""transport":"#, r#""transport""#, "line 5, column 17: this is not JSON"),
        ("  }\n}", "  }", "line 1, column 1: "),
        ("${WEATHER_TOKEN}", "${WETHER_TOKEN}", "line 10, column 14: the variable WETHER_TOKEN is not set"),
        ("${WEATHER_TOKEN}", "pa$word", "the variable word is not set; for a dollar sign, write $$"),
        ("${WEATHER_TOKEN}", r"a\r\nX-Admin: 1", "line 10, column 14: `auth.token` holds a character"),
        ("${WEATHER_TOKEN}", r"a\d", "write each backslash twice"),
        ("${WEATHER_TOKEN}", "", "line 8, column 11: `auth.token` is missing"),
        ("${WEATHER_URL}", "localhost/mcp", "line 4, column 12: `server.url` is not a URL"),
        (r#""url""#, r#""uri""#, "line 3, column 13: `server.url` is missing"),
        ("streamable_http", "stdio", "line 5, column 18: `server.transport` has to be"),
        ("30", r#""30s""#, "line 6, column 24: `server.timeout_seconds` has to be a whole number"),
        ("30", "86400", "line 6, column 24: `server.timeout_seconds` has to be a whole number up to 3600"),
        ("bearer", "basic", "line 9, column 13: `auth.type` has to be `bearer` or `oauth`"),
    ] {
        let file = CLEAN.replace(right, wrong);
        for saved in [format!("\u{feff}{}", file.replace('\n', "\r\n")), file] {
            shell.write("w.json", saved);
            shell.run("toolway -c w.json tools").await.ended(5, "toolway: w.json: line ").ended(5, message);
        }
    }
    shell.write("w.json", b"{\n\"name\": \"caf\xe9\"}");
    shell.run("toolway -c w.json tools").await.ended(5, "line 2, column 13: this is not UTF-8");
    shell.write("w.json", "[".repeat(100_000));
    shell.run("toolway -c w.json tools").await.ended(5, "nesting");
    shell.run("toolway -c /dev/zero tools").await.ended(5, "limit of 8 MiB");
    shell.run("toolway -c absent.json tools").await.ended(5, "absent.json: No such file");
    shell.run("toolway --config").await.ended(2, "needs a file");
    assert!(server.seen("tools/list").is_empty());
}

#[tokio::test]
async fn a_key_that_means_nothing_is_named_and_passed_over() {
    let (_server, shell) = setup().await;
    shell.write("w.json", CLEAN.replace("pretty_json", "prety_json"));
    shell.run("toolway -c w.json echo").await.ended(0, "line 15, column 5: `cli.prety_json` means nothing");
}
