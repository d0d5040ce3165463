//! The end of a relay that is on the node which holds the session, when the client is on another node.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::{sync::mpsc, task::JoinSet};
use tokio_util::task::AbortOnDropHandle;
use toolway_mcp::{Event, Question, RawJson};

use super::{QUESTIONS, Relay, Relayable, RemoteQuestion, SETTLED};
use crate::{
    access::{Caller, Permit},
    base::{Frame, QuestionId, Result, spawn_stream},
    cluster::Signal,
    rpc::{FrameStream, Json, NodeRequest},
    serving::Serving,
    sessions::SessionGuard,
};

const EVENT_CAPACITY: usize = 256;

/// Brings a client's answer to the node whose session has asked the question.
#[derive(Serialize, Deserialize)]
pub(crate) struct AnswerQuestion {
    pub(super) id: QuestionId,
    /// `None` declines.
    pub(super) answer: Option<RawJson>,
}

impl NodeRequest for AnswerQuestion {
    const NAME: &str = "answer_question";
    type Handler = Serving;
    type Output = Json<()>;

    async fn run(self, serving: Arc<Serving>, _: Caller) -> Result<Json<()>> {
        serving.answers.send(&self.id, Signal::Live(self.answer));
        Ok(Json(()))
    }
}

impl Serving {
    /// Starts the request, and returns what happens to it as frames. Dropping the stream cancels the request.
    pub(super) fn perform_for_other_node<R: Relayable>(
        self: &Arc<Self>,
        relay: Relay<R>,
        permit: Permit,
        session: SessionGuard,
    ) -> FrameStream {
        let delays_shutdown = self.lifecycle.tasks.token();
        let (sender, events) = mpsc::channel(EVENT_CAPACITY);

        // The request is a task of its own, so that a slow reader of the frames does not hold it up.
        let serving = self.clone();
        let task = tokio::spawn(async move { relay.perform(&serving, permit, session, Some(sender)).await });
        let task = AbortOnDropHandle::new(task);

        let serving = self.clone();
        FrameStream(spawn_stream(|frames| async move {
            serving.write_frames::<R>(task, events, frames).await;
            drop(delays_shutdown);
        }))
    }

    /// Turns the server's events into frames until the request has ended. Its outcome is the last frame.
    async fn write_frames<R: Relayable>(
        &self,
        mut task: AbortOnDropHandle<R::Outcome>,
        mut events: mpsc::Receiver<Event>,
        frames: mpsc::Sender<Frame>,
    ) {
        let send = async |name: &str, data| drop(frames.send(Frame::new(name, data)).await);
        let mut open_questions = JoinSet::new();
        let joined = loop {
            let mut batch = Vec::new();
            tokio::select! {
                biased;
                1.. = events.recv_many(&mut batch, EVENT_CAPACITY) => {}
                joined = &mut task => break joined,
                Some(Ok(id)) = open_questions.join_next() => send(SETTLED, RawJson::of(&id)).await,
            }

            let mut questions = Vec::new();
            for event in batch {
                match event {
                    Event::Notice(notice) => send(&notice.method, notice.params).await,
                    Event::Question(question) => questions.push(self.await_answer(question, &mut open_questions)),
                    _ => {}
                }
            }
            if !questions.is_empty() {
                send(QUESTIONS, RawJson::of(&questions)).await;
            }
        };

        while let Ok(Event::Notice(notice)) = events.try_recv() {
            send(&notice.method, notice.params).await;
        }
        let outcome = joined.unwrap_or_else(|cause| {
            tracing::error!(%cause, "the task of a relayed request failed");
            R::interrupted()
        });
        let _ = frames.send(R::write_outcome(outcome)).await;
    }

    /// Adds a task to `open_questions` that gives the client's answer to the server. The task returns the question's id
    /// once the question has been answered or withdrawn.
    fn await_answer(&self, mut question: Question, open_questions: &mut JoinSet<QuestionId>) -> RemoteQuestion {
        let id = QuestionId::generate();
        let remote = RemoteQuestion {
            node: self.cluster.node_id().clone(),
            id: id.clone(),
            key: question.key().map(str::to_owned),
            method: question.feature().method().to_owned(),
            params: question.params().clone(),
        };

        let mut watcher = self.answers.watch(&id);
        open_questions.spawn(async move {
            loop {
                tokio::select! {
                    signal = watcher.next() => if let Signal::Live(answer) = signal {
                        // Dropping the question without an answer declines it.
                        if let Some(answer) = answer {
                            question.answer(answer);
                        }
                        return id;
                    },
                    () = question.withdrawn() => return id,
                }
            }
        });
        remote
    }
}
