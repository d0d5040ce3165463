//! Forwards an HTTP request to its home node, which holds the client's session or the request that waits for input.

use std::sync::Arc;

use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::StreamExt;
use http::{Request, StatusCode, header::ACCEPT};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use toolway_mcp::{RawJson, http::Reply};

use super::{Serving, view::View};
use crate::{
    access::Caller,
    base::{Code, Error, Frame, Lifecycle, NodeId, Result},
    rpc::{self, Declined, FrameStream, Incoming, NodeRequest, Unanswered},
};

/// On the RPC's reply: the HTTP status for the client. A reply without this header is a stream.
const STATUS_HEADER: &str = "toolway-mcp-status";
/// On the RPC's reply: the `Mcp-Session-Id` for the client.
const SESSION_HEADER: &str = "toolway-mcp-session";

/// A client's HTTP request, with only the headers that MCP reads.
#[derive(Serialize, Deserialize)]
pub(crate) struct ForwardedRequest {
    server: Option<String>,
    query: Option<String>,
    method: String,
    headers: Vec<(String, Vec<u8>)>,
    body: Option<RawJson>,
}

impl ForwardedRequest {
    /// `None` if the request has a body that is not JSON.
    fn new(server: Option<String>, request: &Request<Bytes>) -> Option<Self> {
        let body = if request.body().is_empty() { None } else { Some(RawJson::parse(request.body().clone()).ok()?) };
        let headers = request.headers().iter().filter(|(name, _)| *name == ACCEPT || name.as_str().starts_with("mcp-"));
        let headers = headers.map(|(name, value)| (name.to_string(), value.as_bytes().to_vec())).collect();
        Some(Self {
            server,
            query: request.uri().query().map(str::to_owned),
            method: request.method().to_string(),
            headers,
            body,
        })
    }
}

impl Serving {
    /// Returns the home node's reply. `None` means that the request is malformed or that its home node is gone. This
    /// node then answers it, and tells the client what is wrong or that its session has ended.
    pub(super) async fn forward(
        &self,
        home: &NodeId,
        caller: &Caller,
        server: Option<String>,
        request: &Request<Bytes>,
    ) -> Result<Option<Reply>> {
        let Some(forwarded) = ForwardedRequest::new(server, request) else { return Ok(None) };
        let sent_at = Instant::now();
        match self.rpc.send_to(home, caller, &forwarded).await {
            Ok(answered) => answered.outcome.map(Some),
            Err(Unanswered::Declined(Declined::Refused(error))) => Err(error.into_error(sent_at)),
            Err(Unanswered::Declined(_)) if self.cluster.roster.peer(home).is_none() => Ok(None),
            Err(Unanswered::Declined(_)) => {
                let detail = "the node that has the session cannot be reached at its TOOLWAY_ADVERTISE_URL; try again";
                Err(Error::new(Code::Unavailable, detail))
            }
            Err(Unanswered::Broken) => {
                Err(Error::new(Code::OutcomeUnknown, "the node that had the session stopped; the request may have run"))
            }
        }
    }
}

impl NodeRequest for ForwardedRequest {
    const NAME: &str = "mcp";
    type Handler = Serving;
    type Output = Reply;

    async fn run(self, serving: Arc<Serving>, caller: Caller) -> Result<Reply> {
        let body = self.body.map(|body| body.as_bytes().clone()).unwrap_or_default();
        let slot = serving.limiter.admit_request(&caller)?;
        serving.limiter.reserve_memory(&slot.body, body.len())?;

        let mut head = Request::builder().method(self.method.as_str());
        for (name, value) in self.headers {
            head = head.header(name, value);
        }
        let request = head.body(body).map_err(Error::internal)?;
        let view = View::parse(self.query.as_deref(), self.server.as_deref())?;
        Ok(serving.serve_locally(caller, self.server, view, &request, Arc::new(slot)).await)
    }
}

impl rpc::Reply for Reply {
    fn write(self, lifecycle: &Lifecycle) -> Response {
        match self {
            Self::Whole { status, session, message } => {
                let body = message.map(|message| message.as_bytes().clone()).unwrap_or_default();
                ([(STATUS_HEADER, status.as_str())], session.map(|id| [(SESSION_HEADER, id)]), body).into_response()
            }
            Self::Stream(messages) => {
                FrameStream(messages.map(|message| Frame::new("message", message)).boxed()).write(lifecycle)
            }
            _ => StatusCode::NOT_IMPLEMENTED.into_response(),
        }
    }

    async fn read(incoming: Incoming) -> Option<Self> {
        let Some(status) = incoming.header(STATUS_HEADER) else {
            let FrameStream(frames) = <FrameStream as rpc::Reply>::read(incoming).await?;
            return Some(Self::Stream(frames.map(|frame| frame.data).boxed()));
        };

        let status = status.parse().ok()?;
        let session = incoming.header(SESSION_HEADER).map(str::to_owned);
        let body = incoming.bytes().await?;
        let message = if body.is_empty() { None } else { Some(RawJson::parse(body).ok()?) };
        Some(Self::Whole { status, session, message })
    }
}
