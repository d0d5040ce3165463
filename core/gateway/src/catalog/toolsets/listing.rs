//! Puts a toolset's list together from the lists of its sources.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};

use super::definition::as_offered;
use crate::{
    access::Permit,
    base::{Code, Error, Result, Source, alias, digest, glob},
    catalog::{Catalogs, ServerError, Tool, ToolList},
    settings::Toolset,
};

/// How long a list waits.
#[derive(Clone, Copy)]
pub(crate) struct Deadlines {
    /// For one server, from when the node that holds its session has been found.
    pub(crate) per_server: Option<Duration>,
    /// For all sources of a toolset. One that is later is left out.
    pub(crate) toolset: Duration,
}

impl Deadlines {
    /// For a list that waits this long in all. A toolset gives up a little earlier, to contribute what it has by then.
    pub(crate) fn within(total: Duration) -> Self {
        Self { per_server: None, toolset: total.mul_f32(0.9) }
    }
}

/// What a toolset is made of now, whatever the caller's rights and the toolset's own pin.
pub(in crate::catalog) struct Contents {
    /// The lists of the sources that have answered.
    pub(super) sources: HashMap<String, Vec<Tool>>,
    /// Each tool with the position of its entry, in the order of the entries.
    pub(in crate::catalog) tools: Vec<(usize, Tool)>,
    /// The names that several entries offer. Such a tool is left out, since a call could reach the wrong server. The
    /// exception is a tool that has an entry of its own.
    pub(super) repeated: Vec<String>,
    pub(in crate::catalog) errors: Vec<ServerError>,
}

impl Catalogs {
    /// Boxed, because a source can be a toolset too.
    pub(in crate::catalog) fn contents(
        self: Arc<Self>,
        permit: Permit,
        deadlines: Deadlines,
    ) -> BoxFuture<'static, Result<Contents>> {
        async move {
            // This refuses a toolset that has grown too large through edits of the toolsets in it.
            permit.clone().sources()?;
            let toolset = permit.toolset().ok_or_else(|| Error::internal("the server is no toolset"))?;
            let (mut permits, mut errors) = (Vec::new(), Vec::new());
            for entry in toolset.one_entry_per_server() {
                match permit.clone().through(entry) {
                    Ok(source) => permits.push(source),
                    Err(error) => errors.push(ServerError::new(toolset.0[entry].server(), &error)),
                }
            }

            let inner = Deadlines { per_server: deadlines.per_server, ..Deadlines::within(deadlines.toolset) };
            let list = |source| self.clone().tool_list(source, inner).map_ok(|list| vec![list]);
            let lists = self.gather(permits, deadlines.toolset, list).await.without_failed_toolsets();
            errors.extend(lists.errors);
            let sources = lists.items.into_iter().map(|list| (list.server, list.permitted)).collect();
            Ok(Contents::new(&permit.server().name, toolset, sources, errors))
        }
        .boxed()
    }

    /// A toolset's tools, as the permit's caller sees them.
    pub(in crate::catalog) async fn list_toolset(
        self: Arc<Self>,
        permit: Permit,
        deadlines: Deadlines,
    ) -> Result<ToolList> {
        let Contents { sources, tools, errors, .. } = self.contents(permit.clone(), deadlines).await?;
        // An outage of the gateway is no fault of one source, and whoever asks may wait it out.
        if let Some(outage) = errors.iter().find(|error| error.code == Code::Unavailable) {
            return Err(outage.to_error());
        }

        let (caller, server) = (permit.caller(), permit.server());
        let is_permitted = |tool: &Tool| {
            let digest = std::cell::OnceCell::new();
            !server.settings.disabled_tools.matches_any_name(tool.names())
                && (!permit.hops().is_empty() || caller.may_call_through(tool.names()))
                && caller
                    .tenant
                    .pins
                    .admits(&server.name, &tool.name, || digest.get_or_init(|| digest::of(&tool.definition)))
        };
        let (permitted, withheld): (Vec<_>, Vec<_>) = tools.into_iter().map(|(_, tool)| tool).partition(is_permitted);
        Ok(ToolList {
            server: server.name.to_string(),
            instructions: server.settings.instructions.clone().filter(|_| !permitted.is_empty()),
            permitted,
            withheld: withheld.into_iter().map(|tool| tool.name).collect(),
            errors,
            has_failed: sources.is_empty(),
        })
    }
}

impl Contents {
    fn new(name: &str, toolset: Toolset, sources: HashMap<String, Vec<Tool>>, errors: Vec<ServerError>) -> Self {
        let mut tools = Vec::new();
        let mut displaced = Vec::new();
        for (index, entry) in toolset.0.iter().enumerate() {
            for source in sources.get(entry.server()).into_iter().flatten().filter(|it| glob(entry.pattern(), &it.name))
            {
                let offered_name = entry.offered_name(&source.name);
                if entry.is_wildcard() && !toolset.entries_for(offered_name).contains(&index) {
                    if !toolset.has_own_entry(entry.server(), &source.name) {
                        displaced.push(offered_name.to_owned());
                    }
                    continue;
                }
                let step = Source { server: source.server.clone(), tool: source.name.clone() };
                let tool = Tool {
                    server: name.to_owned(),
                    name: offered_name.to_owned(),
                    alias: alias::alias(name, offered_name),
                    definition: as_offered(toolset, entry, &source.definition),
                    sources: [step].into_iter().chain(source.sources.iter().cloned()).collect(),
                    known: None,
                };
                tools.push((index, tool));
            }
        }

        let mut counts = HashMap::<String, usize>::new();
        for (_, tool) in &tools {
            *counts.entry(tool.name.clone()).or_default() += 1;
        }
        tools.retain(|(_, tool)| counts[&tool.name] == 1);
        let mut repeated: Vec<_> =
            counts.into_iter().filter(|(_, count)| *count > 1).map(|(name, _)| name).chain(displaced).collect();
        repeated.sort();
        repeated.dedup();
        Self { sources, tools, repeated, errors }
    }
}

pub(super) fn repeated_name(name: &str) -> String {
    format!(
        "several entries of the toolset offer `{name:.200}`; narrow a pattern, or give a tool an entry with another `name`"
    )
}
