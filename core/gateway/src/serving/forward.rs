//! Takes a request to the node that has its session or its state.

use std::sync::Arc;

use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::StreamExt;
use http::{Request, StatusCode, header::ACCEPT};
use serde::{Deserialize, Serialize};
use toolway_mcp::{RawJson, http::Reply};

use crate::{
    Code, Error, Frame, Frames, Gateway, Result,
    access::Caller,
    cluster::hop::{self, Incoming, Message, Miss},
    limits::Limit,
    sessions::Declined,
};

/// A reply without it is a stream.
const STATUS: &str = "toolway-mcp-status";
const SESSION: &str = "toolway-mcp-session";

#[derive(Serialize, Deserialize)]
pub(crate) struct Forwarded {
    server: Option<String>,
    method: String,
    headers: Vec<(String, Vec<u8>)>,
    body: Option<RawJson>,
}

/// `None` leaves the request to this node, which says what is wrong with it or that its session has ended.
pub(super) async fn send(
    gateway: &Gateway,
    home: &str,
    caller: &Caller,
    server: Option<String>,
    request: &Request<Bytes>,
) -> Result<Option<Reply>> {
    let Ok(body) = Some(request.body().clone()).filter(|body| !body.is_empty()).map(RawJson::parse).transpose() else {
        return Ok(None);
    };
    let headers = request.headers().iter().filter(|(name, _)| *name == ACCEPT || name.as_str().starts_with("mcp-"));
    let headers = headers.map(|(name, value)| (name.to_string(), value.as_bytes().to_vec())).collect();
    match gateway
        .deliver(home, caller, &Forwarded { server, method: request.method().to_string(), headers, body })
        .await
    {
        Ok(reply) => reply.map(Some),
        Err(Miss::Declined(Declined::Refused(error))) => Err(error),
        Err(Miss::Declined(_)) if gateway.roster.peer(home).is_none() => Ok(None),
        Err(Miss::Declined(_)) => {
            let detail = "the node that has the session cannot be reached at its TOOLWAY_ADVERTISE_URL; try again";
            Err(Error::new(Code::Unavailable, detail))
        }
        Err(Miss::Broken) => {
            Err(Error::new(Code::OutcomeUnknown, "the node that had the session stopped; the request may have run"))
        }
    }
}

impl Message for Forwarded {
    const NAME: &str = "mcp";
    type Output = Reply;

    async fn run(self, gateway: Arc<Gateway>, caller: Caller) -> Result<Reply> {
        let body = self.body.map(|body| body.as_bytes().clone()).unwrap_or_default();
        let share = gateway.take_share(&caller)?;
        share.body.add(body.len()).map_err(|full| gateway.shed(Limit::NodeBytes, full))?;
        let head = Request::builder().method(self.method.as_str());
        let head = self.headers.into_iter().fold(head, |head, (name, value)| head.header(name, value));
        let request = head.body(body).map_err(Error::internal)?;
        Ok(gateway.answer_mcp(caller, self.server, &request, Arc::new(share)).await)
    }
}

impl hop::Reply for Reply {
    fn write(self, gateway: &Gateway) -> Response {
        match self {
            Self::Whole { status, session, message } => {
                let body = message.map(|message| message.as_bytes().clone()).unwrap_or_default();
                ([(STATUS, status.as_str())], session.map(|id| [(SESSION, id)]), body).into_response()
            }
            Self::Stream(messages) => messages.map(|message| Ok(Frame::new("message", message))).boxed().write(gateway),
            _ => StatusCode::NOT_IMPLEMENTED.into_response(),
        }
    }

    async fn read(incoming: Incoming) -> Option<Self> {
        let Some(status) = incoming.header(STATUS) else {
            let frames = <Frames as hop::Reply>::read(incoming).await?;
            return Some(Self::Stream(frames.filter_map(async |frame| frame.ok().map(|frame| frame.data)).boxed()));
        };
        let (status, session) = (status.parse().ok()?, incoming.header(SESSION).map(str::to_owned));
        let message = Some(incoming.bytes().await?).filter(|body| !body.is_empty()).map(RawJson::parse);
        Some(Self::Whole { status, session, message: message.transpose().ok()? })
    }
}
