//! A session's tools: fetching their list, and finding one of them for a call.

use std::sync::{Arc, OnceLock};

use ahash::HashMap;
use futures_util::FutureExt;
use tokio::time::Instant;
use toolway_mcp::{List, RawJson};
use toolway_openapi::Operation;

use super::{Catalogs, DeclaredArguments, cache::FetchedList, schemas::SchemaSource, search::Terms, visibility};
use crate::{
    access::Permit,
    base::{Age, Code, Error, Result, digest},
    sessions::SessionGuard,
};

const MAX_NAME_BYTES: usize = 1024;
/// The memory that a tool takes beside its definition.
const TOOL_OVERHEAD_BYTES: usize = 384;

/// One server's tools.
pub(crate) struct Tools {
    /// In the server's order.
    pub(crate) all: Vec<Arc<KnownTool>>,
    index_by_name: HashMap<String, usize>,
}

impl Tools {
    /// Leaves out the tools whose names cannot be used: Postgres cannot store a NUL, and a URL cannot have an empty or
    /// a very long name.
    pub(super) fn new(listed: impl Iterator<Item = KnownTool>) -> Self {
        let is_usable = |name: &str| !name.is_empty() && name.len() <= MAX_NAME_BYTES && !name.contains('\0');
        let all: Vec<_> = listed.filter(|known| is_usable(known.tool.name())).map(Arc::new).collect();
        let index_by_name =
            all.iter().enumerate().map(|(index, known)| (known.tool.name().to_owned(), index)).collect();
        Self { all, index_by_name }
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Arc<KnownTool>> {
        self.index_by_name.get(name).map(|index| &self.all[*index])
    }

    pub(super) fn bytes(&self) -> usize {
        self.all.iter().map(|known| known.tool.definition().as_bytes().len() + TOOL_OVERHEAD_BYTES).sum()
    }
}

/// A listed tool, with the facts about its definition that are computed once, when they are first needed.
pub(crate) struct KnownTool {
    pub(crate) tool: toolway_mcp::Tool,
    /// For an OpenAPI service: the operation that the definition was made from. A call uses this one even if the
    /// description has changed since the call was admitted.
    pub(crate) operation: Option<Arc<Operation>>,
    pub(super) search_terms: OnceLock<Arc<Terms>>,
    input_schema: OnceLock<Option<SchemaSource>>,
    declared_arguments: OnceLock<Box<DeclaredArguments>>,
    digest: OnceLock<String>,
    is_for_models: OnceLock<bool>,
}

impl KnownTool {
    pub(crate) fn new(tool: toolway_mcp::Tool) -> Self {
        Self {
            tool,
            operation: None,
            search_terms: OnceLock::new(),
            input_schema: OnceLock::new(),
            declared_arguments: OnceLock::new(),
            digest: OnceLock::new(),
            is_for_models: OnceLock::new(),
        }
    }

    pub(super) fn of_operation(operation: &Arc<Operation>, definition: RawJson) -> Self {
        Self {
            operation: Some(operation.clone()),
            ..Self::new(toolway_mcp::Tool::new(operation.name().to_owned(), definition))
        }
    }

    /// `false` for a tool that only its server's MCP App may call.
    pub(crate) fn is_for_models(&self) -> bool {
        *self.is_for_models.get_or_init(|| visibility::is_for_models(self.tool.definition()))
    }

    pub(super) fn input_schema(&self) -> Option<&SchemaSource> {
        self.input_schema.get_or_init(|| self.tool.definition().get("inputSchema").map(SchemaSource::new)).as_ref()
    }

    pub(crate) fn declared_arguments(&self) -> &DeclaredArguments {
        self.declared_arguments.get_or_init(|| Box::new(DeclaredArguments::of(self.tool.definition())))
    }

    pub(super) fn digest(&self) -> &str {
        self.digest.get_or_init(|| digest::of(self.tool.definition()))
    }

    /// Whether the permit's server is not pinned, or is pinned with this definition of the tool.
    pub(super) fn passes_pin(&self, permit: &Permit) -> bool {
        permit.caller().tenant.pins.admits(&permit.server().name, self.tool.name(), || self.digest())
    }
}

impl Catalogs {
    /// All tools of the session's server, whatever the caller's rights and the server's pin.
    pub(crate) async fn tools(self: &Arc<Self>, session: &SessionGuard, age: Age) -> Result<Arc<Tools>> {
        if session.server.settings.is_openapi() {
            return self.described_tools(session, age).await;
        }
        let fetch = || async {
            // Boxed as a trait object. Every call's future would otherwise nest too deeply for the compiler.
            let listing =
                session.read(List::Tools.method(), async |connection| connection.mcp()?.tools().await).boxed().await?;
            let tools = Arc::new(Tools::new(listing.items.into_iter().map(KnownTool::new)));

            let previous = self.tool_lists.peek(session, List::Tools).map(|cached| cached.content.all.clone());
            self.report_if_changed(session, previous, tools.all.clone());
            Ok(FetchedList { bytes: tools.bytes(), content: tools, ttl: listing.ttl })
        };
        Ok(self.tool_lists.get(session, List::Tools, age, fetch).await?.content.clone())
    }

    /// Whether the session is connected, and has a list of tools that its server has not called outdated.
    pub(crate) fn has_current_tools(&self, session: &SessionGuard) -> bool {
        self.tool_lists.has(session, List::Tools, Age::Any)
    }

    /// Finds a tool that the server's pin allows. If the cached list has none, it looks again in a new list.
    pub(crate) async fn find_tool(
        self: &Arc<Self>,
        permit: &Permit,
        session: &SessionGuard,
        name: &str,
        age: Age,
    ) -> Result<Arc<KnownTool>> {
        let server = &permit.server().name;
        let started = Instant::now();
        // A server need not say that it has changed a tool, so a pin is not checked against an expired list.
        let age = if matches!(age, Age::Any) && permit.caller().tenant.pins.has(server) { Age::Unexpired } else { age };

        let mut is_listed = false;
        for age in [age, Age::FetchedAfter(started)] {
            match self.tools(session, age).await?.get(name) {
                Some(known) if known.passes_pin(permit) => return Ok(known.clone()),
                found => is_listed = found.is_some(),
            }
        }
        if !is_listed {
            return Err(Error::not_found("tool", name));
        }

        Err(tool_changed(server))
    }
}

pub(super) fn tool_changed(server: &str) -> Error {
    let detail = format!(
        "the tool is new or has changed since its server was pinned; GET /v1/servers/{server}/pin shows the \
         difference, and a PUT with its `digest` accepts it"
    );
    Error::new(Code::ToolChanged, detail)
}

impl std::fmt::Debug for KnownTool {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.tool.fmt(formatter)
    }
}
