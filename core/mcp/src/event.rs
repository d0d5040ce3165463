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

/// A notification.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Notice {
    /// Such as `notifications/progress`.
    pub method: String,
    /// As the server wrote them.
    pub params: RawJson,
    /// Whether a request's own listener has it too.
    pub is_claimed: bool,
}

impl Notice {
    /// The method of progress.
    pub const PROGRESS: &str = "notifications/progress";
    /// The method of a log line.
    pub const LOG: &str = "notifications/message";
    /// The method by which a resource that was subscribed to is said to have changed.
    pub const UPDATED: &str = "notifications/resources/updated";

    /// A notification.
    pub fn new(method: impl Into<String>, params: RawJson) -> Self {
        Self { method: method.into(), params, is_claimed: false }
    }

    /// Whether it says that this resource, or a part of it, has changed.
    pub fn updates(&self, uri: &str) -> bool {
        self.method == Self::UPDATED && self.params.field::<String>("uri").is_some_and(|it| it.starts_with(uri))
    }
}

/// Something that a server may ask of a client.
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

    /// The feature that a server asks for by this method.
    pub fn of_method(method: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|feature| feature.method() == method)
    }

    /// The method by which a server asks.
    pub fn method(self) -> &'static str {
        match self {
            Self::Elicitation => "elicitation/create",
            Self::Sampling => "sampling/createMessage",
            Self::Roots => "roots/list",
        }
    }

    /// Its key among a client's capabilities.
    pub(crate) fn name(self) -> &'static str {
        self.method().split('/').next().unwrap_or_default()
    }

    pub(crate) fn capability(self) -> (&'static str, RawJson) {
        let modes = (self == Self::Elicitation).then(|| RawJson::of(&json!({"form": {}, "url": {}})));
        (self.name(), modes.unwrap_or(RawJson::empty_object()))
    }

    /// The protocol's way to say no.
    pub(crate) fn refusal(self) -> Result<RawJson, RpcError> {
        match self {
            Self::Elicitation => Ok(RawJson::of(&json!({"action": "decline"}))),
            Self::Sampling => Err(RpcError::new(-1, "the sampling request was declined")),
            Self::Roots => Ok(RawJson::of(&json!({"roots": []}))),
        }
    }
}

/// A server's request for input, in either era. Dropping it declines. The request's timeout rests while it is open.
#[derive(Debug)]
pub struct Question {
    pub(crate) key: Option<String>,
    pub(crate) feature: Feature,
    pub(crate) params: RawJson,
    pub(crate) answer: oneshot::Sender<RawJson>,
}

impl Question {
    /// Asks whoever reads `events`. `None` is a refusal.
    pub(crate) async fn put(
        events: &mpsc::Sender<Event>,
        key: Option<String>,
        feature: Feature,
        params: RawJson,
    ) -> Option<RawJson> {
        let (answer, answered) = oneshot::channel();
        events.send(Event::Question(Self { key, feature, params, answer })).await.ok()?;
        answered.await.ok()
    }

    /// Its key in a modern server's `inputRequests`.
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// What is asked for.
    pub fn feature(&self) -> Feature {
        self.feature
    }

    /// The request's parameters, as the server wrote them.
    pub fn params(&self) -> &RawJson {
        &self.params
    }

    /// Sends the result. An accepted form gets its schema's defaults for the fields that it leaves out.
    pub fn answer(self, result: RawJson) {
        let result = self.with_defaults(&result).unwrap_or(result);
        // The server may have withdrawn the question meanwhile.
        let _ = self.answer.send(result);
    }

    /// Resolves once the server no longer waits for an answer.
    pub async fn withdrawn(&mut self) {
        self.answer.closed().await;
    }

    fn with_defaults(&self, result: &RawJson) -> Option<RawJson> {
        result.field::<String>("action").filter(|action| action == "accept")?;
        let mut content = result.get("content").map(|content| content.members()).unwrap_or_default();
        for (name, property) in self.params.get("requestedSchema")?.get("properties")?.members() {
            if let Some(default) = property.get("default").filter(|_| content.iter().all(|(key, _)| *key != name)) {
                content.push((name, default));
            }
        }
        let others = result.members().into_iter().filter(|(key, _)| key != "content");
        Some(others.chain([("content".to_owned(), content.into_iter().collect())]).collect())
    }
}
