//! Clients that published generators make from `/openapi.json` and from `/v1/tools/openapi.json`.

use toolway_tests::fixture::model::{Model, say};

use super::*;
use crate::contract::awkward::Awkward;

/// A gateway with real servers and the awkward one, and a folder with its two descriptions and the awkward cases.
struct Scene {
    app: App,
    awkward: Awkward,
    folder: tempfile::TempDir,
    _model: Model,
}

impl Scene {
    async fn start() -> Self {
        let app = App::start().await;
        let folder = tempfile::tempdir().unwrap();
        let model = Model::scripted([say("Hello.")]).await;
        let awkward = Awkward::start(&app).await;
        app.put("/v1/providers/p", model.provider()).await.expect(201);
        let shop = json!({"command": installed("python/bin/python"), "args": [in_peers("shop.py")]});
        for (name, server) in [
            ("everything", json!({"command": node(), "args": [npm_package("server-everything"), "stdio"]})),
            ("files", json!({"command": node(), "args": [npm_package("server-filesystem"), folder.path()]})),
            ("shop", merged(shop, json!({"require_approval": ["refund"]}))),
        ] {
            app.operator().add_server(name, server).await;
        }
        for (file, route) in [
            ("gateway.json", "/openapi.json"),
            ("tools.json", "/v1/tools/openapi.json?servers=everything,files,odd,shop"),
        ] {
            let description = app.get(route).await;
            description.ok();
            std::fs::write(folder.path().join(file), description.bytes).unwrap();
        }
        std::fs::write(folder.path().join("cases.json"), json!(awkward.cases).to_string()).unwrap();
        Self { app, awkward, folder, _model: model }
    }

    fn arguments(&self) -> [&str; 3] {
        [path_of(&self.folder), &self.app.node.url, self.app.token()]
    }
}

#[tokio::test]
#[ignore = "needs the TypeScript generator; run tests/outside.sh"]
async fn typescript_clients_of_both_descriptions_call_tools_and_refuse_wrong_types() {
    let scene = Scene::start().await;
    checks(Command::new(node()).arg(installed("node/generate_clients.js")).args(scene.arguments())).await;
    scene.awkward.assert_each_was_called();
}

#[tokio::test]
#[ignore = "needs the Python generator; run tests/outside.sh"]
async fn both_descriptions_are_valid_and_their_python_clients_call_tools() {
    let scene = Scene::start().await;
    python("generate_clients.py", &scene.arguments()).await;
    python("use_clients.py", &scene.arguments()).await;
    scene.awkward.assert_each_was_called();
}
