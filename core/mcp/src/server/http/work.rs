//! Runs a handler on one request, and yields its notifications, questions and result in order.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use serde::Deserialize;
use tokio::{
    sync::{mpsc, watch},
    task::{JoinError, spawn_blocking},
};
use tokio_util::task::AbortOnDropHandle;

use super::{mend, request::Request};
use crate::{
    Event, List, Notice, Peer, Question, RawJson, RpcError, message,
    server::{Aside, Presence, SharedHandler, Wishes},
};

/// How long a client has to answer a question.
pub(super) const MAX_QUESTION_TIME: Duration = Duration::from_secs(600);

pub(super) type Outcome = Result<RawJson, RpcError>;

/// The severity of a log line.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Level {
    Debug,
    Info,
    Notice,
    Warning,
    Error,
    Critical,
    Alert,
    Emergency,
}

impl Level {
    pub(super) fn read(level: Option<&RawJson>) -> Result<Self, RpcError> {
        let levels = "debug, info, notice, warning, error, critical, alert or emergency";
        level.and_then(|it| it.read().ok()).ok_or_else(|| RpcError::invalid_params(format!("a log level is {levels}")))
    }

    /// Whether a client that has asked for this level gets the line with these parameters.
    pub(super) fn admits(self, params: &RawJson) -> bool {
        params.field("level").is_none_or(|level: Self| level >= self)
    }
}

/// Which of a request's notifications the client has asked for.
#[derive(Default)]
pub(super) struct Filter {
    pub(super) progress_token: Option<RawJson>,
    pub(super) level: Option<Level>,
}

/// The next thing that a running handler has produced.
pub(super) enum Step {
    Notification(RawJson),
    Question(Question),
    Done(Outcome),
}

/// One call of `Handler::handle`. Dropping it cancels the request.
pub(super) struct Work {
    future: BoxFuture<'static, Outcome>,
    outcome: Option<Outcome>,
    events: mpsc::Receiver<Event>,
    pub(super) filter: Filter,
    pub(super) presence: watch::Sender<Presence>,
}

impl Work {
    pub(super) fn start(
        handler: SharedHandler,
        request: &Request,
        wishes: Wishes,
        filter: Filter,
        aside: Option<Arc<dyn Aside>>,
    ) -> Self {
        let (presence, watched) = watch::channel(Presence::Reading);
        let wishes = Wishes { logs: filter.level.is_some(), presence: Some(watched), ..wishes };
        let (peer, events) = Peer::new(wishes, aside);
        let mut future = handler.handle(request.method.clone(), request.params.clone(), peer);
        if let Some(list) = List::of_method(&request.method) {
            future = mended_list(list, future).boxed();
        }
        Self { future, outcome: None, events, filter, presence }
    }

    /// Waits for the next step. Events that the handler sent before it finished come before `Step::Done`. Cancel safe.
    pub(super) async fn next(&mut self) -> Step {
        loop {
            if self.events.is_empty()
                && let Some(outcome) = self.outcome.take()
            {
                return Step::Done(outcome);
            }

            let event = tokio::select! {
                biased;
                outcome = &mut self.future, if self.outcome.is_none() => {
                    self.events.close();
                    self.outcome = Some(outcome);
                    continue;
                }
                Some(event) = self.events.recv() => event,
            };
            if let Some(step) = self.step(event) {
                return step;
            }
        }
    }

    /// Returns a notification or question that is ready, without waiting and without polling the handler.
    pub(super) fn ready(&mut self) -> Option<Step> {
        loop {
            let event = self.events.try_recv().ok()?;
            if let Some(step) = self.step(event) {
                return Some(step);
            }
        }
    }

    fn step(&self, event: Event) -> Option<Step> {
        let Notice { method, params, .. } = match event {
            Event::Question(question) => return Some(Step::Question(question)),
            Event::Notice(notice) => notice,
        };
        let params = match method.as_str() {
            Notice::PROGRESS => params.with("progressToken", Some(self.filter.progress_token.clone()?)),
            _ if self.filter.level.is_some_and(|level| level.admits(&params)) => params,
            _ => return None,
        };
        Some(Step::Notification(message::notification(&method, Some(&params))))
    }

    /// Moves the handler to a Tokio task, so that it keeps running while nobody calls `next`. A handler that is not
    /// polled could hold a lock or permit that others wait for.
    pub(super) fn keep_running(&mut self) {
        if self.outcome.is_none() {
            let future = std::mem::replace(&mut self.future, std::future::pending().boxed());
            self.future = AbortOnDropHandle::new(tokio::spawn(future)).map(|it| it.map_err(failed)?).boxed();
        }
    }
}

fn failed(_: JoinError) -> RpcError {
    RpcError::new(RpcError::INTERNAL, "the server failed")
}

async fn mended_list(list: List, listing: BoxFuture<'static, Outcome>) -> Outcome {
    let result = listing.await?;
    spawn_blocking(move || mend::list(list, result)).await.map_err(failed)
}
