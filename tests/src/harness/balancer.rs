//! A load balancer without affinity.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use axum::{Router, body::Body, http::request::Parts, response::Response};
use bytes::Bytes;

use super::{Api, Served};

/// Starts a round-robin proxy to these callers' nodes. A request without a key gets that of the node's caller.
pub async fn balance(callers: Vec<Api>) -> Served {
    let turn = Arc::new(AtomicUsize::new(0));
    let pass_on = async move |head: Parts, body: Bytes| {
        let caller = &callers[turn.fetch_add(1, SeqCst) % callers.len()];
        let request = caller.request(head.method.as_str(), &head.uri.to_string()).headers(head.headers).body(body);
        let answer = request.send().await.unwrap();
        let mut response = Response::builder().status(answer.status());
        *response.headers_mut().unwrap() = answer.headers().clone();
        response.body(Body::from_stream(answer.bytes_stream())).unwrap()
    };
    Served::start(Router::new().fallback(pass_on)).await
}
