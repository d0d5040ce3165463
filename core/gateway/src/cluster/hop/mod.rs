//! The hop: a request from one node to another's internal port.
//!
//! - What crosses is a whole operation, with its caller. The other node checks that caller's rights again, and runs the
//!   same code as for a request of its own.
//! - It goes over TLS, and both ends show a certificate that only the cluster key can issue. The sender checks the
//!   receiver's id before it sends anything, so a request for a dead node never reaches whoever has its address now.
//! - The receiver first catches up with the changes that the sender has seen.
//! - Closing the connection cancels it.
//! - The path has a version. Within one, fields are only added, and a node declines an errand that it does not know.

mod port;
mod reply;
mod send;
mod serve;
mod tls;

use std::sync::{Arc, atomic::AtomicBool};

use http::HeaderName;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio_rustls::TlsAcceptor;
use url::Url;

use self::tls::NodeIdentity;
pub(crate) use self::{
    reply::{Failed, Json, Reply},
    send::{Incoming, Miss},
};
use crate::{
    Gateway, Name, Result, StartError,
    access::{Caller, Permit, StoredCaller, Use},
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
    identity: NodeIdentity,
    acceptor: TlsAcceptor,
}

/// Where a node is, and the connections to it.
#[derive(Clone)]
pub(crate) struct Address {
    url: Url,
    /// Each node has a client of its own, which completes a handshake with no other.
    client: toolway_egress::Client,
    /// Only the first failure to connect is logged.
    has_been_unreachable: Arc<AtomicBool>,
}

impl Hop {
    pub(crate) fn new(key: SealingKey, node: &Arc<str>) -> Result<Self, StartError> {
        let failed = |error| StartError::new(format!("cannot make this node's TLS certificate: {error}"));
        let identity = NodeIdentity::new(&key.derive(&["hop", "authority"]), node).map_err(failed)?;
        Ok(Self { acceptor: identity.acceptor().map_err(failed)?, identity })
    }

    /// Only the host and the port of the advertised URL count. The connection is TLS whatever its scheme.
    pub(super) fn address(&self, node: &str, advertised: &str) -> Option<Address> {
        let advertised = Url::parse(advertised).ok()?;
        let url = format!("https://{}:{}/{PATH}", advertised.host()?, advertised.port_or_known_default()?);
        let mut options = toolway_egress::Options::default();
        // Nodes are on private addresses, which only the roster chooses.
        options.allow = "0.0.0.0/0, ::/0".parse().ok()?;
        options.tls = Some(self.identity.client_for(node).ok()?);
        let client = toolway_egress::Client::new(&options).ok()?;
        Some(Address { url: url.parse().ok()?, client, has_been_unreachable: Arc::default() })
    }
}
