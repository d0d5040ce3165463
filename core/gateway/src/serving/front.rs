//! The handler of one HTTP request's messages.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use opentelemetry::{KeyValue, trace::SpanKind};
use toolway_mcp::{Description, Handler, List, Notices, Peer, RawJson, RpcError};

use super::{directory::Place, failure::rpc_error};
use crate::{
    Gateway, Result,
    access::{Caller, Use},
    calls::Answer,
    content::Fetch,
    db,
    telemetry::Span,
};

/// A caller at one endpoint.
#[derive(Clone)]
pub(super) struct Guest {
    pub(super) gateway: Arc<Gateway>,
    pub(super) caller: Caller,
    /// `None` at the endpoint for all servers.
    pub(super) server: Option<String>,
}

pub(super) struct Front {
    guest: Guest,
    /// There for a batch. Authentication has counted only its first request.
    has_had_one: Option<AtomicBool>,
    _visit: Arc<dyn Send + Sync>,
}

#[derive(Clone, Copy)]
enum Method {
    List(List),
    Call,
    Fetch(fn(RawJson) -> Fetch),
}

impl Method {
    fn read(method: &str) -> Option<Self> {
        Some(match method {
            "tools/call" => Self::Call,
            "resources/read" => Self::Fetch(Fetch::Resource),
            "prompts/get" => Self::Fetch(Fetch::Prompt),
            "completion/complete" => Self::Fetch(Fetch::Completion),
            other => Self::List(List::of_method(other)?),
        })
    }
}

impl Front {
    pub(super) fn new(guest: Guest, body: &[u8], visit: Arc<dyn Send + Sync>) -> Self {
        Self { guest, has_had_one: body.trim_ascii_start().starts_with(b"[").then(AtomicBool::default), _visit: visit }
    }

    fn count(&self) -> Result<(), RpcError> {
        match &self.has_had_one {
            Some(had) if had.swap(true, Relaxed) => {
                self.guest.gateway.admit_request(&self.guest.caller).map_err(rpc_error)
            }
            _ => Ok(()),
        }
    }
}

impl Guest {
    /// The same guest after a wait, with the rights and servers that it has now.
    pub(super) async fn restored(&self) -> Result<Self> {
        Ok(Self { caller: self.gateway.restore(&self.caller.stored()).await?, ..self.clone() })
    }

    /// A message that names a trace in its `_meta` belongs to that, and not to its HTTP request's.
    fn traced(&self, method: &str, params: &RawJson) -> Option<(Self, Span)> {
        let (own, meta) = (self.caller.trace.as_ref()?, params.get("_meta"));
        let field = |name: &str| Some((name.to_owned(), meta.as_ref()?.field(name)?));
        let named =
            field("traceparent").map(|parent| Arc::new([parent].into_iter().chain(field("tracestate")).collect()));
        let span = Span::under(named.as_ref().or(Some(own)), SpanKind::Server, || method.to_owned());
        span.describe(|| [KeyValue::new("mcp.method.name", method.to_owned())]);
        let mut guest = self.clone();
        guest.caller.trace = span.trace();
        Some((guest, span))
    }

    async fn answer(&self, method: Method, params: RawJson, peer: &Peer) -> Result<RawJson> {
        match method {
            Method::Call => self.call_tool(&params, peer).await,
            Method::List(list) => Box::pin(self.list(list, &params, peer)).await,
            Method::Fetch(fetch) => Box::pin(self.fetch(fetch(params), peer)).await,
        }
    }

    async fn fetch(&self, fetch: Fetch, peer: &Peer) -> Result<RawJson> {
        let place = self.locate(fetch).await?;
        let answer = match self.fetch_at(&place, peer).await {
            Err(error) => self.log_in(&place.server, error, peer).await?.fetch_at(&place, peer).await,
            answered => answered,
        };
        Ok(place.as_asked(answer?.result))
    }

    async fn fetch_at(&self, place: &Place, peer: &Peer) -> Result<Answer> {
        self.gateway.relay(self.caller.permit(&place.server, Use::Content)?, place.fetch.clone(), peer).await
    }
}

impl Handler for Front {
    async fn describe(&self) -> Result<Description, RpcError> {
        self.count()?;
        self.guest.describe().await.map_err(rpc_error)
    }

    async fn handle(&self, method: &str, params: RawJson, peer: Peer) -> Result<RawJson, RpcError> {
        let known = Method::read(method).ok_or_else(|| RpcError::method_not_found(method))?;
        self.count()?;
        let _awaited_by_a_stop = self.guest.gateway.tasks.token();
        let traced = self.guest.traced(method, &params);
        let guest = traced.as_ref().map_or(&self.guest, |(guest, _)| guest);
        guest.answer(known, params, &peer).await.map_err(|error| {
            traced.iter().for_each(|(_, span)| span.fail(&db::word(error.code)));
            rpc_error(error)
        })
    }

    async fn listen(&self, resource: Option<&str>) -> Result<Notices, RpcError> {
        self.count()?;
        match resource {
            Some(uri) => self.guest.updates(uri).await,
            None => self.guest.notices().await,
        }
        .map_err(rpc_error)
    }
}
