//! The client for one provider: asks for a turn, or lists the models.

mod exchange;

use std::time::Duration;

use http::{HeaderMap, HeaderValue, Method, header::CONTENT_TYPE};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use url::Url;

use crate::{
    Error, Prompt, Repair, Stop, TextMode, TokenMeter, Turn,
    adapter::{Adapter, OnDelta},
    anthropic::Anthropic,
    mask::MIN_SECRET_CHARS,
    memory,
    openai_chat::OpenAiChat,
    openai_responses::OpenAiResponses,
    params,
    repair::Repairer,
    text_mode::Scanner,
};

const MAX_EVENT_BYTES: usize = 8 * 1024 * 1024;
/// A turn with more calls fails. The parsers stop collecting after one call too many, so a flood of calls costs no
/// time.
pub const MAX_CALLS_PER_TURN: usize = 128;
/// A reasoning model can think for minutes before its first word.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

/// The wire protocol of a provider.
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

/// A piece of a turn that is still being written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Delta<'a> {
    /// Text for the user.
    Text(&'a str),
    /// The model's reasoning.
    Reasoning(&'a str),
}

/// A client for one provider's endpoint, with its key.
#[derive(Clone)]
pub struct Provider {
    kind: Kind,
    http: toolway_egress::Client,
    base_url: Url,
    key: String,
    headers: HeaderMap,
    timeout: Duration,
    other_secrets: Vec<String>,
    has_secret_prompt: bool,
}

impl Provider {
    /// Creates a client. `base_url` is the same URL that the vendor's own SDK takes. An empty key is not sent.
    pub fn new(kind: Kind, http: toolway_egress::Client, base_url: Url, key: String) -> Self {
        Self {
            kind,
            http,
            base_url,
            key,
            headers: HeaderMap::new(),
            timeout: DEFAULT_TIMEOUT,
            other_secrets: Vec::new(),
            has_secret_prompt: false,
        }
    }

    /// Sets headers for every request. They replace the adapter's own, and their values are kept out of errors.
    #[must_use]
    pub fn with_headers(self, headers: HeaderMap) -> Self {
        Self { headers, ..self }
    }

    /// Sets how long the provider may be silent, before its response begins and between two of its events.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Lowers the timeout, if it is longer than this.
    #[must_use]
    pub fn with_timeout_of_at_most(self, timeout: Duration) -> Self {
        Self { timeout: self.timeout.min(timeout), ..self }
    }

    /// Adds values to mask in errors. The key and the query of `base_url` are always masked.
    #[must_use]
    pub fn with_secrets(self, other_secrets: Vec<String>) -> Self {
        Self { other_secrets, ..self }
    }

    /// Keeps the provider's words out of errors and repairs, because they may quote the prompt.
    #[must_use]
    pub fn with_secret_prompt(self, has_secret_prompt: bool) -> Self {
        Self { has_secret_prompt, ..self }
    }

    pub(crate) fn kind(&self) -> Kind {
        self.kind
    }

    /// Removes this provider's secrets from an error, before it is shown or stored.
    pub(crate) fn masked(&self, error: Error) -> Error {
        let headers = self.headers.values().filter_map(|value| str::from_utf8(value.as_bytes()).ok());
        let keys: Vec<_> = self.other_secrets.iter().chain([&self.key]).map(String::as_str).chain(headers).collect();
        let error = error.redacted(&keys, &self.base_url);
        if self.has_secret_prompt { error.without_quotation() } else { error }
    }

    /// Asks for one turn. Dropping the future closes the request.
    ///
    /// `repairs` holds the repairs that this conversation has needed with this model so far. If the provider refuses
    /// the request because of its content, more repairs are appended and the request is sent again. No other failure is
    /// retried.
    ///
    /// # Errors
    /// The provider cannot be reached, refuses in a way that no repair fixes, or does not finish the turn.
    pub async fn turn(
        &self,
        prompt: &Prompt<'_>,
        repairs: &mut Vec<Repair>,
        mut on_delta: impl FnMut(Delta) + Send,
    ) -> Result<Turn, Error> {
        let own_meter = TokenMeter::default();
        let meter = prompt.meter.unwrap_or(&own_meter);

        let params = params::translate(self.kind, prompt.params.cloned().unwrap_or_default()).params;
        let enforces_output = Some(self.enforces_output(prompt));
        let prompt = &Prompt { params: Some(&params), enforces_output, ..*prompt };

        let repairer = Repairer::new(self, prompt, meter, repairs);
        let turn = match prompt.text_mode {
            Some(mode) => text_mode_turn(repairer, mode, &mut on_delta).await,
            None => repairer.turn(&mut on_delta).await,
        };

        let mut turn = turn.map_err(|error| self.masked(error))?;
        turn.usage = meter.finished(prompt, &turn);
        turn.drop_preamble_of_answer();
        if turn.calls.len() > MAX_CALLS_PER_TURN {
            return Err(Error::permanent(format!(
                "the model asked for more than {MAX_CALLS_PER_TURN} calls in one turn"
            )));
        }

        // Empty arguments normally mean `{}`. But if the turn hit the token limit, they may have been cut off. Make
        // them invalid JSON, so that the tool does not run without them.
        if turn.stop == Stop::Length
            && let Some(last) = turn.calls.last_mut()
            && last.arguments.trim().is_empty()
        {
            last.arguments = "{".into();
        }
        Ok(turn)
    }

    /// Whether the provider is asked to enforce the prompt's output schema. That would rule out the tags of text mode.
    /// vLLM and Ollama constrain every turn too, so that their models never call a tool. They are recognised by having
    /// no real key.
    fn enforces_output(&self, prompt: &Prompt) -> bool {
        let is_self_hosted = self.key.len() < MIN_SECRET_CHARS && self.headers.is_empty();
        let may_call = prompt.may_call_tools && !prompt.tools.is_empty();
        if may_call && prompt.text_mode.is_some() {
            return false;
        }
        prompt.enforces_output.unwrap_or(!(may_call && is_self_hosted))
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
            Kind::Anthropic => self.url_and_headers::<Anthropic>(Anthropic::MODELS_PATH)?,
            Kind::OpenAiChat => self.url_and_headers::<OpenAiChat>(OpenAiChat::MODELS_PATH)?,
            Kind::OpenAiResponses => self.url_and_headers::<OpenAiResponses>(OpenAiResponses::MODELS_PATH)?,
        };
        if self.kind == Kind::Anthropic {
            url.query_pairs_mut().append_pair("limit", "1000");
        }

        let response = self.http.send(Method::GET, url, headers, Vec::new().into()).await?;
        if !response.status().is_success() {
            return Err(Error::from_response(response).await);
        }

        let body = response.bytes(MAX_EVENT_BYTES).await?;
        memory::check_value_count(&body)?;
        let list: Value = serde_json::from_slice(&body).map_err(Error::malformed)?;
        let models = list["data"].as_array().into_iter().flatten();
        Ok(models.filter_map(|model| Some(model["id"].as_str()?.to_owned())).collect())
    }

    /// The caller's parameters, with our own `stream_options`. We need the token counts in the stream, so the caller
    /// cannot switch them off.
    pub(crate) fn params(&self, prompt: &Prompt) -> Map<String, Value> {
        let mut params = prompt.params.cloned().unwrap_or_default();
        params.shift_remove("stream_options");
        if self.kind == Kind::OpenAiChat {
            params.insert("stream_options".into(), json!({"include_usage": true}));
        }
        params
    }

    /// The request's body for a prompt, in this provider's wire format.
    pub(crate) fn body(&self, prompt: &Prompt) -> String {
        let mut body = prompt.params.cloned().unwrap_or_default();
        body.extend([("model".into(), prompt.model.into()), ("stream".into(), true.into())]);
        match self.kind {
            Kind::OpenAiChat => OpenAiChat::write(prompt, &mut body),
            Kind::OpenAiResponses => OpenAiResponses::write(prompt, &mut body),
            Kind::Anthropic => Anthropic::write(prompt, &mut body),
        }
        body.retain(|_, value| !value.is_null());
        Value::from(body).to_string()
    }

    /// The URL and headers for a request to `path`.
    fn url_and_headers<A: Adapter>(&self, path: &[&str]) -> Result<(Url, HeaderMap), Error> {
        let mut url = self.base_url.clone();
        // People paste the whole endpoint as the base URL, because Azure's portal shows that, or Anthropic's base URL
        // with `/v1` at its end. Strip either, so that it is not there twice.
        let base = url.path().trim_end_matches('/').to_owned();
        let endpoint = format!("/{}", A::PATH.join("/"));
        let without_version = if endpoint.starts_with("/v1/") { base.strip_suffix("/v1") } else { None };
        url.set_path(base.strip_suffix(&endpoint).or(without_version).unwrap_or(&base));
        url.path_segments_mut().map_err(|()| Error::permanent("the base URL has no path"))?.pop_if_empty().extend(path);

        let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
        for (name, value) in A::headers(&self.key) {
            let mut value =
                HeaderValue::try_from(value).map_err(|_| Error::permanent("the key is not a header value"))?;
            value.set_sensitive(true);
            headers.insert(name, value);
        }
        headers.extend(self.headers.clone());
        Ok((url, headers))
    }
}

/// Asks for a turn in text mode. Calls are kept out of the streamed text, and become the turn's calls.
async fn text_mode_turn(repairer: Repairer<'_>, mode: &TextMode, on_delta: OnDelta<'_>) -> Result<Turn, Error> {
    let mut scanner = Scanner::new(mode);
    let mut scan = |delta: Delta| match delta {
        Delta::Text(piece) => on_delta(Delta::Text(scanner.push(piece))),
        other => on_delta(other),
    };
    let raw = repairer.turn(&mut scan).await?;
    on_delta(Delta::Text(scanner.end()));

    // Scan the turn's complete text again for the result, because a provider may not have streamed all of it.
    let mut whole = Scanner::new(mode);
    whole.push(&raw.text);
    whole.end();
    let turn = whole.into_turn(raw);
    if mode.is_invented_result(&turn) { Err(Error::unusable_turn("it makes up a tool's result")) } else { Ok(turn) }
}
