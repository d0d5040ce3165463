use std::time::Duration;

use http::{HeaderMap, HeaderValue, Method, header::CONTENT_TYPE};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::time::timeout;
use url::Url;

use crate::{Error, Message, Tool, Turn, openai_chat::OpenAiChat};

/// The longest event, and the most that a turn may hold.
pub(crate) const MAX_TURN_BYTES: usize = 8 * 1024 * 1024;
/// A stream repeats its envelope for every token, so it is far longer than its turn.
const MAX_STREAM_BYTES: usize = 16 * MAX_TURN_BYTES;
const MAX_CALLS_PER_TURN: usize = 128;
/// A reasoning model can think for minutes before its first word.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(300);

/// An API that a provider speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Kind {
    /// OpenAI's Chat Completions, and the many servers that copy it.
    #[serde(rename = "openai_chat")]
    OpenAiChat,
}

/// What the model is asked in one turn.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Prompt<'a> {
    /// The model, by the provider's name for it.
    pub model: &'a str,
    /// The conversation so far.
    pub messages: &'a [Message],
    /// The system prompt.
    pub instructions: Option<&'a str>,
    /// The tools.
    pub tools: &'a [Tool],
    /// Whether the model may call them in this turn. They are described either way, so the prompt's start is stable.
    pub may_call_tools: bool,
    /// More members for the request's body, such as `temperature`. A `null` removes one of the adapter's defaults.
    pub params: Option<&'a Map<String, Value>>,
}

impl<'a> Prompt<'a> {
    /// A prompt with no instructions and no tools.
    pub fn new(model: &'a str, messages: &'a [Message]) -> Self {
        Self { model, messages, instructions: None, tools: &[], may_call_tools: true, params: None }
    }
}

/// A piece of a turn that is still being written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Delta<'a> {
    /// Text for the user.
    Text(&'a str),
    /// The model's reasoning.
    Reasoning(&'a str),
}

pub(crate) type OnDelta<'a> = &'a mut (dyn FnMut(Delta) + Send);

/// One API's wire format. A value gathers one turn from its stream.
pub(crate) trait Adapter: Default {
    /// What follows the base URL.
    const PATH: &'static [&'static str];

    fn headers(key: &str) -> Vec<(&'static str, String)>;

    /// The request's body, on top of the caller's `params`.
    fn write(prompt: &Prompt, body: &mut Map<String, Value>);

    /// Takes one event's data. `true` means that it was the last.
    fn read(&mut self, data: &str, on_delta: OnDelta) -> Result<bool, Error>;

    fn finish(self) -> Result<Turn, Error>;
}

/// A provider's endpoint and key.
#[derive(Clone)]
pub struct Provider {
    kind: Kind,
    http: toolway_egress::Client,
    base_url: Url,
    key: String,
}

impl Provider {
    /// `base_url` is what the vendor's own SDK takes. An empty key is not sent.
    pub fn new(kind: Kind, http: toolway_egress::Client, base_url: Url, key: String) -> Self {
        Self { kind, http, base_url, key }
    }

    /// Asks for one turn, once. Dropping the future closes the request.
    ///
    /// # Errors
    /// The provider cannot be reached, refuses, or does not finish the turn.
    pub async fn turn(&self, prompt: &Prompt<'_>, mut on_delta: impl FnMut(Delta) + Send) -> Result<Turn, Error> {
        let turn = match self.kind {
            Kind::OpenAiChat => self.stream::<OpenAiChat>(prompt, &mut on_delta).await,
        };
        match turn.map_err(|error| error.without(&self.key))? {
            turn if turn.calls.len() <= MAX_CALLS_PER_TURN => Ok(turn),
            _ => Err(Error::lasting(format!("the model asked for more than {MAX_CALLS_PER_TURN} calls in one turn"))),
        }
    }

    async fn stream<A: Adapter>(&self, prompt: &Prompt<'_>, on_delta: OnDelta<'_>) -> Result<Turn, Error> {
        let silent = |_| Error::passing(format!("the provider sent nothing for {SILENCE_TIMEOUT:?}"));
        let (url, headers, body) = self.request::<A>(prompt)?;
        let sent = timeout(SILENCE_TIMEOUT, self.http.send(Method::POST, url, headers, body.into()));
        let response = sent.await.map_err(silent)??;
        if !response.status().is_success() {
            return Err(Error::from_refusal(response).await);
        }
        let mut adapter = A::default();
        if !response.is_event_stream() {
            // Some compatible servers answer whole, whatever they were asked.
            let body = timeout(SILENCE_TIMEOUT, response.bytes(MAX_TURN_BYTES)).await.map_err(silent)??;
            adapter.read(&String::from_utf8_lossy(&body), on_delta)?;
            return adapter.finish();
        }
        let (mut events, mut streamed) = (response.events(MAX_TURN_BYTES), 0);
        while let Some(event) = timeout(SILENCE_TIMEOUT, events.next()).await.map_err(silent)?? {
            streamed += event.data.len();
            if streamed > MAX_STREAM_BYTES {
                return Err(Error::lasting(format!("the provider streamed more than {MAX_STREAM_BYTES} bytes")));
            }
            if !event.data.is_empty() && adapter.read(&event.data, on_delta)? {
                events.drain();
                break;
            }
        }
        adapter.finish()
    }

    fn request<A: Adapter>(&self, prompt: &Prompt) -> Result<(Url, HeaderMap, String), Error> {
        let mut url = self.base_url.clone();
        url.path_segments_mut()
            .map_err(|()| Error::lasting("the base URL has no path"))?
            .pop_if_empty()
            .extend(A::PATH);
        let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
        for (name, value) in A::headers(&self.key) {
            let mut value =
                HeaderValue::try_from(value).map_err(|_| Error::lasting("the key is not a header value"))?;
            value.set_sensitive(true);
            headers.insert(name, value);
        }
        let mut body = prompt.params.cloned().unwrap_or_default();
        A::write(prompt, &mut body);
        body.retain(|_, value| !value.is_null());
        Ok((url, headers, Value::from(body).to_string()))
    }
}
