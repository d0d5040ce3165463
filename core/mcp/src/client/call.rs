//! What one request keeps across its rounds: its clock, its listener and whether it has left.

use std::{
    pin::Pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, sleep_until},
};

use crate::{Abilities, Error, ErrorKind, Event, Feature, Notice, Question, RawJson};

/// Neither progress nor questions keep a request alive for longer.
const MAX_DURATION: Duration = Duration::from_secs(3600);
const MAX_OPEN_QUESTIONS: usize = 16;

/// Settings of one request.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CallOptions {
    /// Where progress, log lines and questions go. A notice is dropped when the channel is full; without a
    /// channel, questions are declined.
    pub events: Option<mpsc::Sender<Event>>,
    /// Whether to ask the server for log lines.
    pub logs: bool,
    /// More members for the request's `_meta`, such as `traceparent`.
    pub meta: Vec<(String, RawJson)>,
    /// What the listener can be asked, in place of the connection's features. Only a modern server is told.
    pub abilities: Option<Abilities>,
    /// Gets the JSON-RPC id of the request's first round.
    pub request_id: Option<Arc<OnceLock<u64>>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// A caller's request, which may be the source of a question or log line.
    Work,
    /// A listing or a subscription.
    Upkeep,
    /// The test for the modern era. Legacy servers refuse it without naming its id.
    Probe,
    /// `initialize`, which must not be cancelled.
    Handshake,
}

pub(crate) struct Call {
    pub(crate) purpose: Purpose,
    pub(crate) options: CallOptions,
    /// The progress token, which is also the id of the first round.
    pub(crate) token: u64,
    /// Whether a round is on its way or the server has acted on an earlier one.
    pub(crate) sent: AtomicBool,
    timeout: Duration,
    last_sign_of_life: Mutex<Instant>,
    pauses: AtomicUsize,
    /// Whether the server has sent progress, a log line or a question for it.
    has_begun: AtomicBool,
}

impl Call {
    pub(crate) fn new(purpose: Purpose, token: u64, timeout: Duration, options: CallOptions) -> Self {
        options.request_id.iter().for_each(|id| _ = id.set(token));
        Self {
            purpose,
            options,
            token,
            sent: AtomicBool::new(false),
            timeout,
            last_sign_of_life: Mutex::new(Instant::now()),
            pauses: AtomicUsize::new(0),
            has_begun: AtomicBool::new(false),
        }
    }

    pub(crate) fn restart_clock(&self) {
        *self.last_sign_of_life.lock() = Instant::now();
    }

    /// Whether the server has shown that it began the work, or has had more than `time` for it.
    pub(crate) fn seems_begun(&self, time: Duration) -> bool {
        self.has_begun.load(Relaxed) || self.last_sign_of_life.lock().elapsed() > time
    }

    /// Runs `work` until time is up, and then gives the limit that was reached. Taken by value, it would be copied.
    pub(crate) async fn in_time<T>(&self, work: Pin<&mut impl Future<Output = T>>) -> Result<T, Duration> {
        tokio::select! {
            biased;
            outcome = work => Ok(outcome),
            // A server that never stops sending leaves the task no turn for a timer.
            limit = tokio::task::unconstrained(self.expired()) => Err(limit),
        }
    }

    /// The work must have been dropped by now, so that nothing more can leave.
    pub(crate) fn timed_out(&self, limit: Duration) -> Error {
        ErrorKind::Timeout(limit).dispatched(self.sent.load(Relaxed))
    }

    async fn expired(&self) -> Duration {
        let cap = Instant::now() + MAX_DURATION;
        loop {
            if self.pauses.load(Relaxed) > 0 {
                self.restart_clock();
            }
            let since = *self.last_sign_of_life.lock();
            let deadline = cap.min(since + self.timeout.min(MAX_DURATION));
            if deadline <= Instant::now() {
                return if deadline == cap { MAX_DURATION } else { self.timeout };
            }
            sleep_until(deadline).await;
        }
    }

    pub(crate) fn notify(&self, notice: Notice) {
        self.has_begun.store(true, Relaxed);
        if let Some(events) = &self.options.events {
            // A slow listener loses notices, so that it never holds up the connection.
            let _ = events.try_send(Event::Notice(notice));
        }
    }

    /// Puts a question to the listener. `None` is a refusal.
    pub(crate) async fn ask(&self, key: Option<String>, feature: Feature, params: RawJson) -> Option<RawJson> {
        self.has_begun.store(true, Relaxed);
        let is_allowed = self.options.abilities.as_ref().is_none_or(|it| it.allow(feature, &params));
        let events = self.options.events.as_ref().filter(|_| is_allowed)?;
        let _pause = self.pause();
        if self.pauses.load(Relaxed) > MAX_OPEN_QUESTIONS {
            return None;
        }
        Question::put(events, key, feature, params).await
    }

    /// Waits as the server asked, which does not count against it.
    pub(crate) async fn rest(&self, duration: Duration) {
        let _pause = self.pause();
        sleep(duration).await;
    }

    /// Stops the clock until it is dropped.
    pub(crate) fn pause(&self) -> Pause<'_> {
        self.pauses.fetch_add(1, Relaxed);
        Pause(self)
    }
}

pub(crate) struct Pause<'a>(&'a Call);

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.0.restart_clock();
        self.0.pauses.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    #[tokio::test(start_paused = true)]
    async fn progress_restarts_the_timeout_up_to_the_cap() {
        let call = Call::new(Purpose::Work, 1, MINUTE, CallOptions::default());
        let progress = async {
            loop {
                sleep(MINUTE / 2).await;
                call.restart_clock();
            }
        };
        tokio::select! {
            limit = call.expired() => assert_eq!(limit, MAX_DURATION),
            () = progress => unreachable!(),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_open_question_pauses_the_timeout() {
        let (events, mut listener) = mpsc::channel(1);
        let call = Call::new(Purpose::Work, 1, MINUTE, CallOptions { events: Some(events), ..CallOptions::default() });
        let started = Instant::now();
        let think = async {
            let _question = listener.recv().await;
            sleep(MINUTE * 5).await;
        };
        let (limit, ..) = tokio::join!(call.expired(), call.ask(None, Feature::Roots, RawJson::empty_object()), think);
        assert_eq!((limit, started.elapsed()), (MINUTE, MINUTE * 6));
    }
}
