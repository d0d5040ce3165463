//! A client and a server that answers with exactly the bytes that a test gives it, on loopback.

use std::net::Ipv4Addr;

use http::HeaderMap;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use url::Url;

use super::*;
use crate::{Allowlist, Client, Error, Options};

const OK: &str = "HTTP/1.1 200 OK\r\n";
const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";

async fn listen() -> (TcpListener, Client, Url) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let url = format!("http://{}/a?b", listener.local_addr().unwrap()).parse().unwrap();
    let options = Options { allow: Allowlist::loopback(), trust_no_ca: true, ..Options::default() };
    (listener, Client::new(&options).unwrap(), url)
}

async fn read_head(socket: &mut TcpStream) -> String {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(socket.read_u8().await.unwrap());
    }
    String::from_utf8(head).unwrap()
}

async fn fetch(client: &Client, method: Method, url: &Url, body: Bytes) -> Result<(u16, Bytes), Error> {
    let response = client.send(method, url.clone(), HeaderMap::new(), body).await?;
    Ok((response.status().as_u16(), response.bytes(usize::MAX).await?))
}

/// The body of a response that is written in pieces of this size. The server then closes the connection.
async fn body_of(response: &str, piece_bytes: usize) -> Result<Bytes, String> {
    let (listener, client, url) = listen().await;
    let response = response.to_owned();
    tokio::spawn(async move {
        let (mut socket, _) = listener.accept().await.unwrap();
        socket.set_nodelay(true).unwrap();
        read_head(&mut socket).await;
        for piece in response.as_bytes().chunks(piece_bytes) {
            let _ = socket.write_all(piece).await;
            tokio::task::yield_now().await;
        }
    });
    let fetched = fetch(&client, Method::GET, &url, Bytes::new()).await;
    fetched.map(|(_, body)| body).inspect_err(|error| assert!(error.dispatched())).map_err(|error| error.to_string())
}

/// Whether a second request goes over the connection that has brought this response, and that the server leaves open.
async fn is_reused_after(method: Method, response: &str) -> bool {
    let (listener, client, url) = listen().await;
    let answer_first = async {
        let (mut socket, _) = listener.accept().await.unwrap();
        read_head(&mut socket).await;
        socket.write_all(response.as_bytes()).await.unwrap();
        socket
    };
    let (first, mut socket) = tokio::join!(fetch(&client, method, &url, Bytes::new()), answer_first);
    first.unwrap();
    tokio::select! {
        second = fetch(&client, Method::GET, &url, Bytes::new()) => panic!("nobody has answered: {second:?}"),
        _ = listener.accept() => false,
        Ok(_) = socket.read_u8() => true,
    }
}

#[tokio::test]
async fn every_framing_gives_the_same_body_however_it_is_split() {
    for response in [
        format!("{OK}Content-Length: 5\r\n\r\nhello"),
        format!("{OK}Content-Length: 5, 5\r\ncontent-length: 5\r\n\r\nhello"),
        format!("{OK}\r\nhello"),
        "HTTP/1.0 200\nContent-Length: 5\n\nhello".to_owned(),
        format!("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n{OK}\r\nhello"),
        format!("{CHUNKED}2\r\nhe\r\n03 ;name=value\r\nllo\r\n0\r\n\r\n"),
        format!("{CHUNKED}5\r\nhello\r\n0\r\nExpires: never\r\n\r\n"),
        format!("{OK}Content-Length: 2\r\nTransfer-Encoding: Chunked\r\n\r\n5\r\nhello\r\n0\r\n\r\n"),
    ] {
        for piece_bytes in [1, 2, 7, 1000] {
            assert_eq!(body_of(&response, piece_bytes).await, Ok("hello".into()), "{response:?}, {piece_bytes}");
        }
    }
}

#[tokio::test]
async fn a_broken_response_is_an_error_that_names_the_cause() {
    let long = "x".repeat(200_000);
    for (response, cause) in [
        (String::new(), "before the end"),
        (format!("{OK}Content-Length: 6\r\n\r\nhello"), "before the end"),
        (format!("{CHUNKED}5\r\nhello\r\n"), "before the end"),
        (format!("{CHUNKED}4\r\nhello\r\n0\r\n\r\n"), "longer than its size"),
        (format!("{CHUNKED}\r\n\r\n"), "has no size"),
        (format!("{CHUNKED}-1\r\n"), "has no size"),
        (format!("{CHUNKED}10000000000000000\r\n"), "has no size"),
        (format!("{CHUNKED}1;{long}"), "too long"),
        (format!("{CHUNKED}0\r\n{}", "a: b\r\n".repeat(5000)), "too long"),
        (format!("{OK}Content-Length: 5\r\nContent-Length: 4\r\n\r\nhello"), "not one number"),
        (format!("{OK}Content-Length: +5\r\n\r\nhello"), "not one number"),
        (format!("{OK}Name: {long}"), "larger than 128 KiB"),
        (format!("{OK}{}\r\n", "a: b\r\n".repeat(101)), "more than 100 headers"),
        ("HTTP/1.1 101 Switching Protocols\r\n\r\n".to_owned(), "switches protocols"),
        ("SSH-2.0-OpenSSH_9.2\r\n".to_owned(), "not valid HTTP"),
    ] {
        let error = body_of(&response, 4096).await.unwrap_err();
        assert!(error.contains(cause), "{response:.100}: {error}");
    }
}

#[tokio::test]
async fn a_connection_is_reused_only_after_a_response_with_a_certain_end() {
    let empty = "Content-Length: 0\r\n\r\n";
    for (method, response, is_reused) in [
        (Method::GET, format!("{OK}{empty}"), true),
        (Method::GET, format!("{CHUNKED}1\r\na\r\n0\r\n\r\n"), true),
        (Method::GET, "HTTP/1.1 204 No Content\r\n\r\n".to_owned(), true),
        (Method::HEAD, format!("{OK}Content-Length: 5\r\n\r\n"), true),
        (Method::GET, format!("HTTP/1.0 200 OK\r\nConnection: Keep-Alive\r\n{empty}"), true),
        (Method::GET, format!("HTTP/1.0 200 OK\r\n{empty}"), false),
        (Method::GET, format!("{OK}Connection: x, close\r\n{empty}"), false),
        (Method::GET, format!("{OK}Transfer-Encoding: chunked\r\n{empty}0\r\n\r\n"), false),
        // The second response must never reach the next caller.
        (Method::GET, format!("{OK}{empty}{OK}{empty}"), false),
    ] {
        assert_eq!(is_reused_after(method, &response).await, is_reused, "{response:?}");
    }
}

#[tokio::test]
async fn the_length_of_a_request_is_that_of_its_body() {
    let (listener, client, url) = listen().await;
    let headers = [("content-length", "1"), ("transfer-encoding", "chunked")];
    let headers = headers.into_iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
    tokio::spawn(async move { client.send(Method::POST, url, headers, "hello".into()).await.map(drop) });

    let head = read_head(&mut listener.accept().await.unwrap().0).await;
    assert!(head.starts_with("POST /a?b HTTP/1.1\r\n") && head.ends_with("\r\ncontent-length: 5\r\n\r\n"), "{head}");
    assert_eq!((head.matches("content-length").count(), head.contains("chunked")), (1, false));
}

#[tokio::test]
async fn a_refusal_is_read_although_the_server_does_not_read_the_request() {
    let (listener, client, url) = listen().await;
    let refuse = async {
        let (mut socket, _) = listener.accept().await.unwrap();
        socket.write_all(b"HTTP/1.1 413 Too Large\r\nContent-Length: 2\r\n\r\nno").await.unwrap();
        socket
    };
    let (fetched, _socket) = tokio::join!(fetch(&client, Method::POST, &url, vec![0; 32 << 20].into()), refuse);
    assert_eq!(fetched.unwrap(), (413, "no".into()));
}

#[tokio::test]
async fn a_long_request_is_finished_after_the_response_has_begun() {
    let (listener, client, url) = listen().await;
    let mut body = vec![7; 32 << 20];
    let fetching = fetch(&client, Method::POST, &url, body.clone().into());
    let answer = async {
        let (mut socket, _) = listener.accept().await.unwrap();
        read_head(&mut socket).await;
        socket.write_all(CHUNKED.as_bytes()).await.unwrap();
        socket.read_exact(&mut body).await.unwrap();
        socket.write_all(b"4\r\ndone\r\n0\r\n\r\n").await.unwrap();
    };
    assert_eq!(tokio::join!(fetching, answer).0.unwrap(), (200, "done".into()));
}
