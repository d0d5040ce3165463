//! Offers the operations of a REST API as MCP tools, from its OpenAPI 3 or Swagger 2.0 description.
//!
//! [`Api::read`] turns a description into [`Operation`]s, each with the definition of an MCP tool. A [`Service`] calls
//! one, and gives its response as that tool's result.
//!
//! - **One operation's fault costs only that operation.** It is listed in [`Api::skipped`], with the reason.
//! - **Arguments stay text.** None can change the path, the host, another parameter or a credential.
//! - **A credential goes to one origin**, whatever the description says.
//! - **Numbers keep their digits**, in arguments and in results.
//! - **Descriptions are not trusted.** Reading one fetches nothing, and takes bounded time and memory.

// The modules form layers. From the bottom up:
// 1. `syntax`, `document`, `media`, `routes`: JSON, references, media types and path templates.
// 2. `schema`, `security`, `servers`, `names`: the parts of a description.
// 3. `operation`, `api`: reading operations.
// 4. `request`, `reply`, `service`: calling them.
mod api;
mod document;
mod media;
mod names;
mod operation;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod properties;
mod reply;
mod request;
mod routes;
mod schema;
mod security;
mod servers;
mod service;
mod syntax;

pub use api::{Api, ReadOptions, Skipped};
pub use operation::{ArgumentNames, Operation};
pub use request::Credential;
pub use security::{CredentialScope, OAuth, OAuthFlow};
pub use service::{Fetched, Service};
pub use syntax::{MAX_BYTES, ReadError, parse};
