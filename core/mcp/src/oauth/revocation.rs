//! Revoking a grant, by RFC 7009.

use url::Url;

use super::{Error, Grant, metadata::Metadata};

impl Grant {
    /// Revokes the refresh token and the access token. Does nothing if no revocation endpoint is known.
    ///
    /// # Errors
    /// The authorization server refuses or fails. It is safe to try again.
    pub async fn revoke(&self, http: &toolway_egress::Client) -> Result<(), Error> {
        let Some(endpoint) = self.revocation_endpoint(http).await? else { return Ok(()) };
        let tokens = [("refresh_token", self.refresh_token.as_deref()), ("access_token", Some(self.access_token()))];
        let mut outcome = Ok(());

        // Revoking one token need not revoke the other, so try the second even if the server refuses the first.
        for (kind, token) in tokens {
            let Some(token) = token else { continue };
            let form = [("token", token), ("token_type_hint", kind)];
            let (_, answer) = self.terms.client.post_by_any_method(http, &endpoint, &form).await?;
            match answer.read() {
                _ if answer.reply.status.is_success() => {}
                // The server cannot revoke this kind of token, or already revoked it along with the other.
                Err(Error::Refused { code, .. }) if matches!(&*code, "unsupported_token_type" | "invalid_token") => {}
                refused => outcome = outcome.and(refused.map(drop)),
            }
        }
        outcome
    }

    async fn revocation_endpoint(&self, http: &toolway_egress::Client) -> Result<Option<Url>, Error> {
        if let Some(configured) = &self.terms.configured {
            return Ok(configured.revocation_endpoint.clone());
        }
        let metadata = Metadata::fetch(http, self.issuer(), &self.terms.server()?).await?;
        metadata.and_then(|it| it.revocation_endpoint).transpose()
    }
}
