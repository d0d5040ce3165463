//! An outbound request is sent again only if an HTTP/2 server says that it has not processed it.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use axum::http::{HeaderMap, Method, Response};
use h2::Reason;
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
};
use tokio_rustls::server::TlsStream;
use tokio_util::task::AbortOnDropHandle;
use toolway_egress::{Client, Error, Options};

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
