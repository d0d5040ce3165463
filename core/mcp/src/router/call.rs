//! The state that one request keeps across its rounds: its timeout, its event channel and whether it has been sent.

use std::{
    pin::Pin,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};
use toolway_egress::SendTracker;

use crate::{CallOptions, Error, ErrorKind, Event, Feature, Notice, Question, RawJson};

/// The longest that a request may take, even if progress and open questions keep extending its timeout.
const MAX_DURATION: Duration = Duration::from_secs(3600);
const MAX_OPEN_QUESTIONS: usize = 16;

/// Why a request is sent, which decides how its messages are routed and whether it can be cancelled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// A request made by the library's caller. Only these can cause a question or a log line.
    Caller,
    /// A request that the client makes for itself, such as fetching a list or subscribing.
    Internal,
    /// The `server/discover` that tests for the modern era. Legacy servers may refuse it with an error that has no id.
    EraProbe,
    /// `initialize`, which must not be cancelled.
    Handshake,
}

/// One request, from its first round to its result.
pub(crate) struct Call {
    pub(crate) purpose: Purpose,
    pub(crate) options: CallOptions,
    /// The progress token, which is also the id of the first round.
    pub(crate) token: u64,
    sent_rounds: AtomicUsize,
    timeout: Duration,
    last_activity: Mutex<Instant>,
    /// How many [`Pause`] guards exist. The timeout does not run while there is one.
    pauses: AtomicUsize,
    /// Whether the server has sent progress, a log line or a question for this request.
    has_started: AtomicBool,
}

impl Call {
    pub(crate) fn new(purpose: Purpose, token: u64, timeout: Duration, options: CallOptions) -> Self {
        if let Some(request_id) = &options.request_id {
            let _ = request_id.set(token);
        }

        Self {
            purpose,
            options,
            token,
            sent_rounds: AtomicUsize::new(0),
            timeout,
            last_activity: Mutex::new(Instant::now()),
            pauses: AtomicUsize::new(0),
            has_started: AtomicBool::new(false),
        }
    }

    /// Whether any round has been sent, so that the server may have acted.
    pub(crate) fn is_sent(&self) -> bool {
        self.sent_rounds.load(Relaxed) > 0
    }

    pub(super) fn mark_round_sent(&self) {
        self.sent_rounds.fetch_add(1, Relaxed);
        if let Some(flag) = &self.options.sent {
            flag.mark_sent();
        }
    }

    pub(super) fn mark_round_unsent(&self) {
        self.sent_rounds.fetch_sub(1, Relaxed);
        if let Some(flag) = &self.options.sent {
            flag.mark_unsent();
        }
    }

    pub(crate) fn restart_timeout(&self) {
        *self.last_activity.lock() = Instant::now();
    }

    /// Whether the server may have started the work: it has sent an event for it, or more than `time` has passed.
    pub(crate) fn may_have_started(&self, time: Duration) -> bool {
        self.has_started.load(Relaxed) || self.last_activity.lock().elapsed() > time
    }

    /// Runs `work` under the request's timeout. The error is the time limit that was reached. `work` is borrowed
    /// because moving a large future would copy it.
    pub(crate) async fn with_timeout<T>(&self, work: Pin<&mut impl Future<Output = T>>) -> Result<T, Duration> {
        tokio::select! {
            biased;
            outcome = work => Ok(outcome),
            // `unconstrained`, because a server that sends without pause uses up the task's Tokio budget, and the timer
            // would never be polled.
            limit = tokio::task::unconstrained(self.expired()) => Err(limit),
        }
    }

    /// The error for a request that has timed out. Drop the request's future first, or it could still be sent after
    /// this has reported that it was not.
    pub(crate) fn timed_out(&self, limit: Duration) -> Error {
        ErrorKind::Timeout(limit).maybe_sent_if(self.is_sent())
    }

    /// Resolves when the request times out, with the limit that was reached.
    async fn expired(&self) -> Duration {
        let began = *self.last_activity.lock();
        let cap = began + MAX_DURATION;
        let deadline_after = |activity| cap.min(activity + self.timeout.min(MAX_DURATION));
        let mut deadline = deadline_after(began);
        loop {
            sleep_until(deadline).await;
            if self.pauses.load(Relaxed) > 0 {
                self.restart_timeout();
            }
            let extended = deadline_after(*self.last_activity.lock());
            if extended <= deadline {
                return if deadline == cap { MAX_DURATION } else { self.timeout };
            }
            deadline = extended;
        }
    }

    pub(crate) fn notify(&self, notice: Notice) {
        self.has_started.store(true, Relaxed);
        if let Some(events) = &self.options.events {
            // Drop the notification if the channel is full, so that a slow reader never blocks the connection.
            let _ = events.try_send(Event::Notice(notice));
        }
    }

    /// Sends a question to the request's event channel, and waits for the answer. Returns `None` if it is declined.
    pub(crate) async fn ask(&self, key: Option<String>, feature: Feature, params: RawJson) -> Option<RawJson> {
        self.has_started.store(true, Relaxed);
        let is_allowed = self.options.capabilities.as_ref().is_none_or(|it| it.allow(feature, &params));
        if !is_allowed {
            return None;
        }

        let events = self.options.events.as_ref()?;
        let _pause = self.pause();
        if self.pauses.load(Relaxed) > MAX_OPEN_QUESTIONS {
            return None;
        }
        Question::ask(events, key, feature, params).await
    }

    /// Sleeps for a delay that the server asked for, with the timeout paused.
    pub(crate) async fn sleep_paused(&self, duration: Duration) {
        let _pause = self.pause();
        sleep(duration).await;
    }

    /// Pauses the timeout. It starts again from zero when the returned guard is dropped.
    pub(crate) fn pause(&self) -> Pause<'_> {
        self.pauses.fetch_add(1, Relaxed);
        Pause(self)
    }
}

pub(crate) struct Pause<'a>(&'a Call);

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.0.restart_timeout();
        self.0.pauses.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc;

    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    #[tokio::test(start_paused = true)]
    async fn progress_restarts_the_timeout_up_to_the_cap() {
        let call = Call::new(Purpose::Caller, 1, MINUTE, CallOptions::default());
        let progress = async {
            loop {
                sleep(MINUTE / 2).await;
                call.restart_timeout();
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
        let call =
            Call::new(Purpose::Caller, 1, MINUTE, CallOptions { events: Some(events), ..CallOptions::default() });
        let started = Instant::now();
        let think = async {
            let _question = listener.recv().await;
            sleep(MINUTE * 5).await;
        };
        let (limit, ..) = tokio::join!(call.expired(), call.ask(None, Feature::Roots, RawJson::empty_object()), think);
        assert_eq!((limit, started.elapsed()), (MINUTE, MINUTE * 6));
    }
}
