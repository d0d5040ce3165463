//! Routes the replies, notifications and requests that arrive from a server.

use std::sync::Arc;

use bytes::Bytes;
use serde_json::json;

use super::{Call, Purpose, Router};
use crate::{
    ErrorKind, Feature, Notice, RawJson, RpcError,
    message::{self, Message, Strictness},
};

/// Larger notifications are dropped, because their receivers queue them in memory.
const MAX_NOTICE_BYTES: usize = 256 * 1024;
const MAX_QUESTION_BYTES: usize = 1024 * 1024;
const MAX_SERVER_REQUESTS: usize = 256;

impl Router {
    /// Parses and routes bytes from the server. `origin` is the request in whose HTTP response they came, or `None` on
    /// a stream that all requests share. Returns `false` if the bytes are not JSON-RPC.
    pub(crate) fn receive(self: &Arc<Self>, bytes: &Bytes, origin: Option<u64>) -> bool {
        let bytes =
            bytes.strip_prefix("\u{feff}".as_bytes()).map_or_else(|| bytes.clone(), |rest| bytes.slice_ref(rest));
        let strictness = if origin.is_some() { Strictness::Lenient } else { Strictness::Strict };
        let Some(messages) = Message::parse(&bytes, strictness).or_else(|| self.repaired_list(&bytes, strictness))
        else {
            return false;
        };

        for message in messages {
            match message {
                Message::Reply { id, outcome } => self.receive_reply(id, outcome, origin),
                Message::Notification { method, params } => self.route_notice(method, params, origin),
                Message::Request { id, method, params } => self.answer_server_request(id, method, params, origin),
            }
        }
        true
    }

    fn receive_reply(&self, id: Option<u64>, outcome: Result<RawJson, RpcError>, origin: Option<u64>) {
        let id = match (id, &outcome) {
            (None, Err(error)) => self.request_failed_by(error, origin),
            _ => id,
        };
        let Some(id) = id else { return };

        // A reply in one request's HTTP response must not answer another request, and no reply may answer a request
        // that has not been sent.
        let may_answer = match origin {
            Some(origin) => origin == id,
            None => self.is_sent(id),
        };
        if may_answer {
            self.complete(id, outcome.map_err(|error| ErrorKind::Rpc(error).maybe_sent()));
        }
    }

    /// Finds the request that an error without an id belongs to.
    fn request_failed_by(&self, error: &RpcError, origin: Option<u64>) -> Option<u64> {
        // A server that could not parse a request does not know its id.
        let is_unparsed = matches!(error.code(), RpcError::PARSE_ERROR | RpcError::INVALID_REQUEST);
        let source = if is_unparsed { self.source(origin) } else { origin };
        source.or_else(|| self.only_pending(|call| call.purpose == Purpose::EraProbe))
    }

    /// Finds the request that caused a message without an id: `origin`, or else the only caller's request in flight. A
    /// shared connection never guesses, because the message may stem from another user's request that has ended.
    fn source(&self, origin: Option<u64>) -> Option<u64> {
        if origin.is_some() || self.options.shared {
            return origin;
        }
        self.only_pending(|call| call.purpose == Purpose::Caller)
    }

    /// Repairs and parses a list reply that is not valid JSON, so that one bad value does not lose every tool. The
    /// result of a caller's request is never repaired.
    fn repaired_list(&self, bytes: &[u8], strictness: Strictness) -> Option<Vec<Message>> {
        // A child process's log lines also end up here. Skip the second parse unless a list may be pending.
        if self.state.lock().pending.values().all(|pending| pending.call.purpose != Purpose::Internal) {
            return None;
        }
        let messages = Message::parse(&message::repair_json(bytes).into(), strictness)?;
        matches!(&messages[..], [Message::Reply { id: Some(id), .. }] if self.is_internal(*id)).then_some(messages)
    }

    /// Whether this is the id of a pending request that the client has made for its own purposes.
    fn is_internal(&self, id: u64) -> bool {
        self.pending_call(id).is_some_and(|call| call.purpose == Purpose::Internal)
    }

    /// Routes a notification to the request that it belongs to, to `Options::on_notice`, or to both.
    pub(crate) fn route_notice(&self, method: String, params: RawJson, origin: Option<u64>) {
        if params.as_bytes().len() > MAX_NOTICE_BYTES {
            return;
        }

        let id_in = |object: &RawJson, key| message::parse_own_id(object.get(key)?.as_str());
        let owner = match method.as_str() {
            Notice::PROGRESS => {
                let Some(call) = id_in(&params, "progressToken").and_then(|token| self.call_by_token(token)) else {
                    return;
                };
                call.restart_timeout();
                Some(call)
            }
            "notifications/cancelled" => return self.cancelled_by_server(&params),
            "notifications/subscriptions/acknowledged" => {
                let named = params.get("_meta").and_then(|meta| id_in(&meta, "io.modelcontextprotocol/subscriptionId"));
                let Some(call) = origin.or(named).and_then(|id| self.pending_call(id)) else { return };
                Some(call)
            }
            Notice::LOG => self.source(origin).and_then(|id| self.pending_call(id)),
            _ => None,
        };

        let params = self.options.masked(params);
        let notice = Notice {
            method,
            params,
            is_routed_to_request: owner.as_ref().is_some_and(|it| it.options.events.is_some()),
        };
        let is_log = notice.method == Notice::LOG;

        // On a shared connection a log line may reveal any user's call, so it never goes to `on_notice`.
        let for_everyone = if is_log { !self.options.shared } else { owner.is_none() };
        if for_everyone && let Some(listener) = &self.options.on_notice {
            listener(notice.clone());
        }

        if let Some(call) = owner {
            call.notify(notice);
        }
    }

    fn call_by_token(&self, token: u64) -> Option<Arc<Call>> {
        let state = self.state.lock();
        let later_round = || state.pending.values().find(|pending| pending.call.token == token);
        state.pending.get(&token).or_else(later_round).map(|it| &it.call).or(state.tasks.get(&token)).cloned()
    }

    /// Handles `notifications/cancelled`, by which the server withdraws a question or ends a subscription.
    fn cancelled_by_server(&self, params: &RawJson) {
        let Some(id) = params.get("requestId") else { return };
        let question = self.state.lock().questions.remove(id.as_str());
        if let Some(question) = question {
            return question.abort();
        }
        if let Some(id) = message::parse_own_id(id.as_str()).filter(|id| self.is_internal(*id)) {
            self.complete(id, Err(ErrorKind::Closed("the server ended the request".into()).maybe_sent()));
        }
    }

    /// Answers a request from a legacy server, in the background.
    fn answer_server_request(self: &Arc<Self>, id: RawJson, method: String, params: RawJson, origin: Option<u64>) {
        if method == "ping" {
            return self.send_later(message::reply(&id, &Ok(RawJson::empty_object())));
        }

        let call = self.source(origin).and_then(|id| self.pending_call(id));

        let mut state = self.state.lock();
        if state.questions.len() >= MAX_SERVER_REQUESTS || state.questions.contains_key(id.as_str()) {
            let error = RpcError::new(RpcError::INTERNAL, "too many open requests");
            return self.send_later(message::reply(&id, &Err(error)));
        }

        let router = self.clone();
        let key = id.to_string();
        let task = self.spawn(async move {
            let outcome = router.ask(&method, params, None, call).await;
            router.state.lock().questions.remove(id.as_str());
            router.send_later(message::reply(&id, &outcome));
        });
        state.questions.insert(key, task);
    }

    /// Answers a server's request for input, from the configured roots or by asking the caller of `call`. Declines it
    /// if nobody can answer.
    pub(crate) async fn ask(
        &self,
        method: &str,
        params: RawJson,
        key: Option<String>,
        call: Option<Arc<Call>>,
    ) -> Result<RawJson, RpcError> {
        if method == Feature::Roots.method()
            && let Some(roots) = &self.options.roots
        {
            return Ok(RawJson::of(&json!({"roots": roots.iter().map(|uri| json!({"uri": uri})).collect::<Vec<_>>()})));
        }

        let capabilities = call.as_ref().and_then(|call| call.options.capabilities.as_ref());
        let is_offered = |feature: &Feature| {
            self.options.features.contains(feature) || capabilities.is_some_and(|it| it.allow(*feature, &params))
        };

        let feature =
            Feature::of_method(method).filter(is_offered).ok_or_else(|| RpcError::method_not_found(method))?;
        let answer = match call {
            Some(call) if params.as_bytes().len() <= MAX_QUESTION_BYTES => {
                call.ask(key, feature, self.options.masked(params)).await
            }
            _ => None,
        };
        answer.map_or_else(|| feature.refusal(), Ok)
    }
}
