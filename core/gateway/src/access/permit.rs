//! The check that a caller may use a server, and the proof that it has passed.

use std::sync::Arc;

use super::{Caller, Hop};
use crate::{
    base::{Error, Result},
    settings::StoredServer,
};

/// What a caller wants to use a server for.
#[derive(Clone, Copy)]
pub(crate) enum Use<'a> {
    /// Whichever of the server's tools the caller may call, as for a listing.
    SomeTools,
    Tool(&'a str),
    /// Resources, prompts and completions.
    Content,
    /// Testing the connection. This is allowed for a disabled server too.
    Check,
}

/// Proof that a caller may use a server. Only [`Caller::permit`] creates one, and only a permit for a toolset leads on
/// to the toolset's sources.
#[derive(Clone)]
pub(crate) struct Permit {
    pub(super) caller: Caller,
    pub(super) server: Arc<StoredServer>,
    /// The toolsets that have led to the server, the outermost first. The caller may have no right to it otherwise.
    pub(super) hops: Vec<Hop>,
}

impl Permit {
    pub(crate) fn caller(&self) -> &Caller {
        &self.caller
    }

    pub(crate) fn server(&self) -> &Arc<StoredServer> {
        &self.server
    }

    /// Whether the caller's rights and the server's settings both allow this tool. The rights to a toolset's tools are
    /// checked where the toolset's list is put together.
    pub(crate) fn covers(&self, tool: &str) -> bool {
        // A toolset's `disabled_tools` are checked once the tool's names at its sources are known.
        let is_disabled = self.toolset().is_none() && self.server.disables(tool);
        (!self.hops.is_empty() || self.caller.may_call(&self.server.name, tool)) && !is_disabled
    }

    /// Whether the caller may use the server's resources and prompts.
    pub(crate) fn covers_content(&self) -> bool {
        self.hops.is_empty() && self.caller.all_tool_layers(|layer| layer.allows_server(&self.server.name))
    }
}

impl Caller {
    /// Every refusal is `not_found`, so that a caller cannot tell what is hidden from what does not exist.
    pub(crate) fn permit(&self, name: &str, wanted: Use) -> Result<Permit> {
        let not_found = || Error::not_found("server", name);
        let server = self.tenant.servers.get(name).ok_or_else(not_found)?;
        if !self.may_see(name) || self.endpoint_names(name) == Some(false) {
            return Err(not_found());
        }

        let permit = Permit { caller: self.clone(), server: server.clone(), hops: Vec::new() };
        match wanted {
            Use::Check => Ok(permit),
            _ if server.settings.disabled => Err(not_found().append(" in use; it is disabled")),
            Use::Tool(tool) if !permit.covers(tool) => Err(Error::not_found("tool", tool)),
            Use::Content if !permit.covers_content() => {
                Err(not_found().append(&format!(" for this key; resources and prompts need `{name}.*`")))
            }
            _ => Ok(permit),
        }
    }

    /// A permit for each server that allows this use, in the order of their names. A toolset repeats other servers'
    /// tools, so it is left out unless the caller's `allowed_tools` name it.
    pub(crate) fn permits(&self, wanted: Use) -> Vec<Permit> {
        self.permits_including(wanted, |_| false)
    }

    /// Like [`Caller::permits`], and with the toolsets that a request names.
    pub(crate) fn permits_including(&self, wanted: Use, is_named: impl Fn(&str) -> bool) -> Vec<Permit> {
        let is_listed = |server: &&Arc<StoredServer>| {
            server.settings.tools.is_none()
                || is_named(&server.name)
                || self.endpoint_names(&server.name) == Some(true)
                || self.tool_layers().any(|it| it.names(&server.name))
        };
        let listed = self.tenant.servers.values().filter(is_listed);
        listed.filter_map(|server| self.permit(&server.name, wanted).ok()).collect()
    }

    /// Whether the server is among [`Caller::only_servers`]. It is `None` if there is no such list.
    fn endpoint_names(&self, server: &str) -> Option<bool> {
        Some(self.only_servers.as_ref()?.iter().any(|name| name.as_str() == server))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        settings::{Server, Tenant},
        tenants::TenantSnapshot,
    };

    fn caller(layers: &[&[&str]]) -> Caller {
        let tenant = TenantSnapshot::for_test(Tenant::default())
            .with_server("crm", Server::from_json(json!({"builtin": "demo", "disabled_tools": ["drop"]})))
            .with_server("old", Server::from_json(json!({"builtin": "demo", "disabled": true})));
        Caller::for_test(tenant).with_token(json!({"scopes": ["call"], "tools": layers}))
    }

    #[test]
    fn a_hidden_server_looks_like_a_missing_one() {
        let error = caller(&[&["old.*"]]).permit("crm", Use::Check).err().unwrap();
        assert_eq!(error.detail, "there is no server `crm`");
    }

    #[test]
    fn a_tool_must_be_allowed_by_every_layer() {
        let caller = caller(&[&["crm.read", "crm.write"], &["crm.read", "crm.list"]]);
        let is_allowed = |tool| caller.permit("crm", Use::Tool(tool)).is_ok();
        assert_eq!(["read", "write", "list"].map(is_allowed), [true, false, false]);
    }

    #[test]
    fn a_disabled_tool_is_refused_to_an_unrestricted_caller() {
        let is_allowed = |tool| caller(&[]).permit("crm", Use::Tool(tool)).is_ok();
        assert_eq!(["read", "drop"].map(is_allowed), [true, false]);
    }

    #[test]
    fn a_disabled_server_can_only_be_checked() {
        let is_allowed = |wanted| caller(&[]).permit("old", wanted).is_ok();
        assert_eq!([Use::Check, Use::SomeTools, Use::Content].map(is_allowed), [true, false, false]);
    }

    #[test]
    fn resources_and_prompts_need_the_whole_server() {
        assert!(caller(&[&["crm.*"]]).permit("crm", Use::Content).is_ok());
        assert!(caller(&[&["crm.read"]]).permit("crm", Use::Content).is_err());
    }
}
