use std::time::Duration;

use http::{HeaderMap, HeaderValue, Method, header::CONTENT_TYPE};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::time::timeout;
use url::Url;

use crate::{
    Error, Message, Meter, Stop, TextMode, Tool, Turn,
    adapter::{Adapter, OnDelta, rename},
    anthropic::Anthropic,
    gauge::{self, Gauge},
    openai_chat::OpenAiChat,
    openai_responses::OpenAiResponses,
    text_mode::Scanner,
};

const MAX_EVENT_BYTES: usize = 8 * 1024 * 1024;
/// Readers stop at one more, so that a flood of calls costs no time.
pub(crate) const MAX_CALLS_PER_TURN: usize = 128;
/// A reasoning model can think for minutes before its first word.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(300);

/// An API that a provider speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Kind {
    /// OpenAI's Chat Completions, and the many servers that copy it.
    #[serde(rename = "openai_chat")]
    OpenAiChat,
    /// OpenAI's Responses API.
    #[serde(rename = "openai_responses")]
    OpenAiResponses,
    /// Anthropic's Messages API.
    #[serde(rename = "anthropic")]
    Anthropic,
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
    /// Describes the tools in text and finds calls in text, in place of the provider's function calling.
    pub text_mode: Option<&'a TextMode>,
    /// More headers for the request, such as `traceparent`.
    pub headers: Option<&'a HeaderMap>,
    /// Takes note of the tokens as they are used, for a caller that has to count a turn which does not finish.
    pub meter: Option<&'a Meter>,
}

impl<'a> Prompt<'a> {
    /// A prompt with no instructions and no tools.
    pub fn new(model: &'a str, messages: &'a [Message]) -> Self {
        Self {
            model,
            messages,
            instructions: None,
            tools: &[],
            may_call_tools: true,
            params: None,
            text_mode: None,
            headers: None,
            meter: None,
        }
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

/// A provider's endpoint and key.
#[derive(Clone)]
pub struct Provider {
    kind: Kind,
    http: toolway_egress::Client,
    base_url: Url,
    key: String,
    other_secrets: Vec<String>,
}

impl Provider {
    /// `base_url` is what the vendor's own SDK takes. An empty key is not sent.
    pub fn new(kind: Kind, http: toolway_egress::Client, base_url: Url, key: String) -> Self {
        Self { kind, http, base_url, key, other_secrets: Vec::new() }
    }

    /// Names more values to keep out of errors, beside the key and the query of `base_url`.
    #[must_use]
    pub fn with_secrets(self, other_secrets: Vec<String>) -> Self {
        Self { other_secrets, ..self }
    }

    fn masked(&self, error: Error) -> Error {
        let keys: Vec<_> = self.other_secrets.iter().chain([&self.key]).map(String::as_str).collect();
        error.without(&keys, &self.base_url)
    }

    /// Asks for one turn, once. Dropping the future closes the request.
    ///
    /// # Errors
    /// The provider cannot be reached, refuses, or does not finish the turn.
    pub async fn turn(&self, prompt: &Prompt<'_>, mut on_delta: impl FnMut(Delta) + Send) -> Result<Turn, Error> {
        let own_meter = Meter::default();
        let meter = prompt.meter.unwrap_or(&own_meter);
        let turn = match prompt.text_mode {
            Some(mode) => self.turn_in_text(mode, prompt, meter, &mut on_delta).await,
            None => self.native_turn(prompt, meter, &mut on_delta).await,
        };
        let mut turn = turn.map_err(|error| self.masked(error))?;
        turn.usage = meter.finished(prompt, &turn);
        if turn.calls.len() > MAX_CALLS_PER_TURN {
            return Err(Error::lasting(format!(
                "the model asked for more than {MAX_CALLS_PER_TURN} calls in one turn"
            )));
        }
        // No arguments mean `{}`, except where the turn was cut off just before them.
        if let Some(last) =
            turn.calls.last_mut().filter(|last| turn.stop == Stop::Length && last.arguments.trim().is_empty())
        {
            last.arguments = "{".into();
        }
        Ok(turn)
    }

    /// The names of the provider's models. The caller sets the deadline.
    ///
    /// # Errors
    /// The provider cannot be reached, or has no such list.
    pub async fn models(&self) -> Result<Vec<String>, Error> {
        self.fetch_models().await.map_err(|error| self.masked(error))
    }

    async fn fetch_models(&self) -> Result<Vec<String>, Error> {
        let (mut url, headers) = match self.kind {
            Kind::Anthropic => self.target::<Anthropic>(Anthropic::MODELS_PATH)?,
            _ => self.target::<OpenAiChat>(OpenAiChat::MODELS_PATH)?,
        };
        if self.kind == Kind::Anthropic {
            url.query_pairs_mut().append_pair("limit", "1000");
        }
        let response = self.http.send(Method::GET, url, headers, Vec::new().into()).await?;
        if !response.status().is_success() {
            return Err(Error::from_refusal(response).await);
        }
        let body = response.bytes(MAX_EVENT_BYTES).await?;
        gauge::count(&body)?;
        let list: Value = serde_json::from_slice(&body).map_err(Error::malformed)?;
        Ok(list["data"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|model| Some(model["id"].as_str()?.to_owned()))
            .collect())
    }

    async fn turn_in_text(
        &self,
        mode: &TextMode,
        prompt: &Prompt<'_>,
        meter: &Meter,
        on_delta: OnDelta<'_>,
    ) -> Result<Turn, Error> {
        let ((instructions, messages), mut scanner) = (mode.rewrite(prompt), Scanner::new(mode));
        let plain = Prompt { instructions: instructions.as_deref(), messages: &messages, tools: &[], ..*prompt };
        let mut scan = |delta: Delta| match delta {
            Delta::Text(piece) => on_delta(Delta::Text(scanner.push(piece))),
            other => on_delta(other),
        };
        let raw = self.native_turn(&plain, meter, &mut scan).await?;
        on_delta(Delta::Text(scanner.end()));
        // The turn's own text counts, since a provider need not have streamed all of it.
        let mut whole = Scanner::new(mode);
        whole.push(&raw.text);
        whole.end();
        Ok(whole.into_turn(raw))
    }

    async fn native_turn(&self, prompt: &Prompt<'_>, meter: &Meter, on_delta: OnDelta<'_>) -> Result<Turn, Error> {
        // The stream is ours to read, so the caller has no say in its options, and cannot switch the usage off.
        let mut params = prompt.params.cloned().unwrap_or_default();
        params.shift_remove("stream_options");
        if self.kind == Kind::OpenAiChat {
            params.insert("stream_options".into(), json!({"include_usage": true}));
        }
        loop {
            let prompt = &Prompt { params: Some(&params), ..*prompt };
            let outcome = match self.kind {
                Kind::OpenAiResponses => self.stream::<OpenAiResponses>(prompt, meter, on_delta).await,
                Kind::Anthropic => self.stream::<Anthropic>(prompt, meter, on_delta).await,
                Kind::OpenAiChat => self.stream::<OpenAiChat>(prompt, meter, on_delta).await,
            };
            let error = match outcome {
                Err(error) if !error.is_retryable() => error,
                other => return other,
            };
            let mended = self.mend(params.clone(), &error);
            if mended == params {
                return Err(error);
            }
            params = mended;
        }
    }

    /// Takes back what a provider has refused, where others of its kind take it.
    fn mend(&self, mut params: Map<String, Value>, error: &Error) -> Map<String, Value> {
        const SAMPLING: [&str; 3] = ["temperature", "top_p", "top_k"];
        match self.kind {
            // Most such servers send the usage anyway. Otherwise it is estimated.
            Kind::OpenAiChat if error.mentions("stream_options") => {
                _ = params.insert("stream_options".into(), Value::Null)
            }
            Kind::OpenAiChat if error.mentions("max_completion_tokens") => {
                rename(&mut params, &["max_tokens"], "max_completion_tokens");
            }
            // Anthropic's own API refuses them.
            Kind::Anthropic if SAMPLING.iter().any(|name| error.mentions(name)) => {
                params.retain(|name, _| !SAMPLING.contains(&name.as_str()));
            }
            _ => {}
        }
        params
    }

    async fn stream<A: Adapter>(
        &self,
        prompt: &Prompt<'_>,
        meter: &Meter,
        on_delta: OnDelta<'_>,
    ) -> Result<Turn, Error> {
        let silent = |_| Error::passing(format!("the provider sent nothing for {SILENCE_TIMEOUT:?}"));
        let (url, mut headers) = self.target::<A>(A::PATH)?;
        headers.extend(prompt.headers.cloned().unwrap_or_default());
        let sent = timeout(SILENCE_TIMEOUT, self.http.send(Method::POST, url, headers, body::<A>(prompt).into()));
        meter.set_charged(true);
        let response = sent.await.map_err(silent)?.inspect_err(|error| meter.set_charged(error.dispatched()))?;
        if !response.status().is_success() {
            meter.set_charged(false);
            return Err(Error::from_refusal(response).await);
        }
        let on_delta: OnDelta = &mut |delta| {
            let (Delta::Text(text) | Delta::Reasoning(text)) = delta;
            meter.note_text(text);
            on_delta(delta);
        };
        let mut adapter = A::default();
        if !response.is_event_stream() {
            // Some compatible servers answer whole, whatever they were asked.
            let body = timeout(SILENCE_TIMEOUT, response.bytes(MAX_EVENT_BYTES)).await.map_err(silent)??;
            gauge::count(&body)?;
            adapter.read(&String::from_utf8_lossy(&body), on_delta)?;
            meter.note_progress(adapter.progress());
            return adapter.finish();
        }
        let (mut events, mut gauge) = (response.events(MAX_EVENT_BYTES), Gauge::new(self.http.claim()));
        while let Some(event) = timeout(SILENCE_TIMEOUT, events.next()).await.map_err(silent)?? {
            gauge.admit(&event.data, &adapter)?;
            let is_last = !event.data.is_empty() && adapter.read(&event.data, on_delta)?;
            meter.note_progress(adapter.progress());
            if is_last {
                events.drain();
                break;
            }
        }
        adapter.finish()
    }

    fn target<A: Adapter>(&self, path: &[&str]) -> Result<(Url, HeaderMap), Error> {
        let mut url = self.base_url.clone();
        url.path_segments_mut().map_err(|()| Error::lasting("the base URL has no path"))?.pop_if_empty().extend(path);
        let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
        for (name, value) in A::headers(&self.key) {
            let mut value =
                HeaderValue::try_from(value).map_err(|_| Error::lasting("the key is not a header value"))?;
            value.set_sensitive(true);
            headers.insert(name, value);
        }
        Ok((url, headers))
    }
}

fn body<A: Adapter>(prompt: &Prompt) -> String {
    let mut body = prompt.params.cloned().unwrap_or_default();
    body.extend([("model".into(), prompt.model.into()), ("stream".into(), true.into())]);
    A::write(prompt, &mut body);
    body.retain(|_, value| !value.is_null());
    Value::from(body).to_string()
}
