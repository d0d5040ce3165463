//! A caller's rights through toolsets.
//!
//! The caller must be allowed the toolset's tool. It need not be allowed the source, but an exception for the source's
//! tool in its `allowed_tools` still holds.

use std::sync::Arc;

use super::{Caller, Permit, Use};
use crate::{
    base::{Code, Error, Name, Patterns, Result, Source},
    settings::{Scope, Server, StoredServer, Toolset, ToolsetEntry},
};

/// How many toolsets may lie between a caller and a server.
const MAX_DEPTH: usize = 4;
/// The most servers that a toolset may be made of, counting those of the toolsets in it.
const MAX_SOURCES: usize = 256;

/// A toolset on the way to a server, and its entry that leads on.
#[derive(Clone)]
pub(crate) struct Hop {
    pub(crate) toolset: Arc<StoredServer>,
    entry: usize,
}

impl Hop {
    pub(crate) fn entries(&self) -> Toolset<'_> {
        Toolset(self.toolset.settings.tools.as_deref().unwrap_or_default())
    }

    pub(crate) fn entry(&self) -> &ToolsetEntry {
        &self.entries().0[self.entry]
    }
}

impl Permit {
    pub(crate) fn hops(&self) -> &[Hop] {
        &self.hops
    }

    pub(crate) fn toolset(&self) -> Option<Toolset<'_>> {
        self.server.settings.toolset()
    }

    pub(crate) fn toolset_names(&self) -> Vec<Name> {
        self.hops.iter().map(|hop| hop.toolset.name.clone()).collect()
    }

    /// The server that the caller has named.
    pub(crate) fn named_server(&self) -> &Arc<StoredServer> {
        self.hops.first().map_or(&self.server, |hop| &hop.toolset)
    }

    /// Each server on the way, with its own name for the tool that the caller names `tool`. The last is this permit's.
    fn path<'a>(&'a self, tool: &'a str) -> impl Iterator<Item = (&'a StoredServer, &'a str)> + Clone {
        let next =
            |(index, name): &(usize, &'a str)| Some((index + 1, self.hops.get(*index)?.entry().source_name(name)));
        std::iter::successors(Some((0, tool)), next)
            .map(|(index, name)| (&**self.hops.get(index).map_or(&self.server, |hop| &hop.toolset), name))
    }

    /// Like [`Permit::path`], with the servers' names.
    pub(crate) fn names<'a>(&'a self, tool: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> + Clone {
        self.path(tool).map(|(server, tool)| (server.name.as_str(), tool))
    }

    /// Whether a list in the settings of some server on the way matches the tool. A toolset's list may name the tool as
    /// the toolset does, or as any of its sources does.
    pub(crate) fn is_listed_in(&self, list: fn(&Server) -> &Patterns, tool: &str) -> bool {
        let mut servers = self.path(tool).map(|(server, _)| server).enumerate();
        servers.any(|(index, server)| list(&server.settings).matches_any_name(self.names(tool).skip(index)))
    }

    /// The name that this permit's server has for the tool that the caller names `tool`.
    pub(crate) fn own_name<'a>(&'a self, tool: &'a str) -> &'a str {
        self.hops.iter().fold(tool, |name, hop| hop.entry().source_name(name))
    }

    /// `None` if the caller has named this permit's server itself.
    pub(crate) fn source(&self, tool: &str) -> Option<Source> {
        let source = || Source { server: self.server.name.to_string(), tool: self.own_name(tool).to_owned() };
        (!self.hops.is_empty()).then(source)
    }

    /// The permit for the server of one of this toolset's entries.
    pub(crate) fn through(mut self, entry: usize) -> Result<Self> {
        self.hops.push(Hop { toolset: self.server.clone(), entry });
        let name = self.hops[self.hops.len() - 1].entry().server();
        if self.hops.len() > MAX_DEPTH || self.hops.iter().any(|hop| *hop.toolset.name == *name) {
            return Err(bad_nesting(self.hops.iter().map(|hop| hop.toolset.name.as_str()).chain([name])));
        }

        let server = self.caller.tenant.servers.get(name).ok_or_else(|| Error::not_found("server", name))?;
        if server.settings.disabled {
            return Err(Error::not_found("server", name).append(" in use; it is disabled"));
        }
        self.server = server.clone();
        Ok(self)
    }

    /// Checks the rights to a tool, once the permit has been led to the tool's source.
    pub(crate) fn for_tool(self, tool: &str) -> Result<Self> {
        let is_disabled = self.is_listed_in(|server| &server.disabled_tools, tool);
        if is_disabled || !self.caller.may_call_through(self.names(tool)) {
            return Err(Error::not_found("tool", tool));
        }
        Ok(self)
    }

    /// A permit for each real server behind this one, which is this one unless it is a toolset. A source that is
    /// missing or disabled is left out.
    pub(crate) fn sources(self) -> Result<Vec<Self>> {
        let mut sources = Vec::new();
        let mut unvisited = vec![self];
        let mut visits = 0..=MAX_SOURCES;
        while let Some(permit) = unvisited.pop() {
            visits.next().ok_or_else(too_many_sources)?;
            match permit.toolset() {
                Some(toolset) => {
                    unvisited.extend(toolset.one_entry_per_server().filter_map(|it| permit.clone().through(it).ok()));
                }
                None => sources.push(permit),
            }
        }
        Ok(sources)
    }
}

impl Caller {
    /// The permit that another node, or an earlier request, had for `server` through these toolsets.
    pub(crate) fn permit_through(&self, toolsets: &[Name], server: &str, wanted: Use) -> Result<Permit> {
        let Some((outermost, inner)) = toolsets.split_first() else { return self.permit(server, wanted) };
        let mut permit = self.permit(outermost, wanted)?;
        for next in inner.iter().map(Name::as_str).chain([server]) {
            let entry = permit.toolset().and_then(|toolset| {
                let entries = match wanted {
                    Use::Tool(tool) => toolset.entries_for(permit.own_name(tool)),
                    Use::SomeTools => toolset.one_entry_per_server().collect(),
                    Use::Content | Use::Check => Vec::new(),
                };
                entries.into_iter().find(|entry| toolset.0[*entry].server() == next)
            });
            let changed = || Error::new(Code::Conflict, "the toolset has been changed; make the call again");
            permit = permit.through(entry.ok_or_else(changed)?)?;
        }
        if let Use::Tool(tool) = wanted { permit.for_tool(tool) } else { Ok(permit) }
    }

    /// Whether the caller may call a tool that has these servers and names, from the outermost toolset to its source.
    pub(crate) fn may_call_through<'a>(&self, names: impl Iterator<Item = (&'a str, &'a str)> + Clone) -> bool {
        self.all_tool_layers(|layer| {
            let mut names = names.clone();
            names.next().is_some_and(|(server, tool)| layer.matches(server, tool))
                && !names.any(|(server, tool)| layer.excepts(server, tool))
        })
    }

    /// Whether the caller may see a stored call. It may if it could make that call, or could call its source.
    pub(crate) fn may_see_call(&self, server: &str, tool: &str, source: Option<&Source>) -> bool {
        let source = source.map(|source| (&*source.server, &*source.tool));
        self.may_call_through([(server, tool)].into_iter().chain(source))
            || source.is_some_and(|(server, tool)| self.may_call(server, tool))
    }

    /// The server with this name, if the caller may see it or uses it through a toolset. That is enough for signing in.
    pub(crate) fn reachable_server(&self, name: &str) -> Option<&Arc<StoredServer>> {
        let server = self.tenant.servers.get(name)?;
        let leads_there = |toolset: &Name| {
            let sources = self.permit(toolset, Use::SomeTools).and_then(Permit::sources);
            sources.is_ok_and(|sources| sources.iter().any(|source| source.server.name == server.name))
        };
        let mut toolsets = self.tenant.servers.values().filter(|it| it.settings.tools.is_some());
        (self.may_see(name) || toolsets.any(|toolset| leads_there(&toolset.name))).then_some(server)
    }

    /// A permit for listing a toolset that this caller is about to save.
    pub(crate) fn permit_to_save(&self, name: Name, settings: Server) -> Result<Permit> {
        self.require(Scope::Manage)?;
        self.check_toolset(&name, settings.toolset().ok_or_else(|| Error::internal("the server is no toolset"))?)?;
        Ok(Permit { caller: self.clone(), server: Arc::new(StoredServer::unsaved(name, settings)), hops: Vec::new() })
    }

    /// Checks that the caller may save these entries as the toolset `name`, and that they make no cycle.
    pub(crate) fn check_toolset(&self, name: &str, toolset: Toolset) -> Result<()> {
        let is_allowed = |entry: &&ToolsetEntry| {
            self.all_tool_layers(|layer| {
                layer.matches(entry.server(), entry.pattern())
                    && !(entry.is_wildcard() && layer.may_except_tool_of(entry.server()))
            })
        };
        if let Some(entry) = toolset.0.iter().find(|entry| !is_allowed(entry)) {
            return Err(Error::forbidden(format!(
                "whoever saves a toolset must be allowed every tool in it, and this caller is not allowed `{:.200}`",
                entry.tool
            )));
        }
        self.check_nesting(&mut vec![name], toolset, &mut 0)
    }

    /// `path` has the toolsets up to and including this one. `sources` counts the servers that have been visited.
    fn check_nesting<'a>(&'a self, path: &mut Vec<&'a str>, toolset: Toolset<'a>, sources: &mut usize) -> Result<()> {
        for server in toolset.one_entry_per_server().map(|entry| toolset.0[entry].server()) {
            *sources += 1;
            if *sources > MAX_SOURCES {
                return Err(too_many_sources().with_code(Code::InvalidRequest));
            }
            if path.len() > MAX_DEPTH || path.contains(&server) {
                return Err(bad_nesting(path.iter().copied().chain([server])).with_code(Code::InvalidRequest));
            }
            if let Some(inner) = self.tenant.servers.get(server).and_then(|server| server.settings.toolset()) {
                path.push(server);
                self.check_nesting(path, inner, sources)?;
                path.pop();
            }
        }
        Ok(())
    }
}

fn bad_nesting<'a>(path: impl Iterator<Item = &'a str>) -> Error {
    let path = path.collect::<Vec<_>>().join(" -> ");
    Error::new(Code::Conflict, format!("toolsets cannot form a cycle, or nest more than {MAX_DEPTH} deep: {path}"))
}

fn too_many_sources() -> Error {
    Error::new(
        Code::Conflict,
        format!("a toolset may be made of {MAX_SOURCES} servers, counting those of its toolsets"),
    )
}
