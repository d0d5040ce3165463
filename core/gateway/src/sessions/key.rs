//! What sets a session apart from all others, and the groups that it counts in.

use std::sync::Arc;

use crate::{
    Config, Name,
    access::{self, Permit},
    db,
    servers::SessionScope,
    tenants::TenantId,
};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub(super) tenant: TenantId,
    pub(super) server: Name,
    pub(super) revision: i64,
    pub(super) user: Option<Arc<str>>,
    pub(super) conversation: Option<Arc<str>>,
    /// The settings of MCP Apps that the server is told. It may offer other tools to a client that declares them.
    pub(super) apps: Option<Arc<str>>,
}

impl Key {
    pub(super) fn of(permit: &Permit, config: &Config) -> Self {
        let (caller, server) = (permit.caller(), permit.server());
        // A template can have become `per_user` since the server was saved.
        let is_users = server.settings.session_scope == SessionScope::User || server.settings.is_per_user(config);
        Self {
            tenant: caller.tenant.id.clone(),
            server: server.name.clone(),
            revision: server.session_revision,
            user: caller.user.clone().filter(|_| is_users),
            conversation: caller.conversation.clone(),
            // A pin has the tools that the server offers without the extension, and would withhold any others.
            apps: caller.apps.as_ref().filter(|_| !caller.tenant.pins.has(&server.name)).cloned(),
        }
    }

    pub(super) fn of_any_revision(&self) -> Self {
        Self { revision: 0, ..self.clone() }
    }

    /// The same on every node and in every release. The table so holds no user's id.
    pub(super) fn digest(&self) -> String {
        let parts = db::json(&(&self.tenant, &self.server, &self.user, &self.conversation));
        access::hash(&(parts + self.apps.as_deref().unwrap_or_default()))
    }

    pub(super) fn groups(&self) -> impl Iterator<Item = Group> {
        let users = self.user.clone().map(|user| Group::User(self.tenant.clone(), user));
        users.into_iter().chain([Group::Tenant(self.tenant.clone()), Group::Node])
    }

    /// The group that a cap on the sessions of `user`, or of the whole tenant, is about.
    pub(super) fn group(&self, user: Option<&Arc<str>>) -> Group {
        user.map_or_else(|| Group::Tenant(self.tenant.clone()), |user| Group::User(self.tenant.clone(), user.clone()))
    }
}

/// Sessions that share a cap.
#[derive(PartialEq, Eq, Hash)]
pub(super) enum Group {
    User(TenantId, Arc<str>),
    Tenant(TenantId),
    Node,
}

impl Group {
    pub(super) fn has(&self, key: &Key) -> bool {
        match self {
            Self::User(tenant, user) => key.user.as_ref() == Some(user) && key.tenant == *tenant,
            Self::Tenant(tenant) => key.tenant == *tenant,
            Self::Node => true,
        }
    }
}
