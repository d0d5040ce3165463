//! An event in the form in which it leaves the process, as a server-sent event to a client or to another node.
//!
//! A part turns its typed events into frames only to send or store them. Only `toolway-api` and `rpc` turn frames into
//! bytes.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use toolway_mcp::RawJson;

/// One server-sent event.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Frame {
    /// The event's number, if it is stored. A client can resume the stream after it.
    pub id: Option<i64>,
    /// The event's type.
    pub name: String,
    /// The event's payload.
    pub data: RawJson,
}

impl Frame {
    /// A frame without an id.
    pub fn new(name: &str, data: RawJson) -> Self {
        Self { id: None, name: name.to_owned(), data }
    }

    /// The frame for a variant of an enum that has `#[serde(tag = "event", content = "data")]`.
    ///
    /// # Panics
    /// The event does not serialize as an object with those two members.
    pub fn of(event: &impl Serialize) -> Self {
        let members = RawJson::of(event).members();
        let [(_, name), (_, data)] = members.try_into().expect("an event has a name and a payload");
        Self::new(name.as_str().trim_matches('"'), data)
    }

    /// The frame's bytes. The payload is a chunk of its own, so that a long result is not copied.
    pub fn chunks(&self) -> [Bytes; 3] {
        let id = self.id.map(|id| format!("id: {id}\n")).unwrap_or_default();
        let head = format!("{id}event: {}\ndata: ", self.name);
        [head.into(), self.data.one_line().as_bytes().clone(), Bytes::from_static(b"\n\n")]
    }
}
