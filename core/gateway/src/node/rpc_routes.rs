//! The table of operations that nodes ask of each other, and the receiving end of each.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use axum::{
    Router,
    body::{Body, HttpBody, to_bytes},
    extract::{Request, State},
    response::{IntoResponse, Response},
    routing::post,
};
use futures_util::TryStreamExt;
use http::{HeaderValue, header::CONTENT_LENGTH};
use opentelemetry::trace::SpanKind;
use serde::de::DeserializeOwned;
use toolway_egress::{MAX_UNCOUNTED_BYTES, Share};

use super::{Gateway, request::counted};
use crate::{
    access::Caller,
    calls::{self, ProposedCall},
    catalog, content, notifications,
    rpc::{Broadcast, Declined, Envelope, Json, NodeRequest, PATH, Refusal, Reply, STATELESS},
    serving,
    sessions::{self, SessionRequest},
    telemetry::Span,
};

/// The longest arguments, with room for their envelope.
const MAX_REQUEST_BYTES: usize = 16 * 1024 * 1024;

type Routes = Router<Arc<Gateway>>;
/// Picks the part that serves a request.
type Part<T> = fn(&Gateway) -> &Arc<T>;

/// These routes check no credential. Serve them only on a connection whose TLS handshake has shown a node's
/// certificate.
pub(super) fn routes() -> Routes {
    static ROUTES: LazyLock<Routes> = LazyLock::new(|| {
        let routes = [
            on_session_with_call::<calls::StartCall>(|node| &node.calls, |start| Some(&start.call)),
            on_session::<calls::AdmitCall>(|node| &node.calls),
            on_session::<catalog::ListTools>(|node| &node.catalogs),
            on_session::<catalog::GetTool>(|node| &node.catalogs),
            on_session::<catalog::ListItems>(|node| &node.catalogs),
            on_session::<catalog::FetchOffer>(|node| &node.catalogs),
            on_session::<catalog::CheckServer>(|node| &node.catalogs),
            on_session::<content::Fetch>(|node| &node.content),
            on_session::<notifications::Listen>(|node| &node.notifications),
            on_session::<serving::Describe>(|node| &node.serving),
            on_session_with_call::<serving::RelayCall>(|node| &node.serving, |relay| Some(&relay.request)),
            on_session::<serving::RelayFetch>(|node| &node.serving),
            on_node::<calls::AskIfSent>(|node| &node.calls),
            on_node::<serving::ForwardedRequest>(|node| &node.serving),
            on_node::<serving::AnswerQuestion>(|node| &node.serving),
            on_every_node::<calls::FindCall>(|node| &node.calls),
            on_every_node::<sessions::ListSessions>(|node| &node.sessions),
            on_every_node::<sessions::Disconnect>(|node| &node.sessions),
        ];
        routes.into_iter().fold(Router::new(), Router::merge)
    });
    ROUTES.clone()
}

fn route<F>(name: &str, serve: impl Fn(Arc<Gateway>, Request) -> F + Clone + Send + Sync + 'static) -> Routes
where
    F: Future<Output = Result<Response, Refusal>> + Send + 'static,
{
    let handler = move |State(gateway), request| {
        let served = serve(gateway, request);
        async move { served.await.into_response() }
    };
    Router::new().route(&format!("/{PATH}{name}"), post(handler))
}

/// A request for the worker that holds a session. A worker that drains declines it.
fn on_session<R: SessionRequest>(part: Part<R::Handler>) -> Routes {
    on_session_with_call::<R>(part, |_| None)
}

/// The same, for a request that holds a tool call. If the request breaks off, its sender asks whether the call was sent.
fn on_session_with_call<R: SessionRequest>(part: Part<R::Handler>, call_of: fn(&R) -> Option<&ProposedCall>) -> Routes {
    route(R::NAME, move |gateway, request| async move {
        let _delays_a_stop = gateway.lifecycle.tasks.token();
        let (envelope, bytes) = read::<R>(request).await?;
        let hang_up = call_of(&envelope.request).map(|call| gateway.calls.watch_for_hang_up(call));
        let served = serve_on_session(&gateway, part, envelope, bytes).await;
        if let Some(hang_up) = hang_up {
            hang_up.dismiss();
        }
        served
    })
}

/// `bytes` is the length of the request.
async fn serve_on_session<R: SessionRequest>(
    gateway: &Gateway,
    part: Part<R::Handler>,
    envelope: Envelope<R>,
    bytes: usize,
) -> Result<Response, Refusal> {
    let (caller, _span) = restore_caller(gateway, R::NAME, &envelope).await?;
    if gateway.is_stopping() || !gateway.cluster.takes_work() {
        return Err(Refusal::Declined(Declined::Draining));
    }

    let slot = gateway.limiter.admit_request(&caller).map_err(Refusal::Failed)?;
    gateway.limiter.reserve_memory(&slot.body, bytes).map_err(Refusal::Failed)?;
    let server = envelope.server.as_deref().unwrap_or_default();
    let permit =
        caller.permit_through(&envelope.toolsets, server, envelope.request.wanted()).map_err(Refusal::Failed)?;
    let session = gateway.sessions.acquire(&permit, envelope.may_evict).await.map_err(Refusal::Declined)?;
    let revision = permit.server().session_revision;

    let output = envelope.request.run(part(gateway), permit, session).await.map_err(Refusal::Failed)?;
    let mut response = count_until_sent(output.write(&gateway.lifecycle), slot.body.share().clone());
    if gateway.sessions.is_stateless(revision) {
        response.headers_mut().insert(STATELESS, HeaderValue::from_static("1"));
    }
    Ok(response)
}

/// The node that asked reads a long reply only when it has room, so this node may hold the reply for a while.
fn count_until_sent(mut response: Response, memory: Share) -> Response {
    if let Some(length) = response.body().size_hint().exact() {
        if length <= MAX_UNCOUNTED_BYTES as u64 {
            return response;
        }
        response.headers_mut().insert(CONTENT_LENGTH, length.into());
    }
    response.map(|body| Body::from_stream(body.into_data_stream().map_ok(move |chunk| counted(chunk, &memory))))
}

/// A request for one node in particular, which serves it even while it drains.
fn on_node<R: NodeRequest>(part: Part<R::Handler>) -> Routes {
    route(R::NAME, move |gateway, request| async move {
        let (envelope, _) = read::<R>(request).await?;
        let (caller, _span) = restore_caller(&gateway, R::NAME, &envelope).await?;
        let output = envelope.request.run(part(&gateway).clone(), caller).await.map_err(Refusal::Failed)?;
        Ok(output.write(&gateway.lifecycle))
    })
}

/// A request that goes to every node.
fn on_every_node<R: Broadcast>(part: Part<R::Handler>) -> Routes {
    route(R::NAME, move |gateway, request| async move {
        let (envelope, _) = read::<R>(request).await?;
        let (caller, _span) = restore_caller(&gateway, R::NAME, &envelope).await?;
        let output = envelope.request.run(part(&gateway), &caller).await;
        Ok(Json(output).write(&gateway.lifecycle))
    })
}

/// Also returns the length of the request.
async fn read<T: DeserializeOwned>(request: Request) -> Result<(Envelope<T>, usize), Refusal> {
    let body = to_bytes(request.into_body(), MAX_REQUEST_BYTES).await.ok();
    let parsed = body.and_then(|body| Some((serde_json::from_slice(&body).ok()?, body.len())));
    parsed.ok_or(Refusal::Declined(Declined::Unreachable))
}

/// Catches up with the changes that the sender has seen, looks the caller's rights up again, and starts the span.
async fn restore_caller<T>(gateway: &Gateway, name: &str, envelope: &Envelope<T>) -> Result<(Caller, Span), Refusal> {
    if let Some(ago) = envelope.changed_ms_ago {
        gateway.cluster.changes.catch_up(Duration::from_millis(ago)).await;
    }
    let mut caller = match gateway.access.restore(&envelope.caller).await {
        Ok(caller) => caller,
        // Another worker may be able to reach the database.
        Err(error) if error.retryable => return Err(Refusal::Declined(Declined::Refused(error.into()))),
        Err(error) => return Err(Refusal::Failed(error)),
    };

    let span = Span::under(caller.trace.as_ref(), SpanKind::Server, || format!("hop {name}"));
    caller.trace = span.trace();
    Ok((caller, span))
}
