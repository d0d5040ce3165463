//! What servers offer: tools, resources and prompts.
//!
//! - A list is cached under the connection that fetched it, so it is never shown to a caller with another credential.
//! - A list is fetched again when its server says that it has changed, when it expires, or when a tool is not in it.
//! - In a list across servers, a server that fails or is slow loses only its own entries, and is named in `errors`.
//! - An OpenAPI service's list comes from its description, and all who may see that share it.
//! - A toolset's list is made of its sources' lists, and follows them.
//! - A pinned server's tool is listed and called only while its definition is the pinned one. The same holds for the
//!   server's instructions.

mod cache;
mod changes;
mod check;
mod gather;
mod instructions;
mod items;
mod lists;
mod openapi;
mod pins;
mod prefetch;
mod requests;
mod schemas;
mod search;
mod store;
mod tools;
mod toolsets;
mod visibility;

use std::sync::Arc;

use self::{cache::ListCache, gather::MissedTurns, prefetch::Prefetches, toolsets::Choices};
pub use self::{
    changes::ToolsChanged,
    check::{Check, SkippedOperation, Stage},
    items::{Catalog, Prompt, Resource, ServerError, Tool},
    pins::{InstructionsDifference, NewPin, Pin, ToolDifference},
};
pub(crate) use self::{
    check::CheckServer,
    gather::Gathered,
    instructions::{instruction_paragraphs, permitted_instructions},
    items::Entry,
    pins::FetchOffer,
    requests::{GetTool, ListItems, ListTools, ToolList},
    schemas::Schemas,
    search::meta_tools,
    tools::KnownTool,
    toolsets::{
        Deadlines, DeclaredArguments, ensure_toolsets_pins_allow, fix_arguments, is_hidden_argument,
        offered_definition, without_hidden_arguments,
    },
    visibility::{is_for_apps, is_for_models},
};
use crate::{
    base::{Lifecycle, Result, TenantId},
    cluster::Cluster,
    credentials::Credentials,
    descriptions::Descriptions,
    sessions::{SessionEvent, Sessions},
    store::Db,
    tenants::Tenants,
};

/// The cached lists of this node's connections, and the operations that read and pin them.
pub struct Catalogs {
    lifecycle: Arc<Lifecycle>,
    db: Arc<Db>,
    cluster: Arc<Cluster>,
    tenants: Arc<Tenants>,
    credentials: Arc<Credentials>,
    descriptions: Arc<Descriptions>,
    sessions: Arc<Sessions>,
    tool_lists: ListCache<Arc<tools::Tools>>,
    described_tools: openapi::ToolsCache,
    search_index: search::Index,
    /// Resources, resource templates and prompts.
    other_lists: ListCache<Vec<toolway_mcp::RawJson>>,
    prefetches: Prefetches,
    missed_turns: MissedTurns,
    choices: Choices,
    pub(crate) schemas: Schemas,
}

const MIB: u64 = 1024 * 1024;

impl Catalogs {
    pub(crate) fn new(
        lifecycle: Arc<Lifecycle>,
        db: Arc<Db>,
        cluster: Arc<Cluster>,
        tenants: Arc<Tenants>,
        credentials: Arc<Credentials>,
        descriptions: Arc<Descriptions>,
        sessions: Arc<Sessions>,
    ) -> Arc<Self> {
        Arc::new(Self {
            lifecycle,
            db,
            cluster,
            tenants,
            credentials,
            descriptions,
            sessions,
            described_tools: openapi::ToolsCache::new(),
            search_index: search::Index::new(),
            tool_lists: ListCache::new(256 * MIB),
            other_lists: ListCache::new(128 * MIB),
            prefetches: Prefetches::default(),
            missed_turns: MissedTurns::new(),
            choices: Choices::new(),
            schemas: Schemas::new(),
        })
    }

    pub(crate) fn on_session_event(self: &Arc<Self>, event: SessionEvent) {
        match event {
            SessionEvent::ConnectionClosed(serial) => {
                self.tool_lists.remove_connection(serial);
                self.other_lists.remove_connection(serial);
            }
            SessionEvent::ToolsChanged(session, handling) => self.relist_for_webhooks(session, handling),
        }
    }

    /// Deletes what is stored about the tool lists that an end user has seen.
    pub(crate) async fn delete_user(&self, tenant: &TenantId, user: &str) -> Result<()> {
        store::delete_user(&self.db, tenant, user).await
    }
}
