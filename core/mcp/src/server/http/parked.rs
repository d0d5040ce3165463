//! Keeps the modern requests that have answered `input_required`, until their clients repeat them with the input.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::{
    ClientIdentity, Server,
    invocation::{Invocation, MAX_QUESTION_TIME},
    request::Request,
};
use crate::{Question, RawJson, RpcError, server::ClientStatus};

const MAX_PARKED: usize = 20_000;

/// A request whose handler is still running, and waits for the answers to `questions`.
pub(super) struct ParkedRequest {
    pub(super) identity: ClientIdentity,
    pub(super) request: Request,
    pub(super) invocation: Invocation,
    pub(super) questions: Vec<(String, Question)>,
}

/// The parked requests by `requestState`, each with the timer that cancels it if its client does not return.
type ByState = HashMap<String, (ParkedRequest, AbortOnDropHandle<()>)>;

#[derive(Default)]
pub(super) struct ParkedRequests(Mutex<ByState>);

impl Server {
    /// Parks a request, and returns the `requestState` with which its client can resume it.
    pub(super) fn park(&self, mut parked: ParkedRequest) -> Result<String, RpcError> {
        let state = self.new_id();
        let mut all = self.0.parked.0.lock();
        if all.len() >= MAX_PARKED {
            return Err(RpcError::new(RpcError::INTERNAL, format!("{MAX_PARKED} requests are waiting for input")));
        }

        parked.invocation.client_status.send_replace(ClientStatus::AskedForInput);
        parked.invocation.keep_running();
        let server = Arc::downgrade(&self.0);
        let expiring = state.clone();
        let timer = tokio::spawn(async move {
            sleep(MAX_QUESTION_TIME).await;
            let _expired = server.upgrade().and_then(|server| server.parked.0.lock().remove(&expiring));
        });
        all.insert(state.clone(), (parked, AbortOnDropHandle::new(timer)));
        Ok(state)
    }
}

impl ParkedRequests {
    /// Removes and returns the parked request that `retry` resumes. If `retry` does not match it, it stays parked for a
    /// correct retry.
    pub(super) fn take(
        &self,
        state: &str,
        identity: &ClientIdentity,
        retry: &Request,
    ) -> Result<ParkedRequest, RpcError> {
        let unknown = || {
            let detail = "`requestState` is unknown, used or expired; the request that it was for may have run in part";
            RpcError::invalid_params(detail)
        };

        let first = self.0.lock().get(state).filter(|(parked, _)| parked.identity == *identity).map(|(parked, _)| {
            let Request { method, subject, arguments, .. } = &parked.request;
            ((method, subject) == (&retry.method, &retry.subject), arguments.clone())
        });
        let (has_same_subject, arguments) = first.ok_or_else(unknown)?;
        if !has_same_subject || !are_equal(arguments, retry.arguments.clone()) {
            return Err(RpcError::invalid_params("`requestState` belongs to a request with other parameters"));
        }
        self.0.lock().remove(state).map(|(parked, _)| parked).ok_or_else(unknown)
    }

    pub(super) fn clear(&self) {
        let _cancelled = std::mem::take(&mut *self.0.lock());
    }
}

/// Whether two sets of arguments are equal as JSON values, since a client may serialize them differently when it
/// retries.
fn are_equal(first: Option<RawJson>, second: Option<RawJson>) -> bool {
    let [first, second] = [first, second].map(|it| it.unwrap_or(RawJson::empty_object()));
    first == second || first.read::<Value>().is_ok_and(|first| second.read::<Value>().is_ok_and(|it| it == first))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use bytes::Bytes;
    use serde_json::json;
    use tokio::sync::watch;

    use super::*;
    use crate::{Description, Feature, Handler, Peer, http::Reply};

    struct Asking(watch::Receiver<()>);

    impl Handler for Asking {
        async fn describe(&self) -> Result<Description, RpcError> {
            Ok(Description::new("asking", "1", RawJson::empty_object()))
        }

        async fn handle(&self, _: &str, _: RawJson, peer: Peer) -> Result<RawJson, RpcError> {
            let _working = self.0.clone();
            peer.ask(Feature::Roots, RawJson::empty_object()).await
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_whose_client_never_comes_back_is_cancelled() {
        let meta = json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28",
            "io.modelcontextprotocol/clientCapabilities": {"roots": {}}});
        let call = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "t", "_meta": meta}});
        let request = http::Request::post("/").header("mcp-protocol-version", "2026-07-28");
        let request = request.header("mcp-method", "tools/call").header("mcp-name", "t");
        let server = Server::new("s");
        let (handler_alive, working) = watch::channel(());
        let request = request.body(Bytes::from(call.to_string())).unwrap();
        let reply = server.answer(Asking(working), ClientIdentity::default(), &request).await;
        assert!(matches!(reply, Reply::Whole { message: Some(it), .. } if it.as_str().contains("input_required")));
        let started = tokio::time::Instant::now();
        handler_alive.closed().await;
        assert_eq!((started.elapsed(), server.0.parked.0.lock().len()), (Duration::from_secs(600), 0));
    }
}
