//! The other gateways, each in front of the same upstream. `tests/bench.sh` puts them on the PATH.

use std::{fs, net::SocketAddr, process::Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    net::TcpStream,
    process::{Child, Command},
};
use toolway_tests::harness::{Api, refusing_port, until};

use crate::{
    load::{Target, numbered},
    upstream::{self, LEGACY, STDIO_FLAG, TOKEN},
};

const KEY: &str = "the-peers-key";
const ACCEPT: &str = "application/json, text/event-stream";

/// How a gateway reaches the upstream.
#[derive(Clone, Copy)]
pub(crate) enum Way<'a> {
    Url(&'a str),
    Stdio,
}

pub(crate) fn own_program() -> String {
    std::env::current_exe().unwrap().display().to_string()
}

pub(crate) struct Peer {
    pub(crate) target: Target,
    _process: (Child, TempDir),
}

impl Peer {
    /// `configure` gets the port to listen on, and gives the command's arguments and the text of its file `config`.
    async fn start(name: &'static str, configure: impl FnOnce(u16) -> (Vec<String>, String)) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let address = refusing_port().1;
        let (arguments, config) = configure(address.port());
        fs::write(folder.path().join("config"), config).unwrap();
        let mut command = Command::new(name);
        command.args(arguments).current_dir(&folder).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        until(&format!("{name} listens"), async || TcpStream::connect(address).await.is_ok()).await;
        Self {
            target: Target::new(name, child.id().unwrap(), format!("http://{address}"), KEY),
            _process: (child, folder),
        }
    }

    /// Starts nginx as one process, with keep-alive to the upstream and no log. Its buffers are large enough to hold a
    /// long result without a temporary file.
    pub(crate) async fn nginx(upstream: SocketAddr, path: &str) -> Self {
        let configure = |port| {
            let config = format!(
                "daemon off; master_process off; pid nginx.pid; events {{}}
                 http {{
                     access_log off; keepalive_requests 100000000;
                     client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
                     proxy_buffers 32 64k; proxy_max_temp_file_size 0;
                     upstream mcp {{ server {upstream}; keepalive 64; keepalive_requests 100000000; }}
                     server {{
                         listen 127.0.0.1:{port};
                         location / {{ proxy_pass http://mcp; proxy_http_version 1.1; proxy_set_header Connection ''; }}
                     }}
                 }}"
            );
            (words("-e stderr -c config -p ."), config)
        };
        let mut peer = Self::start("nginx", configure).await;
        peer.target.url.push_str(path);
        (peer.target.body, peer.target.tokens) = (numbered(call("echo0")), vec![TOKEN.into()]);
        peer
    }

    /// Starts mcp-proxy with a bearer token, and without its audit log.
    pub(crate) async fn mcp_proxy(way: Way<'_>) -> Self {
        let backend = match way {
            Way::Url(url) => format!("transport = 'http'\nurl = '{url}'\nbearer_token = '{TOKEN}'"),
            Way::Stdio => format!("transport = 'stdio'\ncommand = '{}'\nargs = ['{STDIO_FLAG}']", own_program()),
        };
        let configure = |port| {
            let config = format!(
                "proxy = {{ name = 'bench', separator = '/', listen = {{ host = '127.0.0.1', port = {port} }} }}
                 auth = {{ type = 'bearer', tokens = ['{KEY}'] }}
                 observability = {{ audit = false }}
                 [[backends]]
                 name = 'up'
                 {backend}"
            );
            (words("--config config"), config)
        };
        let mut peer = Self::start("mcp-proxy", configure).await;
        let api =
            Api::new(&peer.target.url).with_token(KEY).with("Accept", ACCEPT).with("Content-Type", "application/json");
        let params =
            json!({"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}});
        let greeting =
            api.post("/", json!({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": params})).await;
        let session = greeting.header("mcp-session-id").unwrap_or_else(|| panic!("{}", greeting.text()));
        let ready = json!({"jsonrpc": "2.0", "method": "notifications/initialized"});
        assert_eq!(api.with("Mcp-Session-Id", session).post("/", ready).await.status, 202);
        peer.target.headers = vec![
            format!("Accept: {ACCEPT}"),
            format!("Mcp-Session-Id: {session}"),
            format!("Mcp-Protocol-Version: {LEGACY}"),
        ];
        (peer.target.body, peer.target.expected) = (numbered(call("up/echo0")), echoed());
        peer
    }

    /// Starts mcpo with an API key.
    pub(crate) async fn mcpo(way: Way<'_>) -> Self {
        let upstream = match way {
            Way::Url(url) => {
                let header = json!({"Authorization": format!("Bearer {TOKEN}")}).to_string();
                [words("--server-type streamable-http --header"), vec![header, "--".into(), url.into()]].concat()
            }
            Way::Stdio => vec!["--".into(), own_program(), STDIO_FLAG.into()],
        };
        let own = |port| words(&format!("--host 127.0.0.1 --port {port} --api-key {KEY}"));
        let mut peer = Self::start("mcpo", |port| ([own(port), upstream].concat(), String::new())).await;
        peer.target.url.push_str("/echo0");
        peer.target.expected = echoed();
        peer
    }
}

fn words(line: &str) -> Vec<String> {
    line.split(' ').map(str::to_owned).collect()
}

fn call(tool: &str) -> Value {
    json!({"jsonrpc": "2.0", "method": "tools/call", "params": {"name": tool, "arguments": upstream::exchange().0}})
}

/// These gateways serialize the result again, so only its text is sure to appear unchanged in a reply.
fn echoed() -> String {
    upstream::exchange().0["text"].to_string()
}
