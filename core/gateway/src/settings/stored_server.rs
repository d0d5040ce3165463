//! A server that has been saved: what an edit keeps, what its tools may do, and what the API shows of it.

use toolway_mcp::RawJson;
use url::Url;

use super::{Auth, Definition, Requester, Server, Stored};
use crate::{
    base::{Code, Error, Metadata, Result, json},
    masking::is_secret_name,
    vault::SealingKey,
};

/// A stored server, with its secrets.
pub(crate) type StoredServer = Stored<Server>;

impl Definition for Server {
    const KIND: &'static str = "server";

    fn binds(&self, tenant: &str) -> bool {
        self.tenants.as_ref().is_none_or(|tenants| tenants.allows_tenant(tenant))
    }

    fn keeps_credentials_of(&self, old: &Self) -> bool {
        self.has_destination_of(old) && self.has_auth_identity_of(old)
    }

    fn with_secrets_of(self, old: &Self) -> Self {
        self.inherit_secrets(old)
    }

    /// Sessions stay open if only these settings differ: each request reads them anew, and no session does.
    fn keeps_sessions_of(&self, old: &Self) -> bool {
        let Self { metadata, disabled_tools, require_approval, retry_safe, validate_arguments, tenants, .. } =
            old.clone();
        Self { metadata, disabled_tools, require_approval, retry_safe, validate_arguments, tenants, ..self.clone() }
            == *old
    }

    fn has_auth(&self) -> bool {
        self.auth.is_some()
    }

    fn client_secret(&self) -> Option<&str> {
        Some(self.auth.as_ref()?.client_secret.as_ref()?.expose())
    }

    fn supersedes_credential_of(&self, old: &Self) -> bool {
        let Some(new) = self.auth.as_ref().filter(|auth| auth.has_secret()) else { return false };
        old.auth.as_ref().is_none_or(|old| old.token != new.token || old.headers != new.headers)
    }
}

impl StoredServer {
    pub(crate) fn disables(&self, tool: &str) -> bool {
        self.settings.disabled_tools.matches_tool(&self.name, tool)
    }

    pub(crate) fn needs_approval(&self, tool: &str) -> bool {
        self.settings.require_approval.matches_tool(&self.name, tool)
    }

    pub(crate) fn is_retry_safe(&self, tool: &str) -> bool {
        self.settings.retry_safe.matches_tool(&self.name, tool)
    }

    pub(crate) fn has_only_tools(&self) -> bool {
        self.settings.tools.is_some() || self.settings.is_openapi()
    }

    pub(crate) fn ensure_has_content(&self) -> Result<()> {
        if !self.has_only_tools() {
            return Ok(());
        }
        let kind = if self.settings.is_openapi() { "an OpenAPI service" } else { "a toolset" };
        Err(Error::new(Code::NotFound, format!("`{}` is {kind}, which has no resources or prompts", self.name)))
    }

    /// The server as the API shows it to `requester`, without its secrets.
    pub(crate) fn shown<'a>(&self, requester: impl Into<Requester<'a>>) -> Server {
        let requester = requester.into();
        let mut shown = Server {
            name: self.name.to_string(),
            shared: self.is_shared,
            revision: Some(self.revision),
            created_at: Some(self.created_at),
            updated_at: Some(self.updated_at),
            ..self.settings.redacted()
        };

        // Only the operator can save a command, so a credential among its arguments is the operator's.
        if !requester.is_operator
            && let Some(args) = &mut shown.args
        {
            *args = self.settings.scrubber().mask_result(RawJson::of(args)).read().unwrap_or_default();
        }
        if self.shows_destination_to(requester) {
            return shown;
        }

        // The whole destination is hidden, because any path or argument could be a secret of the operator's.
        shown.auth = shown.auth.map(Auth::without_overrides);
        Server {
            url: None,
            openapi: None,
            command: None,
            args: None,
            cwd: None,
            tenants: None,
            metadata: Metadata::default(),
            ..shown
        }
    }

    /// A digest of all the settings that decide where a call goes. A call that has waited is sent only if the digest
    /// is still the same.
    ///
    /// A new token or password does not change the digest. Any other header, variable or query parameter does, since it
    /// may select a project or a database.
    pub(crate) fn destination_digest(&self, tenant_key: &SealingKey) -> String {
        let Server { auth, template, variables, command, args, env, cwd, builtin, roots, .. } = &self.settings;
        let url = self.settings.home_url();
        let query = url.iter().flat_map(|url| url.query_pairs().into_owned());
        let headers = auth.iter().filter_map(|auth| auth.headers.as_ref());
        let named_values = headers
            .chain(variables)
            .chain(env)
            .flatten()
            .map(|(name, value)| (name.clone(), value.expose().to_owned()));
        let selectors: Vec<_> = query.chain(named_values).filter(|(name, _)| !is_secret_name(name)).collect();
        let path = url.as_ref().map(Url::path);
        let is_per_user = auth.as_ref().is_some_and(|auth| auth.per_user);

        // Digests are stored, so this tuple and the label below must not change.
        let destination = (&self.binding, path, is_per_user, selectors, template, command, args, cwd, builtin, roots);
        hex::encode(&tenant_key.derive(&["target", &json::to_text(&destination)])[..16])
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const URL: &str = "https://example.com/mcp";

    fn with_token(token: Option<&str>) -> Server {
        Server::from_json(json!({"url": URL, "auth": {"type": "bearer", "token": token}}))
    }

    #[test]
    fn a_change_to_the_approval_rules_keeps_sessions() {
        let new = Server::from_json(json!({"url": URL, "require_approval": ["*"]}));
        assert!(new.keeps_sessions_of(&Server::from_json(json!({"url": URL}))));
    }

    #[test]
    fn a_new_token_needs_new_sessions() {
        assert!(!with_token(Some("new")).keeps_sessions_of(&with_token(Some("old"))));
    }

    #[test]
    fn only_a_different_token_supersedes_the_stored_credential() {
        let supersedes = |token| with_token(token).supersedes_credential_of(&with_token(Some("old")));
        assert_eq!([Some("new"), Some("old"), None].map(supersedes), [true, false, false]);
    }

    #[test]
    fn a_tenant_cannot_see_the_url_of_a_shared_server() {
        let server = Stored { is_shared: true, ..Stored::for_test("shared", with_token(None)) };
        let operator = Requester { is_operator: true, manages_shared: true, ..Requester::TENANT };
        assert_eq!(server.shown(operator).url.as_deref(), Some(URL));
        assert_eq!(server.shown(Requester::TENANT).url, None);
    }
}
