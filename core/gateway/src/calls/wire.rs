//! How a call's outcome and updates travel between nodes. A result is sent as its own bytes, and is not copied.

use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use toolway_mcp::RawJson;

use super::{
    Answer, Outcome,
    start::Started,
    updates::{Update, Updates},
};
use crate::{
    base::{CallId, Frame, Lifecycle},
    failure::{CallError, Dispatch},
    rpc::{FrameStream, Incoming, Reply, WireError},
};

const CALL_ID_HEADER: &str = "toolway-call-id";
/// On the reply for a call that has ended: the name that its outcome has as a frame. Any other reply is a stream.
const OUTCOME_HEADER: &str = "toolway-outcome";

// The names of frames.
const RESULT: &str = "result";
const RESULT_AFTER_RESET: &str = "result_after_reset";
/// A result that rules or toolsets have a [`Trail`](crate::base::Trail) for. An error has its trail within it.
const RESULT_WITH_TRAIL: &str = "result_with_trail";
const CALL_FAILED: &str = "call_failed";
const PROGRESS: &str = "progress";
const LOG: &str = "log";
const CHECK_ROW: &str = "check_row";

#[derive(Serialize, Deserialize)]
struct WireCallError {
    error: WireError,
    dispatch: Dispatch,
    call_id: Option<CallId>,
    session_reset: bool,
}

pub(crate) fn outcome_to_frame(outcome: &Outcome) -> Frame {
    match outcome {
        Ok(answer) if !answer.trail.is_empty() => {
            let members = [
                ("trail", RawJson::of(&answer.trail)),
                ("session_reset", RawJson::of(&answer.session_reset)),
                ("result", answer.result.clone()),
            ];
            Frame::new(RESULT_WITH_TRAIL, members.into_iter().collect())
        }
        Ok(answer) if answer.session_reset => Frame::new(RESULT_AFTER_RESET, answer.result.clone()),
        Ok(answer) => Frame::new(RESULT, answer.result.clone()),
        Err(failure) => {
            let wire = WireCallError {
                error: failure.error.clone().into(),
                dispatch: failure.dispatch,
                call_id: failure.call_id.clone(),
                session_reset: failure.session_reset,
            };
            Frame::new(CALL_FAILED, RawJson::of(&wire))
        }
    }
}

/// `None` if the frame is not an outcome. `sent_at` is when this node sent the request that the frame answers.
pub(crate) fn outcome_from_frame(frame: &Frame, id: &CallId, sent_at: Instant) -> Option<Outcome> {
    match frame.name.as_str() {
        RESULT => Some(Ok(Answer::new(id.clone(), frame.data.clone(), false))),
        RESULT_AFTER_RESET => Some(Ok(Answer::new(id.clone(), frame.data.clone(), true))),
        RESULT_WITH_TRAIL => {
            let [trail, session_reset, result] = frame.data.get_all(["trail", "session_reset", "result"]);
            let answer = Answer::new(id.clone(), result?, session_reset?.read().ok()?);
            Some(Ok(Answer { trail: trail?.read().ok()?, ..answer }))
        }
        CALL_FAILED => Some(Err(match frame.data.read::<WireCallError>() {
            Ok(wire) => CallError {
                call_id: wire.call_id,
                session_reset: wire.session_reset,
                ..CallError::new(wire.error.into_error(sent_at), wire.dispatch)
            },
            Err(_) => CallError::interrupted(),
        })),
        _ => None,
    }
}

impl Update {
    fn into_frame(self) -> Frame {
        match self {
            Self::Progress(params) => Frame::new(PROGRESS, params),
            Self::Log(params) => Frame::new(LOG, params),
            Self::CheckRow => Frame::new(CHECK_ROW, RawJson::empty_object()),
            Self::Ended(outcome) => outcome_to_frame(&outcome),
        }
    }

    /// Checking the row is always safe, so that is what a frame from a later release leads to.
    fn from_frame(frame: Frame, id: &CallId, sent_at: Instant) -> Self {
        match frame.name.as_str() {
            PROGRESS => Self::Progress(frame.data),
            LOG => Self::Log(frame.data),
            _ => outcome_from_frame(&frame, id, sent_at).map_or(Self::CheckRow, Self::Ended),
        }
    }
}

impl Reply for Started {
    fn write(self, lifecycle: &Lifecycle) -> Response {
        match self {
            Self::Finished(outcome) => {
                let id = outcome.as_ref().map(|answer| answer.call_id.to_string()).unwrap_or_default();
                let Frame { name, data, .. } = outcome_to_frame(&outcome);
                ([(CALL_ID_HEADER, id), (OUTCOME_HEADER, name)], data.write(lifecycle)).into_response()
            }
            Self::Running(updates) => {
                let id = updates.id().to_string();
                let frames = FrameStream(updates.into_stream().map(Update::into_frame).boxed());
                ([(CALL_ID_HEADER, id)], frames.write(lifecycle)).into_response()
            }
        }
    }

    async fn read(incoming: Incoming) -> Option<Self> {
        let id = CallId::from(incoming.header(CALL_ID_HEADER)?);
        let sent_at = incoming.sent_at();
        if let Some(name) = incoming.header(OUTCOME_HEADER).map(str::to_owned) {
            let frame = Frame::new(&name, <RawJson as Reply>::read(incoming).await?);
            return outcome_from_frame(&frame, &id, sent_at).map(Self::Finished);
        }

        let FrameStream(frames) = FrameStream::read(incoming).await?;
        let stream_id = id.clone();
        let stream = frames.map(move |frame| Update::from_frame(frame, &stream_id, sent_at)).boxed();
        Some(Self::Running(Updates::Remote { id, stream }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::{Code, Error};

    #[test]
    fn a_failure_keeps_its_dispatch_between_nodes() {
        for dispatch in [Dispatch::NotSent, Dispatch::MaybeSent, Dispatch::Unknown] {
            let frame = outcome_to_frame(&Err(CallError::new(Error::new(Code::Timeout, "slow"), dispatch)));
            let failure = outcome_from_frame(&frame, &"call_1".into(), Instant::now()).unwrap().unwrap_err();
            assert_eq!((failure.error.code, failure.dispatch), (Code::Timeout, dispatch));
        }
    }

    #[test]
    fn a_failure_that_cannot_be_read_may_have_been_sent() {
        let frame = Frame::new(CALL_FAILED, RawJson::empty_object());
        let failure = outcome_from_frame(&frame, &"call_1".into(), Instant::now()).unwrap().unwrap_err();
        assert_eq!(failure.dispatch, Dispatch::MaybeSent);
    }
}
