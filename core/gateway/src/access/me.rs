use serde::Serialize;
use utoipa::ToSchema;

use super::{Caller, Overseer, Scope};

/// Whom a request's key or token stands for.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Me {
    /// Whether it is the operator's token.
    pub operator: bool,
    /// The tenant. An operator who names none has none.
    pub tenant: Option<String>,
    /// The end user.
    pub user: Option<String>,
    /// What it may do.
    #[schema(value_type = Vec<String>)]
    pub scopes: Vec<Scope>,
}

impl Overseer {
    /// Tells it who it is.
    pub fn me(&self) -> Me {
        let (caller, all) = (self.0.as_ref(), [Scope::Call, Scope::Run, Scope::Approve, Scope::Manage]);
        Me {
            operator: caller.is_none_or(Caller::is_operator),
            tenant: caller.map(|caller| caller.tenant().to_owned()),
            user: caller.and_then(|caller| caller.user.as_deref()).map(str::to_owned),
            scopes: all.into_iter().filter(|scope| caller.is_none_or(|caller| caller.has(*scope))).collect(),
        }
    }
}
