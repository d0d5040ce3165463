//! The hop: a request from one node to another's internal port.
//!
//! - What crosses is a whole operation, with its caller. The other node checks that caller's rights again, and runs the
//!   same code as for a request of its own.
//! - Its bearer token is derived from the master key and the receiving node's id, so a request for a dead node is
//!   refused by whoever has its address now.
//! - The receiver first catches up with the changes that the sender has seen.
//! - Closing the connection cancels it.
//! - The path has a version. Within one, fields are only added, and a node declines an errand that it does not know.

mod reply;
mod send;
mod serve;

use std::sync::Arc;

use http::{HeaderName, HeaderValue};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use url::Url;

pub(crate) use self::{
    reply::{Failed, Json, Reply},
    send::{Incoming, Miss},
};
use crate::{
    Gateway, Name, Result, StartError,
    access::{self, Caller, Permit, StoredCaller, Use},
    sessions::Hold,
    vault::SealingKey,
};

const PATH: &str = "hop/1/";
/// On a reply: the errand's server needs no session, so the sender may call it itself.
const STATELESS: HeaderName = HeaderName::from_static("toolway-stateless");

/// Something to do with a session, on whichever node holds it.
pub(crate) trait Errand: Serialize + DeserializeOwned + Send + Sync + 'static {
    const NAME: &str;
    /// Whether it may be run again when its reply was lost.
    const IS_REPEATABLE: bool = true;
    /// Whether it may become durable, which it must not on an API node.
    const NEEDS_WORKER: bool = false;
    type Output: Reply;

    fn wanted(&self) -> Use<'_>;
    fn run(self, permit: Permit, session: Hold) -> impl Future<Output = Result<Self::Output>> + Send;
}

/// Something to ask of every node.
pub(crate) trait Inquiry: Serialize + DeserializeOwned + Send + Sync + 'static {
    const NAME: &str;
    type Output: Serialize + DeserializeOwned + Send;

    fn run(&self, gateway: &Gateway, caller: &Caller) -> impl Future<Output = Self::Output> + Send;
}

/// Something for one node in particular, which takes it even while it drains.
pub(crate) trait Message: Serialize + DeserializeOwned + Send + Sync + 'static {
    const NAME: &str;
    type Output: Reply;

    fn run(self, gateway: Arc<Gateway>, caller: Caller) -> impl Future<Output = Result<Self::Output>> + Send;
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    caller: StoredCaller,
    /// The time since the sender last saw a change. A duration needs no agreement between clocks.
    changed_ms_ago: Option<u64>,
    /// An errand's server, and whether a session may be closed to make room for its own.
    server: Option<Name>,
    may_evict: bool,
    request: T,
}

pub(crate) struct Hop {
    /// Nodes are on private addresses, which only the roster chooses.
    client: toolway_egress::Client,
    key: SealingKey,
    own_token_hash: String,
}

/// Where a node is, and what it wants to be shown.
pub(crate) struct Address {
    url: Url,
    token: HeaderValue,
}

fn token(key: &SealingKey, node: &str) -> String {
    format!("Bearer {}", hex::encode(key.derive(&["hop", node])))
}

impl Hop {
    pub(crate) fn new(key: SealingKey, node: &Arc<str>) -> Result<Self, StartError> {
        let mut options = toolway_egress::Options::default();
        options.allow = "0.0.0.0/0, ::/0".parse().map_err(StartError::new)?;
        let client = toolway_egress::Client::new(&options).map_err(StartError::new)?;
        Ok(Self { client, own_token_hash: access::hash(&token(&key, node)), key })
    }

    pub(super) fn address(&self, node: &str, url: &str) -> Option<Address> {
        let url = format!("{}/{PATH}", url.trim_end_matches('/')).parse().ok()?;
        Some(Address { url, token: token(&self.key, node).try_into().ok()? })
    }
}
