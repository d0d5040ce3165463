use serde_json::json;
use tokio::sync::oneshot;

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
    /// The method by which a server asks.
    pub fn method(self) -> &'static str {
        match self {
            Self::Elicitation => "elicitation/create",
            Self::Sampling => "sampling/createMessage",
            Self::Roots => "roots/list",
        }
    }

    pub(crate) fn capability(self) -> (&'static str, RawJson) {
        match self {
            Self::Elicitation => ("elicitation", RawJson::of(&json!({"form": {}, "url": {}}))),
            Self::Sampling => ("sampling", RawJson::empty_object()),
            Self::Roots => ("roots", RawJson::empty_object()),
        }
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
    pub(crate) feature: Feature,
    pub(crate) params: RawJson,
    pub(crate) answer: oneshot::Sender<RawJson>,
}

impl Question {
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
