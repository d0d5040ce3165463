//! One connection to a server in memory, under a paused clock.

use std::future::pending;

use bytes::Bytes;
use futures_util::FutureExt;
use h2::server;
use http::{Request, Response};
use tokio::{
    io::{AsyncWriteExt, DuplexStream, duplex},
    time::{sleep, timeout},
};

use super::{
    driver::{DEAD_AFTER, PING_INTERVAL, SILENT_AFTER},
    *,
};
use crate::{Budget, body::Body, error::SendFailure};

const URL: &str = "https://server.test/";
const MOMENT: Duration = Duration::from_millis(100);

/// The server's end. It reads and answers nothing except while a test polls it.
type Server = server::Connection<DuplexStream, Bytes>;

async fn open(socket: DuplexStream) -> Result<(Http2Connection, StreamSlot), Error> {
    Http2Connection::open(socket, &URL.parse().unwrap(), Arc::default()).await
}

async fn connect(max_streams: u32) -> (Http2Connection, StreamSlot, Server) {
    let (client, server) = duplex(1 << 16);
    let accept = async {
        let mut server = server::Builder::new().max_concurrent_streams(max_streams).handshake(server).await.unwrap();
        serve_for(&mut server, MOMENT).await;
        server
    };
    let (opened, server) = tokio::join!(open(client), accept);
    let (connection, slot) = opened.unwrap();
    (connection, slot, server)
}

/// Lets the server answer pings for this long.
async fn serve_for(server: &mut Server, time: Duration) {
    assert!(timeout(time, server.accept()).await.is_err(), "a request has come, or the connection has closed");
}

async fn send(slot: StreamSlot, request: Request<Bytes>) -> Result<Response<Http2Body>, Error> {
    let sent = slot.send(request, &URL.parse().unwrap()).await;
    sent.map_err(|(SendFailure::ConnectionUnusable(error) | SendFailure::Failed(error))| error)
}

fn post(body: impl Into<Bytes>) -> Request<Bytes> {
    Request::post(URL).body(body.into()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_connection_has_as_many_slots_as_the_server_allows_up_to_our_own_limit() {
    for (allowed, expected) in [(1, 1), (7, 7), (100, 100), (u32::MAX, MAX_STREAMS)] {
        let (connection, _first, _server) = connect(allowed).await;
        let others: Vec<_> = std::iter::from_fn(|| connection.take_slot()).collect();
        assert_eq!(1 + others.len(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_never_sends_its_settings_fails_the_connection() {
    let (client, _server) = duplex(1 << 16);

    let error = open(client).await.err().unwrap();

    assert_eq!(error.to_string(), "cannot connect to server.test: the server has allowed no HTTP/2 stream for 10s");
    assert!(!error.dispatched());
}

#[tokio::test(start_paused = true)]
async fn a_request_whose_connection_has_lost_its_room_is_given_back_unwritten() {
    const SETTINGS_WITH_ONE_STREAM: [u8; 15] = [0, 0, 6, 4, 0, 0, 0, 0, 0, 0, 3, 0, 0, 0, 1];
    const SETTINGS_WITHOUT_A_LIMIT: [u8; 9] = [0, 0, 0, 4, 0, 0, 0, 0, 0];
    let (client, mut server) = duplex(1 << 16);
    server.write_all(&SETTINGS_WITHOUT_A_LIMIT).await.unwrap();
    let (connection, _first) = open(client).await.unwrap();
    let second = connection.take_slot().unwrap();

    server.write_all(&SETTINGS_WITH_ONE_STREAM).await.unwrap();
    let sent = second.send(post("ping"), &URL.parse().unwrap()).await;

    assert!(matches!(sent, Err(SendFailure::ConnectionUnusable(_))));
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_answers_pings_stays_usable() {
    let (connection, _slot, mut server) = connect(2).await;
    serve_for(&mut server, DEAD_AFTER * 3).await;
    assert!(connection.take_slot().is_some());
}

#[tokio::test(start_paused = true)]
async fn a_silent_connection_takes_no_request_until_it_answers_again() {
    let (connection, _slot, mut server) = connect(2).await;

    sleep(PING_INTERVAL + SILENT_AFTER + MOMENT).await;
    assert!(connection.take_slot().is_none());

    serve_for(&mut server, MOMENT).await;
    assert!(connection.take_slot().is_some());
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_stays_silent_fails_its_requests() {
    let (connection, slot, _server) = connect(2).await;
    let started = Instant::now();

    let error = send(slot, post("")).await.err().unwrap();

    assert!(error.to_string().contains("stopped answering pings") && error.dispatched(), "{error}");
    assert_eq!(started.elapsed(), PING_INTERVAL + DEAD_AFTER - MOMENT);
    assert!(connection.is_closed());
}

#[tokio::test(start_paused = true)]
async fn a_request_states_its_length_and_drops_the_headers_of_http1() {
    let (_connection, slot, mut server) = connect(1).await;
    let given = [("connection", "keep-alive"), ("te", "gzip"), ("content-length", "1"), ("x-kept", "1")];
    let given: http::HeaderMap =
        given.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
    let (headers, body) = (Vec::from_iter(&given), "ping".into());
    let request =
        crate::request::Request { method: &http::Method::POST, headers: &headers, cookies: None, body: &body };
    tokio::spawn(send(slot, request.for_http2(&URL.parse().unwrap())));

    let (request, _reply) = server.accept().await.unwrap().unwrap();

    let names: Vec<_> = request.headers().iter().map(|(name, _)| name.as_str()).collect();
    assert_eq!(names.len(), 5, "{names:?}");
    assert!(["accept", "accept-encoding", "user-agent"].iter().all(|default| names.contains(default)), "{names:?}");
    assert_eq!([&request.headers()["content-length"], &request.headers()["x-kept"]], ["4", "1"]);
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_the_server_has_answered_without_reading_gives_up_its_stream() {
    let (connection, slot, mut server) = connect(1).await;
    tokio::spawn(async move {
        while let Some(Ok((request, mut reply))) = server.accept().await {
            let body = reply.send_response(Response::new(()), true).unwrap();
            // Keeping these stops h2 from resetting the stream on the server's side.
            tokio::spawn(pending::<()>().map(move |()| drop((request, body))));
        }
    });

    drop(send(slot, post(vec![0; 1 << 20])).await.unwrap());

    let next = timeout(MOMENT, send(connection.take_slot().unwrap(), post(""))).await;
    assert!(matches!(next, Ok(Ok(_))));
}

/// The events of a server that has sent 900 KiB of small ones, before any of them was read.
async fn flood(budget: &Arc<Budget>) -> crate::Events {
    let (_connection, slot, mut server) = connect(1).await;
    tokio::spawn(async move {
        while let Some(Ok((_, mut reply))) = server.accept().await {
            let mut body = reply.send_response(Response::new(()), false).unwrap();
            body.send_data("data: 10\n\n".repeat(90 * 1024).into(), true).unwrap();
        }
    });
    let response = send(slot, post("")).await.unwrap().map(|body| Body::Http2(Box::new(body)));
    sleep(MOMENT).await;
    crate::Response::new(response, budget.share("tenant").reserve()).events(1024)
}

#[tokio::test(start_paused = true)]
async fn data_counts_against_the_budget_until_it_is_read() {
    let budget = Budget::new(8 << 20);
    let mut events = flood(&budget).await;

    events.next().await.unwrap();
    assert!(budget.used() > 800 * 1024, "{}", budget.used());

    while events.next().await.unwrap().is_some() {}
    assert_eq!(budget.used(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_response_fails_if_its_unread_data_finds_no_room() {
    let mut events = flood(&Budget::new(512 << 10)).await;
    assert!(matches!(events.next().await, Err(Error::OverBudget(_))));
}
