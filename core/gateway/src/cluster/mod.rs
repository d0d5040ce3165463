//! What lets several nodes act as one.
//!
//! - Postgres is the only truth: which nodes live, which of them holds a session, and who has the lease on a piece of
//!   work. A change reaches the other nodes' caches through a table that they poll.
//! - A request that needs another node's session crosses the hop.
//! - Signals within a node, and Redis between nodes, only make prompt what polling would find anyway.

mod bus;
mod changes;
pub(crate) mod hop;
mod leases;
mod roster;
mod signals;
mod wake;
pub(crate) mod worker;

pub use self::roster::Role;
pub(crate) use self::{
    bus::{Bus, Subscription},
    changes::{Change, Changes},
    leases::{Claim, Lease, Leases},
    roster::{Peer, Roster},
    signals::{Signal, Signals, Watcher},
    wake::Wake,
};
