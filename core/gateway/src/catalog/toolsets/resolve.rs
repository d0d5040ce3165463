//! Finds the server that runs a toolset's tool.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::listing::{Contents, Deadlines, repeated_name};
use crate::{
    access::{Caller, Permit, Use},
    base::{Cache, Code, Error, Result, TenantId},
    catalog::{Catalogs, cache::DEFAULT_TTL},
};

/// A source that hangs delays the calls of the others' tools only this long. The second deadline is for a tool that
/// none of those has.
const DEADLINES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];

/// For toolsets with patterns for several servers: which entry offers which name. The key is the tenant, the toolset's
/// revision and the end user, since a server may offer each user other tools.
pub(in crate::catalog) struct Choices(Cache<ChoicesKey, Arc<Entries>>);

type ChoicesKey = (TenantId, i64, Option<Arc<str>>);

struct Entries {
    /// `None` for a name that several entries offer.
    by_name: HashMap<String, Option<usize>>,
    /// The error of a source that has not answered.
    error: Option<Error>,
    listed_at: Instant,
}

impl Choices {
    pub(in crate::catalog) fn new() -> Self {
        Self(Cache::new(32 << 20, |entries: &Arc<Entries>| entries.by_name.keys().map(|name| 64 + name.len()).sum()))
    }
}

impl From<Contents> for Entries {
    fn from(contents: Contents) -> Self {
        let unique = contents.tools.into_iter().map(|(entry, tool)| (tool.name, Some(entry)));
        let failure = contents.errors.iter().find(|error| error.code != Code::NotFound);
        Self {
            by_name: contents.repeated.into_iter().map(|name| (name, None)).chain(unique).collect(),
            error: failure.map(|failure| failure.to_error()),
            listed_at: Instant::now(),
        }
    }
}

impl Catalogs {
    /// The permit for calling a tool. For a toolset's tool, it is for the server that runs the tool.
    pub(crate) async fn permit_for_call(self: &Arc<Self>, caller: &Caller, server: &str, tool: &str) -> Result<Permit> {
        let mut permit = caller.permit(server, Use::Tool(tool))?;
        if permit.toolset().is_none() {
            return Ok(permit);
        }

        while let Some(toolset) = permit.toolset() {
            let name = permit.own_name(tool);
            let entry = match toolset.entries_for(name)[..] {
                [] => None,
                [entry] => Some(entry),
                _ => Box::pin(self.choose_entry(&permit, name)).await?,
            };
            permit = permit.through(entry.ok_or_else(|| Error::not_found("tool", tool))?)?;
        }
        permit.for_tool(tool)
    }

    /// The entry whose server has a tool with this name.
    async fn choose_entry(self: &Arc<Self>, permit: &Permit, name: &str) -> Result<Option<usize>> {
        let caller = permit.caller();
        let key = (caller.tenant.id.clone(), permit.server().revision, caller.user.clone());
        let is_fresh = |it: &Arc<Entries>| it.listed_at.elapsed() < DEFAULT_TTL && it.by_name.contains_key(name);
        let mut error = None;
        for toolset in DEADLINES {
            let contents = || self.clone().contents(permit.clone(), Deadlines { per_server: None, toolset });
            let entries =
                self.choices.0.get(&key, is_fresh, || async { Ok(Arc::new(contents().await?.into())) }).await?;
            if let Some(entry) = entries.by_name.get(name) {
                return entry.map(Some).ok_or_else(|| Error::new(Code::Conflict, repeated_name(name)));
            }
            error.clone_from(&entries.error);
            if error.as_ref().is_none_or(|error| error.code != Code::Timeout) {
                break;
            }
        }
        error.map_or(Ok(None), Err)
    }
}
