//! What a connection needs to know about tokens: where they come from, and how a server asks for one. The flows that
//! obtain tokens are in [`oauth`](crate::oauth), which re-exports these types.

mod challenge;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use http::HeaderValue;

pub use self::challenge::Challenge;
use crate::{Error, ErrorKind};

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

/// Sends a request with the authorizer's header, and retries once with a new one if the response has a challenge. The
/// retry is safe because a server checks the token before it acts.
///
/// # Errors
/// The authorizer has no header that the server accepts, or `send` fails.
pub async fn send_authorized<T, F: Future<Output = Result<T, Error>>>(
    authorizer: &dyn Authorizer,
    send: impl Fn(HeaderValue) -> F,
    challenge_of: impl Fn(&T) -> Option<Challenge>,
) -> Result<T, Error> {
    let unauthorized = |cause| ErrorKind::Credential(cause).not_sent();
    let mut header = authorizer.header().await.map_err(unauthorized)?;
    let mut has_retried = false;
    loop {
        let response = send(header.clone()).await?;
        let Some(challenge) = challenge_of(&response) else { return Ok(response) };

        // Tell the authorizer about a second refusal too, so that it can fail with a more helpful error.
        header = authorizer.replace(&header, &challenge).await.map_err(unauthorized)?;
        if has_retried {
            return Ok(response);
        }
        has_retried = true;
    }
}

/// Splits a space-separated list of scopes. Scopes that are too long or are not visible ASCII are left out.
pub(crate) fn scopes_of(list: &str) -> Vec<String> {
    let is_valid = |scope: &&str| scope.len() <= 256 && scope.chars().all(|it| it.is_ascii_graphic());
    list.split_ascii_whitespace().filter(is_valid).take(MAX_SCOPES).map(str::to_owned).collect()
}
