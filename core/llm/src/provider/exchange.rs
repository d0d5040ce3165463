//! Sends one request for a turn, and reads its response. Repairs and repeated requests are up to the caller.

use http::{HeaderMap, Method};
use tokio::time::timeout;
use toolway_egress::{Response, SurrogateJoiner, replace_lone_surrogates};

use super::{Delta, Kind, MAX_EVENT_BYTES, Provider};
use crate::{
    Cause, Error, TokenMeter, Turn,
    adapter::{Adapter, OnDelta},
    anthropic::Anthropic,
    memory::{self, MemoryLimiter},
    openai_chat::OpenAiChat,
    openai_responses::OpenAiResponses,
};

struct Request<'a> {
    body: String,
    headers: Option<&'a HeaderMap>,
    meter: &'a TokenMeter,
    until: Until,
}

/// How much of a response is read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Until {
    End,
    FirstOutput,
}

impl Provider {
    /// Sends one request, and reads its turn.
    pub(crate) async fn stream(
        &self,
        body: String,
        headers: Option<&HeaderMap>,
        meter: &TokenMeter,
        on_delta: OnDelta<'_>,
    ) -> Result<Turn, Error> {
        let request = Request { body, headers, meter, until: Until::End };
        match self.kind {
            Kind::OpenAiChat => self.exchange::<OpenAiChat>(request, on_delta).await?.finish(),
            Kind::OpenAiResponses => self.exchange::<OpenAiResponses>(request, on_delta).await?.finish(),
            Kind::Anthropic => self.exchange::<Anthropic>(request, on_delta).await?.finish(),
        }
    }

    /// Sends one request only to see whether the provider accepts it, and stops reading at the first output.
    pub(crate) async fn probe(
        &self,
        body: String,
        headers: Option<&HeaderMap>,
        meter: &TokenMeter,
    ) -> Result<(), Error> {
        let request = Request { body, headers, meter, until: Until::FirstOutput };
        match self.kind {
            Kind::OpenAiChat => self.exchange::<OpenAiChat>(request, &mut |_| {}).await.map(drop),
            Kind::OpenAiResponses => self.exchange::<OpenAiResponses>(request, &mut |_| {}).await.map(drop),
            Kind::Anthropic => self.exchange::<Anthropic>(request, &mut |_| {}).await.map(drop),
        }
    }

    async fn exchange<A: Adapter>(&self, request: Request<'_>, on_delta: OnDelta<'_>) -> Result<A, Error> {
        let Request { body, headers: more_headers, meter, until } = request;
        let (url, mut headers) = self.url_and_headers::<A>(A::PATH)?;
        headers.extend(more_headers.cloned().unwrap_or_default());

        meter.begin_request();
        let sent = self.with_idle_timeout(self.http.send(Method::POST, url, headers, body.into())).await?;
        if sent.as_ref().is_err_and(|error| !error.dispatched()) {
            meter.mark_uncharged();
        }
        let response = sent?;
        if !response.status().is_success() {
            meter.mark_uncharged();
            return Err(self.with_idle_timeout(Error::from_response(response)).await?);
        }

        match self.read(response, meter, until, on_delta).await {
            Err(error) if meter.has_output() => Err(error.after_output()),
            // A router such as OpenRouter answers 200 at once, so a refusal from the provider behind it arrives in the
            // stream. That costs nothing, like any other refusal.
            Err(error) if error.refusal().is_some() && !meter.has_reported_usage() => {
                meter.mark_uncharged();
                Err(error)
            }
            other => other,
        }
    }

    async fn read<A: Adapter>(
        &self,
        response: Response,
        meter: &TokenMeter,
        until: Until,
        on_delta: OnDelta<'_>,
    ) -> Result<A, Error> {
        let on_delta: OnDelta = &mut |delta| {
            let (Delta::Text(text) | Delta::Reasoning(text)) = delta;
            meter.record_text(text);
            on_delta(delta);
        };
        let mut adapter = A::default();

        if !response.is_event_stream() {
            // Some compatible servers send one JSON body, although the request asked for a stream.
            let body = self.with_idle_timeout(response.bytes(MAX_EVENT_BYTES)).await??;
            memory::check_value_count(&body)?;
            adapter.read(&replace_lone_surrogates(&String::from_utf8_lossy(&body)), on_delta)?;
            meter.record_progress(adapter.progress());
            return Ok(adapter);
        }

        let mut events = response.events(MAX_EVENT_BYTES);
        let mut limiter = MemoryLimiter::new(self.http.reserve());
        let mut joiner = SurrogateJoiner::default();
        while let Some(event) = self.with_idle_timeout(events.next()).await?? {
            limiter.check_event(&event.data, &adapter)?;
            let is_last = !event.data.is_empty() && adapter.read(&joiner.mend(&event.data), on_delta)?;
            meter.record_progress(adapter.progress());

            if is_last {
                events.drain();
                break;
            }
            if until == Until::FirstOutput && meter.has_output() {
                break;
            }
        }
        Ok(adapter)
    }

    /// Waits for the next step of the response, for at most the provider's timeout.
    async fn with_idle_timeout<T>(&self, step: impl Future<Output = T>) -> Result<T, Error> {
        timeout(self.timeout, step).await.map_err(|_| {
            Error::transient(format!("the provider sent nothing for {:.0?}; see its `timeout_seconds`", self.timeout))
                .because(Cause::Silence)
        })
    }
}
