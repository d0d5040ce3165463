//! Sandboxes the child process of a template. The child can use the system's programs and libraries, the paths that its
//! template lists, and its own scratch folder. It cannot affect other processes, and its connections go through the
//! tenant's egress guard.

mod limits;
#[cfg(target_os = "linux")]
mod linux;
mod mark;
mod network;

use std::{path::PathBuf, sync::Arc};

#[cfg(target_os = "linux")]
pub(crate) use self::linux::confine;
pub(crate) use self::{
    limits::{Resources, Totals},
    mark::Mark,
    network::Network,
};

/// The files and the network that one child may use.
#[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only Linux has a sandbox"))]
pub(crate) struct Policy {
    pub(crate) read: Vec<PathBuf>,
    pub(crate) write: Vec<PathBuf>,
    pub(crate) network: Network,
    pub(crate) owner: Owner,
}

/// The tenant and template that a child runs for.
#[derive(Clone)]
#[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only Linux has a sandbox"))]
pub(crate) struct Owner {
    pub(crate) tenant: String,
    pub(crate) template: String,
    /// The tenant's egress guard, which also knows the operator's proxy.
    pub(crate) egress: Arc<toolway_egress::EgressPolicy>,
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn confine(_: &mut std::process::Command, _: Policy) -> Result<(), Box<dyn std::error::Error>> {
    Err("the sandbox needs Linux".into())
}
