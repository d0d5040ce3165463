//! What servers, providers, rules and agents have in common. Each is a *definition*: a named document that is
//! stored sealed.

use chrono::{DateTime, Utc};
use serde::{Serialize, de::DeserializeOwned};

use crate::base::{BindingId, Error, Name, Patterns, Result};

/// The settings of a server, provider, rule or agent. The methods decide what survives when they replace `old` ones.
pub(crate) trait Definition: Serialize + DeserializeOwned + PartialEq + Send + Sync {
    /// The value of the column `definitions.kind`.
    const KIND: &'static str;
    const MAX_PER_TENANT: i64 = 1000;
    /// The limit on the settings, as JSON.
    const MAX_BYTES: usize = 128 * 1024;

    /// For a shared definition: whether the tenant with this name gets it.
    fn binds(&self, tenant: &str) -> bool;

    /// Whether the credentials that were stored for `old` may be sent under these settings too.
    fn keeps_credentials_of(&self, old: &Self) -> bool;

    /// Copies from `old` the secrets that these settings leave out, if both point to the same destination.
    fn with_secrets_of(self, old: &Self) -> Self;

    /// Whether the sessions that were opened under `old` can stay open.
    fn keeps_sessions_of(&self, _old: &Self) -> bool {
        false
    }

    fn has_auth(&self) -> bool {
        false
    }

    /// The secret of the OAuth client, if there is one.
    fn client_secret(&self) -> Option<&str> {
        None
    }

    /// Whether these settings have a token or headers that `old` lacks. They then replace the tenant's stored
    /// credential.
    fn supersedes_credential_of(&self, _old: &Self) -> bool {
        false
    }
}

/// A definition that has been read from the database. Its settings include its secrets.
pub(crate) struct Stored<T> {
    pub(crate) name: Name,
    /// A number that rises with every change.
    pub(crate) revision: i64,
    /// The latest revision that needed new sessions.
    pub(crate) session_revision: i64,
    /// The id that credentials for this definition are stored under.
    pub(crate) binding: BindingId,
    /// Whether the operator has defined it for all tenants.
    pub(crate) is_shared: bool,
    pub(crate) settings: T,
    pub(crate) created_at: DateTime<Utc>,
    pub(crate) updated_at: DateTime<Utc>,
}

/// The facts about a caller that decide which settings it may save, and which it may see.
#[derive(Clone, Copy)]
pub(crate) struct Requester<'a> {
    /// The name of the tenant that the caller acts for.
    pub(crate) tenant: &'a str,
    /// Whether the caller has the operator's token.
    pub(crate) is_operator: bool,
    /// Whether the caller is managing the shared definitions, and not those of a tenant.
    pub(crate) manages_shared: bool,
}

impl Requester<'_> {
    /// Checks that the requester may set a definition's `tenants`.
    pub(super) fn check_tenants(self, tenants: Option<&Patterns>) -> Result<()> {
        if tenants.is_some() && !self.manages_shared {
            return Err(Error::invalid("`tenants` is only for what the operator shares, under /v1/shared"));
        }
        Ok(())
    }
}

impl<T> Stored<T> {
    /// Tenants cannot see the URL or the command of a shared definition.
    pub(super) fn shows_destination_to(&self, requester: Requester) -> bool {
        !self.is_shared || requester.manages_shared
    }

    /// A tenant's own definition that has not been stored.
    pub(crate) fn unsaved(name: Name, settings: T) -> Self {
        Self {
            name,
            revision: 1,
            session_revision: 1,
            binding: BindingId::generate(),
            is_shared: false,
            settings,
            created_at: Utc::now(),
            updated_at: Utc::now(),
        }
    }

    #[cfg(test)]
    pub(crate) fn for_test(name: &str, settings: T) -> Self {
        Self::unsaved(name.parse().expect("a valid name"), settings)
    }
}

#[cfg(test)]
impl Requester<'_> {
    pub(crate) const TENANT: Self = Self { tenant: "acme", is_operator: false, manages_shared: false };
}
