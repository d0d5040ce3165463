//! The operations by which a caller stores, reads and lists credentials.

use std::sync::Arc;

use super::{
    Account, Credential, CredentialFilter, Credentials, NewCredential,
    account::{require_scope, visible_server},
    store::{self, credentials::CredentialRow},
    stored::CredentialSecret,
};
use crate::{
    access::Caller,
    base::{Code, CredentialId, Error, Page, Paging, Result, Saved, json},
    settings::{Auth, AuthKind, Secrets, ServerKind},
};

const MAX_SECRET_BYTES: usize = 64 * 1024;

impl Credentials {
    /// Stores the acting user's credential for a server, or the tenant's own if there is no user. If `new` is `None`,
    /// an existing credential stays as it is.
    ///
    /// # Errors
    /// The caller lacks the scope, there is no such server, or the server does not take this credential.
    pub async fn put(
        self: &Arc<Self>,
        caller: &Caller,
        server: &str,
        new: Option<NewCredential>,
    ) -> Result<Saved<Credential>> {
        let account = self.callers_account(caller, server)?;
        if new.is_none()
            && let Some(value) = account.find_shown(caller).await?
        {
            return Ok(Saved { value, created: false });
        }

        let secret = account.checked_secret(new.unwrap_or_default())?;
        account.save(self.db.begin(caller).await?, caller, &secret).await
    }

    /// Returns the state of the acting user's credential for a server, or of the tenant's own if there is no user.
    ///
    /// # Errors
    /// The caller lacks the scope, or there is no such server or credential.
    pub async fn get(self: &Arc<Self>, caller: &Caller, server: &str) -> Result<Credential> {
        let credential = self.callers_account(caller, server)?.find_shown(caller).await?;
        credential.ok_or_else(|| Error::not_found("credential for the server", server))
    }

    /// Lists the acting user's credentials, or all of the tenant's if there is no user. The newest comes first.
    ///
    /// # Errors
    /// The caller lacks the scope.
    pub async fn list(&self, caller: &Caller, filter: &CredentialFilter, paging: &Paging) -> Result<Page<Credential>> {
        require_scope(caller)?;
        let user = filter.user.as_deref().or(caller.user.as_deref());
        let limit = paging.fetch()?;
        let mut tx = self.db.begin(caller).await?;
        let rows = store::credentials::list(
            &mut tx,
            filter.server.as_deref(),
            user,
            paging.id_cursor(CredentialId::PREFIX)?,
            limit,
        )
        .await?;
        drop(tx);

        let Page { data, next_cursor } = paging.page(rows, |row| row.id.to_string())?;
        let listed = data.into_iter().filter(|row| is_listed_for(caller, row));
        let data = listed.map(|row| row.into_shown(&caller.tenant.payload_key)).collect::<Result<_>>()?;
        Ok(Page { data, next_cursor })
    }
}

/// A credential is not listed if it is set aside, if one of the tenant's own servers hides its shared server, or if the
/// caller may not see its server.
fn is_listed_for(caller: &Caller, row: &CredentialRow) -> bool {
    visible_server(caller, &row.server).is_some_and(|server| server.binding == row.binding)
}

impl Account {
    async fn find_shown(&self, caller: &Caller) -> Result<Option<Credential>> {
        let mut tx = self.credentials.db.begin(caller).await?;
        let row = store::credentials::find(&mut tx, self.key()).await?;
        row.map(|row| row.into_shown(&self.tenant.payload_key)).transpose()
    }

    /// Checks that the server takes this credential from this account.
    fn checked_secret(&self, new: NewCredential) -> Result<CredentialSecret> {
        let secret = self.secret_of_expected_kind(new)?;
        if json::to_text(&secret).len() > MAX_SECRET_BYTES {
            return Err(Error::new(Code::TooLarge, format!("a credential may have {MAX_SECRET_BYTES} bytes")));
        }
        if self.has_operators_secret() {
            return Err(set_by_operator("credential"));
        }
        match &secret {
            CredentialSecret::Token(token) => drop(Auth::bearer(token.clone()).headers()?),
            CredentialSecret::Headers(headers) => drop(Auth::with_headers(headers.clone()).headers()?),
            CredentialSecret::Variables(variables) => self.check_variables(variables)?,
            CredentialSecret::Grant(_) => {}
        }
        Ok(secret)
    }

    fn secret_of_expected_kind(&self, new: NewCredential) -> Result<CredentialSecret> {
        let auth_kind = self.server.settings.auth.as_ref().map(|auth| auth.kind);
        let is_template = matches!(self.server.settings.kind(), Ok(ServerKind::Template { .. }));
        let expected = match (auth_kind, new.token, new.headers, new.variables) {
            (Some(AuthKind::Bearer), Some(token), None, None) => return Ok(CredentialSecret::Token(token)),
            (Some(AuthKind::Headers), None, Some(headers), None) => return Ok(CredentialSecret::Headers(headers)),
            (None, None, None, Some(variables)) if is_template => return Ok(CredentialSecret::Variables(variables)),
            (Some(AuthKind::Bearer), ..) => "only `token`",
            (Some(AuthKind::Headers), ..) => "only `headers`",
            (Some(AuthKind::Oauth), ..) => "a login; begin it with POST /v1/servers/{server}/authorize",
            (Some(AuthKind::ClientCredentials), ..) => "only the client in its own settings",
            (Some(AuthKind::Identity), ..) => "no credential, because it gets the caller's identity",
            (None, ..) if is_template => "only `variables`",
            (None, ..) => "no credential until it has `auth`",
        };
        Err(Error::invalid(format!("the server `{}` takes {expected}", self.server.name)))
    }

    fn check_variables(&self, variables: &Secrets) -> Result<()> {
        let template = self.template().ok_or_else(|| Error::invalid("the server's template is no longer offered"))?;
        template.check(Some(variables))?;

        for name in variables.keys() {
            let is_in_settings = self.server.settings.variables.iter().any(|set| set.contains_key(name));
            if self.is_tenants() && self.server.is_shared && is_in_settings {
                return Err(set_by_operator(&format!("`{name}`")));
            }
            if !self.is_tenants() && !template.is_per_user(name) {
                return Err(Error::invalid(format!("`{name}` is not `per_user`")));
            }
        }
        Ok(())
    }
}

fn set_by_operator(what: &str) -> Error {
    Error::forbidden(format!("the operator has set this shared server's {what}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn refusal_of_token(auth_type: &str, token: String) -> Option<Code> {
        let account = Account::for_test(json!({"type": auth_type}), None);
        let new = NewCredential { token: Some(token.into()), ..NewCredential::default() };
        account.checked_secret(new).err().map(|error| error.code)
    }

    #[tokio::test]
    async fn only_a_bearer_server_takes_a_token() {
        let refusals = ["bearer", "headers", "oauth"].map(|auth_type| refusal_of_token(auth_type, "abc".into()));
        assert_eq!(refusals, [None, Some(Code::InvalidRequest), Some(Code::InvalidRequest)]);
    }

    #[tokio::test]
    async fn a_secret_has_a_maximum_size() {
        assert_eq!(refusal_of_token("bearer", "a".repeat(MAX_SECRET_BYTES)), Some(Code::TooLarge));
    }
}
