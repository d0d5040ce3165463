//! Tests of each client's file format. The end-to-end tests check that an imported setting reaches its server.

use serde_json::{Value, json};

use super::{ConfigFile, Reference, SyntaxError, entries};

const URL: &str = "https://mcp.example.com/mcp";

fn users_variable(reference: &Reference) -> Result<String, String> {
    match (&*reference.name, reference.default) {
        ("KEY" | "INPUT_API_KEY", _) => Ok("k3y".into()),
        ("TRICKY", _) => Ok("${KEY}".into()),
        (name, default) => default.map(str::to_owned).ok_or_else(|| format!("{name} is not set")),
    }
}

/// Each server's name, with its settings or with the reason why it is skipped.
fn read(file: &str) -> Vec<(String, Value)> {
    let is_literal = false;
    let settings = |entry: super::Entry| match entry.convert(&users_variable, is_literal) {
        Ok(converted) => {
            let mut settings = converted.to_entry();
            settings.as_object_mut().unwrap().retain(|_, value| *value != json!(false) && *value != json!([]));
            (entry.name, settings)
        }
        Err(error) => (entry.name, error.to_string().into()),
    };
    entries(file).unwrap().into_iter().map(settings).collect()
}

fn server(entry: &Value) -> Value {
    read(&json!({"mcpServers": {"s": entry}}).to_string()).remove(0).1
}

fn at_url(mut members: Value) -> Value {
    members["url"] = URL.into();
    members
}

fn mcp_remote(flags: &[&str]) -> Value {
    json!({"command": "npx", "args": ([&["-y", "mcp-remote@0.1", URL], flags].concat())})
}

#[track_caller]
fn assert_skipped(entry: &Value, cause: &str) {
    let outcome = server(entry);
    assert!(outcome.as_str().is_some_and(|reason| reason.contains(cause)), "{entry} gives {outcome}");
}

#[test]
fn every_layout_gives_the_same_server() {
    let json = [
        r#"{"numStartups": 3, "mcpServers": {}, "projects": {"/a": {"mcpServers": {"web": @}}, "/b": {}}}"#,
        r#"{"projects": {"/a": {"history": ["cut \ud83d", "\\ud83d \ud83d\ude00"], "mcpServers": {"web": @}}}}"#,
        r#"{"$schema": "x", "web": @}"#,
        r#"{"context_servers": {"web": @}, "theme": {"mode": "dark"}}"#,
        r#"{"server": {"port": 4096}, "mcp": {"web": @}}"#,
        r#"{"mcp": {"servers": {"web": @}, "timeout": {"startup": 5}}}"#,
        r#"{"amp.mcpServers": {"web": @}}"#,
        r#"{"customizations": {"vscode": {"mcp": {"servers": {"web": @}}}}}"#,
        r#"{"folders": [], "settings": {"mcp": {"servers": {"web": @}}}}"#,
        r#"{"mcpServers": {"_comment": "mine", "mcpServers": {"web": @}}}"#,
        r#"{"mcpServers": {"web": {"transport": @}}}"#,
        r#""web": @, // pasted"#,
        r#""mcpServers": {"web": @}"#,
        r#"{"mcp_servers": [{"name": "web", "type": "url", "url": "URL"}]}"#,
        r#"{"name": "web", "url": "URL"}"#,
        r#"{"name": "io.example/web", "remotes": [{"type": "sse", "url": "https://old"}, {"url": "URL"}]}"#,
        r#"{"server": {"name": "com.web/mcp", "remotes": [@]}, "_meta": {}}"#,
        r#"{"servers": [{"server": {"name": "io.example/web", "remotes": [@]}}], "metadata": {"count": 1}}"#,
    ];
    let toml = [
        "# mine\r\nmodel = 'x'\r\n[projects.\"/a\"]\r\ntrust_level = 'trusted'\r\n[mcp_servers.web]\r\nurl = 'URL'\r\n",
        "\u{feff}[mcp_servers.\"web\"]\nurl = \"URL\"\nstartup_timeout_sec = 1.5",
        "[[mcp_servers]]\nname = 'web'\ntransport = 'streamable-http'\nurl = 'URL'",
    ];
    for file in json.into_iter().chain(toml) {
        let file = file.replace('@', r#"{"type": "http", "url": "URL"}"#).replace("URL", URL);
        assert_eq!(read(&file), [("web".into(), json!({"url": URL}))], "{file}");
    }
}

#[test]
fn a_file_without_a_server_is_an_error_that_says_why() {
    for (file, cause) in [
        (r#"{"mcpServers": {}}"#, "no server was found"),
        (r#"{"projects": {"/a": {"mcpServers": {}}}}"#, "no server was found"),
        (r#"{"name": "app", "repository": {"url": "https://example.com"}}"#, "no server was found"),
        (r#"{"openapi": "3.1.0", "servers": [{"url": "https://example.com"}]}"#, "no server was found"),
        ("model = 'x'", "no server was found"),
        (r#"{"name": "plugin", "mcpServers": "./servers.json"}"#, "in ./servers.json"),
        (r#"{"url": "https://example.com"}"#, "has no name"),
        ("mcpServers:\n  - name: web", "neither JSON nor TOML"),
        ("[mcp_servers.web]\nbearer_token = hunter2", "line 2 column 16"),
        ("{“mcpServers”: {}}", "curly quotes"),
        ("```json\n{}\n```", "remove the ``` lines"),
        (r#"{"mcpServers": {"a": {"command": "C:\Program"}}}"#, "each backslash twice"),
        (&format!("a = {}", "[".repeat(100_000)), "neither JSON nor TOML"),
        (&"a = 1\n".repeat(200_000), "1 MiB"),
    ] {
        let message = entries(file).err().unwrap().to_string();
        assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
    }
}

#[test]
fn a_json_mistake_is_told_from_other_syntax_errors() {
    let error = |text: &str| ConfigFile::parse(text).err().unwrap();
    assert!(matches!(error(r#"{"a" 1}"#), SyntaxError::InvalidJson { hint: None, .. }));
    assert!(matches!(
        error(r#"{"a": "\d"}"#),
        SyntaxError::InvalidJson { hint: Some("write each backslash twice"), .. }
    ));
    assert!(matches!(error("a = b"), SyntaxError::InvalidToml { .. }));
}

#[test]
fn projects_share_an_equal_server_but_not_a_name() {
    let one = json!({"url": URL});
    let other = json!({"url": "https://other.example.com/"});
    let file = json!({"mcpServers": {"web": one}, "projects": {
        "/src/a": {"mcpServers": {"web": one}},
        "C:\\src\\shop": {"mcpServers": {"web": other}, "disabledMcpServers": ["web"]},
    }});
    let disabled = json!({"url": other["url"], "disabled": true});
    assert_eq!(read(&file.to_string()), [("web".into(), one), ("web-shop".into(), disabled)]);
}

#[test]
fn a_broken_server_in_a_bare_map_is_reported() {
    let file = json!({"good": {"url": URL}, "misspelt": {"ulr": URL}});
    assert_eq!(read(&file.to_string())[1].1, "the entry has neither `url` nor `command`");
}

#[test]
fn a_server_that_gemini_excludes_is_disabled() {
    let file = json!({"mcp": {"excluded": ["b"]}, "mcpServers": {"a": {"url": URL}, "b": {"url": URL}}});
    let disabled: Vec<_> = read(&file.to_string()).iter().map(|(_, it)| it["disabled"] == true).collect();
    assert_eq!(disabled, [false, true]);
}

#[test]
fn every_spelling_of_a_command_is_the_same() {
    let env = json!({"API_KEY": "$KEY"});
    for entry in [
        json!({"command": {"path": "uvx", "args": ["time"], "env": env}, "settings": {}}),
        json!({"source": "custom", "command": "uvx", "args": ["time"], "env": env, "url": ""}),
        json!({"type": "local", "command": ["uvx", "time"], "environment": {"API_KEY": "{env:KEY}"}}),
        json!({"transport": {"type": "stdio", "command": "uvx", "args": ["time"], "env": env}}),
        json!({"command": "uvx time", "env": [{"name": "API_KEY", "value": "k3y"}]}),
        json!({"command": "cmd", "args": ["/c", "uvx", "time"], "env": {"API_KEY": "%KEY%"}}),
    ] {
        assert_eq!(server(&entry), json!({"command": "uvx", "args": ["time"], "env": {"API_KEY": "k3y"}}), "{entry}");
    }
}

#[test]
fn a_variable_that_a_command_inherits_is_filled() {
    for entry in [
        json!({"command": "x", "env_vars": ["KEY"]}),
        json!({"command": "x", "env_vars": [{"name": "KEY", "source": "local"}]}),
        json!({"command": "docker", "args": ["run", "-e", "KEY", "-e", "LOG_LEVEL", "-e", "A_TOKEN=b", "image"]}),
    ] {
        assert_eq!(server(&entry)["env"], json!({"KEY": "k3y"}), "{entry}");
    }
}

#[test]
fn every_spelling_of_a_bearer_token_is_the_same() {
    let header = json!({"Authorization": "Bearer $KEY"});
    for entry in [
        json!({"httpUrl": URL, "headers": header}),
        at_url(json!({"Headers": header, "oauth": false})),
        at_url(json!({"headers": header, "oauth": {}})),
        at_url(json!({"requestInit": {"headers": header}})),
        at_url(json!({"http_headers": header})),
        at_url(json!({"headers": {"Authorization": "Bearer ${input:api-key}", "X-Key": "${UNSET:-}"}})),
        at_url(json!({"headers": {"Authorization": "Bearer ${OWN}"}, "env": {"OWN": "${KEY}"}})),
        at_url(json!({"bearer_token_env_var": "KEY"})),
        at_url(json!({"auth": "bearer", "bearerTokenEnv": "KEY"})),
        at_url(json!({"authorization_token": "k3y"})),
        at_url(json!({"auth": "k3y"})),
        mcp_remote(&["3334", "--header=Authorization: Bearer ${KEY}", "--allow-http"]),
        json!({"command": format!("npx mcp-remote {URL} --header Authorization:${{A}}"), "env": {"A": "Bearer k3y"}}),
        json!({"command": "npx", "args": ["-y", "supergateway", "--streamableHttp", URL, "--oauth2Bearer", "k3y"]}),
        json!({"command": "uvx", "args": ["mcp-proxy", "-H", "Authorization", "Bearer k3y", URL]}),
        json!({"command": "mcp-proxy", "args": [URL], "env": {"API_ACCESS_TOKEN": "k3y"}}),
    ] {
        assert_eq!(server(&entry), json!({"url": URL, "auth": {"type": "bearer", "token": "k3y"}}), "{entry}");
    }
}

#[test]
fn codex_headers_join_its_token() {
    let entry = json!({"http_headers": {"A": "1"}, "env_http_headers": {"B": "KEY"}, "bearer_token_env_var": "KEY"});
    assert_eq!(server(&at_url(entry))["auth"]["headers"], json!({"A": "1", "B": "k3y", "Authorization": "Bearer k3y"}));
}

#[test]
fn what_a_variable_holds_is_not_filled_again() {
    for entry in
        [at_url(json!({"bearer_token": "$TRICKY"})), mcp_remote(&["--header", "Authorization: Bearer $TRICKY"])]
    {
        assert_eq!(server(&entry)["auth"]["token"], "${KEY}");
    }
}

#[test]
fn every_spelling_of_an_oauth_client_is_the_same() {
    for entry in [
        at_url(json!({"oauth": {"clientId": "c", "clientSecret": "${KEY}", "scopes": "a b", "callbackPort": 8080}})),
        at_url(json!({"oauth": {"enabled": true, "clientId": "c", "clientSecret": "$KEY", "scopes": ["a", "b"]}})),
        at_url(json!({"oauth": {"clientId": "c", "clientSecret": "{env:KEY}", "scope": "a b"}})),
        at_url(json!({"oauth": {"client_id": "c", "client_secret": "k3y"}, "scopes": ["a", "b"]})),
        at_url(json!({"auth": {"CLIENT_ID": "c", "CLIENT_SECRET": "${env:KEY}", "scopes": ["a", "b"]}})),
        at_url(
            json!({"auth": {"type": "oauth", "client_id": "c", "client_secret": "k3y", "scopes": ["a b"], "token": ""}}),
        ),
        at_url(json!({"oauthClientId": "c", "oauthClientSecret": "k3y", "oauthScopes": ["a", "b"]})),
        mcp_remote(&[
            "--static-oauth-client-info",
            r#"{"client_id": "c", "client_secret": "$KEY"}"#,
            "--static-oauth-client-metadata",
            r#"{"scope": "a b"}"#,
        ]),
    ] {
        let expected = json!({"type": "oauth", "client_id": "c", "client_secret": "k3y", "scopes": ["a", "b"]});
        assert_eq!(server(&entry)["auth"], expected, "{entry}");
    }
}

#[test]
fn geminis_endpoints_replace_discovery() {
    let login = "https://id.example.com/login";
    let token = "https://id.example.com/token";
    let oauth = json!({"clientId": "c", "authorizationUrl": login, "tokenUrl": token, "audiences": ["a", "b"]});
    let expected = json!({"type": "oauth", "client_id": "c", "authorization_endpoint": login, "token_endpoint": token,
        "authorization_params": {"audience": "a b"}});
    assert_eq!(server(&at_url(json!({"oauth": oauth})))["auth"], expected);
}

#[test]
fn a_resource_becomes_a_parameter_of_the_login() {
    let resource = "https://shop.example.com/";
    for (entry, expected) in [
        (at_url(json!({"oauth_resource": resource})), json!(resource)),
        (json!({"command": "mcp-remote", "args": ["--resource", resource, URL]}), json!(resource)),
        (mcp_remote(&["--disable-resource-parameter"]), Value::Null),
    ] {
        let auth = json!({"type": "oauth", "authorization_params": {"resource": expected}});
        assert_eq!(server(&entry), json!({"url": URL, "auth": auth}), "{entry}");
    }
}

#[test]
fn oauth_without_a_client_registers_itself_unless_it_is_off() {
    for (members, auth) in [
        (json!({"oauth": {}}), json!({"type": "oauth"})),
        (json!({"auth": "oauth"}), json!({"type": "oauth"})),
        (json!({"authProviderType": "dynamic_discovery"}), json!({"type": "oauth"})),
        (json!({"oauth": {"enabled": false, "clientId": "c"}}), Value::Null),
    ] {
        let imported = server(&at_url(members));
        assert_eq!(imported["url"], URL, "{imported}");
        assert_eq!(imported["auth"], auth);
    }
}

#[test]
fn a_credential_that_cannot_be_carried_over_skips_its_server() {
    for (members, cause) in [
        (json!({"headers": {"Authorization": "Bearer $UNSET"}}), "UNSET is not set"),
        (json!({"headers": {"Authorization": "Bearer ${UNSET:-}"}}), "no credential"),
        (json!({"headers": {"X-Api-Key": ""}}), "no credential"),
        (json!({"headers": {"Authorization": "Bearer YOUR_GITHUB_PAT"}}), "blank from an example"),
        (json!({"headers": {"X-Api-Key": "<api key>"}}), "blank from an example"),
        (json!({"headers": {"Authorization": "Bearer a"}, "bearer_token": "b"}), "twice"),
        (json!({"headers": "Authorization: Bearer a"}), "an object of names"),
        (json!({"headersHelper": "./sign.sh"}), "`headersHelper`"),
        (json!({"accessToken": "a"}), "`accessToken`"),
        (json!({"bearer_token_env_var": "ghp_16C7e42F292c6912E7710c83"}), "name of a variable"),
        (json!({"authProviderType": "google_credentials"}), "googlecredentials"),
        (json!({"auth": {"username": "a", "password": "b"}}), "`auth` has no"),
        (json!({"auth": {"type": "bearer"}}), "`auth` has no"),
        (json!({"oauth": {"clientId": "c"}, "headers": {"X-Team": "a"}}), "both OAuth and `headers`"),
        (json!({"oauth": {"clientId": "c", "clientSecretEnv": "KEY"}}), "`oauth.clientSecretEnv`"),
        (json!({"oauth": {"clientId": "c", "clientSecret": "s", "issuer": "https://id"}}), "`oauth.issuer`"),
    ] {
        assert_skipped(&at_url(members), cause);
    }
    for (flags, cause) in [
        (&["--header", "Authorization:", "Bearer k3y"][..], "no credential"),
        (&["--header", "Authorization", "Bearer k3y"], "Name: value"),
        (&["--header"], "has no value"),
        (&["--header-file", "headers.txt"], "`--header-file`"),
        (&["--static-oauth-client-info", "@client.json"], "a file is not read"),
    ] {
        assert_skipped(&mcp_remote(flags), cause);
    }
    assert_skipped(&json!({"url": "https://example.com/{api_key}/mcp"}), "its URL still has a blank");
    assert_skipped(&json!({"command": "x", "env": {"API_KEY": "your-key-here"}}), "`API_KEY` still has a blank");
    assert_skipped(&json!({"command": "docker", "args": ["run", "-e", "GH_TOKEN", "image"]}), "GH_TOKEN is not set");
}

#[test]
fn a_proxy_that_serves_a_program_stays_a_command() {
    let entry = json!({"command": "npx", "args": ["supergateway", "--stdio", "x", "--baseUrl", URL]});
    assert_eq!(server(&entry), entry);
}

#[test]
fn every_list_of_tools_becomes_disabled_tools() {
    for (entry, expected) in [
        (at_url(json!({"enabled_tools": ["a", "b"], "disabled_tools": ["b"]})), json!(["*", "!a"])),
        (at_url(json!({"includeTools": ["a(x)"]})), json!(["*", "!a"])),
        (at_url(json!({"tools": ["a"]})), json!(["*", "!a"])),
        (at_url(json!({"tools": ["*"]})), Value::Null),
        (mcp_remote(&["--ignore-tool", "delete*"]), json!(["delete*"])),
    ] {
        let imported = server(&entry);
        assert_eq!(imported["url"], URL, "{entry} gives {imported}");
        assert_eq!(imported["disabled_tools"], expected, "{entry}");
    }
}

#[test]
fn a_registrys_inputs_are_filled_or_skip_the_server() {
    let with = |remote: Value| read(&json!({"name": "io.example/s", "remotes": [remote]}).to_string()).remove(0).1;
    let filled = with(json!({
        "url": "https://{region}.example.com/mcp", "variables": {"region": {"default": "eu"}},
        "headers": [{"name": "Authorization", "value": "Bearer {api_key}"}, {"name": "X-Optional"}],
    }));
    assert_eq!(filled, json!({"url": "https://eu.example.com/mcp", "auth": {"type": "bearer", "token": "k3y"}}));
    for switch in ["isRequired", "isSecret", "is_secret"] {
        assert_eq!(with(at_url(json!({"headers": [{"name": "X-Key", switch: true}]}))), "INPUT_X_KEY is not set");
    }
    let only_packages = read(r#"{"name": "io.example/s", "packages": [{"identifier": "s"}]}"#).remove(0).1;
    assert!(only_packages.as_str().unwrap().contains("no `remotes`"));
}

#[test]
fn variables_cannot_multiply_a_file() {
    let entry = json!({"url": "${A}".repeat(2000), "env": {"A": "a".repeat(1000)}});
    assert_skipped(&entry, "more than 1 MiB");
}

#[test]
fn a_credential_that_nothing_reads_skips_its_server() {
    let beside_proxy = |key: &str, value: Value| {
        let mut entry = mcp_remote(&[]);
        entry[key] = value;
        entry
    };
    for entry in [
        at_url(json!({"env": {"API_KEY": "a-long-key"}})),
        at_url(json!({"options": {"headers": {"X-Api-Key": "${KEY}"}}})),
        at_url(json!({"args": ["--header", "Authorization: Bearer a"]})),
        beside_proxy("headers", json!({"Authorization": "Bearer a"})),
        beside_proxy("env", json!({"AUTH_TOKEN": "a-long-key"})),
        json!({"command": "wiki", "settings": {"api_key": "a-long-key"}}),
    ] {
        assert_skipped(&entry, "holds a credential");
    }
    let used = json!({"url": format!("{URL}?key=${{API_KEY}}"), "env": {"API_KEY": "a-long-key"}});
    assert_eq!(server(&used)["url"], format!("{URL}?key=a-long-key"));
    assert_eq!(server(&at_url(json!({"permissions": {"get_token": "allow"}})))["url"], URL);
}

#[test]
fn a_value_that_only_stands_for_a_credential_skips_its_server() {
    let with_token = |token: &str| at_url(json!({"headers": {"Authorization": format!("Bearer {token}")}}));
    for blank in ["ghp_xxxxxxxx", "sk-...", "****", "REPLACE_ME", "TOKEN_HERE", "API_KEY", "xxx"] {
        assert_skipped(&with_token(blank), "blank from an example");
    }
    for reference in ["op://vault/item/key", "`gh auth token`", "{{ env.KEY }}", "${KEY"] {
        assert_skipped(&with_token(reference), "only its own client");
    }
    assert_skipped(&at_url(json!({"headers": {"Authorization": null}})), "no credential");
    assert_skipped(&json!({"url": format!("{URL}?key=${{A}}"), "env": {"A": "a#b"}}), "percent-encode");
    assert_eq!(server(&at_url(json!({"auth": "oauth2"})))["auth"]["type"], "oauth");
}

#[test]
fn a_command_line_in_one_word_is_split() {
    let line = format!(r#"npx mcp-remote {URL} --header "X-Team: a b" "X-Key: k""#);
    let proxied = server(&json!({"command": "cmd", "args": ["/c", line]}));
    assert_eq!(proxied["auth"]["headers"], json!({"X-Team": "a b", "X-Key": "k"}));
    let local = server(&json!({"command": r#"node C:\wiki\main.js "C:\My Files""#, "args": []}));
    assert_eq!(local, json!({"command": "node", "args": [r"C:\wiki\main.js", r"C:\My Files"]}));
}

#[test]
fn a_name_belongs_to_one_server() {
    let twice = read(r#"{"mcpServers": {"a": {"command": "old"}, "a": {"command": "new"}}}"#);
    assert!(twice[0].1.as_str().unwrap().contains("this name twice"), "{}", twice[0].1);
    assert_eq!(twice[1].1, json!({"command": "new"}));
    let db = |command: &str| json!({"mcpServers": {"db": {"command": command}}});
    let file = json!({"projects": {"/shop": db("a"), "/a/shop": db("b"), "/b/shop": db("c")}});
    let names: Vec<_> = read(&file.to_string()).into_iter().map(|(name, _)| name).collect();
    assert_eq!(names, ["db", "db-shop", "db-shop-2"]);
}

#[test]
fn opencodes_switches_disable_tools() {
    let file = json!({"mcp": {"a": {"url": URL}}, "tools": {"a_delete": false, "a_read": true, "ab_send": false}});
    assert_eq!(read(&file.to_string())[0].1["disabled_tools"], json!(["delete"]));
}

#[test]
fn a_status_line_is_no_server() {
    let file = r#"{"statusLine": {"type": "command", "command": "s.sh"}, "permissions": {}}"#;
    assert!(entries(file).err().unwrap().to_string().contains("no server was found"));
}
