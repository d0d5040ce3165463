//! Dispatches the MCP messages of one HTTP request by their method.

use std::{
    iter,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use opentelemetry::{KeyValue, trace::SpanKind};
use toolway_mcp::{Description, Handler, List, NoticeStream, Peer, RawJson, RpcError};

use super::{
    Serving,
    errors::{RequestError, to_rpc_error},
};
use crate::{
    access::Caller,
    base::Result,
    content::Fetch,
    limits::RequestSlot,
    telemetry::{Span, Trace},
};

/// Who is asking, and at which endpoint. Each MCP method is implemented on this.
#[derive(Clone)]
pub(super) struct RequestContext {
    pub(super) serving: Arc<Serving>,
    pub(super) caller: Caller,
    /// `None` at the endpoint for all servers.
    pub(super) server: Option<String>,
    /// Whether the endpoint has `?tools=search`.
    pub(super) is_search: bool,
}

#[derive(Clone, Copy)]
enum Method {
    List(List),
    CallTool,
    /// Holds the constructor that takes the request's `params`.
    Fetch(fn(RawJson) -> Fetch),
}

impl Method {
    fn parse(method: &str) -> Option<Self> {
        Some(match method {
            "tools/call" => Self::CallTool,
            "resources/read" => Self::Fetch(Fetch::Resource),
            "prompts/get" => Self::Fetch(Fetch::Prompt),
            "completion/complete" => Self::Fetch(Fetch::Completion),
            other => Self::List(List::of_method(other)?),
        })
    }
}

/// The trace that a message names in its `_meta`.
fn trace_in_meta(params: &RawJson) -> Option<Trace> {
    let meta = params.get("_meta")?;
    let field = |name: &str| Some((name.to_owned(), meta.field(name)?));
    Some(Arc::new(iter::once(field("traceparent")?).chain(field("tracestate")).collect()))
}

impl RequestContext {
    /// The same context after a wait, with the rights and servers that the caller has now.
    pub(super) async fn refreshed(&self) -> Result<Self> {
        let mut caller = self.serving.access.restore(&self.caller.stored()).await?;
        caller.only_servers.clone_from(&self.caller.only_servers);
        Ok(Self { caller, ..self.clone() })
    }

    /// If the request is traced, starts a message's span and returns a context whose work belongs to it. A message
    /// that names a trace in its `_meta` joins that trace, and not the one of its HTTP request.
    fn start_span(&self, method: &str, params: &RawJson) -> Option<(Self, Span)> {
        let of_request = self.caller.trace.as_ref()?;
        let of_message = trace_in_meta(params);
        let span = Span::under(Some(of_message.as_ref().unwrap_or(of_request)), SpanKind::Server, || method.to_owned());
        span.describe(|| [KeyValue::new("mcp.method.name", method.to_owned())]);

        let mut context = self.clone();
        context.caller.trace = span.trace();
        Some((context, span))
    }

    async fn dispatch(&self, method: Method, params: RawJson, peer: &Peer) -> Result<RawJson, RequestError> {
        match method {
            Method::CallTool => self.call_tool(&params, peer).await,
            Method::List(list) => Ok(Box::pin(self.list(list, &params, peer)).await?),
            Method::Fetch(fetch) => Ok(Box::pin(self.fetch(fetch(params), peer)).await?),
        }
    }
}

pub(super) struct RequestHandler {
    context: RequestContext,
    is_batch: bool,
    has_had_message: AtomicBool,
    _request_guard: Arc<dyn Send + Sync>,
}

impl RequestHandler {
    pub(super) fn new(context: RequestContext, body: &[u8], request_guard: Arc<dyn Send + Sync>) -> Self {
        let is_batch = body.trim_ascii_start().starts_with(b"[");
        Self { context, is_batch, has_had_message: AtomicBool::new(false), _request_guard: request_guard }
    }

    /// Counts each later message of a batch as a request, against the rate limits and the caller's share of the node.
    /// Authentication has counted only the first.
    fn admit_message(&self) -> Result<Option<RequestSlot>, RpcError> {
        if !(self.is_batch && self.has_had_message.swap(true, Relaxed)) {
            return Ok(None);
        }
        let RequestContext { serving, caller, .. } = &self.context;
        serving.limiter.check_rate(caller).map_err(to_rpc_error)?;
        serving.limiter.admit_request(caller).map(Some).map_err(to_rpc_error)
    }
}

impl Handler for RequestHandler {
    async fn describe(&self) -> Result<Description, RpcError> {
        let _slot = self.admit_message()?;
        self.context.describe().await.map_err(to_rpc_error)
    }

    async fn handle(&self, method: &str, params: RawJson, peer: Peer) -> Result<RawJson, RpcError> {
        let parsed = Method::parse(method).ok_or_else(|| RpcError::method_not_found(method))?;
        let _slot = self.admit_message()?;
        let _delays_shutdown = self.context.serving.lifecycle.tasks.token();

        let traced = self.context.start_span(method, &params);
        let context = traced.as_ref().map_or(&self.context, |(context, _)| context);
        context.dispatch(parsed, params, &peer).await.map_err(|error| {
            if let Some((_, span)) = &traced {
                span.fail(&error.code().to_string());
            }
            to_rpc_error(error)
        })
    }

    async fn listen(&self, resource: Option<&str>) -> Result<NoticeStream, RpcError> {
        let _slot = self.admit_message()?;
        let notices = match resource {
            Some(uri) => self.context.listen_to_resource(uri).await,
            None => self.context.listen_to_servers().await,
        };
        notices.map_err(to_rpc_error)
    }
}
