//! MCP Apps at the endpoint for all servers. An app knows nothing of aliases: it calls its server's tools by their own
//! names, and its host finds it by a `ui://` URI that another server may use too.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;
use toolway_mcp::{List, RawJson};

use super::{directory::qualified, front::Guest};
use crate::{
    Error, Result,
    access::{Permit, Use},
    cache::Cache,
    catalog::{Entry, Gathered, is_for_apps},
};

pub(super) const SCHEME: &str = "ui://";
/// Where hosts looked for the URI before the extension was final.
const OLDER_KEY: &str = "ui/resourceUri";
/// How long an app's calls go by the last list, so that a slow server does not delay each of them.
const MEMORY_TIME: Duration = Duration::from_secs(60);

/// The names of the tools that each server's app may call, as a caller last listed them on this node.
pub(super) struct AppTools(Cache<String, Arc<Listed>>);

struct Listed {
    names: HashSet<String>,
    at: Instant,
}

impl AppTools {
    pub(super) fn new() -> Self {
        let bytes = |listed: &Arc<Listed>| 512 + listed.names.iter().map(|name| 48 + name.len()).sum::<usize>();
        Self(Cache::new(16 * 1024 * 1024, bytes))
    }

    fn key(permit: &Permit) -> String {
        let caller = permit.caller();
        format!("{} {} {} {}", &*caller.tenant.id, permit.server().revision, caller.mark(), caller.user_column())
    }

    fn get(&self, permit: &Permit) -> Option<Arc<Listed>> {
        self.0.peek(&Self::key(permit))
    }

    fn set(&self, permit: &Permit, names: HashSet<String>) {
        self.0.insert(Self::key(permit), Arc::new(Listed { names, at: Instant::now() }));
    }
}

/// The URI of the app that shows a tool's results.
pub(super) fn resource_of(tool: &RawJson) -> Option<String> {
    let meta = tool.get("_meta")?;
    meta.get("ui").and_then(|ui| ui.field("resourceUri")).or_else(|| meta.field(OLDER_KEY))
}

fn has_app(tool: &RawJson) -> bool {
    tool.get("_meta").is_some_and(|meta| meta.get_all(["ui", OLDER_KEY]).iter().any(Option::is_some))
}

/// Makes an app's URI name its server wherever the tools of two servers have the same one.
pub(super) fn qualify_shared_resources(tools: &mut [Entry]) {
    let uris: Vec<_> = tools.iter().map(|tool| resource_of(&tool.definition)).collect();
    let mut holders = HashMap::<_, HashSet<_>>::new();
    for (uri, tool) in uris.iter().zip(&*tools).filter_map(|(uri, tool)| Some((uri.as_ref()?, tool))) {
        holders.entry(uri).or_default().insert(tool.server.clone());
    }
    for (uri, Entry { server, definition, .. }) in uris.iter().zip(tools) {
        let Some((uri, mut meta)) = uri.as_ref().filter(|uri| holders[uri].len() > 1).zip(definition.get("_meta"))
        else {
            continue;
        };
        let uri = Some(RawJson::of(&qualified(server, uri)));
        if let Some(ui) = meta.get("ui").filter(|ui| ui.get("resourceUri").is_some()) {
            meta = meta.with("ui", Some(ui.with("resourceUri", uri.clone())));
        }
        if meta.get(OLDER_KEY).is_some() {
            meta = meta.with(OLDER_KEY, uri);
        }
        *definition = definition.with("_meta", Some(meta));
    }
}

impl Guest {
    /// Notes which of these tools apps may call. A server that has failed keeps those that it had, so that its app's calls
    /// do not go to another server's tool of the same name.
    pub(super) fn note_app_tools(&self, tools: &Gathered<Entry>) {
        let memory = &self.gateway.serving.app_tools;
        let mut by_server = BTreeMap::<&str, Vec<_>>::new();
        tools.items.iter().for_each(|tool| by_server.entry(&tool.server).or_default().push(tool));
        for permit in self.caller.permits(Use::SomeTools) {
            let server: &str = &permit.server().name;
            let names = match by_server.get(server) {
                Some(tools) if tools.iter().any(|tool| has_app(&tool.definition)) => {
                    tools.iter().filter(|tool| is_for_apps(&tool.definition)).map(|tool| tool.key.clone()).collect()
                }
                None if tools.errors.iter().any(|error| error.server == server) => {
                    memory.get(&permit).map(|listed| listed.names.clone()).unwrap_or_default()
                }
                _ => HashSet::new(),
            };
            memory.set(&permit, names);
        }
    }

    /// The server whose app may call a tool by this name.
    pub(super) async fn find_for_app(&self, name: &str) -> Result<String> {
        let (memory, permits) = (&self.gateway.serving.app_tools, self.caller.permits(Use::SomeTools));
        let holders = || -> Vec<String> {
            let has_it = |permit: &&Permit| memory.get(permit).is_some_and(|listed| listed.names.contains(name));
            permits.iter().filter(has_it).map(|permit| permit.server().name.to_string()).collect()
        };
        let is_fresh = |permit| memory.get(permit).is_some_and(|listed| listed.at.elapsed() < MEMORY_TIME);
        if !permits.iter().all(is_fresh) || holders().len() != 1 {
            self.note_app_tools(&self.gateway.entries(&self.caller, None, List::Tools).await?);
        }
        match &holders()[..] {
            [server] => Ok(server.clone()),
            [] => Err(Error::not_found("tool", name)),
            [first, second, ..] => Err(Error::invalid(format!(
                "the apps of `{first}` and `{second}` both have the tool `{name}`; use its alias, or connect to /mcp/{first}"
            ))),
        }
    }
}
