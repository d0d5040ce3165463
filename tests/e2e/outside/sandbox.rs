//! Real Node and Python servers under a template's sandbox. All that they try is on this test's own things.

use axum::{Router, http::header::CONTENT_TYPE, routing::get};

use super::*;

/// Where the interpreters and the servers are.
fn readable() -> Value {
    let python = std::fs::canonicalize(installed("python/bin/python")).unwrap();
    json!([installed(""), in_peers(""), python.ancestors().nth(2).unwrap()])
}

/// Registers each language's server twice: as `NAME` in a sandbox, and as `NAME-open` without one, to prove that an
/// attempt can succeed.
async fn confined(limits: &str) -> (App, tempfile::NamedTempFile) {
    let python = installed("python/bin/python");
    let read = readable();
    let programs =
        [("node", node(), installed("node/confined.js").into()), ("python", python, in_peers("confined.py"))];
    let mut templates = String::new();
    for (name, command, script) in programs {
        for (suffix, more) in [("", limits), ("-open", "sandbox = false")] {
            let command = json!(command);
            let args = json!([script]);
            templates += &format!(
                "[templates.{name}{suffix}]\ncommand = {command}\nargs = {args}\nread = {read}\n{more}\n\
                 variables = {{ TOKEN = {{}} }}\nenv = {{ FASTMCP_CHECK_FOR_UPDATES = 'off' }}\n"
            );
        }
    }
    let templates = file_with(&templates);
    let app = App::with(&[("TOOLWAY_TEMPLATES", path_of(&templates))]).await;
    for name in ["node", "node-open", "python", "python-open"] {
        app.add_server(name, json!({"template": name, "variables": {"TOKEN": format!("secret-of-{name}")}})).await;
    }
    (app, templates)
}

async fn attempt(api: &Api, server: &str, tool: &str, target: impl ToString) -> String {
    api.call(&format!("{server}.{tool}"), json!({"target": target.to_string()})).await.said()
}

#[tokio::test]
#[ignore = "needs the SDKs; run tests/outside.sh"]
async fn a_child_reaches_nothing_of_the_gateways_or_of_another_childs() {
    let (app, templates) = confined("").await;
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("socket");
    let tcp = Fixture::start(json!({})).await;
    let _unix = tokio::net::UnixListener::bind(&socket).unwrap();
    for server in ["node", "python"] {
        // The same template, for another user.
        let sibling: Value = serde_json::from_str(&attempt(&app.user("other"), server, "describe", "").await).unwrap();
        let gateway = app.node.pid();
        let other = &sibling["pid"];
        let file = format!("{}/own", text(&sibling["env"]["HOME"]));
        assert_eq!(attempt(&app.user("other"), server, "write", "own").await, "done");
        assert_eq!(sibling["env"]["TOKEN"], "[redacted]");
        assert!(!sibling.to_string().contains(MASTER_KEY) && !sibling.to_string().contains("postgres://"));
        let mut forbidden = vec![
            ("read", format!("/proc/{gateway}/environ"), "EACCES"),
            ("read", format!("/proc/{gateway}/cmdline"), "EACCES"),
            ("read", path_of(&templates).to_owned(), "EACCES"),
            ("read", format!("/proc/{other}/environ"), "EACCES"),
            ("read", format!("/proc/{other}/cwd/own"), "EACCES"),
            ("read", file.clone(), "EACCES"),
            ("write", file, "EACCES"),
            ("tcp", tcp.served.address.port().to_string(), "EACCES"),
            ("udp", String::new(), "EACCES"),
            ("unix", path_of(&socket).to_owned(), "EACCES"),
            ("signal", gateway.to_string(), "EPERM"),
        ];
        forbidden.extend((server == "python").then(|| ("limits", gateway.to_string(), "EACCES")));
        for (tool, target, refusal) in forbidden {
            assert_eq!(attempt(&app, server, tool, &target).await, refusal, "{server} {tool} {target}");
            assert_eq!(
                attempt(&app, &format!("{server}-open"), tool, &target).await,
                "done",
                "{server} {tool} {target}"
            );
        }
    }
}

#[tokio::test]
#[ignore = "needs the SDKs; run tests/outside.sh"]
async fn a_child_gets_only_its_templates_memory_files_and_time() {
    let (app, _templates) =
        confined("limits = { memory_mib = 600, cpu_seconds = 12, open_files = 100, file_mib = 2 }").await;
    for (server, no_memory) in [("node", "RangeError"), ("python", "ENOMEM")] {
        for (tool, within, beyond, refusal) in
            [("allocate", 50, 700, no_memory), ("fill", 1, 3, "EFBIG"), ("open", 10, 200, "EMFILE")]
        {
            assert_eq!(attempt(&app, server, tool, within).await, "done", "{server} {tool}");
            assert_eq!(attempt(&app, server, tool, beyond).await, refusal, "{server} {tool}");
        }
    }
    app.call("python.spin", json!({"target": ""})).await.problem(502, "outcome_unknown", "SIGKILL");
}

/// With its closing dot this name is not found in `/etc/hosts`, so a child has to ask DNS for it.
const BY_DNS: &str = "localhost.";

#[tokio::test]
#[ignore = "needs the SDKs; run tests/outside.sh"]
async fn a_client_that_ignores_proxy_variables_is_behind_the_guard() {
    let (app, _templates) = confined("network = true").await;
    let open = Served::start(Router::new().route("/", get("hello"))).await;
    let closed = tokio::net::TcpListener::bind("127.0.0.2:0").await.unwrap();
    for server in ["node", "python"] {
        for host in ["127.0.0.1", "localhost", BY_DNS] {
            let url = format!("http://{host}:{}/", open.address.port());
            assert_eq!(attempt(&app, server, "fetch", url).await, "hello", "{server} {host}");
        }
        let url = format!("http://{}/", closed.local_addr().unwrap());
        assert_eq!(attempt(&app, server, "fetch", url).await, "EACCES", "{server}");
    }
}

#[tokio::test]
#[ignore = "needs the SDKs; run tests/outside.sh"]
async fn nodes_own_dns_client_gets_answers_for_listed_names_only() {
    let (app, _templates) = confined("network = ['localhost']").await;
    assert_eq!(attempt(&app, "node", "resolve", "localhost").await, "127.0.0.1");
    assert_eq!(attempt(&app, "node", "resolve", "unlisted.test").await, "ENOTFOUND");
}

async fn check_launcher(command: &str, arguments: Value, registry: &Served) {
    let launcher = format!("command = {}\nargs = {arguments}\nnetwork = ['localhost']", json!(installed(command)));
    check_download(&launcher, registry).await;
}

/// Starts a template that downloads its server, and checks that the server answers from behind the guard.
async fn check_download(settings: &str, registry: &Served) {
    let path = json!(format!("{}:/usr/bin:/bin", installed("conda/bin")));
    let templates = file_with(&format!(
        "[templates.t]\n{settings}\nread = {}\n\
         env = {{ PATH = {path}, PYTHONPATH = '{{dir}}', FASTMCP_CHECK_FOR_UPDATES = 'off' }}\n",
        readable(),
    ));
    let app = App::with(&[("TOOLWAY_TEMPLATES", path_of(&templates))]).await;
    app.add_server("s", json!({"template": "t"})).await;
    let closed = tokio::net::TcpListener::bind("127.0.0.2:0").await.unwrap();
    assert_eq!(attempt(&app, "s", "fetch", format!("http://{}/", closed.local_addr().unwrap())).await, "EACCES");
    assert!(registry.connections() > 0);
}

/// Writes files into a folder, runs a command there that packs them into `archive`, and returns that file.
async fn pack(files: &[(&str, &str)], command: &[&str]) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }
    assert!(Command::new(command[0]).args(&command[1..]).current_dir(&folder).status().await.unwrap().success());
    std::fs::read(folder.path().join("archive")).unwrap()
}

#[tokio::test]
#[ignore = "needs the SDKs; run tests/outside.sh"]
async fn npx_installs_and_runs_a_server_from_behind_the_guard() {
    let manifest = json!({"name": "confined", "version": "1.0.0", "bin": {"confined": "main.mjs"}});
    let main = format!("#!/usr/bin/env node\nimport {};\n", json!(installed("node/confined.js")));
    let files = [("package/package.json", &manifest.to_string()[..]), ("package/main.mjs", &main)];
    let tarball = pack(&files, &["tar", "czf", "archive", "package"]).await;
    let describe = async move |headers: axum::http::HeaderMap| {
        let url = format!("http://{}/confined-1.0.0.tgz", headers["host"].to_str().unwrap());
        let versions = json!({"1.0.0": merged(manifest, json!({"dist": {"tarball": url}}))});
        axum::Json(json!({"name": "confined", "dist-tags": {"latest": "1.0.0"}, "versions": versions}))
    };
    let routes = Router::new().route("/confined", get(describe)).route("/confined-1.0.0.tgz", get(tarball));
    let registry = Served::start(routes).await;
    let url = format!("http://{BY_DNS}:{}", registry.address.port());
    check_launcher("conda/bin/npx", json!(["--yes", "--registry", url, "confined"]), &registry).await;
}

#[tokio::test]
#[ignore = "needs the SDKs; run tests/outside.sh"]
async fn uv_installs_and_runs_a_server_from_behind_the_guard() {
    const WHEEL: &str = "/confined-1.0-py3-none-any.whl";
    let python = installed("python/bin/python");
    let command = json!([python, in_peers("confined.py")]);
    let main = format!("import os\n\ndef main():\n    os.execv({}, {command})\n", command[0]);
    let files = [
        ("launcher.py", main.as_str()),
        ("confined-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: confined\nVersion: 1.0\n"),
        ("confined-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"),
        ("confined-1.0.dist-info/entry_points.txt", "[console_scripts]\nconfined = launcher:main\n"),
        ("confined-1.0.dist-info/RECORD", ""),
    ];
    let wheel =
        pack(&files, &[&python, "-m", "zipfile", "-c", "archive", "launcher.py", "confined-1.0.dist-info"]).await;
    let page = ([(CONTENT_TYPE, "text/html")], format!(r#"<a href="{WHEEL}">{}</a>"#, &WHEEL[1..]));
    let registry = Served::start(Router::new().route("/simple/confined/", get(page)).route(WHEEL, get(wheel))).await;
    let index = format!("http://{BY_DNS}:{}/simple", registry.address.port());
    check_launcher("python/bin/uvx", json!(["--python", python, "--default-index", index, "confined"]), &registry)
        .await;

    let uv = installed("python/bin/uv");
    let install =
        json!([uv, "pip", "install", "--target", "{dir}", "--python", python, "--default-index", index, "confined"]);
    check_download(&format!("command = '{{dir}}/bin/confined'\ninstall = {install}\nnetwork = true"), &registry).await;
}
