//! With `TOOLWAY_EGRESS_PROXY`, a child's connections go through the proxy although the child knows nothing of it.

use std::sync::Mutex;

use tokio::io::{AsyncBufReadExt, BufReader};

use super::*;

/// A proxy that wants the user `operator` with the password `p@ss`, and refuses port 25. It dials nothing: in the same
/// write as its answer, it sends the destination that was asked for as the server's greeting.
struct Proxy {
    address: SocketAddr,
    asked: Arc<Mutex<Vec<String>>>,
    _task: AbortOnDropHandle<()>,
}

impl Proxy {
    async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.3:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let asked = Arc::<Mutex<Vec<_>>>::default();
        let record = asked.clone();
        let task = tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let mut stream = BufReader::new(stream);
                let mut head = String::new();
                while stream.read_line(&mut head).await.unwrap() > "\r\n".len() {}
                let destination = head.strip_prefix("CONNECT ").unwrap().split(' ').next().unwrap();
                record.lock().unwrap().push(destination.to_owned());
                let answer = if !head.contains(": Basic b3BlcmF0b3I6cEBzcw==\r\n") {
                    "HTTP/1.1 407 Proxy Authentication Required\r\ncontent-length: 0\r\n\r\n".to_owned()
                } else if destination.ends_with(":25") {
                    "HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n".to_owned()
                } else {
                    format!("HTTP/1.1 200 OK\r\n\r\n{destination}")
                };
                stream.write_all(answer.as_bytes()).await.unwrap();
            }
        });
        Self { address, asked, _task: AbortOnDropHandle::new(task) }
    }

    /// The guard opens the names beneath `test`, which only the proxy knows.
    async fn sandboxes(&self, network: &str) -> Sandboxes {
        let url = format!("http://operator:p%40ss@{}", self.address);
        let settings = [
            ("TOOLWAY_EGRESS_PROXY", url.as_str()),
            ("TOOLWAY_EGRESS_ALLOW", "*.test, 127.0.0.1, 127.0.0.4, ::1"),
            ("TOOLWAY_EGRESS_NO_PROXY", "127.0.0.4"),
        ];
        Sandboxes::start(&[("s", network)], &settings).await
    }
}

#[tokio::test]
async fn the_proxy_is_asked_for_the_host_that_the_child_named() {
    let proxy = Proxy::start().await;
    let v4 = Greeter::start("127.0.0.1:0").await;
    let v6 = Greeter::start("[::1]:0").await;
    let sandboxes = proxy.sandboxes("network = true").await;
    for target in ["db.test:5432".to_owned(), "web.test:80".to_owned(), v4.at("127.0.0.1"), v6.at("[::1]")] {
        assert_eq!(sandboxes.attempt("s", "tcp", &target).await, target);
    }
    assert_eq!(sandboxes.attempt("s", "tcp", v4.at("[::ffff:127.0.0.1]")).await, v4.at("127.0.0.1"));
    assert_eq!((v4.connections(), v6.connections()), (0, 0));
}

#[tokio::test]
async fn the_guard_comes_before_the_proxy() {
    let proxy = Proxy::start().await;
    let closed = Greeter::start("127.0.0.2:0").await;
    let sandboxes = proxy.sandboxes("network = true").await;
    for target in [closed.address, proxy.address] {
        assert_eq!(sandboxes.attempt("s", "tcp", target).await, DENIED);
    }
    assert!(proxy.asked.lock().unwrap().is_empty());
}

#[tokio::test]
async fn a_destination_that_bypasses_the_proxy_is_reached_directly() {
    let proxy = Proxy::start().await;
    let direct = Greeter::start("127.0.0.4:0").await;
    let sandboxes = proxy.sandboxes("network = true").await;
    assert_eq!(sandboxes.attempt("s", "tcp", direct.address).await, "127.0.0.4");
    assert!(proxy.asked.lock().unwrap().is_empty());
}

#[tokio::test]
async fn a_wildcard_matches_only_the_names_beneath_it() {
    let proxy = Proxy::start().await;
    let sandboxes = proxy.sandboxes("network = ['*.shop.test']").await;
    assert_eq!(sandboxes.attempt("s", "tcp", "eu.api.shop.test:443").await, "eu.api.shop.test:443");
    for name in ["shop.test", "myshop.test", "a.shop.test.other.test"] {
        assert_eq!(sandboxes.attempt("s", "resolve", name).await, "unknown", "{name}");
    }
}

#[tokio::test]
async fn a_proxys_refusal_resets_the_connection() {
    let proxy = Proxy::start().await;
    let sandboxes = proxy.sandboxes("network = true").await;
    assert_eq!(sandboxes.attempt("s", "tcp", "mail.test:25").await, "ConnectionReset");
    until("the cause is logged", async || sandboxes.app.node.log().contains("403 Forbidden")).await;
}
