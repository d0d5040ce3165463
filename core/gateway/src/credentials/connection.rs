//! Combines a server's settings with the stored credentials that a new connection is to use.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use tokio::time::Instant;
use toolway_mcp::oauth::Authorizer;

use super::{
    Account,
    bearer::BearerAuthorizer,
    identity::IdentityAuthorizer,
    stored::{CredentialSecret, StoredCredential},
};
use crate::{
    base::{Error, Result, sha256_hex},
    cluster::CredentialChange,
    masking::Scrubber,
    settings::{
        Auth, AuthKind, Secrets, TemplateSpec,
        endpoint::{self, Address, Target},
    },
};

/// The credentials of one connection, as they were when it was opened.
pub(crate) struct ConnectionCredentials {
    account: Account,
    /// The account's own credential. `None` if the server takes no stored credential.
    own: Option<Lookup>,
    /// The tenant's variables, if the account is an end user's at a server with a template.
    tenants: Option<Lookup>,
    read_at: Instant,
    has_been_refused: AtomicBool,
}

/// The result of looking up one owner's credential.
struct Lookup {
    owner_hash: String,
    found: Option<StoredCredential>,
}

impl Lookup {
    async fn of(account: &Account) -> Result<Self> {
        Ok(Self { owner_hash: sha256_hex(&account.owner), found: account.read().await? })
    }

    fn is_outdated_by(&self, change: &CredentialChange) -> bool {
        self.owner_hash == change.owner_hash && self.found.as_ref().map(|found| &found.id) != change.id.as_ref()
    }

    fn variables(&self) -> Option<&Secrets> {
        match &self.found.as_ref()?.secret {
            CredentialSecret::Variables(variables) => Some(variables),
            _ => None,
        }
    }
}

impl Account {
    /// Reads the credentials for a new connection. It makes no query if the server takes none.
    pub(crate) async fn load(self) -> Result<ConnectionCredentials> {
        let takes_variables = self.template().is_some_and(|template| template.has_variables());
        let auth = self.server.settings.auth.as_ref();
        let takes_secret = auth
            .is_some_and(|auth| !matches!(auth.kind, AuthKind::ClientCredentials | AuthKind::Identity))
            && !self.has_operators_secret();

        let read_at = Instant::now();
        let mut own = None;
        if takes_variables || takes_secret {
            own = Some(Lookup::of(&self).await?);
        }
        let mut tenants = None;
        if takes_variables && !self.is_tenants() {
            tenants = Some(Lookup::of(&self.with_owner("")).await?);
        }
        Ok(ConnectionCredentials { account: self, own, tenants, read_at, has_been_refused: AtomicBool::new(false) })
    }
}

impl ConnectionCredentials {
    /// Whether a change under the server's binding has stored, replaced or deleted one of these credentials.
    pub(crate) fn is_outdated_by(&self, change: &CredentialChange) -> bool {
        self.own.iter().chain(&self.tenants).any(|lookup| lookup.is_outdated_by(change))
    }

    fn own_credential(&self) -> Option<&StoredCredential> {
        self.own.as_ref()?.found.as_ref()
    }

    /// Builds what the MCP client connects to, and teaches `scrubber` every secret that is sent there.
    pub(crate) fn target(&self, scrubber: &Scrubber) -> Result<Target> {
        let account = &self.account;
        let mut server = account.server.settings.clone();
        let mut authorizer: Option<Arc<dyn Authorizer>> = None;
        if let Some(auth) = &mut server.auth {
            match auth.kind {
                AuthKind::Bearer | AuthKind::Headers => self.fill_in_secret(auth)?,
                AuthKind::ClientCredentials => {
                    authorizer = Some(Arc::new(BearerAuthorizer::new(account, scrubber, None)))
                }
                AuthKind::Oauth => {
                    let (_, grant) = account.usable_grant(self.own_credential(), self.read_at)?;
                    authorizer = Some(Arc::new(BearerAuthorizer::new(account, scrubber, Some(grant))));
                }
                AuthKind::Identity => authorizer = Some(Arc::new(IdentityAuthorizer::new(account, scrubber))),
            }
        }
        if let Some(template) = account.template() {
            let variables = self.variables(template)?;
            template.add_secrets_to(scrubber, &variables);
            server.variables = Some(variables);
        }
        server.add_secrets_to(scrubber);

        let tenant = &account.tenant;
        let mut target = endpoint::target(&server, &tenant.name, &account.http(), &account.credentials.config)?;
        target.address = match (target.address, authorizer) {
            (Address::Endpoint(endpoint), Some(authorizer)) => Address::Endpoint(endpoint.authorized_by(authorizer)),
            (Address::Service(service), Some(authorizer)) => {
                Address::Service(Box::new(service.authorized_by(authorizer).reporting_refusals()))
            }
            (Address::Service(service), None) if self.own_credential().is_some() => {
                Address::Service(Box::new(service.reporting_refusals()))
            }
            (address, _) => address,
        };
        Ok(target)
    }

    /// Puts the stored token or headers into `auth`. Only the tenant's account may use those in the settings instead.
    fn fill_in_secret(&self, auth: &mut Auth) -> Result<()> {
        match (auth.kind, self.own_credential().map(|own| &own.secret)) {
            (AuthKind::Bearer, Some(CredentialSecret::Token(token))) => auth.token = Some(token.clone()),
            (AuthKind::Headers, Some(CredentialSecret::Headers(headers))) => auth.headers = Some(headers.clone()),
            _ if self.account.is_tenants() && auth.has_secret() => {}
            (AuthKind::Bearer, _) => return Err(self.account.login_needed("there is no `auth.token`", self.read_at)),
            _ => return Err(self.account.login_needed("there are no `auth.headers`", self.read_at)),
        }
        Ok(())
    }

    /// Merges the template's variables from the server's settings, the tenant's credential and the user's credential.
    fn variables(&self, template: &TemplateSpec) -> Result<Secrets> {
        let account = &self.account;
        let tenants_lookup = if account.is_tenants() { &self.own } else { &self.tenants };
        let from_tenant = tenants_lookup.as_ref().and_then(Lookup::variables);
        let from_settings = account.server.settings.variables.as_ref();

        // The later source wins. A tenant cannot override what the operator has set in a shared server.
        let sources =
            if account.server.is_shared { [from_tenant, from_settings] } else { [from_settings, from_tenant] };
        let mut variables: Secrets = sources.into_iter().flatten().flat_map(Secrets::clone).collect();

        // For an end user, the `per_user` variables come from their own credential alone.
        if !account.is_tenants() {
            let from_user = self.own.as_ref().and_then(Lookup::variables).cloned().unwrap_or_default();
            variables.retain(|name, _| !template.is_per_user(name));
            variables.extend(from_user.into_iter().filter(|(name, _)| template.is_per_user(name)));
        }

        let Some(missing) = template.missing(&variables) else { return Ok(variables) };
        let responsible = if template.is_per_user(missing) { account.clone() } else { account.with_owner("") };
        Err(responsible.login_needed(&format!("there is no `variables.{missing}`"), self.read_at))
    }

    /// Handles a 401 from the server: marks the credential as failed, and returns the error that asks for a new one.
    /// Returns `None` if the connection uses no stored credential.
    pub(crate) fn refused(&self, reason: &str) -> Option<Error> {
        let own = self.own_credential()?;
        let error = self.account.login_needed(reason, self.read_at);

        // Only the authorization server decides that an OAuth grant has failed.
        let is_grant = matches!(own.secret, CredentialSecret::Grant(_));
        if !is_grant && !self.has_been_refused.swap(true, SeqCst) {
            let account = self.account.clone();
            let id = own.id.clone();
            let version = own.version.clone();
            let mark = async move { account.mark_failed(&id, &version, "the server answered HTTP 401").await };
            self.account.credentials.lifecycle.tasks.spawn(mark);
        }
        Some(error)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::base::CredentialId;

    /// The connection of a user who has stored nothing, to a `per_user` server whose settings have a token.
    fn without_credential(user: Option<&str>) -> ConnectionCredentials {
        let account = Account::for_test(json!({"type": "bearer", "per_user": true, "token": "the tenant's"}), user);
        ConnectionCredentials {
            own: Some(Lookup { owner_hash: sha256_hex(&account.owner), found: None }),
            tenants: None,
            account,
            read_at: Instant::now(),
            has_been_refused: AtomicBool::new(false),
        }
    }

    #[tokio::test]
    async fn only_the_tenant_falls_back_to_the_token_in_the_settings() {
        assert!(without_credential(None).target(&Scrubber::default()).is_ok());

        let error = without_credential(Some("ann")).target(&Scrubber::default()).err().expect("no fallback");
        assert_eq!(error.login.as_ref().expect("a credential would fix it").owner, "ann");
    }

    #[tokio::test]
    async fn only_its_owners_new_credential_outdates_a_connection() {
        let connection = without_credential(Some("ann"));
        let stored_by = |user| CredentialChange {
            tenant: connection.account.tenant.id.clone(),
            binding: connection.account.server.binding.clone(),
            owner_hash: sha256_hex(user),
            id: Some(CredentialId::generate()),
        };
        assert_eq!(["ann", "bob", ""].map(|user| connection.is_outdated_by(&stored_by(user))), [true, false, false]);
    }
}
