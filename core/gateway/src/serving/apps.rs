//! MCP Apps at the endpoint for all servers.
//!
//! An app knows nothing of aliases, so it calls its server's tools by their own names. Its host loads it from a `ui://`
//! URI, which another server may use too.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;
use toolway_mcp::{List, RawJson};

use super::{directory::qualified_uri, handler::RequestContext};
use crate::{
    access::{Permit, Use},
    base::{Cache, Error, Result},
    catalog::{Entry, Gathered, is_for_apps},
};

pub(super) const SCHEME: &str = "ui://";
/// The member of `_meta` in which hosts looked for an app's URI before the extension was final.
const LEGACY_URI_KEY: &str = "ui/resourceUri";
/// How long an app's calls rely on the last list, so that a slow server does not delay each of them.
const FRESH_FOR: Duration = Duration::from_secs(60);

/// For each caller and server, the tools that the server's app may call, as they were last listed on this node.
pub(super) struct AppToolCache(Cache<String, Arc<AppTools>>);

struct AppTools {
    names: HashSet<String>,
    listed_at: Instant,
}

impl AppToolCache {
    pub(super) fn new() -> Self {
        let bytes = |tools: &Arc<AppTools>| 512 + tools.names.iter().map(|name| 48 + name.len()).sum::<usize>();
        Self(Cache::new(16 * 1024 * 1024, bytes))
    }

    fn key(permit: &Permit) -> String {
        let caller = permit.caller();
        format!(
            "{} {} {} {}",
            caller.tenant.id,
            permit.server().revision,
            caller.visibility_tag(),
            caller.user_column()
        )
    }

    fn get(&self, permit: &Permit) -> Option<Arc<AppTools>> {
        self.0.peek(&Self::key(permit))
    }

    fn set(&self, permit: &Permit, names: HashSet<String>) {
        self.0.insert(Self::key(permit), Arc::new(AppTools { names, listed_at: Instant::now() }));
    }
}

/// The URI of the app that shows a tool's results.
pub(super) fn app_uri(tool: &RawJson) -> Option<String> {
    let meta = tool.get("_meta")?;
    meta.get("ui").and_then(|ui| ui.field("resourceUri")).or_else(|| meta.field(LEGACY_URI_KEY))
}

fn mentions_app(tool: &RawJson) -> bool {
    tool.get("_meta").is_some_and(|meta| meta.get_all(["ui", LEGACY_URI_KEY]).iter().any(Option::is_some))
}

/// Qualifies an app's URI in the tools' definitions wherever the tools of two servers have the same one.
pub(super) fn qualify_shared_app_uris(tools: &mut [Entry]) {
    let uris: Vec<_> = tools.iter().map(|tool| app_uri(&tool.definition)).collect();
    let mut servers_by_uri = HashMap::<_, HashSet<_>>::new();
    for (uri, tool) in uris.iter().zip(&*tools) {
        if let Some(uri) = uri {
            servers_by_uri.entry(uri).or_default().insert(tool.server.clone());
        }
    }

    for (uri, tool) in uris.iter().zip(tools) {
        if let Some(uri) = uri
            && servers_by_uri[uri].len() > 1
        {
            tool.definition = with_app_uri(&tool.definition, &qualified_uri(&tool.server, uri));
        }
    }
}

/// Replaces the app's URI in each of the two places where the definition has one.
fn with_app_uri(definition: &RawJson, uri: &str) -> RawJson {
    let Some(mut meta) = definition.get("_meta") else { return definition.clone() };
    let uri = RawJson::of(&uri);
    if let Some(ui) = meta.get("ui").filter(|ui| ui.get("resourceUri").is_some()) {
        meta = meta.with("ui", Some(ui.with("resourceUri", Some(uri.clone()))));
    }
    if meta.get(LEGACY_URI_KEY).is_some() {
        meta = meta.with(LEGACY_URI_KEY, Some(uri));
    }
    definition.with("_meta", Some(meta))
}

impl RequestContext {
    /// Remembers which of these tools apps may call. A server that has failed keeps the tools that it had, so that its
    /// app's calls do not go to another server's tool of the same name.
    pub(super) fn remember_app_tools(&self, listed: &Gathered<Entry>) {
        let cache = &self.serving.app_tools;
        let mut by_server = BTreeMap::<&str, Vec<_>>::new();
        for tool in &listed.items {
            by_server.entry(&tool.server).or_default().push(tool);
        }

        for permit in self.caller.permits(Use::SomeTools) {
            let server: &str = &permit.server().name;
            let names = match by_server.get(server) {
                Some(tools) if tools.iter().any(|tool| mentions_app(&tool.definition)) => {
                    tools.iter().filter(|tool| is_for_apps(&tool.definition)).map(|tool| tool.key.clone()).collect()
                }
                None if listed.errors.iter().any(|error| error.server == server) => {
                    cache.get(&permit).map(|tools| tools.names.clone()).unwrap_or_default()
                }
                _ => HashSet::new(),
            };
            cache.set(&permit, names);
        }
    }

    /// The one server whose app may call a tool with this name.
    pub(super) async fn find_server_of_app_tool(&self, name: &str) -> Result<String> {
        let cache = &self.serving.app_tools;
        let permits = self.caller.permits(Use::SomeTools);
        let servers_with_tool = || -> Vec<String> {
            let has_tool = |permit: &&Permit| cache.get(permit).is_some_and(|tools| tools.names.contains(name));
            permits.iter().filter(has_tool).map(|permit| permit.server().name.to_string()).collect()
        };

        let is_fresh = |permit| cache.get(permit).is_some_and(|tools| tools.listed_at.elapsed() < FRESH_FOR);
        if !permits.iter().all(is_fresh) || servers_with_tool().len() != 1 {
            self.remember_app_tools(&self.serving.catalogs.entries(&self.caller, None, List::Tools).await?);
        }

        match &servers_with_tool()[..] {
            [server] => Ok(server.clone()),
            [] => Err(Error::not_found("tool", name)),
            [first, second, ..] => Err(Error::invalid(format!(
                "the apps of `{first}` and `{second}` both have the tool `{name}`; use its alias, or connect to /mcp/{first}"
            ))),
        }
    }
}
