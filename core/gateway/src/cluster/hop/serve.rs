//! The receiving end.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use axum::{
    Router,
    body::to_bytes,
    extract::{Request, State},
    response::{IntoResponse, Response},
    routing::post,
};
use http::HeaderValue;
use opentelemetry::trace::SpanKind;
use serde::de::DeserializeOwned;

use super::{
    Envelope, Errand, Inquiry, Json, Message, PATH, Reply, STATELESS,
    reply::{DECLINED, Failed},
};
use crate::{
    Error, Gateway, Result,
    access::Caller,
    calls, catalog, content, events, servers, serving,
    sessions::{self, Declined},
    telemetry::Span,
};

/// The longest arguments, with room for their envelope.
const MAX_REQUEST_BYTES: usize = 16 * 1024 * 1024;

type Node = State<Arc<Gateway>>;

/// They check no credential, so they are only for a connection whose TLS handshake has shown a node's certificate.
pub(super) fn hop_routes() -> Router<Arc<Gateway>> {
    static ROUTES: LazyLock<Router<Arc<Gateway>>> = LazyLock::new(|| {
        let routes = [
            errand::<calls::PlainCall>(),
            errand::<calls::StartCall>(),
            errand::<calls::VetCall>(),
            errand::<calls::ProbeCall>(),
            errand::<catalog::ListTools>(),
            errand::<catalog::GetTool>(),
            errand::<catalog::ListItems>(),
            errand::<catalog::ListAnew>(),
            errand::<content::Fetch>(),
            errand::<events::Listen>(),
            errand::<servers::TryServer>(),
            errand::<serving::Describe>(),
            errand::<serving::Relay<calls::PlainCall>>(),
            errand::<serving::Relay<content::Fetch>>(),
            message::<serving::Forwarded>(),
            message::<serving::Respond>(),
            inquiry::<calls::FindCall>(),
            inquiry::<sessions::ListSessions>(),
            inquiry::<sessions::Disconnect>(),
        ];
        routes.into_iter().fold(Router::new(), Router::merge)
    });
    ROUTES.clone()
}

fn errand<E: Errand>() -> Router<Arc<Gateway>> {
    let handler = async |State(gateway): Node, request| run_errand::<E>(gateway, request).await.into_response();
    Router::new().route(&format!("/{PATH}{}", E::NAME), post(handler))
}

fn inquiry<I: Inquiry>() -> Router<Arc<Gateway>> {
    let handler = async |State(gateway): Node, request| {
        let (envelope, caller, _span) = open::<I>(&gateway, I::NAME, request).await?;
        Ok::<_, Refusal>(Json(envelope.request.run(&gateway, &caller).await).write(&gateway))
    };
    Router::new().route(&format!("/{PATH}{}", I::NAME), post(handler))
}

fn message<M: Message>() -> Router<Arc<Gateway>> {
    let handler = async |State(gateway): Node, request| {
        let (envelope, caller, _span) = open::<M>(&gateway, M::NAME, request).await?;
        let output = envelope.request.run(gateway.clone(), caller).await.map_err(Refusal::Failed)?;
        Ok::<_, Refusal>(output.write(&gateway))
    };
    Router::new().route(&format!("/{PATH}{}", M::NAME), post(handler))
}

enum Refusal {
    Declined(Declined),
    Failed(Error),
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        match self {
            Self::Declined(why) => (DECLINED, crate::db::json(&why)).into_response(),
            Self::Failed(error) => Failed::from(error).into_response(),
        }
    }
}

async fn open<T: DeserializeOwned>(
    gateway: &Arc<Gateway>,
    name: &str,
    request: Request,
) -> Result<(Envelope<T>, Caller, Span), Refusal> {
    let body = to_bytes(request.into_body(), MAX_REQUEST_BYTES).await;
    let envelope = body.ok().and_then(|body| serde_json::from_slice::<Envelope<T>>(&body).ok());
    let envelope = envelope.ok_or(Refusal::Declined(Declined::Unreachable))?;
    if let Some(ago) = envelope.changed_ms_ago {
        gateway.catch_up(Duration::from_millis(ago)).await;
    }
    let mut caller = gateway.restore(&envelope.caller).await.map_err(|error| match error.retryable {
        true => Refusal::Declined(Declined::Refused(error)),
        false => Refusal::Failed(error),
    })?;
    let span = Span::under(caller.trace.as_ref(), SpanKind::Server, || format!("hop {name}"));
    caller.trace = span.trace();
    Ok((envelope, caller, span))
}

async fn run_errand<E: Errand>(gateway: Arc<Gateway>, request: Request) -> Result<Response, Refusal> {
    let _awaited_by_a_stop = gateway.tasks.token();
    let (envelope, caller, _span) = open::<E>(&gateway, E::NAME, request).await?;
    if gateway.is_stopping() || !gateway.takes_work() {
        return Err(Refusal::Declined(Declined::Draining));
    }
    let _share = gateway.take_share(&caller).map_err(Refusal::Failed)?;
    let server = envelope.server.as_deref().unwrap_or_default();
    let permit = caller.permit(server, envelope.request.wanted()).map_err(Refusal::Failed)?;
    let session = gateway.take_session(&permit, envelope.may_evict).await.map_err(Refusal::Declined)?;
    let revision = permit.server().session_revision;
    let mut response = envelope.request.run(permit, session).await.map_err(Refusal::Failed)?.write(&gateway);
    if gateway.sessions.is_stateless(revision) {
        response.headers_mut().insert(STATELESS, HeaderValue::from_static("1"));
    }
    Ok(response)
}
