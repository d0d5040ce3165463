//! An MCP client and server for all five revisions (2024-11-05 to 2026-07-28) and every transport.
//!
//! The revisions fall into two *eras*. The *legacy* era, up to 2025-11-25, begins a session with `initialize` and lets
//! a server send requests to its client. The *modern* era has no sessions: a server that needs input answers
//! `input_required`, and the client repeats its request with that input. Each repetition is a *round*.
//!
//! - **One interface for both eras.** Send a request, receive [notifications and requests for input](Event), and get
//!   the result. Handshakes, sessions, resumed streams, rounds and tasks are handled inside.
//! - **JSON passes through unchanged.** Arguments and results are [`RawJson`], so large numbers, unknown fields and
//!   unknown content types arrive as they were written.
//! - **Nothing is sent twice.** Every [`Error`] says whether the server may have acted on the request.
//! - **Servers are not trusted.** Their messages, lists, schemas and processes all have limits.
//!
//! To write a server, implement [`Handler`]. Connect to it in process with [`Endpoint::in_process`], or serve it over
//! HTTP with [`http::Server::service`].
//!
//! # Example
//!
//! This program connects by URL, by command, or to a [`Handler`] of its own, and prints notifications.
//!
//! ```no_run
#![doc = include_str!("../examples/connect/program.rs")]
//! ```

// The modules form layers, and their imports have no cycle. From the bottom up:
// 1. `raw`, `revision`, `auth`, `error`, `message`: JSON and JSON-RPC.
// 2. `event`, `capabilities`, `list`, `schema`, `headers`, `server_info`, `stderr`, `options`: what both sides share.
// 3. `server`.
// 4. `router`, `transport`, `client`: the client, whose in-process transport calls a server.
// 5. `oauth`.
mod auth;
mod capabilities;
mod client;
mod error;
mod event;
mod headers;
mod list;
mod message;
pub mod oauth;
mod options;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod properties;
mod raw;
mod revision;
mod router;
mod schema;
mod server;
mod server_info;
mod stderr;
mod transport;

pub use capabilities::{APPS_EXTENSION, ClientCapabilities};
pub use client::{Client, Listing, Subscription, Tool};
pub use error::{Error, ErrorKind, RpcError, excerpt};
pub use event::{Event, Feature, Notice, Question};
pub use headers::McpParamHeaders;
pub use list::List;
pub use options::{CallOptions, Options};
pub use raw::RawJson;
pub use revision::{Revision, UnknownRevision};
pub use schema::{Schema, UnusableSchema, Violation, arguments::Arguments};
pub use server::{Description, Handler, NoticeStream, Peer, http};
pub use server_info::{Dialect, ServerInfo, Transport};
pub use stderr::StderrTail;
pub use toolway_egress as egress;
pub use transport::Endpoint;
