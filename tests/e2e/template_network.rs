//! A template's child reaches only what the egress guard allows. Every target is a server of the test's own, on
//! loopback. The guard opens 127.0.0.1 unless a test says otherwise, so 127.0.0.2 and ::1 are closed.

#![cfg(target_os = "linux")]

mod container;
mod proxy;

use std::{
    net::SocketAddr,
    os::{linux::net::SocketAddrExt, unix::net as unix},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use tempfile::NamedTempFile;
use tokio::{io::AsyncWriteExt, net::TcpListener};
use tokio_util::task::AbortOnDropHandle;
use toolway_tests::fixture::sibling;

use crate::support::*;

const CLOSED: (&str, &str) = ("TOOLWAY_EGRESS_ALLOW", "");
const DENIED: &str = "PermissionDenied";

/// A node with a template and a server for each pair of a name and the template's further settings.
pub(crate) struct Sandboxes {
    pub(crate) app: App,
    templates: NamedTempFile,
}

impl Sandboxes {
    pub(crate) async fn start(templates: &[(&str, &str)], settings: &[(&str, &str)]) -> Self {
        let file = templates_file(templates);
        let app = App::with(&[settings, &[("TOOLWAY_TEMPLATES", path_of(&file))]].concat()).await;
        for (name, _) in templates {
            app.add_server(name, json!({"template": name})).await;
        }
        Self { app, templates: file }
    }

    pub(crate) async fn attempt(&self, server: &str, kind: &str, target: impl ToString) -> String {
        attempt(&self.app, server, kind, target).await
    }
}

fn templates_file(templates: &[(&str, &str)]) -> NamedTempFile {
    let program = format!("command = {}\nargs = ['scripted', '{{}}']", json!(sibling("fixture")));
    file_with(
        &templates.iter().map(|(name, more)| format!("[templates.{name}]\n{program}\n{more}\n")).collect::<String>(),
    )
}

/// Has a descendant of the server's process try one of the things in the fixture's `attempts.rs`.
async fn attempt(api: &Api, server: &str, kind: &str, target: impl ToString) -> String {
    let command = json!([sibling("fixture"), "attempt", kind, target.to_string()]);
    text(&api.call(&format!("{server}.inspect"), json!({"run": command})).await.ok()["run"]).to_owned()
}

/// A TCP server that speaks first, as some databases do. It says its own IP address, and hangs up.
struct Greeter {
    address: SocketAddr,
    connections: Arc<AtomicUsize>,
    _task: AbortOnDropHandle<()>,
}

impl Greeter {
    async fn start(address: &str) -> Self {
        let listener = TcpListener::bind(address).await.unwrap();
        let address = listener.local_addr().unwrap();
        let connections = Arc::<AtomicUsize>::default();
        let counter = connections.clone();
        let task = tokio::spawn(async move {
            while let Ok((mut stream, _)) = listener.accept().await {
                counter.fetch_add(1, SeqCst);
                let _ = stream.write_all(address.ip().to_string().as_bytes()).await;
            }
        });
        Self { address, connections, _task: AbortOnDropHandle::new(task) }
    }

    fn at(&self, host: &str) -> String {
        format!("{host}:{}", self.address.port())
    }

    fn connections(&self) -> usize {
        self.connections.load(SeqCst)
    }
}

async fn guarded_and_unguarded() -> Sandboxes {
    Sandboxes::start(&[("guarded", "network = true"), ("unguarded", "network = 'unguarded'")], &[]).await
}

#[tokio::test]
async fn a_child_reaches_an_address_that_the_guard_has_opened_but_not_a_closed_one() {
    let sandboxes = guarded_and_unguarded().await;
    let open = Greeter::start("127.0.0.1:0").await;
    let closed = Greeter::start("127.0.0.2:0").await;
    assert_eq!(sandboxes.attempt("guarded", "tcp", open.address).await, "127.0.0.1");
    assert_eq!(sandboxes.attempt("guarded", "tcp", closed.address).await, DENIED);
    assert_eq!(closed.connections(), 0);
    assert_eq!(sandboxes.attempt("unguarded", "tcp", closed.address).await, "127.0.0.2");
}

#[tokio::test]
async fn loopback_is_closed_in_every_spelling_by_default() {
    let sandboxes = Sandboxes::start(&[("s", "network = true")], &[CLOSED]).await;
    let v4 = Greeter::start("127.0.0.1:0").await;
    let v6 = Greeter::start("[::1]:0").await;
    for host in ["127.0.0.1", "localhost", "0.0.0.0", "2130706433", "[::ffff:127.0.0.1]"] {
        assert_eq!(sandboxes.attempt("s", "tcp", v4.at(host)).await, DENIED, "{host}");
    }
    for host in ["[::1]", "[::]"] {
        assert_eq!(sandboxes.attempt("s", "tcp", v6.at(host)).await, DENIED, "{host}");
    }
    assert_eq!((v4.connections(), v6.connections()), (0, 0));
}

#[tokio::test]
async fn a_tenants_allowlist_counts_for_its_own_children_while_it_lasts() {
    let sandboxes = Sandboxes::start(&[("s", "network = true")], &[CLOSED]).await;
    let v4 = Greeter::start("127.0.0.1:0").await;
    let v6 = Greeter::start("[::1]:0").await;
    let rival = sandboxes.app.node.tenant("rival").await;
    rival.add_server("s", json!({"template": "s"})).await;

    sandboxes.app.change_tenant(json!({"egress_allow": ["127.0.0.1", "::1"]})).await;
    assert_eq!(sandboxes.attempt("s", "tcp", v4.at("[::ffff:127.0.0.1]")).await, "127.0.0.1");
    assert_eq!(sandboxes.attempt("s", "tcp", v6.address).await, "::1");
    assert_eq!(attempt(&rival, "s", "tcp", v4.address).await, DENIED);

    sandboxes.app.change_tenant(json!({"egress_allow": []})).await;
    assert_eq!(sandboxes.attempt("s", "tcp", v4.address).await, DENIED);
}

#[tokio::test]
async fn a_refused_destination_is_logged_once() {
    let sandboxes = guarded_and_unguarded().await;
    let closed = Greeter::start("127.0.0.2:0").await;
    for _ in 0..2 {
        sandboxes.attempt("guarded", "tcp", closed.address).await;
    }
    let logged = || {
        let lines = sandboxes.app.node.log_lines().into_iter();
        let refusals = lines.filter(|line| line["destination"] == closed.address.to_string());
        refusals.map(|line| pick(&line, "tenant template")).collect::<Vec<_>>()
    };
    until("the refusal is logged", async || !logged().is_empty()).await;
    assert_eq!(logged(), [json!(["acme", "guarded"])]);
}

#[tokio::test]
async fn a_list_narrows_what_the_guard_allows() {
    let templates =
        [("name", "network = ['LocalHost']"), ("range", "network = ['127.0.0.2/31']"), ("none", "network = []")];
    let sandboxes = Sandboxes::start(&templates, &[("TOOLWAY_EGRESS_ALLOW", "127.0.0.0/8")]).await;
    let first = Greeter::start("127.0.0.1:0").await;
    let second = Greeter::start("127.0.0.2:0").await;
    for (server, target, outcome) in [
        ("name", first.at("localhost"), "127.0.0.1"),
        ("name", second.at("127.0.0.2"), DENIED),
        ("range", first.at("localhost"), DENIED),
        ("range", second.at("127.0.0.2"), "127.0.0.2"),
        ("none", first.at("127.0.0.1"), DENIED),
    ] {
        assert_eq!(sandboxes.attempt(server, "tcp", &target).await, outcome, "{server} {target}");
    }
}

#[tokio::test]
async fn a_list_opens_nothing_that_the_guard_has_closed() {
    let sandboxes = Sandboxes::start(&[("s", "network = ['localhost', '127.0.0.1']")], &[CLOSED]).await;
    let closed = Greeter::start("127.0.0.1:0").await;
    assert_eq!(sandboxes.attempt("s", "tcp", closed.at("localhost")).await, DENIED);
    assert_eq!(closed.connections(), 0);
}

/// With its closing dot the name is not found in `/etc/hosts`, so the child's C library asks DNS.
#[tokio::test]
async fn a_name_resolves_only_if_the_child_may_reach_it() {
    let templates = [("s", "network = true"), ("elsewhere", "network = ['api.test']")];
    let sandboxes = Sandboxes::start(&templates, &[CLOSED]).await;
    let server = Greeter::start("127.0.0.1:0").await;
    assert_eq!(sandboxes.attempt("s", "resolve", "localhost.").await, "unknown");

    sandboxes.app.change_tenant(json!({"egress_allow": ["localhost"]})).await;
    assert_eq!(sandboxes.attempt("s", "tcp", server.at("localhost.")).await, "127.0.0.1");
    assert_eq!(sandboxes.attempt("elsewhere", "resolve", "localhost.").await, "unknown");
}

#[tokio::test]
async fn an_address_that_another_thread_rewrites_does_not_get_past_the_check() {
    let sandboxes = guarded_and_unguarded().await;
    let open = Greeter::start("127.0.0.1:0").await;
    let closed = Greeter::start(&open.at("127.0.0.2")).await;
    assert_eq!(sandboxes.attempt("guarded", "race", format!("{} {}", open.address, closed.address)).await, "127.0.0.1");
    assert_eq!(closed.connections(), 0);
}

#[tokio::test]
async fn a_connected_socket_cannot_be_pointed_elsewhere() {
    let sandboxes = guarded_and_unguarded().await;
    let open = Greeter::start("127.0.0.1:0").await;
    let closed = Greeter::start("127.0.0.2:0").await;
    let targets = format!("{} {}", open.address, closed.address);
    assert_ne!(sandboxes.attempt("guarded", "reconnect", &targets).await, "done");
    assert_eq!(closed.connections(), 0);
    assert_eq!(sandboxes.attempt("unguarded", "reconnect", &targets).await, "done");
}

#[tokio::test]
async fn a_socket_whose_connection_was_refused_can_try_again() {
    let sandboxes = guarded_and_unguarded().await;
    let open = Greeter::start("127.0.0.1:0").await;
    let (_holder, refusing) = refusing_port();
    assert_eq!(sandboxes.attempt("guarded", "retry", format!("{refusing} {}", open.address)).await, "done");
}

#[tokio::test]
async fn tcp_fast_open_makes_no_connection() {
    let sandboxes = guarded_and_unguarded().await;
    let closed = Greeter::start("127.0.0.2:0").await;
    for kind in ["fast-open", "fast-open-sendmsg"] {
        assert_eq!(sandboxes.attempt("guarded", kind, closed.address).await, "Unsupported", "{kind}");
    }
    assert_eq!(closed.connections(), 0);
}

#[tokio::test]
async fn no_datagram_leaves_the_sandbox() {
    let sandboxes = guarded_and_unguarded().await;
    let receiver = std::net::UdpSocket::bind("127.0.0.2:0").unwrap();
    let target = receiver.local_addr().unwrap();
    receiver.set_nonblocking(true).unwrap();
    for kind in ["udp", "udp-connect"] {
        assert_eq!(sandboxes.attempt("guarded", kind, target).await, DENIED, "{kind}");
    }
    assert_eq!(sandboxes.attempt("guarded", "udp-sendmsg", target).await, "done");
    assert!(receiver.recv(&mut [0]).is_err());

    sandboxes.attempt("unguarded", "udp-sendmsg", target).await;
    until("the unguarded child's datagram arrives", async || receiver.recv(&mut [0]).is_ok()).await;
}

#[tokio::test]
async fn a_child_gets_no_other_kind_of_socket() {
    let sandboxes = guarded_and_unguarded().await;
    for (name, family_type_protocol) in [
        ("MPTCP", "2 1 262"),
        ("SCTP", "2 1 132"),
        ("SMC", "2 1 256"),
        ("UDP-Lite", "2 2 136"),
        ("ping", "2 2 1"),
        ("raw", "10 3 6"),
        ("packet", "17 3 0"),
        ("netlink", "16 3 0"),
        ("vsock", "40 1 0"),
    ] {
        assert_eq!(sandboxes.attempt("guarded", "socket", family_type_protocol).await, DENIED, "{name}");
    }
    assert_eq!(sandboxes.attempt("guarded", "ring", "").await, DENIED);
}

#[tokio::test]
async fn a_child_cannot_choose_the_route_of_its_packets() {
    let sandboxes = guarded_and_unguarded().await;
    for (name, family_level_option) in [("IP_OPTIONS", "2 0 4"), ("IPV6_RTHDR", "10 41 57")] {
        assert_eq!(sandboxes.attempt("guarded", "option", family_level_option).await, "unknown option", "{name}");
        assert_ne!(sandboxes.attempt("unguarded", "option", family_level_option).await, "unknown option", "{name}");
    }
}

#[tokio::test]
async fn a_child_cannot_listen_on_a_port() {
    let sandboxes = guarded_and_unguarded().await;
    let (_holder, taken) = refusing_port();
    assert_eq!(sandboxes.attempt("guarded", "listen", taken).await, DENIED);
    assert_eq!(sandboxes.attempt("guarded", "listen", "127.0.0.1:0").await, DENIED);
    assert_eq!(sandboxes.attempt("guarded", "listen-unbound", "").await, DENIED);
    assert_eq!(sandboxes.attempt("unguarded", "listen", "127.0.0.1:0").await, "done");
}

#[tokio::test]
async fn a_unix_socket_outside_the_childs_folders_is_closed() {
    let folder = tempfile::tempdir().unwrap();
    let stream_path = folder.path().join("stream");
    let datagram_path = folder.path().join("datagram");
    let _stream = unix::UnixListener::bind(&stream_path).unwrap();
    let _datagram = unix::UnixDatagram::bind(&datagram_path).unwrap();
    let abstract_name = unix::SocketAddr::from_abstract_name(path_of(&folder)).unwrap();
    let _abstract = unix::UnixListener::bind_addr(&abstract_name).unwrap();
    let sandboxes = Sandboxes::start(&[("guarded", "network = true"), ("off", "")], &[]).await;
    for server in ["guarded", "off"] {
        let link = json!({"run": ["ln", "-s", stream_path, "link"]});
        assert_eq!(sandboxes.app.call(&format!("{server}.inspect"), link).await.ok()["run"], "");
        for (kind, target) in [
            ("unix", path_of(&stream_path)),
            ("unix", "link"),
            ("unix-datagram", path_of(&datagram_path)),
            ("unix-datagram-pair", path_of(&datagram_path)),
            ("unix-abstract", path_of(&folder)),
        ] {
            assert_eq!(sandboxes.attempt(server, kind, target).await, DENIED, "{server} {kind} {target}");
        }
    }
}

#[tokio::test]
async fn a_unix_socket_in_the_childs_own_folder_works() {
    let sandboxes = guarded_and_unguarded().await;
    assert_eq!(sandboxes.attempt("guarded", "unix-serve", "socket").await, "done");
}

#[tokio::test]
async fn a_network_setting_that_cannot_be_honoured_stops_the_start() {
    for (setting, cause) in [
        ("network = 'yes'", "must be true, false"),
        ("network = ['https://api.test']", "`https://api.test` is not"),
        ("network = ['api.test:443']", "no port"),
        ("network = ['api.*.test']", "`api.*.test` is not"),
        ("network = ['*']", "write `network = true`"),
        ("network = ['unguarded']", "without the brackets"),
        ("network = ['.example.org']", "write `*.example.org`"),
        ("network = ['a.test, b.test']", "one host"),
        ("network = [443]", "one host"),
        ("network = ['api.test']\nsandbox = false", "nothing would enforce"),
        ("network = true\nsandbox = false", "nothing would enforce"),
    ] {
        let templates = templates_file(&[("s", setting)]);
        let (_holder, database) = refusing_port();
        let mut command = toolway();
        command.arg("serve").env("DATABASE_URL", format!("postgres://{database}/none"));
        command.env("TOOLWAY_ADMIN_TOKEN", ADMIN_TOKEN).env("TOOLWAY_MASTER_KEY", MASTER_KEY);
        let output = command.env("TOOLWAY_TEMPLATES", templates.path()).output().await.unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(cause), "{setting}: {said}");
    }
}
