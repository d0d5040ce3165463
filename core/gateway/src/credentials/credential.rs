//! What the API takes and shows of a credential.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::store::credentials::CredentialRow;
use crate::{
    base::{CredentialId, Result, Secret},
    settings::Secrets,
    vault::{PayloadColumn, PayloadKey},
};

/// A credential to store. Give exactly one field, the one that matches how the server authenticates.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NewCredential {
    /// The token, for a server whose `auth.type` is `bearer`.
    #[schema(value_type = Option<String>)]
    pub token: Option<Secret>,
    /// The HTTP headers, for a server whose `auth.type` is `headers`.
    #[schema(value_type = Option<std::collections::BTreeMap<String, String>>)]
    pub headers: Option<Secrets>,
    /// The template's variables, for a server that has a `template`.
    #[schema(value_type = Option<std::collections::BTreeMap<String, String>>)]
    pub variables: Option<Secrets>,
}

/// A stored credential. Its secret is never shown.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Credential {
    /// The credential's id. It changes whenever the credential is replaced.
    #[schema(value_type = String)]
    pub id: CredentialId,
    /// The name of the server that the credential is for.
    pub server: String,
    /// The end user who owns the credential. It is null for the tenant's own.
    pub user: Option<String>,
    /// `connected`; `expired` if the access token has expired and cannot be refreshed; or `failed` once the credential
    /// has been refused.
    pub state: &'static str,
    /// Why the credential has failed, if it has.
    pub detail: Option<String>,
    /// The OAuth scopes that were granted.
    pub scopes: Vec<String>,
    /// When the OAuth access token expires.
    pub expires_at: Option<DateTime<Utc>>,
    /// Whether Toolway can fetch a new access token when it needs one.
    pub refreshable: bool,
    /// When the credential was stored.
    pub created_at: DateTime<Utc>,
    /// When the credential was last refreshed or refused.
    pub updated_at: DateTime<Utc>,
}

/// Which credentials to list.
#[derive(Debug, Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct CredentialFilter {
    /// List only the credentials for this server.
    pub server: Option<String>,
    /// List only the credentials of this end user.
    pub user: Option<String>,
}

/// A credential that has stopped working.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct CredentialFailed {
    /// The name of the server that the credential is for.
    pub server: String,
    /// The end user who owns the credential. It is null for the tenant's own.
    pub user: Option<String>,
    /// Why the credential has failed.
    pub detail: String,
}

impl CredentialRow {
    pub(super) fn open_failure(&self, key: &PayloadKey) -> Result<Option<String>> {
        key.open_optional_text(PayloadColumn::CREDENTIAL_FAILURE.of(&self.id), self.failure.as_deref())
    }

    /// The credential as the API shows it.
    pub(super) fn into_shown(self, key: &PayloadKey) -> Result<Credential> {
        let detail = self.open_failure(key)?;
        let state = match self.expires_at {
            Some(end) if end <= Utc::now() && !self.refreshable => "expired",
            _ if detail.is_some() => "failed",
            _ => "connected",
        };
        Ok(Credential {
            id: self.id,
            server: self.server,
            user: Some(self.end_user).filter(|user| !user.is_empty()),
            state,
            detail,
            scopes: self.scopes,
            expires_at: self.expires_at,
            refreshable: self.refreshable,
            created_at: self.connected_at,
            updated_at: self.updated_at,
        })
    }
}
