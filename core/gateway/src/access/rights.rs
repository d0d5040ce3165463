//! What a key or token may do, and the rule that it never has more than its maker.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::{Caller, Patterns, Scope, ToolPatterns};
use crate::{Error, Result, names};

const MAX_LAYERS: usize = 8;

/// A maker's restrictions stay as layers under the new ones, and all of them must allow.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Rights {
    pub(super) scopes: Vec<Scope>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) tools: Vec<ToolPatterns>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) models: Vec<Patterns>,
}

impl Rights {
    pub(super) fn is_unrestricted(&self) -> bool {
        self.tools.is_empty() && self.models.is_empty()
    }
}

/// What is asked for a new key or token.
pub(super) struct Wish {
    pub(super) user: Option<String>,
    pub(super) scopes: Option<Vec<Scope>>,
    pub(super) tools: Option<ToolPatterns>,
    pub(super) models: Option<Patterns>,
}

impl Caller {
    /// The user and rights of a key or token that this caller makes. It keeps the layers of the caller's token, and
    /// those in `inherited`.
    pub(super) fn grant(&self, wish: Wish, inherited: Option<&Rights>) -> Result<(Option<Arc<str>>, Rights)> {
        self.require(Scope::Manage)?;
        let named = wish.user.as_deref().map(|user| names::label("`user`", user)).transpose()?;
        if named.is_some() && self.user.is_some() && named != self.user {
            return Err(Error::forbidden("whoever acts as a user cannot make a key or token for another"));
        }
        let user = named.or_else(|| self.user.clone());
        let defaults = [Scope::Call, Scope::Run, Scope::Approve, Scope::Manage].into_iter();
        let defaults = defaults.take(if user.is_some() { 2 } else { 4 }).filter(|scope| self.has(*scope));
        let mut scopes = wish.scopes.unwrap_or_else(|| defaults.collect());
        scopes.sort();
        scopes.dedup();
        if user.is_some() && scopes.contains(&Scope::Manage) {
            return Err(Error::invalid("a key or token that is bound to a user cannot have the scope `manage`"));
        }
        scopes.iter().try_for_each(|scope| self.require(*scope))?;
        let layers = || inherited.into_iter().chain(self.token.iter().flat_map(|token| &token.rights));
        let tools: Vec<_> = layers().flat_map(|it| it.tools.clone()).chain(wish.tools).collect();
        let models: Vec<_> = layers().flat_map(|it| it.models.clone()).chain(wish.models).collect();
        if tools.len().max(models.len()) > MAX_LAYERS {
            return Err(Error::invalid(format!("restricted keys can make each other only {MAX_LAYERS} deep")));
        }
        Ok((user, Rights { scopes, tools, models }))
    }

    /// When its key or its token runs out, whichever is first.
    pub(super) fn expires_at(&self) -> Option<DateTime<Utc>> {
        let of_key = self.key.as_ref().and_then(|key| key.expires_at);
        of_key.into_iter().chain(self.token.as_ref().map(|token| token.expires_at)).min()
    }
}
