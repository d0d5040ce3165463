//! The notifications and requests for input that a server sends to a client.

use serde_json::json;
use tokio::sync::{mpsc, oneshot};

use crate::{RawJson, RpcError};

/// What a server sends while it works on a request.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// Progress or a log line.
    Notice(Notice),
    /// A request for input.
    Question(Question),
}

/// A JSON-RPC notification.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Notice {
    /// The method, such as `notifications/progress`.
    pub method: String,
    /// The parameters, as the server wrote them.
    pub params: RawJson,
    /// Whether the notification also goes to the `events` channel of the request that it belongs to.
    pub is_routed_to_request: bool,
}

impl Notice {
    /// The method of a progress notification.
    pub const PROGRESS: &str = "notifications/progress";
    /// The method of a log line.
    pub const LOG: &str = "notifications/message";
    /// The method that reports a change to a subscribed resource.
    pub const UPDATED: &str = "notifications/resources/updated";

    /// Creates a notification.
    pub fn new(method: impl Into<String>, params: RawJson) -> Self {
        Self { method: method.into(), params, is_routed_to_request: false }
    }

    /// Whether this notification reports a change to the resource `uri`, or to one whose URI starts with it.
    pub fn updates(&self, uri: &str) -> bool {
        self.method == Self::UPDATED && self.params.field::<String>("uri").is_some_and(|it| it.starts_with(uri))
    }
}

/// A kind of input that a server may request from a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Feature {
    /// Input from the user.
    Elicitation,
    /// A completion from a model.
    Sampling,
    /// The folders to work in.
    Roots,
}

impl Feature {
    pub(crate) const ALL: [Self; 3] = [Self::Elicitation, Self::Sampling, Self::Roots];

    /// The feature that a server requests with this JSON-RPC method.
    pub fn of_method(method: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|feature| feature.method() == method)
    }

    /// The JSON-RPC method with which a server requests this feature.
    pub fn method(self) -> &'static str {
        match self {
            Self::Elicitation => "elicitation/create",
            Self::Sampling => "sampling/createMessage",
            Self::Roots => "roots/list",
        }
    }

    /// The feature's key in a client's `capabilities`.
    pub(crate) fn name(self) -> &'static str {
        self.method().split('/').next().unwrap_or_default()
    }

    /// The key and value that declare full support for this feature in a client's `capabilities`.
    pub(crate) fn capability(self) -> (&'static str, RawJson) {
        let settings = match self {
            Self::Elicitation => RawJson::of(&json!({"form": {}, "url": {}})),
            Self::Sampling | Self::Roots => RawJson::empty_object(),
        };
        (self.name(), settings)
    }

    /// The response with which a client declines a request for this feature.
    pub(crate) fn refusal(self) -> Result<RawJson, RpcError> {
        match self {
            Self::Elicitation => Ok(RawJson::of(&json!({"action": "decline"}))),
            Self::Sampling => Err(RpcError::new(-1, "the sampling request was declined")),
            Self::Roots => Ok(RawJson::of(&json!({"roots": []}))),
        }
    }
}

/// A server's request for input, in either era. Dropping it declines the request. While it is unanswered, the timeout
/// of the call that it belongs to is paused.
#[derive(Debug)]
pub struct Question {
    pub(crate) key: Option<String>,
    pub(crate) feature: Feature,
    pub(crate) params: RawJson,
    pub(crate) answer: oneshot::Sender<RawJson>,
}

impl Question {
    /// Sends a question to `events` and waits for its answer. Returns `None` if it is declined.
    pub(crate) async fn ask(
        events: &mpsc::Sender<Event>,
        key: Option<String>,
        feature: Feature,
        params: RawJson,
    ) -> Option<RawJson> {
        let (answer, answered) = oneshot::channel();
        events.send(Event::Question(Self { key, feature, params, answer })).await.ok()?;
        answered.await.ok()
    }

    /// The question's key in a modern server's `inputRequests`.
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// The kind of input that the server requests.
    pub fn feature(&self) -> Feature {
        self.feature
    }

    /// The request's parameters, as the server wrote them.
    pub fn params(&self) -> &RawJson {
        &self.params
    }

    /// The same question with other parameters, for a caller that filters what servers send.
    #[must_use]
    pub fn with_params(self, params: RawJson) -> Self {
        Self { params, ..self }
    }

    /// Sends the answer to the server. If it accepts a form, omitted fields get the defaults of the form's schema.
    pub fn answer(self, result: RawJson) {
        let result = self.with_defaults(&result).unwrap_or(result);
        // The server may have withdrawn the question meanwhile.
        let _ = self.answer.send(result);
    }

    /// Resolves once the server no longer waits for an answer.
    pub async fn withdrawn(&mut self) {
        self.answer.closed().await;
    }

    /// Fills in the defaults of an accepted form. Returns `None` if `result` is any other answer.
    fn with_defaults(&self, result: &RawJson) -> Option<RawJson> {
        if result.field::<String>("action")? != "accept" {
            return None;
        }

        let mut content = result.get("content").map(|content| content.members()).unwrap_or_default();
        for (name, property) in self.params.get("requestedSchema")?.get("properties")?.members() {
            if let Some(default) = property.get("default")
                && content.iter().all(|(key, _)| *key != name)
            {
                content.push((name, default));
            }
        }

        let others = result.members().into_iter().filter(|(key, _)| key != "content");
        Some(others.chain([("content".to_owned(), content.into_iter().collect())]).collect())
    }
}
