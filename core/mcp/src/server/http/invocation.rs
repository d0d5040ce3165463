//! Runs a handler on one request, and yields its notifications, questions and result in order.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use serde::Deserialize;
use tokio::{
    sync::{mpsc, watch},
    task::{JoinError, spawn_blocking},
};
use tokio_util::task::AbortOnDropHandle;

use super::{repair, request::Request};
use crate::{
    Event, List, Notice, Peer, Question, RawJson, RpcError, message,
    server::{ClientStatus, NoticeSink, RequestContext, SharedHandler},
};

/// How long a client has to answer a question.
pub(super) const MAX_QUESTION_TIME: Duration = Duration::from_secs(600);

pub(super) type HandlerResult = Result<RawJson, RpcError>;

/// The severity of a log line.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum LogLevel {
    Debug,
    Info,
    Notice,
    Warning,
    Error,
    Critical,
    Alert,
    Emergency,
}

impl LogLevel {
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
pub(super) struct NoticeFilter {
    pub(super) progress_token: Option<RawJson>,
    pub(super) level: Option<LogLevel>,
}

/// The next thing that a running handler has produced.
pub(super) enum Step {
    Notification(RawJson),
    Question(Question),
    Done(HandlerResult),
}

/// One call of `Handler::handle`. Dropping it cancels the request.
pub(super) struct Invocation {
    future: BoxFuture<'static, HandlerResult>,
    outcome: Option<HandlerResult>,
    events: mpsc::Receiver<Event>,
    pub(super) filter: NoticeFilter,
    pub(super) client_status: watch::Sender<ClientStatus>,
}

impl Invocation {
    pub(super) fn start(
        handler: SharedHandler,
        request: &Request,
        context: RequestContext,
        filter: NoticeFilter,
        sink: Option<Arc<dyn NoticeSink>>,
    ) -> Self {
        let (client_status, watched) = watch::channel(ClientStatus::Reading);
        let context = RequestContext { logs: filter.level.is_some(), client_status: Some(watched), ..context };
        let (peer, events) = Peer::new(context, sink);
        let mut future = handler.handle(request.method.clone(), request.params.clone(), peer);
        if let Some(list) = List::of_method(&request.method) {
            future = repaired_list(list, future).boxed();
        }
        Self { future, outcome: None, events, filter, client_status }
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

async fn repaired_list(list: List, listing: BoxFuture<'static, HandlerResult>) -> HandlerResult {
    let result = listing.await?;
    spawn_blocking(move || repair::list(list, result)).await.map_err(failed)
}
