//! Toolway itself, without its HTTP interface: tenants, their servers, and the calls and runs that use them.
//!
//! Start a [`Gateway`], turn a request's headers into a [`Caller`](access::Caller) with
//! [`Access::authenticate`](access::Access::authenticate), and pass that caller to the other parts.
//!
//! The modules are declared below in layers, from the bottom up. A module may use only those that are declared before
//! it, which `tests/e2e/layers.rs` checks. `docs/architecture.md` is the map.

// Layer 1: types and tools without any knowledge of the product.
mod base;

mod sandbox;

pub mod masking;

mod redaction;

// Layer 2: storage, and what lets several nodes act as one.
mod vault;

mod store;

mod telemetry;

mod cluster;

pub mod records;

pub mod actions;

mod failure;

// Layer 3: what is configured, who is asking, and how much they may use.
pub mod settings;

mod policy;

pub mod import;

pub mod tenants;

mod limits;

pub mod access;

mod rpc;

mod descriptions;

pub mod credentials;

mod definitions;

pub mod health;

pub mod providers;

pub mod webhooks;

// Layer 4: live connections to servers, and what those servers offer.
mod children;

pub mod sessions;

pub mod catalog;

pub mod servers;

pub mod content;

pub mod notifications;

// Layer 5: tool calls, and what they wait for and leave behind.
pub mod calls;

pub mod inbox;

pub mod reports;

pub mod rules;

// Layer 6: the two other ways to make calls, and the agents that runs start from.
pub mod runs;

pub mod agents;

pub mod serving;

// Layer 7: the wiring.
mod node;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod properties;

pub use toolway_egress as egress;
pub use toolway_mcp as mcp;

pub use self::{
    base::{
        ActionId, Attributes, CallId, Code, ConversationId, CredentialId, EditOptions, Error, ErrorDetails, Frame,
        KeyId, LogSampler, Metadata, Name, NodeId, Page, Paging, Patterns, Result, RunId, Sample, Saved, Secret,
        SessionId, Source, StartError, ToolPatterns, Usd, Versioned, Violation, WebhookId, new_request_id,
    },
    cluster::Role,
    failure::{CallError, Dispatch, Failure},
    limits::LimitReached,
    node::{Erasure, Gateway, RequestGuard},
    redaction::Detector,
    settings::Config,
    store::migrate,
    telemetry::count_dropped_log_lines,
    tenants::rotate_master_key,
    vault::MasterKey,
};
