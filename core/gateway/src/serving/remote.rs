//! A relayed request whose client is on one node and whose session is on another.
//!
//! What the server sends crosses the hop as frames. Each answer goes back as a message of its own.

use std::{collections::HashMap, pin::pin, sync::Arc};

use futures_util::{StreamExt, stream::FuturesUnordered};
use serde::{Deserialize, Serialize};
use tokio::{sync::mpsc, task::JoinSet, time::Instant};
use tokio_util::sync::CancellationToken;
use toolway_mcp::{Event, Feature, Peer, Question, RawJson};

use crate::{
    Error, Frame, Frames, Gateway, Result,
    access::Caller,
    calls::Answer,
    cluster::{
        Signal,
        hop::{Failed, Json, Message},
    },
    events::produce,
    names,
};

const EVENT_CAPACITY: usize = 256;

/// The questions of one round. A frame with none of these names is a notification, named by its method.
const QUESTIONS: &str = "questions";
/// A question has been answered, or taken back.
const SETTLED: &str = "settled";
const FAILED: &str = "failed";

#[derive(Serialize, Deserialize)]
struct Asked {
    node: Arc<str>,
    id: String,
    key: Option<String>,
    method: String,
    params: RawJson,
}

/// A client's answer to a question. `None` declines.
#[derive(Serialize, Deserialize)]
pub(crate) struct Respond {
    id: String,
    answer: Option<RawJson>,
}

impl Message for Respond {
    const NAME: &str = "respond";
    type Output = Json<()>;

    async fn run(self, gateway: Arc<Gateway>, _: Caller) -> Result<Json<()>> {
        gateway.serving.answers.send(&self.id, Signal::Live(self.answer));
        Ok(Json(()))
    }
}

/// The session's end: performs the request for as long as its frames are read.
pub(super) fn report<F>(gateway: Arc<Gateway>, perform: impl FnOnce(mpsc::Sender<Event>) -> F) -> Frames
where
    F: Future<Output = Result<Answer>> + Send + 'static,
{
    let ((sender, mut events), awaited_by_a_stop) = (mpsc::channel(EVENT_CAPACITY), gateway.tasks.token());
    // A task, so that a slow reader does not hold up the request.
    let performing = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(perform(sender)));
    produce(async move |sink| {
        let send = async |name: &str, data| drop(sink.send(Ok(Frame::new(name, data))).await);
        let (mut performing, mut waiting) = (pin!(performing), JoinSet::new());
        let outcome = loop {
            let (mut batch, mut round) = (Vec::new(), Vec::new());
            tokio::select! {
                biased;
                1.. = events.recv_many(&mut batch, EVENT_CAPACITY) => {}
                outcome = &mut performing => break outcome.map_err(Error::internal).flatten(),
                Some(Ok(id)) = waiting.join_next() => send(SETTLED, id).await,
            }
            for event in batch {
                match event {
                    Event::Notice(notice) => send(&notice.method, notice.params).await,
                    Event::Question(question) => round.push(expect_answer(&gateway, question, &mut waiting)),
                    _ => {}
                }
            }
            if !round.is_empty() {
                send(QUESTIONS, RawJson::of(&round)).await;
            }
        };
        while let Ok(Event::Notice(notice)) = events.try_recv() {
            send(&notice.method, notice.params).await;
        }
        match outcome {
            Ok(answer) => {
                let frame = answer.to_frame();
                send(&frame.name, frame.data).await
            }
            Err(error) => send(FAILED, RawJson::of(&Failed::from(error))).await,
        }
        drop(awaited_by_a_stop);
    })
}

/// Adds the wait for the answer to `waiting`, where it ends with the question's id.
fn expect_answer(gateway: &Gateway, mut question: Question, waiting: &mut JoinSet<RawJson>) -> Asked {
    let asked = Asked {
        node: gateway.roster.id.clone(),
        id: names::new_id("ask"),
        key: question.key().map(str::to_owned),
        method: question.feature().method().to_owned(),
        params: question.params().clone(),
    };
    let (mut watcher, id) = (gateway.serving.answers.watch(&asked.id), RawJson::of(&asked.id));
    waiting.spawn(async move {
        loop {
            tokio::select! {
                signal = watcher.next() => if let Signal::Live(answer) = signal {
                    if let Some(answer) = answer {
                        question.answer(answer);
                    }
                    return id;
                },
                () = question.withdrawn() => return id,
            }
        }
    });
    asked
}

/// The client's end: passes the frames on. `None` means that they broke off.
pub(super) async fn attend(
    gateway: &Gateway,
    caller: &Caller,
    mut frames: Frames,
    peer: &Peer,
    sent_at: Instant,
) -> Option<Result<Answer>> {
    let ask = |Asked { node, id, key, method, params }| async move {
        let answer = async { peer.ask_as(key, Feature::of_method(&method)?, params).await }.await;
        gateway.deliver(&node, caller, &Respond { id, answer }).await.is_ok_and(|delivered| delivered.is_ok())
    };
    let (mut asking, mut open) = (FuturesUnordered::new(), HashMap::new());
    loop {
        let frame = tokio::select! {
            biased;
            frame = frames.next() => frame?.ok()?,
            // The server would wait in vain for an answer that was lost.
            Some(delivered) = asking.next() => if delivered == Some(false) { return None } else { continue },
        };
        if let Some(answer) = Answer::from_frame("", &frame) {
            return Some(Ok(answer));
        }
        let Frame { name, data, .. } = frame;
        match name.as_str() {
            FAILED => return Some(Err(data.read::<Failed>().ok()?.into_error(sent_at))),
            QUESTIONS => {
                for asked in data.read::<Vec<Asked>>().ok()? {
                    let settled = CancellationToken::new();
                    open.insert(asked.id.clone(), settled.clone().drop_guard());
                    asking.push(settled.run_until_cancelled_owned(ask(asked)));
                }
            }
            SETTLED => drop(open.remove(&data.read::<String>().ok()?)),
            method => peer.notify(method, data),
        }
    }
}
