//! Reduces a run's events to the pieces that an OpenAI client can be sent, and streams them in its format.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use toolway_gateway::{
    Failure, Gateway, RunId,
    access::Caller,
    egress::MAX_UNCOUNTED_BYTES,
    runs::{Completion, Milestone, Run, RunEvent, RunEvents, RunStreamItem},
};

use super::{
    answer::{Answer, has_schema},
    error,
    sent_text::SentText,
};
use crate::context;

pub(super) enum Piece {
    /// The run has its tools.
    Started,
    Reasoning(String),
    Text(String),
    /// The whole of a refusal, which comes in place of text.
    Refusal(String),
    /// The stream ends with this or with `Failed`.
    Completed(Box<Completion>),
    Failed(Box<Failure>),
}

/// One format of a stream.
pub(super) trait Encoder: Send + 'static {
    /// The server-sent events for a piece, each as its whole text.
    fn encode(&mut self, piece: Piece) -> Vec<String>;

    /// The bytes of text that it keeps.
    fn kept_bytes(&self) -> usize {
        0
    }
}

struct Follower<E> {
    gateway: Arc<Gateway>,
    caller: Caller,
    run: RunId,
    events: RunEvents,
    encoder: E,
    text: SentText,
    /// An answer with a schema is sent once it has been checked, because a stream cannot take text back.
    holds_text: bool,
}

pub(super) fn encode<E: Encoder>(
    gateway: Arc<Gateway>,
    caller: Caller,
    run: &Run,
    events: RunEvents,
    encoder: E,
) -> BoxStream<'static, Vec<Bytes>> {
    let holds_text = has_schema(run);
    let text = SentText::default();
    let follower = Follower { gateway, caller, run: run.id.clone(), events, encoder, text, holds_text };

    let texts = stream::unfold(Some((follower, context::memory_for_stream())), |state| async move {
        let (mut follower, memory) = state?;
        let mut pieces = follower.next_pieces().await?;
        let kept_bytes = follower.text.kept_bytes() + follower.encoder.kept_bytes();
        if let Err(error) = memory.resize(kept_bytes.saturating_sub(MAX_UNCOUNTED_BYTES)) {
            pieces = vec![failed(error.into())];
        }

        let is_last = matches!(pieces.last(), Some(Piece::Completed(_) | Piece::Failed(_)));
        let texts: Vec<_> =
            pieces.into_iter().flat_map(|piece| follower.encoder.encode(piece)).map(Bytes::from).collect();
        Some((texts, (!is_last).then_some((follower, memory))))
    });
    texts.filter(|texts| std::future::ready(!texts.is_empty())).boxed()
}

fn failed(failure: Failure) -> Piece {
    Piece::Failed(Box::new(failure))
}

impl<E: Encoder> Follower<E> {
    /// The pieces for the run's next event.
    async fn next_pieces(&mut self) -> Option<Vec<Piece>> {
        let text = match self.events.next().await? {
            Err(error) => return Some(vec![failed(error.into())]),
            Ok(RunStreamItem::Stored(event)) => return Some(self.pieces_of(event.milestone()).await),
            Ok(RunStreamItem::Live(RunEvent::ReasoningDelta { text })) => return Some(vec![Piece::Reasoning(text)]),
            Ok(_) if self.holds_text => None,
            Ok(RunStreamItem::Live(RunEvent::TextDelta { text })) => self.text.append(&text),
            Ok(RunStreamItem::Live(RunEvent::TextSnapshot { text })) => self.text.replace(&text),
            Ok(_) => None,
        };
        Some(text.map(Piece::Text).into_iter().collect())
    }

    async fn pieces_of(&mut self, milestone: Milestone) -> Vec<Piece> {
        let piece = match milestone {
            Milestone::Started => Some(Piece::Started),
            Milestone::RoundStarted => {
                self.text.begin_turn();
                None
            }
            Milestone::TurnDiscarded => {
                self.text.discard_attempt();
                None
            }
            Milestone::TurnCompleted { text } if !self.holds_text => self.text.complete(&text).map(Piece::Text),
            Milestone::ActionRequired => self.pending_actions().await.map(failed),
            Milestone::Completed(completion) if self.holds_text => {
                let answer = match Answer::of(&completion, true) {
                    Answer::None => None,
                    Answer::Text(text) => Some(Piece::Text(text.into())),
                    Answer::Refusal(text) => Some(Piece::Refusal(text.into())),
                };
                return answer.into_iter().chain([Piece::Completed(completion)]).collect();
            }
            Milestone::Completed(completion) => Some(Piece::Completed(completion)),
            Milestone::Failed(failure) => Some(failed(error::of_failed_run(*failure))),
            Milestone::Cancelled => Some(failed(error::cancelled())),
            _ => None,
        };
        piece.into_iter().collect()
    }

    /// The error that ends the stream, unless the run's actions have been answered by now. The run goes on waiting.
    async fn pending_actions(&mut self) -> Option<Failure> {
        match self.gateway.runs.get(&self.caller, &self.run).await {
            Ok(run) if run.actions.is_empty() => None,
            Ok(run) => Some(error::action_required(run)),
            Err(error) => Some(error.into()),
        }
    }
}
