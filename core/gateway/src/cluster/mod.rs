//! What lets several nodes share one database.
//!
//! Postgres is the only truth. A change reaches the other nodes' caches through a table that they poll; work belongs
//! to whoever holds its lease; and signals within a node only make prompt what polling would find anyway.

mod changes;
mod leases;
mod signals;
pub(crate) mod worker;

pub(crate) use self::{
    changes::{Change, Changes},
    leases::{Claim, Lease, Leases},
    signals::{Signal, Signals, Watcher},
};
