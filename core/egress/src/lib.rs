//! Toolway's outbound HTTP client. It checks every address that it connects to, and limits the size of every response.
//!
//! - Addresses that are not public are refused unless an [`Allowlist`] permits them. That applies to IP literals, and
//!   to every address that a name resolves to at the moment of connecting.
//! - An [`EgressPolicy`] applies the same guard and proxy to other connections, such as those of a sandboxed child
//!   process.
//! - Only 307 and 308 redirects within one origin are followed, so a credential never reaches another origin.
//! - Compression is never requested. A body that is compressed anyway is decompressed, and the size limit applies to
//!   the result.
//! - Large responses count against a shared memory [`Budget`].
//! - A client keeps cookies only if it comes from [`Client::with_cookies`], and then only those of one origin.
//! - Every [`Error`] says whether the request may have been sent, and none contains a URL's path or query. A
//!   [`SendTracker`] tells the same to a caller who stops waiting.
//! - When the HTTP/2 connections to a server have as many streams as it allows, another connection is made.
//!
//! The crate also has [`Backoff`], for retries whose delays grow. [`Budget`] shares any limited resource fairly.

mod allowlist;
mod backoff;
mod body;
mod budget;
mod client;
mod connect;
mod cookies;
mod decompress;
mod error;
mod guard;
mod http1;
mod http2;
mod policy;
mod pool;
mod proxy;
mod public;
mod request;
mod response;
mod surrogates;
mod target;
#[cfg(test)]
mod test_certificate;
mod tls;
mod tracker;
mod weak_map;

pub use allowlist::{Allowlist, InvalidAllowlist};
pub use backoff::Backoff;
pub use budget::{Budget, BudgetExceeded, Evictable, EvictionOffer, Holder, Holding, Reservation, Share};
pub use client::{Client, Options};
pub use error::Error;
pub use policy::{EgressPolicy, HostRoute};
pub use proxy::Tunnel;
pub use request::Header;
pub use response::{Event, Events, MAX_UNCOUNTED_BYTES, Response};
pub use surrogates::{SurrogateJoiner, replace_lone_surrogates};
pub use target::Target;
pub use tracker::{SendTracker, SentFlag};
pub use weak_map::WeakMap;
