//! The client's steps of OAuth 2.1, as the MCP specification has them.
//!
//! Nothing here keeps state. A step gives a value that its caller stores until the next, and those values hold secrets:
//!
//! 1. [`Challenge::provoke`] and [`Discovery::fetch`] find the authorization server.
//! 2. [`Discovery::known_client`], [`Discovery::published_client`] or [`Discovery::register`] give a [`Registration`].
//! 3. [`Discovery::begin`] gives the URL for the user's browser, and a [`Pending`] login.
//! 4. [`Pending::finish`] turns the browser's return into a [`Grant`], and [`Grant::refreshed`] renews that.
//! 5. [`Grant::revoke`] ends it.
//!
//! An [`Authorizer`] then puts the access token on a connection's requests.

mod challenge;
mod discovery;
mod grant;
mod login;
mod registration;
mod revocation;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header::ACCEPT};
use url::Url;

pub use self::{
    challenge::Challenge,
    discovery::Discovery,
    grant::Grant,
    login::{Callback, Pending},
    registration::{Registration, client_metadata},
};

/// The time for one request to an authorization server.
pub const TIMEOUT: Duration = Duration::from_secs(15);
const MAX_BODY_BYTES: usize = 256 * 1024;
const MAX_SCOPES: usize = 200;

/// Why an [`Authorizer`] has no header. It comes back as [`ErrorKind::Credential`](crate::ErrorKind::Credential).
pub type Unauthorized = Arc<dyn std::error::Error + Send + Sync>;

/// Gives a connection its `Authorization` header, which can change from one request to the next.
pub trait Authorizer: Send + Sync + 'static {
    /// The header for the next request.
    fn header(&self) -> BoxFuture<'_, Result<HeaderValue, Unauthorized>>;

    /// The server has refused `sent` without acting on the request, which is sent once more with the header that this
    /// gives.
    fn replace<'a>(
        &'a self,
        sent: &'a HeaderValue,
        challenge: &'a Challenge,
    ) -> BoxFuture<'a, Result<HeaderValue, Unauthorized>>;
}

/// Why a step failed. It holds no secret.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The guard or the network stopped a request.
    #[error(transparent)]
    Network(#[from] toolway_egress::Error),
    /// The other side failed in a way that may pass.
    #[error("{0}")]
    Unavailable(String),
    /// The authorization server said no.
    #[error("the authorization server answered `{code}`{}{description}", if description.is_empty() { "" } else { ": " })]
    #[non_exhaustive]
    Refused {
        /// Such as `invalid_grant`.
        code: String,
        /// The start of its `error_description`.
        description: String,
    },
    /// What the other side sent breaks the specification, or lacks something that is needed.
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    fn refused(code: &str, description: &str) -> Self {
        let visible = |text: &str| crate::error::excerpt(&text.replace(char::is_control, " "));
        Self::Refused { code: visible(code), description: visible(description) }
    }
}

/// The scopes of a space-separated list. Those that RFC 6749 would not allow are left out.
fn scopes_of(list: &str) -> Vec<String> {
    let is_valid = |scope: &&str| scope.len() <= 256 && scope.chars().all(|it| it.is_ascii_graphic());
    list.split_ascii_whitespace().filter(is_valid).take(MAX_SCOPES).map(str::to_owned).collect()
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(url::Host::Ipv4(address)) => address.is_loopback(),
        Some(url::Host::Ipv6(address)) => address.is_loopback(),
        name => name == Some(url::Host::Domain("localhost")),
    }
}

/// Makes one request, a POST if it has a body. A status that says "later" is an error.
async fn exchange(
    http: &toolway_egress::Client,
    url: &Url,
    mut headers: HeaderMap,
    body: Bytes,
) -> Result<(StatusCode, Bytes), Error> {
    headers.insert(ACCEPT, HeaderValue::from_static("application/json"));
    let exchange = async {
        let method = if body.is_empty() { Method::GET } else { Method::POST };
        let response = http.send(method, url.clone(), headers, body).await?;
        Ok::<_, Error>((response.status(), response.bytes(MAX_BODY_BYTES).await?))
    };
    let unavailable = |why: String| Error::Unavailable(format!("{} {why}", url.authority()));
    let answer = tokio::time::timeout(TIMEOUT, exchange).await;
    match answer.map_err(|_| unavailable(format!("did not answer within {TIMEOUT:?}")))?? {
        (status, _) if status.is_server_error() || matches!(status.as_u16(), 408 | 429) => {
            Err(unavailable(format!("answered HTTP {status}")))
        }
        answer => Ok(answer),
    }
}

/// Reads the answer of a token or registration endpoint. `secrets` are taken out of a refusal, which may quote them.
fn read_answer(status: StatusCode, body: &[u8], secrets: &[&str]) -> Result<serde_json::Value, Error> {
    let answer: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
    let scrubbed = |field: &str| {
        let text = answer[field].as_str().unwrap_or_default().to_owned();
        secrets.iter().filter(|it| !it.is_empty()).fold(text, |text, secret| text.replace(secret, "[redacted]"))
    };
    // GitHub refuses with a 200.
    match answer["error"].as_str() {
        Some(code @ ("server_error" | "temporarily_unavailable" | "slow_down")) => {
            Err(Error::Unavailable(format!("the authorization server answered `{code}`")))
        }
        Some(_) => Err(Error::refused(&scrubbed("error"), &scrubbed("error_description"))),
        None if status.is_success() && answer.is_object() => Ok(answer),
        None => Err(Error::Invalid(format!("the authorization server answered HTTP {status}, and not with OAuth"))),
    }
}
