//! The client's steps of OAuth 2.1, as the MCP specification has them.
//!
//! Nothing here keeps state. A step gives a value that its caller stores until the next, and those values hold secrets:
//!
//! 1. [`Challenge::fetch_from`] and [`Discovery::fetch`] find the authorization server, unless [`Overrides`] name it.
//! 2. [`Discovery::known_client`], [`Discovery::published_client`] or [`Discovery::register`] give a [`Registration`].
//! 3. [`Discovery::begin`] gives the URL for the user's browser, and a [`Pending`] login.
//! 4. [`Pending::finish`] turns the browser's return into a [`Grant`], and [`Grant::refreshed`] renews that.
//! 5. [`Grant::revoke`] ends it.
//!
//! An [`Authorizer`] then puts the access token on a connection's requests.

mod client_auth;
mod discovery;
mod document;
mod grant;
mod login;
mod metadata;
mod overrides;
mod registration;
mod request;
mod revocation;
mod urls;

use std::{fmt::Display, time::Duration};

pub use self::{
    discovery::Discovery,
    grant::Grant,
    login::{Callback, Pending},
    overrides::Overrides,
    registration::{Registration, client_metadata},
};
pub use crate::auth::{Authorizer, Challenge, Unauthorized, send_authorized};

/// The timeout of one request to an authorization server.
pub const TIMEOUT: Duration = Duration::from_secs(15);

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
        let remedy = "to do without discovery, set `auth.client_id` and `auth.token_endpoint`, \
            and for a login `auth.authorization_endpoint`";
        Self::Invalid(format!("{cause}; {remedy}"))
    }

    fn refused(code: &str, description: &str) -> Self {
        let visible = |text: &str| crate::error::excerpt(&text.replace(char::is_control, " "));
        Self::Refused { code: visible(code), description: visible(description) }
    }
}

fn includes(list: &[String], item: &str) -> bool {
    list.iter().any(|it| it == item)
}
