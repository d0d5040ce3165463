//! `install`, `list` and `remove`.

use toolway_tests::fixture::authority::bearer;

use super::*;

#[tokio::test]
async fn install_makes_a_link_and_a_private_config_and_a_token_stays_as_typed() {
    let server = Fixture::start(json!({})).await;
    let shell = Shell::new();
    let shell = shell.with("URL", &server.url()).with("LATER", "from the environment");
    for (given, sent) in [
        (r#"'a"$b $$ `c` \d'"#, r#"a"$b $$ `c` \d"#),
        ("- <<<'from stdin'", "from stdin"),
        ("'${LATER}'", "from the environment"),
    ] {
        shell.run(&format!("toolway install s --force --url $URL --token {given}")).await.ended(0, "Try `s --help`");
        shell.run("s echo").await.ok();
        assert_eq!(bearer(&server.seen("tools/call").pop().unwrap()), sent);
    }
    assert!(shell.path(".toolway/bin/s").is_symlink() && shell.read(".toolway/configs/s.json").contains("${LATER}"));
    assert_eq!((shell.mode(".toolway/configs/s.json"), shell.mode(".toolway/configs")), (0o600, 0o700));
    assert_eq!(shell.run("s version").await.ok(), shell.run("toolway version").await.ok());
}

#[tokio::test]
async fn toolway_home_moves_the_files_and_the_printed_path_line_works() {
    let server = Fixture::start(json!({})).await;
    let shell = Shell::new();
    let shell = shell.with("TOOLWAY_HOME", shell.path("it's $(odd)").to_str().unwrap());
    let installed = shell.run(&format!("toolway install s --url {}", server.url())).await;
    let export = installed.stderr.lines().find(|line| line.contains("export PATH")).unwrap();
    assert_eq!(shell.run(&format!("{export}; s count")).await.said(), "1");
    assert!(!shell.path(".toolway").exists());
}

#[tokio::test]
async fn list_shows_each_command_and_remove_takes_it_away_with_or_without_its_config() {
    let server = Fixture::start(json!({})).await;
    let shell = Shell::new();
    let url = server.url();
    let auth = json!({"type": "bearer", "token": "${UNSET}"});
    shell.write("old.json", json!({"server": {"url": format!("{url}?key=hidden")}, "auth": auth}).to_string());
    shell.run("toolway install copied --from-config old.json").await.ended(0, "UNSET is not set");
    assert_eq!(shell.read(".toolway/configs/copied.json"), shell.read("old.json"));
    shell.run(&format!("toolway install keyless --url {url}")).await.ok();
    shell.run("toolway remove keyless --keep-config").await.ended(0, "kept its config");
    shell.run("keyless count").await.ended(127, "not found");
    shell.write(".toolway/configs/torn.json", "{");
    assert_eq!(
        shell.run("toolway list").await.ended(0, "torn.json: line 1").rows(),
        [
            "NAME WRAPPER AUTH EXPIRES URL",
            &format!("copied yes bearer - {url}"),
            &format!("keyless no none - {url}"),
            "torn no unknown - -"
        ]
    );

    shell.run("toolway install keyless").await.ok();
    assert_eq!(shell.run("keyless count").await.said(), "1");
    shell.run("toolway remove keyless && toolway remove torn").await.ok();
    shell.run("toolway remove keyless").await.ended(2, "not installed");
    let listed = shell.run("toolway list --json").await.json();
    let row = json!({"name": "copied", "wrapper": true, "auth": "bearer", "expires_at": null,
        "refreshable": false, "url": url});
    assert_eq!((listed, shell.path(".toolway/bin/keyless").is_symlink()), (json!({"data": [row]}), false));
}

#[tokio::test]
async fn list_shows_no_key_that_is_written_in_a_url() {
    let shell = Shell::new();
    for (written, shown) in [
        ("https://example.com/s/Zk81mQ2vX7pL4nR9tB3wY6/mcp", "https://example.com/s/[redacted]/mcp"),
        ("${BASE}/Zk81mQ2vX7pL4nR9tB3wY6?team=7", "${BASE}/[redacted]"),
        ("https://ann:open-sesame@example.com/mcp", "https://ann:[redacted]@example.com/mcp"),
        ("https://example.com/${WEATHER_KEY}/v2/mcp", "https://example.com/${WEATHER_KEY}/v2/mcp"),
    ] {
        shell.write(".toolway/configs/s.json", json!({"server": {"url": written}}).to_string());
        assert_eq!(shell.run("toolway list --json").await.json()["data"][0]["url"], shown);
    }
}

#[tokio::test]
async fn an_install_that_is_refused_loses_nothing() {
    let server = Fixture::start(json!({})).await;
    let shell = Shell::straight_to(&server).await.with("URL", &server.url());
    shell.write("torn.json", "{\"server\": 5}");
    shell.write(".toolway/bin/mine", "a script");
    for (arguments, code, cause) in [
        ("s --url $URL/other", 1, "--force replaces it"),
        ("s --force --from-config torn.json", 5, "torn.json: line 1, column 12"),
        ("s --force --url ${URL/http/ftp}", 2, "--url is not a URL"),
        (r"s --force --url $URL --token $'a\nb'", 2, "--token holds a character"),
        ("s --force --url $URL --token ''", 2, "--token is empty"),
        ("s --force --url $URL --token a --oauth", 2, "cannot be used with"),
        ("mine --force --url $URL", 1, "is in the way"),
        ("../up --url $URL", 2, "cannot be a command's name"),
        ("toolway --url $URL", 2, "Toolway's own name"),
    ] {
        shell.run(&format!("toolway install {arguments}")).await.ended(code, cause);
    }
    shell.run("toolway remove mine").await.ended(2, "not installed");
    assert_eq!(shell.run("ls .toolway/configs").await.ok(), "s.json\n");
    assert_eq!((shell.run("s count").await.said(), shell.read(".toolway/bin/mine")), ("1".into(), "a script".into()));
}

#[tokio::test]
async fn a_command_for_the_gateways_server_stores_no_key_and_takes_the_gateways_path() {
    let app = App::start().await;
    let _server = app.fixture("s", json!({}), json!({"disabled_tools": ["echo"]})).await;
    let shell = Shell::at(&app);
    shell.run("toolway install absent").await.ended(2, "give --url");
    shell.run("toolway install short --server s").await.ok();
    let stored: Value = serde_json::from_str(&shell.read(".toolway/configs/short.json")).unwrap();
    assert_eq!(stored, json!({"name": "short", "gateway": {"server": "s"}}));
    assert_eq!(shell.run("toolway list").await.rows()[1], "short yes gateway - gateway:s");

    shell.run("short echo").await.ended(2, "there is no tool `echo`");
    for (variables, count) in [("", "1"), ("", "2"), ("TOOLWAY_USER=ann", "1"), ("TOOLWAY_SESSION=chat", "1")] {
        assert_eq!(shell.run(&format!("{variables} short count")).await.said(), count);
    }
    assert_eq!(shell.run("toolway call --user ann s count").await.said(), "2");
    for line in ["TOOLWAY_USER= short count", r"toolway call --user $'a\r\nb: c' s count"] {
        shell.run(line).await.ended(2, "cannot be the value of --user");
    }
}
