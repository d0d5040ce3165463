//! The published `server-everything`, started with `npx` and from a template's `install`. The registry is on loopback, and
//! serves the real packages that `tests/outside.sh` has installed. `--nocapture` shows the figures.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Instant,
};

use axum::{
    Json, Router,
    extract::{Path, State},
    http::HeaderMap,
    routing::get,
};

use super::*;

const PACKAGE: &str = "@modelcontextprotocol/server-everything";
const USERS: usize = 3;

#[derive(Default)]
struct Registry {
    /// The folder and the manifest of each installed package.
    packages: Vec<(String, Value)>,
    tarballs: tokio::sync::Mutex<HashMap<usize, Vec<u8>>>,
    downloads: AtomicUsize,
}

impl Registry {
    fn load() -> Arc<Self> {
        let read = |path: &str| serde_json::from_slice::<Value>(&std::fs::read(path).ok()?).ok();
        let lock = read(&installed("node/package-lock.json")).unwrap();
        let folders = lock["packages"].as_object().unwrap().keys().map(|path| installed(&format!("node/{path}")));
        let packages = folders.filter_map(|folder| Some((folder.clone(), read(&format!("{folder}/package.json"))?)));
        Arc::new(Self { packages: packages.collect(), ..Self::default() })
    }

    async fn describe(State(registry): State<Arc<Self>>, Path(name): Path<String>, headers: HeaderMap) -> Json<Value> {
        let mut versions = json!({});
        for (index, (_, manifest)) in registry.packages.iter().enumerate().filter(|(_, (_, it))| it["name"] == name) {
            let url = format!("http://{}/tarballs/{index}/package.tgz", headers["host"].to_str().unwrap());
            versions[text(&manifest["version"])] = merged(manifest.clone(), json!({"dist": {"tarball": url}}));
        }
        Json(json!({"name": name, "dist-tags": {}, "versions": versions}))
    }

    async fn download(State(registry): State<Arc<Self>>, Path(index): Path<usize>) -> Vec<u8> {
        registry.downloads.fetch_add(1, SeqCst);
        let mut tarballs = registry.tarballs.lock().await;
        if let Some(packed) = tarballs.get(&index) {
            return packed.clone();
        }
        let mut tar = Command::new("tar");
        tar.args(["czf", "-", "--exclude=./node_modules", r"--transform=s,^\.,package,", "."]);
        let packed = tar.current_dir(&registry.packages[index].0).output().await.unwrap();
        assert!(packed.status.success());
        tarballs.entry(index).or_insert(packed.stdout).clone()
    }
}

/// What each new user costs.
struct Cost {
    downloads: usize,
    memory: f64,
}

async fn measure(app: &App, registry: &Registry, template: &str) -> Cost {
    app.add_server(template, json!({"template": template, "timeout_seconds": 300})).await;
    let downloads_before = registry.downloads.load(SeqCst);
    let mut seconds = Vec::new();
    for user in 0..USERS {
        let started = Instant::now();
        let sum = app.user(&user.to_string()).call(&format!("{template}.get-sum"), json!({"a": 2, "b": 40})).await;
        seconds.push(started.elapsed().as_secs_f32());
        assert!(sum.said().contains("42"));
    }

    // Long enough for the node to have measured its children again.
    tokio::time::sleep(std::time::Duration::from_secs(6)).await;
    let each = async |gauge: &str| app.node.metric(&format!("toolway_children{gauge}")).await.unwrap() / USERS as f64;
    let memory = each("_memory_bytes").await;
    let downloads = (registry.downloads.load(SeqCst) - downloads_before) / USERS;
    println!(
        "{template}: first results after {seconds:.1?} s; a session has {} processes, {:.0} MiB of memory, \
         {downloads} downloads; all files take {:.0} MiB",
        each("_processes").await,
        memory / 1_048_576.0,
        each("_disk_bytes").await * USERS as f64 / 1_048_576.0,
    );

    app.delete("/v1/sessions").await.expect(204);
    until("the children have ended", async || each("").await == 0.0).await;
    Cost { downloads, memory }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the published servers; run tests/outside.sh"]
async fn an_installed_server_costs_a_new_user_no_download_and_less_memory_than_npx() {
    let registry = Registry::load();
    let routes = Router::new()
        .route("/{name}", get(Registry::describe))
        .route("/tarballs/{index}/package.tgz", get(Registry::download));
    let served = Served::start(routes.with_state(registry.clone())).await;

    let (_, manifest) = registry.packages.iter().find(|(_, manifest)| manifest["name"] == PACKAGE).unwrap();
    let pinned = format!("{PACKAGE}@{}", text(&manifest["version"]));
    let read = json!([installed("conda")]);
    let path = format!("PATH = '{}:/usr/bin:/bin'", installed("conda/bin"));
    let from_registry = format!("npm_config_registry = '{}'", served.url(""));
    let templates = file_with(&format!(
        "[templates.npx]\ncommand = 'npx'\nargs = ['--yes', '{pinned}']\nnetwork = true\n\
         read = {read}\nenv = {{ {path}, {from_registry} }}\n\
         [templates.install]\ninstall = ['npm', 'install', '{pinned}']\ninstall_env = {{ {from_registry} }}\n\
         command = '{{dir}}/node_modules/.bin/mcp-server-everything'\nread = {read}\nenv = {{ {path} }}\n"
    ));
    let app = App::with(&[("TOOLWAY_TEMPLATES", path_of(&templates))]).await;
    println!("the install took {} s", app.node.logged("installed a template").await["seconds"]);

    let with_install = measure(&app, &registry, "install").await;
    let with_npx = measure(&app, &registry, "npx").await;
    assert_eq!(with_install.downloads, 0);
    assert!(with_npx.downloads > 0);
    assert!(0.0 < with_install.memory && with_install.memory < with_npx.memory);
}
