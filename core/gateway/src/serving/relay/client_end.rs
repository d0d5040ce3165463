//! The end of a relay that is on the client's node, when the session is on another node.

use std::collections::HashMap;

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio_util::sync::CancellationToken;
use toolway_mcp::{Feature, Peer};

use super::{AnswerQuestion, QUESTIONS, RemoteQuestion, SETTLED};
use crate::{
    access::Caller,
    base::{Frame, QuestionId},
    rpc::FrameStream,
    serving::Serving,
};

impl Serving {
    /// Passes the other node's frames on to the client, until `read_outcome` recognizes the last one. `None` means
    /// that the frames broke off, or that an answer could not be delivered.
    pub(super) async fn relay_to_client<T>(
        &self,
        caller: &Caller,
        FrameStream(mut frames): FrameStream,
        peer: &Peer,
        read_outcome: impl Fn(&Frame) -> Option<T>,
    ) -> Option<T> {
        let mut asking = FuturesUnordered::new();
        // Removing a question's entry stops asking it.
        let mut open_questions = HashMap::new();
        loop {
            let frame = tokio::select! {
                biased;
                frame = frames.next() => frame?,
                Some(was_delivered) = asking.next() => match was_delivered {
                    // The server would wait in vain for an answer that was lost.
                    Some(false) => return None,
                    Some(true) | None => continue,
                },
            };
            if let Some(outcome) = read_outcome(&frame) {
                return Some(outcome);
            }

            match frame.name.as_str() {
                QUESTIONS => {
                    for question in frame.data.read::<Vec<RemoteQuestion>>().ok()? {
                        let settled = CancellationToken::new();
                        open_questions.insert(question.id.clone(), settled.clone().drop_guard());
                        asking.push(settled.run_until_cancelled_owned(self.ask_client(caller, question, peer)));
                    }
                }
                SETTLED => drop(open_questions.remove(&frame.data.read::<QuestionId>().ok()?)),
                method => peer.notify(method, frame.data),
            }
        }
    }

    /// Asks the client, and returns whether its answer has reached the node that waits for it.
    async fn ask_client(&self, caller: &Caller, question: RemoteQuestion, peer: &Peer) -> bool {
        let RemoteQuestion { node, id, key, method, params } = question;
        let answer = match Feature::of_method(&method) {
            Some(feature) => peer.ask_with_key(key, feature, params).await,
            None => None,
        };
        let delivery = self.rpc.send_to(&node, caller, &AnswerQuestion { id, answer }).await;
        delivery.is_ok_and(|answered| answered.outcome.is_ok())
    }
}
