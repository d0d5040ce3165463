//! A client and an HTTP/2 server over TLS, on loopback.

use std::{
    convert::Infallible,
    net::Ipv4Addr,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use bytes::Bytes;
use futures_util::{
    StreamExt,
    future::{join_all, try_join_all},
    stream,
};
use http::{Method, Request};
use http_body::Frame;
use http_body_util::StreamBody;
use hyper::{body::Incoming, server::conn, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::timeout,
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use url::Url;

use super::*;
use crate::{Allowlist, Client, Options, SentFlag, test_certificate::Certificate};

/// Only a test that fails waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// A listening socket, and a client that trusts it.
struct Setup {
    listener: TcpListener,
    tls: TlsAcceptor,
    client: Client,
    url: Url,
    accepted: AtomicUsize,
    closed: AtomicUsize,
}

impl Setup {
    async fn new(protocol: &str) -> Arc<Self> {
        let certificate = Certificate::generate();
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let url = format!("https://{}/", listener.local_addr().unwrap()).parse().unwrap();
        let options = certificate.trusted_by(Options { allow: Allowlist::loopback(), ..Options::default() });
        let (tls, client) = (certificate.acceptor(&[protocol]), Client::new(&options).unwrap());
        Arc::new(Self { listener, tls, client, url, accepted: 0.into(), closed: 0.into() })
    }

    /// A real HTTP/2 server that allows this many streams on a connection.
    async fn serving(max_streams: u32) -> Arc<Self> {
        let setup = Self::new("h2").await;
        setup.serve(max_streams);
        setup
    }

    fn serve(self: &Arc<Self>, max_streams: u32) {
        let setup = self.clone();
        tokio::spawn(async move {
            loop {
                tokio::spawn(setup.clone().serve_connection(setup.accept().await, max_streams));
            }
        });
    }

    async fn accept(&self) -> TcpStream {
        let (socket, _) = self.listener.accept().await.unwrap();
        socket.set_nodelay(true).unwrap();
        self.accepted.fetch_add(1, SeqCst);
        socket
    }

    async fn serve_connection(self: Arc<Self>, socket: TcpStream, max_streams: u32) {
        let socket = self.tls.accept(socket).await.unwrap();
        let _ = if socket.get_ref().1.alpn_protocol() == Some(b"h2") {
            let mut builder = conn::http2::Builder::new(TokioExecutor::new());
            builder.max_concurrent_streams(max_streams).serve_connection(TokioIo::new(socket), service_fn(answer)).await
        } else {
            conn::http1::Builder::new().serve_connection(TokioIo::new(socket), service_fn(answer)).await
        };
        self.closed.fetch_add(1, SeqCst);
    }

    async fn get(&self, path: &str) -> Result<crate::Response, Error> {
        self.get_tracked(path, &()).await
    }

    async fn get_tracked(&self, path: &str, tracker: &impl SendTracker) -> Result<crate::Response, Error> {
        let (target, body) = (self.url.join(path).unwrap().into(), Bytes::new());
        let sending = self.client.send_tracked(Method::GET, &target, &[], &body, tracker);
        timeout(PATIENCE, sending).await.expect("the request is stuck")
    }

    async fn call(&self) {
        let body = timeout(PATIENCE, self.get("call").await.unwrap().bytes(100)).await;
        assert_eq!(body.expect("the body is stuck").unwrap(), "done");
    }

    /// Opens this many streams at once, which never end.
    async fn listen(&self, count: usize) -> Vec<crate::Response> {
        try_join_all((0..count).map(|_| self.get("listen"))).await.unwrap()
    }

    fn connections(&self) -> usize {
        self.accepted.load(SeqCst)
    }
}

async fn answer(
    request: Request<Incoming>,
) -> Result<Response<impl http_body::Body<Data = Bytes, Error = Infallible>>, Infallible> {
    let chunks = match request.uri().path() {
        "/listen" => stream::pending().boxed(),
        "/flood" => stream::repeat(Bytes::from(vec![0; 1 << 14])).boxed(),
        "/large" => stream::repeat(Bytes::from(vec![0; 1 << 14])).take(1024).boxed(),
        _ => stream::iter([Bytes::from("done")]).boxed(),
    };
    Ok(Response::new(StreamBody::new(chunks.map(|chunk| Ok(Frame::data(chunk))))))
}

async fn until(holds: impl Fn() -> bool) {
    let polling = async {
        while !holds() {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(PATIENCE, polling).await.expect("the condition never held");
}

/// The server's end of one connection, frame by frame. h2's server cannot change its limit.
struct Scripted(TlsStream<TcpStream>);

const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GOAWAY: u8 = 7;

impl Scripted {
    async fn accept(setup: &Setup) -> Self {
        let mut socket = setup.tls.accept(setup.accept().await).await.unwrap();
        socket.read_exact(&mut [0; 24]).await.unwrap();
        Self(socket)
    }

    async fn write(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        let head = [0, 0, payload.len().try_into().unwrap(), kind, flags];
        self.0.write_all(&[&head[..], &stream.to_be_bytes(), payload].concat()).await.unwrap();
    }

    /// The next frame's type and stream.
    async fn read(&mut self) -> (u8, u32) {
        let length_and_kind = self.0.read_u32().await.unwrap();
        let _flags = self.0.read_u8().await.unwrap();
        let stream = self.0.read_u32().await.unwrap();
        self.0.read_exact(&mut vec![0; length_and_kind as usize >> 8]).await.unwrap();
        (length_and_kind as u8, stream)
    }

    async fn set_limit(&mut self, streams: u8) {
        self.write(SETTINGS, 0, 0, &[0, 3, 0, 0, 0, streams]).await;
    }

    /// Returns once the client has read all frames so far. Fails if a request comes meanwhile.
    async fn sync(&mut self) {
        self.write(PING, 0, 0, &[0; 8]).await;
        loop {
            match self.read().await.0 {
                PING => return,
                kind => assert_ne!(kind, HEADERS, "a request has come"),
            }
        }
    }

    /// Answers the next request with a 200 whose body never ends.
    async fn answer(&mut self) {
        const END_HEADERS: u8 = 4;
        const STATUS_200: u8 = 0x88;
        loop {
            if let (HEADERS, stream) = self.read().await {
                return self.write(HEADERS, END_HEADERS, stream, &[STATUS_200]).await;
            }
        }
    }

    /// A connection with this limit and one open stream.
    async fn with_one_stream(setup: &Setup, limit: u8) -> (Self, crate::Response) {
        let script = async {
            let mut server = Self::accept(setup).await;
            server.set_limit(limit).await;
            server.answer().await;
            server
        };
        let (server, response) = tokio::join!(script, setup.get("listen"));
        (server, response.unwrap())
    }
}

#[tokio::test]
async fn a_call_gets_through_beside_any_number_of_listening_streams() {
    for (limit, listeners, connections) in [(1, 3, 4), (2, 5, 3), (100, 99, 1), (100, 110, 2)] {
        let setup = Setup::serving(limit).await;
        let mut listening = Vec::new();
        for _ in 0..listeners {
            listening.extend(setup.listen(1).await);
        }

        setup.call().await;

        assert_eq!(setup.connections(), connections, "{listeners} listeners under a limit of {limit}");
    }
}

#[tokio::test]
async fn a_burst_makes_about_as_many_connections_as_it_needs() {
    for (limit, listeners) in [(100, 250), (10, 100), (1, 10)] {
        let setup = Setup::serving(limit).await;

        let _listening = setup.listen(listeners).await;

        // On a slow machine, some handshakes are taken for stalled ones.
        let needed = listeners.div_ceil(limit as usize);
        assert!((needed..needed * 3).contains(&setup.connections()), "{} for {needed}", setup.connections());
    }
}

#[tokio::test]
async fn a_burst_to_an_http1_server_gets_a_connection_for_each_request() {
    let setup = Setup::new("http/1.1").await;
    setup.serve(0);
    assert_eq!((setup.listen(10).await.len(), setup.connections()), (10, 10));
}

#[tokio::test]
async fn a_stream_is_free_again_once_its_body_has_ended_or_is_dropped() {
    let setup = Setup::serving(1).await;
    for _ in 0..3 {
        drop(setup.listen(1).await);
        let mut ended = setup.get("call").await.unwrap().events(100);
        assert!(ended.next().await.unwrap().is_none());
        setup.call().await;
    }
    assert_eq!(setup.connections(), 1);
}

#[tokio::test]
async fn an_idle_connection_is_closed_and_one_with_a_stream_is_not() {
    let setup = Setup::serving(2).await;
    let mut listening = setup.listen(2).await;
    setup.call().await;
    listening.pop();

    until(|| setup.closed.load(SeqCst) == setup.connections() - 1).await;

    let connections = setup.connections();
    setup.call().await;
    assert_eq!(setup.connections(), connections);
}

#[tokio::test]
async fn unread_responses_do_not_stall_another_on_their_connection() {
    let setup = Setup::serving(100).await;
    setup.call().await;
    let _unread = try_join_all((0..12).map(|_| setup.get("flood"))).await.unwrap();

    let body = timeout(PATIENCE, setup.get("large").await.unwrap().bytes(usize::MAX)).await;

    assert_eq!(body.expect("the body is stuck").unwrap().len(), 1 << 24);
    assert_eq!(setup.connections(), 1);
}

#[tokio::test]
async fn a_request_is_not_sent_until_the_server_allows_a_stream() {
    let setup = Setup::new("h2").await;
    let sent = SentFlag::default();
    let script = async {
        let mut server = Scripted::accept(&setup).await;
        server.set_limit(0).await;
        server.sync().await;
        server.sync().await;
        assert!(!sent.is_set());
        server.set_limit(1).await;
        server.answer().await;
        server
    };

    let (_server, response) = tokio::join!(script, setup.get_tracked("listen", &sent));

    assert_eq!((response.unwrap().status().as_u16(), sent.is_set(), setup.connections()), (200, true, 1));
}

#[tokio::test]
async fn a_lowered_limit_moves_requests_to_another_connection() {
    for lowered in [0, 1] {
        let setup = Setup::new("h2").await;
        let (mut first, _listening) = Scripted::with_one_stream(&setup, 100).await;
        first.set_limit(lowered).await;
        first.sync().await;
        setup.serve(100);

        setup.call().await;
    }
}

#[tokio::test]
async fn after_goaway_streams_go_on_and_new_requests_get_a_new_connection() {
    const DATA: u8 = 0;
    const END_STREAM: u8 = 1;
    let setup = Setup::new("h2").await;
    let (mut first, listening) = Scripted::with_one_stream(&setup, 100).await;
    first.write(GOAWAY, 0, 0, &[0, 0, 0, 1, 0, 0, 0, 0]).await;
    first.sync().await;
    setup.serve(100);

    setup.call().await;

    first.write(DATA, END_STREAM, 1, b"late").await;
    assert_eq!(listening.bytes(100).await.unwrap(), "late");
}

#[tokio::test]
async fn a_server_that_refuses_more_connections_is_waited_for() {
    let setup = Setup::new("h2").await;
    let accept_one = async { drop(tokio::spawn(setup.clone().serve_connection(setup.accept().await, 1))) };
    let ((), listening) = tokio::join!(accept_one, setup.listen(1));
    let refuse_then_make_room = async {
        let mut socket = setup.accept().await;
        socket.shutdown().await.unwrap();
        // The client closes its end when its handshake has failed.
        let _ = socket.read_to_end(&mut Vec::new()).await;
        sleep(Duration::from_millis(50)).await;
        drop(listening);
    };

    tokio::join!(refuse_then_make_room, setup.call());

    assert_eq!(setup.connections(), 2);
}

#[tokio::test]
async fn a_stalled_handshake_does_not_hold_up_the_requests_behind_it() {
    let setup = Setup::new("h2").await;
    let stall_the_first = async {
        let stalled = setup.accept().await;
        setup.serve(100);
        stalled
    };

    let (_stalled, listening) = tokio::join!(stall_the_first, setup.listen(5));

    assert_eq!(listening.len(), 5);
}

#[tokio::test]
async fn a_failed_handshake_fails_only_the_request_that_began_it() {
    let setup = Setup::new("h2").await;
    let drop_the_first = async {
        drop(setup.accept().await);
        setup.serve(100);
    };

    let ((), responses) = tokio::join!(drop_the_first, join_all((0..5).map(|_| setup.get("call"))));

    assert!(responses[1..].iter().all(Result::is_ok));
}

#[tokio::test]
async fn a_burst_to_a_broken_server_shares_its_failures() {
    let setup = Setup::new("h2").await;
    let drop_all = async {
        loop {
            drop(setup.accept().await);
        }
    };

    let responses = tokio::select! {
        () = drop_all => unreachable!(),
        responses = join_all((0..50).map(|_| setup.get("call"))) => responses,
    };

    assert!(responses.iter().all(|response| matches!(response, Err(Error::Connect(_)))));
    assert!(setup.connections() < 10, "{}", setup.connections());
}

#[tokio::test]
async fn a_request_is_not_marked_as_sent_during_the_tls_handshake() {
    let setup = Setup::new("http/1.1").await;
    let sent = SentFlag::default();
    let script = async {
        let socket = setup.accept().await;
        socket.peek(&mut [0]).await.unwrap();
        assert!(!sent.is_set());
        tokio::spawn(setup.clone().serve_connection(socket, 0));
    };

    let ((), response) = tokio::join!(script, setup.get_tracked("call", &sent));

    assert!(response.is_ok() && sent.is_set());
}

#[tokio::test]
async fn a_request_that_its_tracker_stops_is_not_written() {
    struct Stop;
    impl SendTracker for Stop {
        fn mark_sent(&self) -> bool {
            false
        }

        fn mark_unsent(&self) {
            unreachable!()
        }
    }
    let setup = Setup::new("h2").await;
    let (mut server, _listening) = Scripted::with_one_stream(&setup, 100).await;

    let error = setup.get_tracked("call", &Stop).await.err().unwrap();

    assert!(matches!(error, Error::Withdrawn) && !error.dispatched());
    server.sync().await;
}
