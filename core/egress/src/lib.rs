//! The only way out of Toolway: an HTTP client that checks the address it dials, and readers that bound what
//! comes back.
//!
//! - Addresses that are not public are refused unless an [`Allowlist`] opens them. That holds for IP literals and
//!   for every address that a name resolves to, at the moment of dialling.
//! - A [`Gate`] applies the same guard and proxy to connections that are not HTTP requests of this process.
//! - Only 307 and 308 redirects within one origin are followed, so a credential stays with its origin.
//! - Compression is never asked for. A body that is compressed anyway is read, and its limit applies to what it expands to.
//! - Long responses share a [`Budget`].
//! - A client keeps cookies only if it was [made to](Client::with_cookies), and then only those of one origin.
//! - Every [`Error`] knows whether the request may have been sent, and none holds a URL's path or query.

mod allowlist;
mod backoff;
mod body;
mod budget;
mod client;
mod connect;
mod cookies;
mod decompress;
mod error;
mod gate;
mod guard;
mod http1;
mod pool;
mod proxy;
mod public;
mod response;
mod surrogates;
mod target;
mod tls;

pub use allowlist::{Allowlist, InvalidAllowlist};
pub use backoff::Backoff;
pub use budget::{Budget, Claim, Full};
pub use client::{Client, Options};
pub use error::Error;
pub use gate::{Gate, Reach};
pub use proxy::Tunnel;
pub use response::{Event, Events, Response};
pub use surrogates::{PairJoiner, replace_lone_surrogates};
pub use target::Target;
