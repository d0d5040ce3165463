//! What is asked of the node that holds a call's session.

use std::{sync::Arc, time::Duration};

use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};
use toolway_mcp::{Arguments, CallOptions, RawJson};

use super::{Answer, Record, path::Ready, start::Mode, watch::Live};
use crate::{
    Code, Error, Frame, Frames, Gateway, Result,
    access::{Caller, Permit, Use},
    catalog::Age,
    cluster::{
        Signal,
        hop::{Errand, Incoming, Inquiry, Json, Reply},
    },
    sessions::{Hold, Routed},
};

const CALL_ID: &str = "toolway-call-id";
const SESSION_RESET: &str = "toolway-session-reset";
const RESULT: &str = "result";
const RESULT_AFTER_RESET: &str = "result_after_reset";
/// How long a call that was cancelled gets to end.
const CANCEL_WAIT: Duration = Duration::from_secs(1);

/// A call that nothing can make wait for anyone, so that it needs no task and no row. Whoever asks for it logs it.
#[derive(Serialize, Deserialize)]
pub(crate) struct PlainCall {
    pub(super) id: String,
    pub(super) tool: String,
    pub(super) arguments: Arguments,
}

impl Errand for PlainCall {
    const NAME: &str = "call";
    const IS_REPEATABLE: bool = false;
    type Output = Answer;

    fn wanted(&self) -> Use<'_> {
        Use::Tool(&self.tool)
    }

    async fn run(self, permit: Permit, session: Hold) -> Result<Answer> {
        self.send(permit, session, CallOptions::default(), |_, _| Ok(())).await
    }
}

impl PlainCall {
    /// `check` has the last word, on the tool's definition and the arguments.
    pub(crate) async fn send(
        self,
        permit: Permit,
        session: Hold,
        options: CallOptions,
        check: impl FnOnce(&RawJson, &Arguments) -> Result<()>,
    ) -> Result<Answer> {
        let ready = Ready::prepare(permit, session, &self.tool, self.arguments).await?;
        check(ready.definition(), &ready.arguments)?;
        // Only where the sender has not yet seen the server's new settings.
        if ready.needs_approval() {
            return Err(Error::new(Code::Unavailable, "the server was changed meanwhile; try again"));
        }
        ready.send(&self.id, options).await
    }
}

/// How an answer ends a stream between nodes.
impl Answer {
    pub(crate) fn to_frame(&self) -> Frame {
        Frame::new(if self.session_reset { RESULT_AFTER_RESET } else { RESULT }, self.result.clone())
    }

    pub(crate) fn from_frame(call_id: &str, frame: &Frame) -> Option<Self> {
        let answer = || Self::new(call_id.to_owned(), frame.data.clone(), frame.name == RESULT_AFTER_RESET);
        matches!(&*frame.name, RESULT | RESULT_AFTER_RESET).then(answer)
    }
}

impl Reply for Answer {
    fn write(self, gateway: &Gateway) -> Response {
        let reset = self.session_reset.then_some([(SESSION_RESET, "true")]);
        ([(CALL_ID, self.call_id)], reset, self.result.write(gateway)).into_response()
    }

    async fn read(incoming: Incoming) -> Option<Self> {
        let (call_id, session_reset) = (incoming.header(CALL_ID)?.to_owned(), incoming.header(SESSION_RESET).is_some());
        Some(Self::new(call_id, <RawJson as Reply>::read(incoming).await?, session_reset))
    }
}

/// Any other call. The reply comes once it has been started, and tells how it goes on.
#[derive(Serialize, Deserialize)]
pub(crate) struct StartCall {
    pub(super) call: PlainCall,
    pub(super) idempotency_key: Option<String>,
    pub(super) mode: Mode,
}

impl Errand for StartCall {
    const NAME: &str = "start_call";
    const IS_REPEATABLE: bool = false;
    const NEEDS_WORKER: bool = true;
    type Output = Frames;

    fn wanted(&self) -> Use<'_> {
        self.call.wanted()
    }

    async fn run(self, permit: Permit, session: Hold) -> Result<Frames> {
        Ok(self.begin(permit, session).await?.cues())
    }
}

/// Takes a stored call along the path up to the send, and gives the id of the node that is to send it.
#[derive(Serialize, Deserialize)]
pub(crate) struct VetCall {
    pub(super) tool: String,
    pub(super) arguments: Arguments,
}

impl Errand for VetCall {
    const NAME: &str = "vet_call";
    const NEEDS_WORKER: bool = true;
    type Output = Json<String>;

    fn wanted(&self) -> Use<'_> {
        Use::Tool(&self.tool)
    }

    async fn run(self, permit: Permit, session: Hold) -> Result<Self::Output> {
        let node = session.gateway.roster.id.to_string();
        Ready::prepare(permit, session, &self.tool, self.arguments).await.map(|_| Json(node))
    }
}

/// As [`VetCall`], with a tool list that is fetched now. That shows whether the server is up and still has the tool.
#[derive(Serialize, Deserialize)]
pub(crate) struct ProbeCall(pub(super) VetCall);

impl Errand for ProbeCall {
    const NAME: &str = "probe_call";
    const NEEDS_WORKER: bool = true;
    type Output = Json<String>;

    fn wanted(&self) -> Use<'_> {
        self.0.wanted()
    }

    async fn run(self, permit: Permit, session: Hold) -> Result<Self::Output> {
        session.gateway.catalogs.tools(&session, Age::FetchedAfter(Instant::now())).await?;
        self.0.run(permit, session).await
    }
}

/// Where a stored call is to be sent from.
#[expect(clippy::large_enum_variant, reason = "it is matched at once, and mostly is the large one")]
pub(super) enum Vetted {
    Here(Ready),
    /// From this other worker, or from any.
    There(Option<String>),
}

impl Vetted {
    pub(super) async fn of(gateway: &Arc<Gateway>, permit: Permit, tool: &str, arguments: Arguments) -> Result<Self> {
        let errand = VetCall { tool: tool.to_owned(), arguments };
        Ok(match gateway.route(&permit, &errand).await? {
            Routed::Here(session) => Self::Here(Ready::prepare(permit, session, tool, errand.arguments).await?),
            Routed::There(Json(worker)) => Self::There(Some(worker)),
        })
    }
}

/// Gives a call that is in flight without a row. A node that does not have it writes its call log, which may.
#[derive(Serialize, Deserialize)]
pub(crate) struct FindCall {
    pub(super) id: String,
    pub(super) cancel: bool,
}

impl Inquiry for FindCall {
    const NAME: &str = "find_call";
    type Output = Option<Record>;

    async fn run(&self, gateway: &Gateway, caller: &Caller) -> Option<Record> {
        let mut watcher = gateway.calls.signals.watch(&self.id);
        let Some((record, cancel)) = gateway.calls.find_unstored(caller, &self.id) else {
            gateway.calls.log.flush().await;
            return None;
        };
        if self.cancel {
            cancel.cancel();
            let ended =
                async { while !matches!(watcher.next().await, Signal::Live(it) if matches!(*it, Live::Ended(_))) {} };
            let _ = timeout(CANCEL_WAIT, ended).await;
        }
        Some(record)
    }
}
