//! A call in flight as a task of its own: it reports progress, turns questions into actions, and records the end.

use std::{pin::pin, sync::Arc, time::Duration};

use serde_json::json;
use tokio::{sync::mpsc, task::JoinSet, time::sleep};
use tokio_util::sync::CancellationToken;
use toolway_mcp::{CallOptions, Event, Notice, Question, RawJson};

use super::{
    Answer, CallStatus, Intent, Record, cancelled, interrupted, log::LogEntry, path::Ready, store, watch::Live,
};
use crate::{
    Error, Frame, Gateway, Result,
    actions::{self, Opening},
    cluster::{Lease, Signal, Wake},
    tenants::TenantId,
};

const EVENT_CAPACITY: usize = 256;
/// A question holds its request open at the server, and a session here.
const MAX_QUESTION_TIME: Duration = Duration::from_secs(600);

pub(super) struct Execution {
    gateway: Arc<Gateway>,
    record: Record,
    run_id: Option<String>,
    /// There from when the call has a row.
    lease: Option<Lease>,
    /// There if the call began without a row.
    log_entry: Option<LogEntry>,
    cancel: CancellationToken,
}

impl Execution {
    pub(super) fn durable(gateway: &Arc<Gateway>, record: Record, run_id: Option<String>, lease: Lease) -> Self {
        Self {
            gateway: gateway.clone(),
            record,
            run_id,
            cancel: lease.cancel_requested(),
            lease: Some(lease),
            log_entry: None,
        }
    }

    /// A call that gets a row only if it raises a question. Until then, `cancel` ends it.
    pub(super) fn unstored(gateway: &Arc<Gateway>, entry: LogEntry, cancel: CancellationToken) -> Self {
        let record = entry.record.clone();
        gateway.calls.unstored.lock().insert(record.id.clone(), (record.clone(), cancel.clone()));
        Self { gateway: gateway.clone(), record, run_id: None, lease: None, log_entry: Some(entry), cancel }
    }

    pub(super) fn spawn(self, ready: Ready, logs: bool) {
        self.gateway.tasks.clone().spawn(self.run(ready, logs));
    }

    pub(super) async fn run(mut self, ready: Ready, logs: bool) {
        // Between the commit and here the node may have stalled, and another may have taken the call over.
        while let Some(lease) = self.lease.as_ref().filter(|lease| !lease.is_live()) {
            if lease.lost().is_cancelled() || self.gateway.halting.is_cancelled() {
                return;
            }
            sleep(Duration::from_millis(100)).await;
        }
        let outcome = match self.cancel.is_cancelled() {
            true => Some(Err(cancelled(false))),
            false => self.send(&ready, logs).await,
        };
        let is_left_for_another_node = outcome.is_none() && self.lease.is_some() && ready.is_retry_safe();
        drop(ready);
        if !is_left_for_another_node {
            self.finish(outcome.unwrap_or_else(|| Err(interrupted()))).await;
        }
    }

    /// `None` means that the node is halting.
    async fn send(&mut self, ready: &Ready, logs: bool) -> Option<Result<Answer>> {
        let (gateway, (sender, mut events)) = (self.gateway.clone(), mpsc::channel(EVENT_CAPACITY));
        let mut options = CallOptions::default();
        (options.events, options.logs) = (Some(sender), logs);
        let id = self.record.id.clone();
        let (mut sending, mut waiting) = (pin!(ready.send(&id, options)), JoinSet::new());
        loop {
            let (first, sent) = tokio::select! {
                biased;
                () = self.cancel.cancelled() => return Some(Err(cancelled(true))),
                () = gateway.halting.cancelled() => return None,
                sent = &mut sending => (None, Some(sent)),
                Some(event) = events.recv() => (Some(event), None),
            };
            // The questions of one round arrive together, and become actions together.
            let mut questions = Vec::new();
            for event in first.into_iter().chain(std::iter::from_fn(|| events.try_recv().ok()).take(EVENT_CAPACITY)) {
                match event {
                    Event::Notice(notice) => self.report(notice),
                    Event::Question(question) => questions.push(question),
                    _ => {}
                }
            }
            if sent.is_some() {
                return sent;
            }
            if questions.is_empty() {
                continue;
            }
            // A question that cannot be stored is dropped, which declines it.
            for (action, question) in self.raise(ready, &questions).await.into_iter().flatten().zip(questions) {
                let (tenant, call_id) = (self.record.tenant.clone(), self.record.id.clone());
                waiting.spawn(relay_answer(gateway.clone(), tenant, call_id, action, question));
            }
        }
    }

    fn report(&self, notice: Notice) {
        let is_progress = notice.method == Notice::PROGRESS;
        // The token is ours, and means nothing to the caller.
        let params = notice.params.with("progressToken", None);
        if let Some(run) = self.run_id.as_ref().filter(|_| is_progress) {
            self.gateway.runs.report_progress(run, &self.record.id, params.clone());
        }
        let frame = Frame::new(if is_progress { "progress" } else { "log" }, params);
        self.gateway.calls.signals.send(&self.record.id, Signal::Live(Arc::new(Live::Frame(frame))));
    }

    /// Stores an action for each question, and gives their ids. From here on the call is durable.
    async fn raise(&mut self, ready: &Ready, questions: &[Question]) -> Result<Vec<String>> {
        let (gateway, id) = (&self.gateway, &self.record.id);
        let mut tx = gateway.db.begin_for(&self.record.tenant).await?;
        let adopted = match &self.lease {
            Some(lease) if store::lock_own(&mut tx, id, lease).await? => None,
            Some(_) => return Err(interrupted()),
            None => Intent::adopt(gateway, &mut tx, &self.record, ready).await?,
        };
        let (mut ids, time) = (Vec::new(), ready.permit.server().settings.action_timeout().min(MAX_QUESTION_TIME));
        for question in questions {
            let method = RawJson::of(&json!(question.feature().method()));
            let request = [("method", method), ("params", question.params().clone())].into_iter().collect();
            ids.push(Opening::question(request, time).insert(&mut tx, id, &self.record.server).await?);
        }
        store::set_status(&mut tx, id, CallStatus::RequiresAction).await?.commit(gateway, tx).await?;
        if let Some(lease) = adopted {
            lease.keep();
            gateway.calls.unstored.lock().remove(id);
            (self.cancel, self.lease) = (lease.cancel_requested(), Some(lease));
        }
        Ok(ids)
    }

    pub(super) async fn finish(self, outcome: Result<Answer>) {
        let (gateway, id) = (&self.gateway, &self.record.id);
        let outcome = outcome.map_err(|error| self.record.own(error));
        let Some(lease) = &self.lease else {
            self.log_entry.iter().for_each(|entry| gateway.calls.log.record(entry, &outcome));
            gateway.calls.unstored.lock().remove(id);
            return gateway.calls.signals.send(id, Signal::Live(Arc::new(Live::Ended(outcome))));
        };
        let write = || async {
            let mut tx = gateway.db.begin_step(&self.record.tenant).await?;
            if !store::lock_own(&mut tx, id, lease).await? {
                return Ok::<_, Error>(None);
            }
            // Only a run waits for a login. Any other caller is there to be told.
            let need = outcome.as_ref().err().filter(|it| it.dispatched == Some(false) && self.run_id.is_some());
            if let Some(need) = need.and_then(|error| error.need.as_ref())
                && store::release_for_login(&mut tx, id).await?
            {
                Opening::login(need).insert(&mut tx, id, &self.record.server).await?;
                let moved = store::set_status(&mut tx, id, CallStatus::RequiresAction).await?;
                return moved.commit(gateway, tx).await.map(|()| None);
            }
            let moved = store::finish(&mut tx, id, &outcome).await?;
            tx.commit().await.map(|()| Some(moved))
        };
        // If the call waits, or the write is not ours to make, the row says how it stands.
        match gateway.persist(write).await {
            Ok(Some(moved)) => {
                gateway.calls.signals.send(id, Signal::Live(Arc::new(Live::Ended(outcome))));
                gateway.bus.announce(&Wake::Call(id.clone()));
                moved.announce_to_run(gateway);
            }
            _ => gateway.wake(Wake::Call(id.clone())),
        }
    }
}

/// Waits for an action to be settled, on any node, and gives the server its answer.
async fn relay_answer(
    gateway: Arc<Gateway>,
    tenant: TenantId,
    call_id: String,
    action: String,
    mut question: Question,
) {
    let mut watcher = gateway.calls.signals.watch(&call_id);
    loop {
        match actions::response(&gateway, &tenant, &action).await {
            Ok(Some(Some(response))) => return question.answer(response),
            Ok(Some(None)) => return,
            Ok(None) | Err(_) => {}
        }
        let changed = async { while let Signal::Live(_) = watcher.next().await {} };
        tokio::select! {
            () = changed => {}
            () = question.withdrawn() => return drop(actions::withdraw(&gateway, &tenant, &action).await),
        }
    }
}
