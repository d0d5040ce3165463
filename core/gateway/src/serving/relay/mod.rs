//! Runs an MCP client's request on a session, and relays the server's progress, log lines and questions straight to
//! that client. None of them is stored.
//!
//! If the session is on another node, what the server sends comes back as the frames of the RPC's reply. Each of the
//! client's answers goes the other way as an RPC of its own.

mod client_end;
mod session_end;

use std::{pin::pin, sync::Arc};

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{sync::mpsc, time::Instant};
use toolway_mcp::{CallOptions, ClientCapabilities, Event, Peer, RawJson};

pub(crate) use self::session_end::AnswerQuestion;
use super::Serving;
use crate::{
    access::{Permit, Use},
    base::{Error, Frame, NodeId, QuestionId, Result},
    rpc::FrameStream,
    sessions::{RemoteAttempt, Routed, SessionGuard, SessionRequest},
};

// The names of frames. One that has neither name, and is not the outcome, is a notification named by its method.
/// Holds the [`RemoteQuestion`]s that the server has asked together.
const QUESTIONS: &str = "questions";
/// Holds the id of a question that has been answered, or that the server has withdrawn.
const SETTLED: &str = "settled";

/// A request that can be relayed.
pub(crate) trait Relayable: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// The last segment of the RPC's path.
    const NAME: &str;
    /// Whether the request may be sent again if another node's reply was lost.
    const IS_REPEATABLE: bool;
    type Outcome: Send + 'static;

    fn wanted(&self) -> Use<'_>;

    /// See [`SessionRequest::remote_attempt`].
    fn remote_attempt(&self) -> Option<&RemoteAttempt> {
        None
    }

    /// Runs on the node that holds the session.
    fn perform(
        self,
        serving: &Serving,
        permit: Permit,
        session: SessionGuard,
        options: CallOptions,
    ) -> impl Future<Output = Self::Outcome> + Send;

    /// The outcome of a request that failed before it was sent to its server.
    fn not_performed(error: Error) -> Self::Outcome;

    /// The outcome when the node that was performing the request has stopped, or its reply was lost.
    fn interrupted() -> Self::Outcome;

    fn write_outcome(outcome: Self::Outcome) -> Frame;

    /// `None` if the frame is not an outcome. `sent_at` is when the RPC was sent.
    fn read_outcome(&self, frame: &Frame, sent_at: Instant) -> Option<Self::Outcome>;
}

/// A request, with what the server is to be told about its client.
#[derive(Serialize, Deserialize)]
pub(crate) struct Relay<R> {
    pub(crate) request: R,
    /// The kinds of question that the client can answer and the server may ask.
    capabilities: ClientCapabilities,
    wants_logs: bool,
    meta: Vec<(String, RawJson)>,
}

/// A server's question, on its way to a client on another node.
#[derive(Serialize, Deserialize)]
struct RemoteQuestion {
    /// The node that waits for the answer.
    node: NodeId,
    id: QuestionId,
    /// The server's own key for the question.
    key: Option<String>,
    method: String,
    params: RawJson,
}

impl Serving {
    pub(super) async fn relay<R: Relayable>(&self, permit: Permit, request: R, peer: &Peer) -> R::Outcome {
        let options = peer.call_options();
        let capabilities = peer.capabilities().within(&permit.server().settings.features());
        let relay = Relay { request, capabilities, wants_logs: options.logs, meta: options.meta };

        let sent_at = Instant::now();
        match self.sessions.route(&permit, &relay).await {
            Ok(Routed::Local(session)) => relay.perform(self, permit, session, options.events).await,
            Ok(Routed::Remote(frames)) => {
                let read_outcome = |frame: &Frame| relay.request.read_outcome(frame, sent_at);
                let relaying = Box::pin(self.relay_to_client(permit.caller(), frames, peer, read_outcome));
                relaying.await.unwrap_or_else(R::interrupted)
            }
            Err(error) => R::not_performed(error),
        }
    }
}

impl<R: Relayable> Relay<R> {
    /// Performs the request, and sends the server's notifications and questions to `events`.
    async fn perform(
        self,
        serving: &Serving,
        permit: Permit,
        session: SessionGuard,
        events: Option<mpsc::Sender<Event>>,
    ) -> R::Outcome {
        let mut options = CallOptions::default();
        options.events = events;
        options.capabilities = Some(self.capabilities);
        options.logs = self.wants_logs;
        options.meta = self.meta;

        let performing = pin!(self.request.perform(serving, permit, session, options));
        serving.lifecycle.halting.run_until_cancelled(performing).await.unwrap_or_else(R::interrupted)
    }
}

impl<R: Relayable> SessionRequest for Relay<R> {
    const NAME: &str = R::NAME;
    type Handler = Serving;
    type Output = FrameStream;

    fn wanted(&self) -> Use<'_> {
        self.request.wanted()
    }

    /// A stream that ends without an outcome counts as interrupted.
    fn on_lost_reply(&self) -> Option<FrameStream> {
        (!R::IS_REPEATABLE).then(|| FrameStream(stream::empty().boxed()))
    }

    fn remote_attempt(&self) -> Option<&RemoteAttempt> {
        self.request.remote_attempt()
    }

    async fn run(self, serving: &Arc<Serving>, permit: Permit, session: SessionGuard) -> Result<FrameStream> {
        Ok(serving.perform_for_other_node(self, permit, session))
    }
}
