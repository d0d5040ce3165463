//! The official clients, old and new, against the gateway and the bridge.

use super::*;
use crate::serving::odd;

/// A script that takes `SDK URL TOKEN PREFIX`, and prints the revision that it has spoken.
struct Official {
    program: String,
    script: String,
    sdk: &'static str,
}

impl Official {
    fn typescript(sdk: &'static str) -> Self {
        Self { program: node(), script: installed("node/clients.js"), sdk }
    }

    fn python(sdk: &'static str) -> Self {
        let program = installed(if sdk == "1" { "python-old/bin/python" } else { "python/bin/python" });
        Self { program, script: path_of(&in_peers("clients.py")).into(), sdk }
    }

    async fn run(&self, url: &str, token: &str, prefix: &str) -> String {
        self.run_script(&self.script, url, token, prefix).await
    }

    /// Uses all that an endpoint lists, and gives how many tools, resources, templates and prompts that is.
    async fn use_everything(&self, url: &str, token: &str) -> String {
        self.run_script(&self.script.replace("/clients.", "/use_everything."), url, token, "").await
    }

    async fn run_script(&self, script: &str, url: &str, token: &str, prefix: &str) -> String {
        let mut client = Command::new(&self.program);
        client.args([script, self.sdk, url, token, prefix]).env("no_proxy", "*").kill_on_drop(true);
        let output = tokio::time::timeout(PATIENCE, client.output()).await;
        let output = output.unwrap_or_else(|_| panic!("{} hangs at {url}", self.sdk)).unwrap();
        assert!(output.status.success(), "{} at {url}: {}", self.sdk, String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    async fn through_the_bridge(&self, path: &str) -> String {
        let mut bridge = Bridge::start(&[], [node(), installed("node/typescript_2.js")]).await;
        let revision = self.run(&format!("{}{path}", bridge.url), "unused", "").await;
        assert!(bridge.stop().await.success());
        revision
    }
}

/// Each client uses a modern server by its own names, a legacy one by its aliases, and the bridge.
async fn exercise(clients: [(Official, &str); 3]) {
    let app = App::start().await;
    let child =
        json!({"command": node(), "args": [installed("node/typescript_2.js")], "client_features": ["elicitation"]});
    app.operator().add_server("new", child.clone()).await;
    app.operator().add_server("old", merged(child, json!({"protocol_version": LEGACY}))).await;
    for (client, revision) in clients {
        for (path, server, prefix) in [("/mcp/new", "new", ""), ("/t/acme/mcp", "old", "old__")] {
            let user = app.new_token(json!({"user": client.sdk, "allowed_tools": [format!("{server}.*")]})).await;
            assert_eq!(client.run(&format!("{}{path}", app.node.url), user.token(), prefix).await, revision);
        }
        assert_eq!(client.through_the_bridge("/mcp").await, revision);
    }
}

#[tokio::test]
#[ignore = "needs the TypeScript SDKs; run tests/outside.sh"]
async fn typescript() {
    exercise([("1.32", LEGACY), ("2-legacy", LEGACY), ("2", MODERN)].map(|(sdk, it)| (Official::typescript(sdk), it)))
        .await;
    for sdk in ["1.9", "1.32", "2-legacy"] {
        assert_ne!(Official::typescript(sdk).through_the_bridge("/sse").await, MODERN);
    }
}

#[tokio::test]
#[ignore = "needs the Python SDKs; run tests/outside.sh"]
async fn python() {
    exercise([("1", LEGACY), ("2-legacy", LEGACY), ("2", MODERN)].map(|(sdk, it)| (Official::python(sdk), it))).await;
    for sdk in ["1", "2-legacy"] {
        assert_eq!(Official::python(sdk).through_the_bridge("/sse").await, LEGACY);
    }
}

#[tokio::test]
#[ignore = "needs the TypeScript and Python SDKs; run tests/outside.sh"]
async fn every_client_uses_all_that_an_odd_server_offers() {
    let app = App::start().await;
    let _server = odd::start(&app).await;
    let typescript = ["1.32", "2-legacy", "2"].map(Official::typescript);
    let clients = typescript.into_iter().chain(["1", "2-legacy", "2"].map(Official::python));
    for client in clients {
        let counts = client.use_everything(&format!("{}/mcp", app.node.url), app.token()).await;
        assert_eq!(counts, format!("{} 5 1 2", odd::tools().len()), "{} {}", client.program, client.sdk);
    }
    // Only here does a client get the server's own description.
    Official::typescript("1.32").use_everything(&format!("{}/mcp/odd", app.node.url), app.token()).await;
}

/// As people try a server by hand: a form's content type, no `initialized`, one id throughout, and a misspelled schema.
#[tokio::test]
#[ignore = "needs TypeScript SDK 1.9.0 and curl; run tests/outside.sh"]
async fn curl_gets_its_replies_on_the_stream() {
    use tokio::io::{AsyncBufReadExt, BufReader};
    let mut bridge = Bridge::start(&[], [node(), installed("node/typescript_1.js"), "calculator".into()]).await;
    let base = bridge.url.replace("127.0.0.1", "localhost");
    let curl = |arguments: &[&str]| {
        let mut curl = Command::new("curl");
        curl.args(arguments).env("no_proxy", "*").stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
        curl
    };
    // At a terminal curl writes at once, and into a pipe only when it is told to.
    let mut stream = curl(&["--no-buffer", &format!("{base}/sse")]).spawn().unwrap();
    let mut lines = BufReader::new(stream.stdout.take().unwrap()).lines();
    let mut next_data = async || loop {
        if let Some(data) = lines.next_line().await.unwrap().unwrap().strip_prefix("data: ") {
            return data.to_owned();
        }
    };
    let endpoint = format!("{base}{}", next_data().await);
    let greeting = json!({"protocolVersion": "2024-11-05", "capabilities": {"roots": {"listChanged": true}, "sampling": {}},
        "clientInfo": {"name": "by hand", "version": "1"}});
    let division = json!({"name": "calculate", "arguments": {"operation": "divide", "x": 1, "y": 2}});
    for (method, params, pointer, expected) in [
        ("initialize", greeting, "/result/protocolVersion", "2024-11-05"),
        ("tools/list", json!({}), "/result/tools/0/name", "calculate"),
        ("tools/call", division, "/result/content/0/text", "0.50"),
    ] {
        let message = format!("{:#}", json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}));
        assert!(curl(&["--fail", "-X", "POST", "--data", &message, &endpoint]).status().await.unwrap().success());
        let reply: Value = serde_json::from_str(&next_data().await).unwrap();
        assert_eq!((&reply["id"], reply.pointer(pointer)), (&json!(1), Some(&json!(expected))), "{reply}");
    }
    bridge.stop().await;
}
