//! Toolway itself, without its HTTP interface: tenants, their servers, and calls and runs on them.
//!
//! Start a [`Gateway`], turn a request's credentials into a [`Caller`](access::Caller), and pass that to each
//! operation. Each module is one concept, owns its SQL, and opens with what it promises.

pub mod access;
pub mod actions;
pub mod audit;
mod cache;
pub mod calls;
pub mod catalog;
mod cluster;
mod config;
pub mod content;
mod counts;
pub mod credentials;
mod db;
mod document;
mod edit;
mod error;
pub mod events;
mod frame;
mod gateway;
mod headers;
mod idempotency;
pub mod limits;
mod names;
mod page;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod properties;
pub mod providers;
pub mod runs;
pub mod servers;
pub mod serving;
pub mod sessions;
#[doc(hidden)]
pub mod telemetry;
pub mod tenants;
mod upgrade;
pub mod usage;
mod vault;
pub mod webhooks;

pub use cluster::Role;
pub use config::{Config, StartError};
pub use db::migrate;
pub use document::{Metadata, Saved};
pub use edit::{EditOptions, Versioned};
pub use error::{Code, Error, Failure, Result, Violation};
pub use frame::{Frame, Frames};
pub use gateway::Gateway;
pub use names::{Name, new_id};
pub use page::{Page, Paging};
pub use toolway_egress as egress;
pub use toolway_mcp as mcp;
pub use vault::{MasterKey, Secret, rotate_master_key};
