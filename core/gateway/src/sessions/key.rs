//! The key that identifies a session, and the groups whose caps it counts against.

use std::sync::Arc;

use crate::{
    access::{Caller, Permit},
    base::{Attributes, Name, TenantId, json, sha256_hex},
    settings::{Config, SessionScope},
};

/// Requests with equal keys share a session.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct SessionKey {
    pub(super) tenant: TenantId,
    pub(super) server: Name,
    /// The server's `session_revision`. No two servers have the same one.
    pub(super) revision: i64,
    /// `None` if the tenant's end users share the session.
    pub(super) user: Option<Arc<str>>,
    /// The `Toolway-Session` value.
    pub(super) conversation: Option<Arc<str>>,
    /// The MCP Apps settings that are declared to the server. It may offer other tools to a client that has them.
    pub(super) apps: Option<Arc<str>>,
    /// The caller's attributes, if the server is told who is calling.
    pub(super) attributes: Option<Attributes>,
    /// Whether the server is an OpenAPI service. Its "session" is only this node's cache of the caller's credential:
    /// it has no owner, is not listed, and counts against no limit on sessions.
    pub(super) is_openapi: bool,
}

impl SessionKey {
    pub(super) fn of(permit: &Permit, config: &Config) -> Self {
        let caller = permit.caller();
        let server = permit.server();
        // The server's template can have become `per_user` since the server was saved.
        let is_per_user = server.settings.session_scope == SessionScope::User || server.settings.is_per_user(config);
        let is_openapi = server.settings.is_openapi();
        // A pin has the tools that the server offers without MCP Apps, and would withhold any others.
        let declares_apps = caller.apps.is_some() && !is_openapi && !caller.tenant.pins.has(&server.name);

        Self {
            tenant: caller.tenant.id.clone(),
            server: server.name.clone(),
            revision: server.session_revision,
            user: if is_per_user { caller.user.clone() } else { None },
            conversation: if is_openapi { None } else { caller.conversation.clone() },
            apps: if declares_apps { caller.apps.clone() } else { None },
            attributes: server.settings.gets_identity().then(|| caller.attributes()),
            is_openapi,
        }
    }

    /// The user whose share of the node the session counts against, if `caller` opens it. A session with a
    /// `Toolway-Session` value always counts against its opener, because any user can open any number of those.
    pub(super) fn holder(&self, caller: &Caller) -> Option<Arc<str>> {
        if self.conversation.is_some() { caller.user.clone() } else { self.user.clone() }
    }

    /// A key that stays the same when the server is edited.
    pub(super) fn without_revision(&self) -> Self {
        Self { revision: 0, ..self.clone() }
    }

    /// The key as `placements` stores it, which keeps end users' ids out of that table. It leaves the revision out,
    /// and must be the same on every node and in every release.
    pub(super) fn digest(&self) -> String {
        let parts = json::to_text(&(&self.tenant, &self.server, &self.user, &self.conversation));
        let attributes = self.attributes.as_ref().map_or("", |attributes| attributes.as_json().as_str());
        sha256_hex(&(parts + self.apps.as_deref().unwrap_or_default() + attributes))
    }

    /// The groups that the session belongs to, the narrowest first.
    pub(super) fn groups(&self) -> impl Iterator<Item = CapGroup> {
        let of_user = self.user.clone().map(|user| CapGroup::User(self.tenant.clone(), user));
        let count = if self.is_openapi { 0 } else { 2 };
        of_user.into_iter().chain([CapGroup::Tenant(self.tenant.clone())]).take(count)
    }

    /// The group of one user of this key's tenant, or with `None` that of the whole tenant.
    pub(super) fn group_of(&self, user: Option<&Arc<str>>) -> CapGroup {
        match user {
            Some(user) => CapGroup::User(self.tenant.clone(), user.clone()),
            None => CapGroup::Tenant(self.tenant.clone()),
        }
    }
}

/// Sessions that count against the same cap.
#[derive(PartialEq, Eq, Hash)]
pub(super) enum CapGroup {
    User(TenantId, Arc<str>),
    Tenant(TenantId),
}

impl CapGroup {
    pub(super) fn contains(&self, key: &SessionKey) -> bool {
        match self {
            _ if key.is_openapi => false,
            Self::User(tenant, user) => key.user.as_ref() == Some(user) && key.tenant == *tenant,
            Self::Tenant(tenant) => key.tenant == *tenant,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(tenant: &str, user: Option<&str>) -> SessionKey {
        let server = "files".parse().unwrap();
        SessionKey {
            tenant: tenant.into(),
            server,
            revision: 7,
            user: user.map(Arc::from),
            conversation: None,
            apps: None,
            attributes: None,
            is_openapi: false,
        }
    }

    #[test]
    fn the_stored_digest_keeps_its_format() {
        assert_eq!(key("ten_a", Some("ann")).digest(), sha256_hex(r#"["ten_a","files","ann",null]"#));
    }

    #[test]
    fn a_users_group_has_only_that_user_of_that_tenant() {
        let group = CapGroup::User("ten_a".into(), "ann".into());
        let keys =
            [key("ten_a", Some("ann")), key("ten_a", Some("bob")), key("ten_a", None), key("ten_b", Some("ann"))];
        assert_eq!(keys.map(|key| group.contains(&key)), [true, false, false, false]);
    }
}
