//! Revoking a grant, by RFC 7009.

use serde::Deserialize;
use url::Url;

use super::{
    Error, Grant,
    discovery::{checked, first_document, metadata_places},
};

/// The part of an authorization server's metadata that matters here.
#[derive(Deserialize)]
struct Metadata {
    issuer: String,
    revocation_endpoint: Option<String>,
}

impl Grant {
    /// Revokes the refresh token and the access token. It does nothing where the issuer's metadata names no endpoint for
    /// that.
    ///
    /// # Errors
    /// The authorization server refuses or fails. It is safe to try again.
    pub async fn revoke(&self, http: &toolway_egress::Client) -> Result<(), Error> {
        let Some(endpoint) = self.revocation_endpoint(http).await? else { return Ok(()) };
        let tokens = [("refresh_token", self.refresh_token.as_deref()), ("access_token", Some(self.access_token()))];
        let mut outcome = Ok(());
        // A server need not revoke the one with the other, so a refusal of the first must not spare the second.
        for (kind, token) in tokens.into_iter().filter_map(|(kind, token)| Some((kind, token?))) {
            let answer = self.terms.post(http, &endpoint, &[("token", token), ("token_type_hint", kind)]).await?;
            match answer.read() {
                _ if answer.status.is_success() => {}
                // It cannot revoke this kind, or has revoked this token with the other.
                Err(Error::Refused { code, .. }) if matches!(&*code, "unsupported_token_type" | "invalid_token") => {}
                refused => outcome = outcome.and(refused.map(drop)),
            }
        }
        outcome
    }

    async fn revocation_endpoint(&self, http: &toolway_egress::Client) -> Result<Option<Url>, Error> {
        let server = Url::parse(&self.terms.resource).map_err(|error| Error::Invalid(error.to_string()))?;
        let places = metadata_places(&checked(self.issuer(), &server)?);
        let metadata = first_document::<Metadata>(http, places).await?.filter(|it| it.issuer == self.issuer());
        metadata.and_then(|it| it.revocation_endpoint).map(|endpoint| checked(&endpoint, &server)).transpose()
    }
}
