//! Tests against programs that other people publish.

mod clients;
mod conformance;
mod console;
mod fastapi;
mod generated;
mod github;
mod identity;
mod install;
mod large_servers;
mod manual;
mod model;
mod oidc;
mod openai_clients;
mod pgbouncer;
mod published;
mod python_logins;
mod sandbox;
mod schemathesis;
mod sdks;
mod vendors;
mod webhooks;

use std::{path::PathBuf, process::Stdio};

use tokio::process::{Child, Command};

use crate::support::*;

/// A file that `tests/outside.sh` has installed.
fn installed(path: &str) -> String {
    let folder = std::env::var("TOOLWAY_TEST_PEERS").expect("run this test through tests/outside.sh");
    format!("{folder}/{path}")
}

fn node() -> String {
    installed("conda/bin/node")
}

fn npm_package(name: &str) -> String {
    installed(&format!("node/node_modules/@modelcontextprotocol/{name}/dist/index.js"))
}

fn in_peers(path: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("peers").join(path)
}

/// Runs a script of `tests/peers`.
async fn python(script: &str, arguments: &[&str]) {
    checks(Command::new(installed("python/bin/python")).arg(in_peers(script)).args(arguments)).await;
}

/// Runs a script of `tests/peers/console` in Chromium.
async fn browse(journey: &str, stage: Value) {
    checks(Command::new(node()).arg(installed(&format!("node/console/{journey}.js"))).arg(stage.to_string())).await;
}

/// Runs a program that prints `checked` once its assertions have held.
async fn checks(program: &mut Command) {
    let output = program.env("no_proxy", "*").output().await.unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "checked\n", "{}", String::from_utf8_lossy(&output.stderr));
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
}

/// A program that listens on a port.
struct Program {
    child: Child,
    port: u16,
}

impl Program {
    /// The port is in `PORT`, and takes the place of that word among the arguments.
    async fn start(words: &[&str]) -> Self {
        let port = refusing_port().1.port();
        Self::start_on(port, words).await
    }

    async fn start_on(port: u16, words: &[&str]) -> Self {
        let mut command = Command::new(words[0]);
        command
            .args(words[1..].iter().map(|word| word.replace("PORT", &port.to_string())))
            .env("PORT", port.to_string());
        command.env("FASTMCP_CHECK_FOR_UPDATES", "off").stdout(Stdio::null()).stderr(Stdio::null());
        let mut child = command.kill_on_drop(true).spawn().unwrap();
        until(&format!("{words:?} listens"), async || {
            assert!(child.try_wait().unwrap().is_none(), "{words:?} ended");
            tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok()
        })
        .await;
        Self { child, port }
    }

    fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }
}
