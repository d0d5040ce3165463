//! The caller of the routes that the operator may use without naming a tenant.

use serde::Serialize;
use utoipa::ToSchema;

use super::Caller;
use crate::{base::Attributes, settings::Scope};

/// The reader of the audit log or of usage. A caller sees its own tenant, and the operator sees all tenants.
pub struct Viewer(pub(super) Option<Caller>);

/// The identity behind a request's key or token.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Me {
    /// Whether the request has the operator's token.
    pub operator: bool,
    /// The tenant that the request acts for. It is null if the operator names none.
    pub tenant: Option<String>,
    /// The end user that the request acts as.
    pub user: Option<String>,
    /// The scopes of the key or token.
    #[schema(value_type = Vec<String>)]
    pub scopes: Vec<Scope>,
    /// The caller's attributes. They are left out if there are none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attributes: Option<Attributes>,
}

impl Viewer {
    /// `None` for the operator who has named no tenant.
    pub(crate) fn caller(&self) -> Option<&Caller> {
        self.0.as_ref()
    }

    /// Describes who is asking.
    pub fn me(&self) -> Me {
        let Some(caller) = self.caller() else {
            return Me { operator: true, tenant: None, user: None, scopes: Scope::ALL.to_vec(), attributes: None };
        };
        Me {
            operator: caller.is_operator(),
            tenant: Some(caller.tenant().to_owned()),
            user: caller.user.as_deref().map(str::to_owned),
            scopes: Scope::ALL.iter().copied().filter(|scope| caller.has(*scope)).collect(),
            attributes: Some(caller.attributes()).filter(|attributes| !attributes.is_empty()),
        }
    }
}
