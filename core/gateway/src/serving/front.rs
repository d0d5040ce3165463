//! The handler of one HTTP request's messages.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use opentelemetry::{KeyValue, trace::SpanKind};
use toolway_mcp::{Description, Handler, List, Notices, Peer, RawJson, RpcError};

use super::failure::rpc_error;
use crate::{Gateway, Result, access::Caller, content::Fetch, db, telemetry::Span};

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
    /// Authentication has counted one request. A batch has more.
    has_had_one: AtomicBool,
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
    pub(super) fn new(
        gateway: &Arc<Gateway>,
        caller: Caller,
        server: Option<String>,
        visit: Arc<dyn Send + Sync>,
    ) -> Self {
        let guest = Guest { gateway: gateway.clone(), caller, server };
        Self { guest, has_had_one: AtomicBool::new(false), _visit: visit }
    }
}

impl Guest {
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
            Method::List(list) => Box::pin(self.list(list, &params)).await,
            Method::Fetch(fetch) => Box::pin(self.fetch(fetch(params), peer)).await,
        }
    }

    async fn fetch(&self, fetch: Fetch, peer: &Peer) -> Result<RawJson> {
        let place = self.locate(fetch).await?;
        let permit = || self.caller.permit(&place.server, crate::access::Use::Content);
        let attempt = || async { self.gateway.relay(permit()?, place.fetch.clone(), peer).await };
        self.with_login(&place.server, peer, attempt).await.map(|answer| place.as_asked(answer.result))
    }
}

impl Handler for Front {
    async fn describe(&self) -> Result<Description, RpcError> {
        self.guest.describe().await.map_err(rpc_error)
    }

    async fn handle(&self, method: &str, params: RawJson, peer: Peer) -> Result<RawJson, RpcError> {
        let known = Method::read(method).ok_or_else(|| RpcError::method_not_found(method))?;
        let Guest { gateway, caller, .. } = &self.guest;
        if self.has_had_one.swap(true, Relaxed) {
            gateway.admit_request(caller).map_err(rpc_error)?;
        }
        let _awaited_by_a_stop = gateway.tasks.token();
        let traced = self.guest.traced(method, &params);
        let guest = traced.as_ref().map_or(&self.guest, |(guest, _)| guest);
        guest.answer(known, params, &peer).await.map_err(|error| {
            traced.iter().for_each(|(_, span)| span.fail(&db::word(error.code)));
            rpc_error(error)
        })
    }

    async fn listen(&self, resource: Option<&str>) -> Result<Notices, RpcError> {
        match resource {
            Some(uri) => self.guest.updates(uri).await,
            None => self.guest.notices().await,
        }
        .map_err(rpc_error)
    }
}
