//! Outbound HTTP/2: listening streams never starve calls, a request is sent again only if the server has declined it,
//! and one that never left is not reported as dispatched.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use axum::http::{HeaderMap, Method, Response};
use h2::Reason;
use tokio::{
    io::{AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::server::TlsStream;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use toolway_egress::{Client, Error, Options};
use toolway_tests::fixture::http2::Http2Server;

use crate::support::*;

/// What the server does with one request. Once its script of steps is used up, it answers normally.
#[derive(Clone, Copy)]
enum Step {
    Reset(Reason),
    /// Sends GOAWAY, naming this stream as the last one that it has processed, and closes the connection.
    GoAway(u8),
}

async fn serve(mut stream: TlsStream<TcpStream>, script: Vec<Step>, requests: Arc<AtomicUsize>) {
    let mut connection = h2::server::handshake(&mut stream).await.unwrap();
    let last_stream = loop {
        let Some(Ok((_request, mut reply))) = connection.accept().await else { return };
        match script.get(requests.fetch_add(1, SeqCst)) {
            Some(Step::Reset(reason)) => reply.send_reset(*reason),
            Some(Step::GoAway(last_stream)) => break *last_stream,
            None => drop(reply.send_response(Response::new(()), true).unwrap()),
        }
    };
    drop(connection);
    // h2 would choose the last stream itself, so the frame is written out (RFC 9113, section 6.8).
    stream.write_all(&[0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, last_stream, 0, 0, 0, 0]).await.unwrap();
    stream.shutdown().await.unwrap();
    let _ = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await;
}

/// The outcome of one `send`, and how many requests the server saw.
async fn send(script: &[Step], is_proxied: bool) -> (Result<u16, Error>, usize) {
    let certificate = Certificate::generate();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let requests = Arc::<AtomicUsize>::default();
    let acceptor = certificate.http2_acceptor();
    let script = script.to_vec();
    let counter = requests.clone();
    let _server = AbortOnDropHandle::new(tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve(acceptor.accept(stream).await.unwrap(), script.clone(), counter.clone()));
        }
    }));
    let proxy = Relay::start(address, None).await;
    let mut options = Options::default();
    options.allow = "127.0.0.1".parse().unwrap();
    options.extra_ca = Some(std::fs::read(&certificate.ca).unwrap());
    options.proxy = is_proxied.then(|| format!("http://{}", proxy.address).parse().unwrap());
    let url = format!("https://{address}/").parse().unwrap();
    let response = Client::new(&options).unwrap().send(Method::POST, url, HeaderMap::new(), "{}".into()).await;
    (response.map(|response| response.status().as_u16()), requests.load(SeqCst))
}

#[tokio::test]
async fn a_declined_request_is_sent_again_twice_at_most() {
    let refused = Step::Reset(Reason::REFUSED_STREAM);
    for is_proxied in [false, true] {
        let (outcome, requests) = send(&[Step::GoAway(0), refused], is_proxied).await;
        assert_eq!((outcome.unwrap(), requests), (200, 3));
        let (outcome, requests) = send(&[refused; 4], is_proxied).await;
        let error = outcome.unwrap_err();
        assert_eq!((matches!(error, Error::Declined(_)), error.dispatched(), requests), (true, false, 3));
    }
}

#[tokio::test]
async fn a_request_that_the_server_took_on_is_never_sent_again() {
    for is_proxied in [false, true] {
        for step in [Step::GoAway(1), Step::Reset(Reason::INTERNAL_ERROR), Step::Reset(Reason::NO_ERROR)] {
            let (outcome, requests) = send(&[step], is_proxied).await;
            assert_eq!((outcome.unwrap_err().dispatched(), requests), (true, 1));
        }
    }
}

/// A node that trusts `certificate`, and sends all its requests through `proxy` if there is one.
async fn app_trusting(certificate: &Certificate, proxy: Option<SocketAddr>) -> App {
    let proxy_url = proxy.map(|address| format!("http://{address}"));
    let mut settings = vec![("TOOLWAY_EGRESS_CA", path_of(&certificate.ca))];
    settings.extend(proxy_url.as_deref().map(|url| ("TOOLWAY_EGRESS_PROXY", url)));
    App::with(&settings).await
}

/// Gives each of `users` a session with a listening stream, and then makes a call for another tenant.
async fn call_beside_listening_streams(max_streams: u32, users: usize, path: &str, is_proxied: bool) {
    let certificate = Certificate::generate();
    let fixture = Fixture::start(json!({"revision": if path == "/sse" { "2024-11-05" } else { "2025-11-25" }})).await;
    let server = Http2Server::start(fixture.routes(), &certificate, max_streams).await;
    let proxy = Relay::start(server.address, None).await;
    let app = app_trusting(&certificate, is_proxied.then_some(proxy.address)).await;
    let rival = app.node.tenant("rival").await;
    for tenant in [&app.api, &rival] {
        tenant.add_server("s", json!({"url": format!("https://{}{path}", server.address)})).await;
    }

    let users: Vec<_> = (0..users).map(|user| app.user(&format!("user{user}"))).collect();
    for group in users.chunks(10) {
        join_all(group.iter().map(async |user| user.call("s.echo", "").await.ok())).await;
    }
    until("every session listens", async || fixture.seen("GET").len() >= users.len()).await;

    rival.call("s.echo", "").await.ok();
    users[0].call("s.echo", "").await.ok();
    assert!(server.connections() > users.len() / max_streams as usize);
    assert!(max_streams == 1 || server.connections() < users.len() / 10, "{}", server.connections());
    assert_eq!(proxy.connections() > 0, is_proxied);
}

#[tokio::test]
async fn more_sessions_than_a_connection_has_streams_stop_nobody() {
    call_beside_listening_streams(100, 110, "/mcp", false).await;
}

#[tokio::test]
async fn more_sessions_than_a_tunnel_has_streams_stop_nobody() {
    call_beside_listening_streams(100, 110, "/mcp", true).await;
}

#[tokio::test]
async fn a_server_that_allows_one_stream_works_on_both_transports() {
    join_all(["/mcp", "/sse"].map(|path| call_beside_listening_streams(1, 3, path, false))).await;
}

/// Where the next call stalls. Each is a step before its request is written.
#[derive(Clone, Copy, PartialEq)]
enum Stall {
    Http1Handshake,
    Http2Handshake,
    ProxyTunnel,
}

/// A session whose connections have broken, to a server that answers no new one.
struct Stalled {
    app: App,
    fixture: Fixture,
    /// How many connections have been left without an answer.
    ignored: Arc<AtomicUsize>,
    _servers: (Relay, Http2Server, Relay, AbortOnDropHandle<()>),
}

impl Stalled {
    /// Returns `None` if the timeout was too short to open the session.
    async fn start(stall: Stall, timeout_seconds: u64) -> Option<Self> {
        let certificate = Certificate::generate();
        let fixture = Fixture::start(json!({"revision": "2025-11-25"})).await;
        let http1 = Relay::start(fixture.served.address, Some(&certificate)).await;
        let http2 = Http2Server::start(fixture.routes(), &certificate, 1).await;
        let server = if stall == Stall::Http1Handshake { http1.address } else { http2.address };
        // This relay is a proxy for a client that sends `CONNECT`, and otherwise passes bytes on.
        let relay = Relay::start(server, None).await;

        let door = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = door.local_addr().unwrap();
        let (stop, ignored) = (CancellationToken::new(), Arc::<AtomicUsize>::default());
        let door = AbortOnDropHandle::new(tokio::spawn(pass_until(stop.clone(), door, relay.address, ignored.clone())));

        let app = app_trusting(&certificate, (stall == Stall::ProxyTunnel).then_some(address)).await;
        app.add_server("s", json!({"url": format!("https://{address}/mcp"), "timeout_seconds": timeout_seconds})).await;
        if app.call("s.echo", "").await.status != 200 {
            return None;
        }

        stop.cancel();
        // The listening stream breaks with the connections, and then the node tries a new one.
        until("the node reconnects", async || ignored.load(SeqCst) > 0).await;
        Some(Self { app, fixture, ignored, _servers: (http1, http2, relay, door) })
    }
}

/// Passes connections on to `target`. After `stop` it closes them, and accepts new ones without ever answering.
async fn pass_until(stop: CancellationToken, door: TcpListener, target: SocketAddr, ignored: Arc<AtomicUsize>) {
    let mut unanswered = Vec::new();
    while let Ok((mut client, _)) = door.accept().await {
        if stop.is_cancelled() {
            unanswered.push(client);
            ignored.fetch_add(1, SeqCst);
            continue;
        }
        tokio::spawn(stop.clone().run_until_cancelled_owned(async move {
            copy_bidirectional(&mut client, &mut TcpStream::connect(target).await?).await
        }));
    }
}

#[tokio::test]
async fn a_call_that_times_out_before_it_is_written_was_not_dispatched() {
    let time_out = async |stall| {
        with_enough_seconds(async |seconds| {
            let stalled = Stalled::start(stall, seconds).await?;
            let reply = stalled.app.call("s.count", "").await;
            // A timeout of over 10 s is beaten by the limit for connecting.
            let problem = if seconds < 10 { reply.problem(504, "timeout", "") } else { reply.expect(502) };
            assert_eq!(pick(&problem, "dispatched retryable"), json!([false, true]));
            assert_eq!(stalled.app.ended(&problem["call_id"]).await["status"], "failed");
            assert!(stalled.fixture.all_seen().iter().all(|seen| !seen.text.contains(r#""name":"count""#)));
            Some(())
        })
        .await;
    };
    join_all([Stall::Http1Handshake, Stall::Http2Handshake, Stall::ProxyTunnel].map(time_out)).await;
}

#[tokio::test]
async fn a_call_that_is_cancelled_before_it_is_written_was_not_dispatched() {
    let stalled = Stalled::start(Stall::Http2Handshake, 600).await.unwrap();
    let accepted = stalled.app.with("Prefer", "respond-async").call("s.count", "").await;
    let path = accepted.header("location").unwrap();
    until("the call connects", async || stalled.ignored.load(SeqCst) > 1).await;

    let cancelled = stalled.app.post(&format!("{path}/cancel"), "").await.ok();

    assert_eq!(pick(&cancelled["error"], "code dispatched"), json!(["cancelled", false]));
}
