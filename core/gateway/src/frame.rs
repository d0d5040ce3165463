use bytes::Bytes;
use futures_util::stream::BoxStream;
use serde::{Deserialize, Serialize};
use toolway_mcp::RawJson;

use crate::Result;

/// A stream of events. An error is its last item.
pub type Frames = BoxStream<'static, Result<Frame>>;

/// One event of a stream.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Frame {
    /// Its place, if it is stored and the stream can be resumed after it.
    pub id: Option<i64>,
    /// Its type.
    pub name: String,
    /// Its payload.
    pub data: RawJson,
}

impl Frame {
    /// An event without an id.
    pub fn new(name: &str, data: RawJson) -> Self {
        Self { id: None, name: name.to_owned(), data }
    }

    /// It as a server-sent event. The data is a chunk of its own, so that a long result is not copied.
    pub fn chunks(&self) -> [Bytes; 3] {
        let id = self.id.map(|id| format!("id: {id}\n")).unwrap_or_default();
        let head = format!("{id}event: {}\ndata: ", self.name);
        [head.into(), self.data.one_line().as_bytes().clone(), Bytes::from_static(b"\n\n")]
    }

    /// From a variant of an enum that is tagged as `event` and `data`.
    pub(crate) fn of(event: &impl Serialize) -> Self {
        let [(_, name), (_, data)] =
            RawJson::of(event).members().try_into().expect("an event has a name and a payload");
        Self::new(name.as_str().trim_matches('"'), data)
    }
}
