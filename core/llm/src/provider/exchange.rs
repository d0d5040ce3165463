//! One request for a turn, and its response.

use http::{HeaderMap, Method};
use tokio::time::timeout;
use toolway_egress::{PairJoiner, Response, replace_lone_surrogates};

use super::{Delta, Kind, MAX_EVENT_BYTES, Provider};
use crate::{
    Error, Meter, Turn,
    adapter::{Adapter, OnDelta},
    anthropic::Anthropic,
    gauge::{self, Gauge},
    openai_chat::OpenAiChat,
    openai_responses::OpenAiResponses,
};

struct Request<'a> {
    body: String,
    headers: Option<&'a HeaderMap>,
    meter: &'a Meter,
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
        meter: &Meter,
        on_delta: OnDelta<'_>,
    ) -> Result<Turn, Error> {
        let request = Request { body, headers, meter, until: Until::End };
        match self.kind {
            Kind::OpenAiChat => self.exchange::<OpenAiChat>(request, on_delta).await?.finish(),
            Kind::OpenAiResponses => self.exchange::<OpenAiResponses>(request, on_delta).await?.finish(),
            Kind::Anthropic => self.exchange::<Anthropic>(request, on_delta).await?.finish(),
        }
    }

    /// Sends one request, only to see whether the provider accepts it.
    pub(crate) async fn probe(&self, body: String, headers: Option<&HeaderMap>, meter: &Meter) -> Result<(), Error> {
        let request = Request { body, headers, meter, until: Until::FirstOutput };
        match self.kind {
            Kind::OpenAiChat => self.exchange::<OpenAiChat>(request, &mut |_| {}).await.map(drop),
            Kind::OpenAiResponses => self.exchange::<OpenAiResponses>(request, &mut |_| {}).await.map(drop),
            Kind::Anthropic => self.exchange::<Anthropic>(request, &mut |_| {}).await.map(drop),
        }
    }

    async fn exchange<A: Adapter>(&self, request: Request<'_>, on_delta: OnDelta<'_>) -> Result<A, Error> {
        let Request { body, headers: more_headers, meter, until } = request;
        let (url, mut headers) = self.target::<A>(A::PATH)?;
        headers.extend(more_headers.cloned().unwrap_or_default());
        meter.begin_request();
        let sent = self.unless_silent(self.http.send(Method::POST, url, headers, body.into())).await?;
        let response = sent.inspect_err(|error| meter.set_charged(error.dispatched()))?;
        if !response.status().is_success() {
            meter.set_charged(false);
            return Err(self.unless_silent(Error::from_refusal(response)).await?);
        }
        match self.read(response, meter, until, on_delta).await {
            Err(error) if meter.has_output() => Err(error.after_output()),
            // A router answers 200 before it knows what the provider behind it says.
            Err(error) if error.refusal().is_some() && !meter.has_count() => {
                meter.set_charged(false);
                Err(error)
            }
            other => other,
        }
    }

    async fn read<A: Adapter>(
        &self,
        response: Response,
        meter: &Meter,
        until: Until,
        on_delta: OnDelta<'_>,
    ) -> Result<A, Error> {
        let on_delta: OnDelta = &mut |delta| {
            let (Delta::Text(text) | Delta::Reasoning(text)) = delta;
            meter.note_text(text);
            on_delta(delta);
        };
        let mut adapter = A::default();
        if !response.is_event_stream() {
            // Some compatible servers answer whole, whatever they were asked.
            let body = self.unless_silent(response.bytes(MAX_EVENT_BYTES)).await??;
            gauge::count(&body)?;
            adapter.read(&replace_lone_surrogates(&String::from_utf8_lossy(&body)), on_delta)?;
            meter.note_progress(adapter.progress());
            return Ok(adapter);
        }
        let (mut events, mut gauge) = (response.events(MAX_EVENT_BYTES), Gauge::new(self.http.claim()));
        let mut joiner = PairJoiner::default();
        while let Some(event) = self.unless_silent(events.next()).await?? {
            gauge.admit(&event.data, &adapter)?;
            let is_last = !event.data.is_empty() && adapter.read(&joiner.mend(&event.data), on_delta)?;
            meter.note_progress(adapter.progress());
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

    async fn unless_silent<T>(&self, next: impl Future<Output = T>) -> Result<T, Error> {
        let silent =
            |_| Error::passing(format!("the provider sent nothing for {:?}, its `timeout_seconds`", self.timeout));
        timeout(self.timeout, next).await.map_err(silent)
    }
}
