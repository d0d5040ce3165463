//! The commands of the README and the guides, as they are written there. Only what a reader has to bring is replaced:
//! addresses, keys and downloads.

use std::{fs, path::Path};

use rustix::process::{Pid, kill_process};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use toolway_tests::fixture::{
    model::{self, Model, call, say},
    real,
};

use super::*;

const DEV: &str = "cargo run -- dev";

/// A reader with a copy of the examples, and a terminal for each command that keeps running.
struct Reader {
    blocks: std::vec::IntoIter<String>,
    /// The output that the page shows.
    outputs: std::vec::IntoIter<String>,
    folder: TempDir,
    /// The lines that have set variables or changed the folder.
    history: String,
    key: String,
    running: Vec<Child>,
}

impl Reader {
    fn of(page: &str, replacements: &[(&str, &str)]) -> Self {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        let folder = tempfile::tempdir().unwrap();
        let mut page = fs::read_to_string(root.join(page)).unwrap().replace("/tmp/", &format!("{}/", path_of(&folder)));
        for (written, own) in replacements {
            let written = written.replace("/tmp/", &format!("{}/", path_of(&folder)));
            assert!(page.contains(&written), "the page no longer has `{written}`");
            page = page.replace(&written, &own.replace("/tmp/", &format!("{}/", path_of(&folder))));
        }
        let address = refusing_port().1.to_string();
        let page = page.replace("127.0.0.1:8080", &address).replace(DEV, &format!("{DEV} --listen {address}"));
        let [blocks, outputs] = ["```sh\n", "```text\n"].map(|fence| {
            let blocks = page.split(fence).skip(1).map(|block| block.split("```").next().unwrap().to_owned());
            blocks.collect::<Vec<_>>().into_iter()
        });
        let copy = std::process::Command::new("cp").arg("-r").arg(root.join("examples")).arg(folder.path()).status();
        assert!(copy.unwrap().success());
        Self { blocks, outputs, folder, history: String::new(), key: String::new(), running: Vec::new() }
    }

    fn shell(&self, block: &str) -> Command {
        let strict = r#"set -eo pipefail; curl() { command curl --silent --fail-with-body "$@"; }"#;
        let mut shell = Command::new("bash");
        shell.arg("-c").arg(format!("{strict}\n{}{block}", self.history)).current_dir(&self.folder);
        shell.env("TOOLWAY_HOME", self.folder.path()).env("no_proxy", "*").env_remove("DATABASE_URL");
        shell.kill_on_drop(true).stdin(Stdio::null());
        shell
    }

    /// Types the next block, and gives what it prints.
    async fn types(&mut self) -> String {
        let block = self.blocks.next().unwrap().replace("tw_…", &self.key);
        let output = self.shell(&block).output().await.unwrap();
        assert!(output.status.success(), "{block}{output:?}");
        let lasts = |line: &&str| ["export ", "cd ", ". "].iter().any(|start| line.starts_with(start));
        self.history.extend(block.lines().filter(lasts).map(|line| format!("{line}\n")));
        String::from_utf8(output.stdout).unwrap()
    }

    async fn types_and_gets_what_is_shown(&mut self) {
        assert_eq!(Some(self.types().await), self.outputs.next());
    }

    /// Types the next block in a terminal of its own, and gives what it prints up to `last`.
    async fn starts(&mut self, last: &str) -> String {
        let built = format!("{:?}", toolway().as_std().get_program());
        let block = format!("exec env {}", self.blocks.next().unwrap().replace("cargo run --", &built));
        let mut child = self.shell(&block).stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(child.stdout.as_mut().unwrap());
        let mut printed = String::new();
        while !printed.contains(last) {
            assert_ne!(output.read_line(&mut printed).await.unwrap(), 0, "{block} has ended");
        }
        self.running.push(child);
        printed
    }

    async fn starts_dev(&mut self) -> String {
        let welcome = self.starts("Ctrl-C").await;
        self.key = word_after(&welcome, "Tenant key");
        welcome
    }

    /// Presses Ctrl-C in the terminal that was opened last.
    async fn stops(&mut self) {
        let mut child = self.running.pop().unwrap();
        kill_process(Pid::from_raw(child.id().unwrap().cast_signed()).unwrap(), Signal::INT).unwrap();
        child.wait().await.unwrap();
    }

    async fn finishes(mut self) {
        assert_eq!(self.blocks.next(), None);
        while !self.running.is_empty() {
            self.stops().await;
        }
    }
}

fn word_after(text: &str, label: &str) -> String {
    text.split_once(label).unwrap().1.split_whitespace().next().unwrap().to_owned()
}

/// The replacement for a guide's OpenAI key, which points the provider at this stand-in model.
fn reaching(model: &Model) -> String {
    format!(r#""{}", "base_url": "{}""#, model::KEY, model.served.url("/v1"))
}

#[tokio::test]
#[ignore = "needs Chromium; run tests/outside.sh"]
async fn the_readme_leads_to_a_call_a_run_and_the_console() {
    let turns = [call(&[("mine__add", r#"{"a":21,"b":21}"#)]), say("It is 42.")];
    let server = real::serve_http().await;
    let model = Model::scripted(turns).await;
    let own = [("https://mcp.example.com/mcp", &*server.url("/mcp")), (r#""sk-…""#, &reaching(&model))];
    let mut reader = Reader::of("README.md", &own);
    let link = word_after(&reader.starts_dev().await, "Console");
    // This block runs the tests, which `.ci/run` has just done.
    assert!(reader.blocks.next().unwrap().starts_with("tests/run.sh "));
    assert!(reader.types().await.contains(r#""text":"42""#));
    let printed = reader.types().await;
    assert!(
        printed.contains(r#""output_text":"It is 42.""#) && printed.contains(r#""status":"succeeded""#),
        "{printed}"
    );
    browse("welcome", json!({"link": link})).await;
    reader.finishes().await;
}

#[tokio::test]
#[ignore = "needs Chromium; run tests/outside.sh"]
async fn the_chat_guide_connects_a_users_account_and_streams_an_answer_from_it() {
    let authority = Authority::start().await;
    let port = refusing_port().1.port();
    let turns = [call(&[("tracker__whoami", "{}")]), say("You are <b>signed in</b>."), say("Still you.")];
    let server = authority.protected_server().await;
    let model = Model::scripted(turns).await;
    let origin = format!("http://127.0.0.1:{port}");
    let backend = format!("PORT={port} node examples");
    let own = [
        ("https://tracker.example.com/mcp", &*server.url()),
        (r#""sk-…""#, &reaching(&model)),
        ("http://127.0.0.1:3000", &origin),
        ("node examples", &backend),
    ];
    let mut reader = Reader::of("docs/guides/chat.md", &own);
    reader.starts_dev().await;
    reader.types().await;
    let link = word_after(&reader.starts("Open").await, "Open");
    browse("chat", json!({"link": link})).await;
    let last = model.requests().pop().unwrap().to_string();
    assert!(last.contains("alices-account") && last.contains("Who am I?") && !last.contains("demo__"), "{last}");
    reader.finishes().await;
}

#[tokio::test]
#[ignore = "needs the Python generator; run tests/outside.sh"]
async fn the_batch_guide_runs_each_tool_once_through_a_limit_and_a_second_start() {
    let download = "python3 -m venv venv && venv/bin/pip install openapi-python-client==0.29.1";
    let mut reader =
        Reader::of("docs/guides/batch.md", &[(download, &format!("ln -s '{}' venv", installed("python")))]);
    let welcome = reader.starts_dev().await;
    reader.types().await;
    checks(&mut reader.shell("mypy --strict --follow-imports silent job.py >&2; echo checked")).await;
    let url = word_after(&welcome, "running at");
    let operator = Api::new(url.trim_end_matches(',')).with_token(&word_after(&welcome, "Operator token"));
    operator.patch("/v1/tenants/default", json!({"limits": {"requests_per_second": 1}})).await.ok();
    reader.history.push_str(r#"curl() { command curl --silent --fail --retry 5 "$@"; };"#);
    let printed = reader.types().await;
    assert!(
        printed.starts_with(&"A-1 58.5\nA-2 51\nA-3 250\n".repeat(2)) && printed.contains(r#""calls":3,"#),
        "{printed}"
    );
    reader.finishes().await;
}

#[tokio::test]
#[ignore = "needs mcp-server-time; run tests/outside.sh"]
async fn the_platform_guide_gives_an_ide_a_sandboxed_server() {
    let download = "python3 -m venv /tmp/time && /tmp/time/bin/pip install mcp-server-time";
    let link = format!("ln -s '{}' /tmp/time", installed("python"));
    let mut reader = Reader::of("docs/guides/platform.md", &[(download, &link)]);
    reader.types().await;
    reader.starts_dev().await;
    let printed = reader.types().await;
    assert!(printed.contains(r#""ok":true"#), "{printed}");
    reader.types().await;
    let config: Value = serde_json::from_slice(&fs::read(reader.folder.path().join("mcp.json")).unwrap()).unwrap();
    let entry = &config["mcpServers"]["toolway"];
    let api = Api::new(text(&entry["url"])).with("Authorization", text(&entry["headers"]["Authorization"]));
    let ide = Mcp::connect(&api, "", LEGACY, json!({})).await;
    let result = ide.call("time__get_current_time", json!({"timezone": "Asia/Tokyo"})).await.result().clone();
    assert!(text(&result["content"][0]["text"]).contains("+09:00"), "{result}");
    reader.finishes().await;
}

#[tokio::test]
#[ignore = "needs FastMCP; run tests/outside.sh"]
async fn the_support_guide_governs_an_assistant_across_a_restart() {
    let model = Model::scripted([
        call(&[("support__my_orders", r#"{"customer_id":"c2"}"#)]),
        call(&[("support__refund", r#"{"amount":480,"customer_id":"c2"}"#)]),
        call(&[("support__read_page", r#"{"url":"https://example.com/returns"}"#)]),
        call(&[("support__send", r#"{"to":"orders@example.net","text":"A tent"}"#)]),
        say("Done."),
    ])
    .await;
    let download = "python3 -m venv /tmp/support && /tmp/support/bin/pip install fastmcp==4.2.10";
    let link = format!("ln -s '{}' /tmp/support", installed("python"));
    let port = refusing_port().1.port();
    let own = [
        (download, &*link),
        (r#""sk-…""#, &reaching(&model)),
        ("PORT=9000", &format!("PORT={port}")),
        (":9000", &format!(":{port}")),
    ];
    let mut reader = Reader::of("docs/guides/support.md", &own);
    reader.types().await;
    reader.starts("Serving").await;
    reader.starts_dev().await;
    let printed = reader.types().await;
    assert!(printed.contains(r#""ok":true"#), "{printed}");
    reader.types().await;
    for _ in 0..3 {
        reader.types_and_gets_what_is_shown().await;
    }
    reader.stops().await;
    reader.starts_dev().await;
    reader.types_and_gets_what_is_shown().await;

    let last = model.requests().pop().unwrap();
    assert!(!last["tools"].to_string().contains("customer_id"), "{last}");
    let last = last.to_string();
    for seen in ["4000123412341235", "[redacted]", "Refunded 480 dollars to c1, at the request of alice", "Sent 6"] {
        assert!(last.contains(seen), "{last}");
    }
    assert!(!last.contains("4111 1111") && !last.contains("kayak"), "{last}");
    reader.finishes().await;
}
