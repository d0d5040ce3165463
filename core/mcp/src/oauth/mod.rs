//! The client's steps of OAuth 2.1, as the MCP specification has them.
//!
//! Nothing here keeps state. A step gives a value that its caller stores until the next, and those values hold secrets:
//!
//! 1. [`Challenge::provoke`] and [`Discovery::fetch`] find the authorization server, unless [`Overrides`] name it.
//! 2. [`Discovery::known_client`], [`Discovery::published_client`] or [`Discovery::register`] give a [`Registration`].
//! 3. [`Discovery::begin`] gives the URL for the user's browser, and a [`Pending`] login.
//! 4. [`Pending::finish`] turns the browser's return into a [`Grant`], and [`Grant::refreshed`] renews that.
//! 5. [`Grant::revoke`] ends it.
//!
//! An [`Authorizer`] then puts the access token on a connection's requests.

mod challenge;
mod client_auth;
mod discovery;
mod document;
mod exchange;
mod grant;
mod login;
mod metadata;
mod overrides;
mod registration;
mod revocation;
mod urls;

use std::{fmt::Display, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use http::HeaderValue;

pub use self::{
    challenge::Challenge,
    discovery::Discovery,
    grant::Grant,
    login::{Callback, Pending},
    overrides::Overrides,
    registration::{Registration, client_metadata},
};

/// The timeout of one request to an authorization server.
pub const TIMEOUT: Duration = Duration::from_secs(15);
const MAX_SCOPES: usize = 200;

/// Why an [`Authorizer`] cannot provide a header. The request fails with it as
/// [`ErrorKind::Credential`](crate::ErrorKind::Credential).
pub type Unauthorized = Arc<dyn std::error::Error + Send + Sync>;

/// Provides a connection's `Authorization` header, which can change from one request to the next.
pub trait Authorizer: Send + Sync + 'static {
    /// The header for the next request.
    fn header(&self) -> BoxFuture<'_, Result<HeaderValue, Unauthorized>>;

    /// Called when the server has rejected the header `sent` without acting on the request. The request is retried once
    /// with the header that this returns.
    fn replace<'a>(
        &'a self,
        sent: &'a HeaderValue,
        challenge: &'a Challenge,
    ) -> BoxFuture<'a, Result<HeaderValue, Unauthorized>>;
}

/// Why an OAuth step failed. It never contains a secret.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The egress guard refused the address, or the network failed.
    #[error(transparent)]
    Network(#[from] toolway_egress::Error),
    /// The remote server failed in a way that may be temporary.
    #[error("{0}")]
    Unavailable(String),
    /// The authorization server rejected the request.
    #[error("the authorization server answered `{code}`{}{description}", if description.is_empty() { "" } else { ": " })]
    #[non_exhaustive]
    Refused {
        /// The OAuth error code, such as `invalid_grant`. It is `http_400` or `http_401` if the server gave none.
        code: String,
        /// The server's `error_description`, cut to 500 characters.
        description: String,
    },
    /// A response or a setting breaks the specification, or lacks something that is needed.
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    /// Whether the authorization server rejected the client itself, and not one particular grant.
    pub fn is_about_client(&self) -> bool {
        matches!(self, Self::Refused { code, .. } if matches!(code.as_str(), "invalid_client" | "unauthorized_client"))
    }

    /// A discovery error whose message says which [`Overrides`] would avoid it.
    fn needs_endpoints(cause: impl Display) -> Self {
        let cure = "to do without discovery, set `auth.client_id` and `auth.token_endpoint`, \
            and for a login `auth.authorization_endpoint`";
        Self::Invalid(format!("{cause}; {cure}"))
    }

    fn refused(code: &str, description: &str) -> Self {
        let visible = |text: &str| crate::error::excerpt(&text.replace(char::is_control, " "));
        Self::Refused { code: visible(code), description: visible(description) }
    }
}

/// Splits a space-separated list of scopes. Scopes that are too long or are not visible ASCII are left out.
fn scopes_of(list: &str) -> Vec<String> {
    let is_valid = |scope: &&str| scope.len() <= 256 && scope.chars().all(|it| it.is_ascii_graphic());
    list.split_ascii_whitespace().filter(is_valid).take(MAX_SCOPES).map(str::to_owned).collect()
}

fn lists(list: &[String], item: &str) -> bool {
    list.iter().any(|it| it == item)
}
