//! What a node knows about one description, and the rules for when that is too old.

use std::{sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use futures_util::future::{BoxFuture, Shared};
use http::HeaderValue;
use tokio::{sync::OnceCell, time::Instant};
use toolway_openapi::Api;
use url::Url;

use crate::base::{Age, Code, Error, Result};

/// How long a description is fresh, unless it is large.
const MIN_TTL: Duration = Duration::from_secs(15);
/// A large description is fresh for one second for each of these bytes, which bounds the traffic that it causes.
const BYTES_PER_FRESH_SECOND: u32 = 64 * 1024;
/// Likewise for the fetches that calls of unknown tools cause.
const BYTES_PER_PAUSED_SECOND: u32 = 1024 * 1024;
const FAILURE_PAUSE: Duration = Duration::from_secs(1);
/// A host that wants a credential is asked this seldom whether it still does.
const REFUSAL_TTL: Duration = Duration::from_secs(600);

/// A description that has been read.
pub(crate) struct Description {
    /// A number that no other description on this node has.
    pub(crate) serial: u64,
    pub(crate) api: Api,
    pub(super) digest: String,
    pub(super) location: Option<Url>,
    pub(crate) stored_at: DateTime<Utc>,
}

pub(crate) struct Known {
    /// The last good description.
    pub(crate) description: Option<Arc<Description>>,
    /// Why the last fetch has failed, if it has.
    pub(crate) failure: Option<Error>,
    pub(super) state: State,
    /// The refresh that replaces this, and when it began. There is only one, however many callers want it.
    pub(super) next: OnceCell<(Instant, Refresh)>,
}

pub(super) type Refresh = Shared<BoxFuture<'static, Result<Arc<Known>>>>;

pub(super) enum State {
    Inline,
    /// This node has only looked for a stored copy.
    NotFetched,
    Fetched(LastFetch),
}

pub(super) struct LastFetch {
    pub(super) started: Instant,
    pub(super) ended: Instant,
    /// The size of the last body that the host has sent.
    pub(super) bytes: usize,
    pub(super) etag: Option<HeaderValue>,
    /// Whether it was made without a credential that the server has for that host.
    pub(super) has_withheld_credential: bool,
}

impl Known {
    pub(super) fn new(description: Option<Arc<Description>>, failure: Option<Error>, state: State) -> Self {
        Self { description, failure, state, next: OnceCell::new() }
    }

    /// The last good description, or else why there is none.
    pub(crate) fn usable(&self) -> Result<&Arc<Description>> {
        let failure = || self.failure.clone().unwrap_or_else(|| Error::internal("a description was never fetched"));
        self.description.as_ref().ok_or_else(failure)
    }

    /// Whether the last fetch has failed, and could be repeated with the server's credential.
    pub(crate) fn may_need_credential(&self) -> bool {
        self.failure.is_some() && matches!(&self.state, State::Fetched(last) if last.has_withheld_credential)
    }

    /// Whether, beyond that, the host has asked for a credential.
    pub(crate) fn needs_credential(&self) -> bool {
        self.may_need_credential() && self.failure.as_ref().is_some_and(|it| it.code == Code::AuthorizationRequired)
    }

    pub(super) fn bytes(&self) -> usize {
        self.description.as_ref().map_or(0, |description| description.api.bytes)
    }

    pub(super) fn was_fetched_before(&self, time: Instant) -> bool {
        match &self.state {
            State::Inline => false,
            State::NotFetched => true,
            State::Fetched(last) => last.started < time,
        }
    }

    pub(super) fn is_new_enough(&self, age: Age) -> bool {
        let last = match &self.state {
            State::Inline => return true,
            State::NotFetched => return false,
            State::Fetched(last) => last,
        };
        let time_for = |bytes_per_second| Duration::from_secs(last.bytes as u64) / bytes_per_second;
        let pause =
            time_for(BYTES_PER_PAUSED_SECOND).max(self.failure.as_ref().map_or(Duration::ZERO, |_| FAILURE_PAUSE));
        let fresh_for = match age {
            Age::FetchedAfter(time) if last.started >= time => return true,
            _ if self.needs_credential() => REFUSAL_TTL,
            Age::FetchedAfter(_) => pause,
            _ if self.description.is_none() => pause,
            Age::Any | Age::Unexpired => time_for(BYTES_PER_FRESH_SECOND).max(MIN_TTL),
        };
        last.ended.elapsed() < fresh_for
    }

    /// How long after a refresh has begun a caller stops waiting for it, and goes on with this. `None` is for ever.
    pub(super) fn patience(&self, age: Age) -> Option<Duration> {
        match age {
            _ if self.description.is_none() && self.failure.is_none() => None,
            Age::Any if self.description.is_some() || self.needs_credential() => Some(Duration::ZERO),
            Age::Any | Age::Unexpired => Some(Duration::from_secs(1)),
            Age::FetchedAfter(_) => Some(Duration::from_secs(5)),
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;
    use toolway_mcp::RawJson;
    use toolway_openapi::ReadOptions;

    use super::*;

    fn fetched(bytes: usize) -> Known {
        let json =
            RawJson::parse(r#"{"openapi": "3.1.0", "paths": {}, "servers": [{"url": "https://a.example"}]}"#).unwrap();
        let api = Api::read(&json, &ReadOptions::default()).unwrap();
        let description = Description { serial: 0, api, digest: String::new(), location: None, stored_at: Utc::now() };
        let last = LastFetch {
            started: Instant::now(),
            ended: Instant::now(),
            bytes,
            etag: None,
            has_withheld_credential: false,
        };
        Known::new(Some(Arc::new(description)), None, State::Fetched(last))
    }

    #[tokio::test(start_paused = true)]
    async fn a_large_description_is_fetched_less_often() {
        let sizes = [fetched(10_000), fetched(13_000_000)];
        advance(MIN_TTL).await;
        assert_eq!(sizes.each_ref().map(|known| known.is_new_enough(Age::Unexpired)), [false, true]);
        advance(Duration::from_secs(200)).await;
        assert!(!sizes[1].is_new_enough(Age::Unexpired));
    }

    #[tokio::test(start_paused = true)]
    async fn unknown_tools_cannot_make_a_large_description_be_fetched_all_the_time() {
        let sizes = [fetched(10_000), fetched(13_000_000)];
        advance(Duration::from_secs(1)).await;
        assert_eq!(sizes.map(|known| known.is_new_enough(Age::FetchedAfter(Instant::now()))), [false, true]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_waits_for_a_fetch_only_if_there_is_no_description_yet() {
        let nothing = Known::new(None, None, State::NotFetched);
        assert_eq!([nothing.patience(Age::Any), fetched(1).patience(Age::Any)], [None, Some(Duration::ZERO)]);
    }
}
