//! Confines a template's child. It can use the system's programs and libraries, the paths that its template lists and
//! its own scratch folder. It cannot touch other processes, and its connections pass the tenant's egress guard.

mod limits;
#[cfg(target_os = "linux")]
mod linux;
mod network;

use std::{path::PathBuf, sync::Arc};

#[cfg(target_os = "linux")]
pub(super) use self::linux::confine;
pub(super) use self::{limits::Resources, network::Network};

/// What one child may reach.
#[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only Linux has a sandbox"))]
pub(super) struct Policy {
    pub(super) read: Vec<PathBuf>,
    pub(super) write: Vec<PathBuf>,
    pub(super) network: Network,
    pub(super) owner: Owner,
}

/// Whom a child runs for.
#[derive(Clone)]
#[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only Linux has a sandbox"))]
pub(super) struct Owner {
    pub(super) tenant: String,
    pub(super) template: String,
    /// The tenant's egress guard, and the operator's proxy.
    pub(super) egress: Arc<toolway_egress::Gate>,
}

#[cfg(not(target_os = "linux"))]
pub(super) fn confine(_: &mut std::process::Command, _: Policy) -> Result<(), Box<dyn std::error::Error>> {
    Err("the sandbox needs Linux".into())
}
