//! What real servers, and the proxies in front of them, do on HTTP.

mod balancers;
mod compression;
mod lost_sessions;

use axum::{
    Router,
    body::Body,
    http::{StatusCode, request::Parts},
    response::{IntoResponse, Response},
};
use bytes::Bytes;

use crate::support::*;

/// Passes a request on to `upstream`, as a reverse proxy does.
async fn pass_on(upstream: &Api, head: Parts, body: Bytes) -> Response {
    let request = upstream.request(head.method.as_str(), &head.uri.to_string()).headers(head.headers).body(body);
    let answer = request.send().await.unwrap();
    let mut response = Response::builder().status(answer.status());
    *response.headers_mut().unwrap() = answer.headers().clone();
    response.body(Body::from_stream(answer.bytes_stream())).unwrap()
}
