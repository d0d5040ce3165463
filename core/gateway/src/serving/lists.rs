//! Lists, each as one page.

use std::collections::HashMap;

use toolway_mcp::{List, Peer, RawJson};
use url::Url;

use super::{apps, directory::qualified, failure::with_meta, front::Guest};
use crate::{
    Error, Result,
    catalog::{Entry, Gathered, alias, is_for_models},
};

impl Guest {
    pub(super) async fn list(&self, list: List, params: &RawJson, peer: &Peer) -> Result<RawJson> {
        if params.field::<String>("cursor").is_some_and(|cursor| !cursor.is_empty()) {
            return Err(Error::invalid("a list is one page, and has no cursor"));
        }
        let mut gathered = self.gateway.entries(&self.caller, self.server.as_deref(), list).await?;
        gathered.items.retain(|entry| !entry.key.is_empty());
        if list == List::Tools && peer.has_apps() && self.server.is_none() {
            self.note_app_tools(&gathered);
            apps::qualify_shared_resources(&mut gathered.items);
        }
        let Gathered { mut items, errors } = gathered;
        // A client that knows nothing of MCP Apps would give every tool to its model.
        if list == List::Tools && !peer.has_apps() {
            items.retain(|tool| is_for_models(&tool.definition));
        }
        let result = match self.server {
            Some(_) => list.result(items.into_iter().map(|entry| entry.definition)),
            None => list.result(renamed(list, &items)),
        };
        Ok(if errors.is_empty() { result } else { with_meta(&result, "toolway/errors", RawJson::of(&errors)) })
    }
}

/// A URI stays as it is, since results and prompts refer to it, unless two servers have it. One that is no
/// URI, such as a bare file name, is qualified too, since the Python SDK 1 would refuse the whole list over it.
fn renamed(list: List, entries: &[Entry]) -> impl Iterator<Item = RawJson> {
    let has_aliases = matches!(list, List::Tools | List::Prompts);
    let mut sole_holders = HashMap::new();
    for Entry { server, key, .. } in entries.iter().filter(|_| !has_aliases) {
        let holder = sole_holders.entry(key).or_insert(Some(server));
        *holder = holder.filter(|first| *first == server);
    }
    entries.iter().map(move |Entry { server, key, definition }| {
        let name = match sole_holders.get(key) {
            Some(Some(_)) if list != List::Resources || Url::parse(key).is_ok() => return definition.clone(),
            Some(_) => qualified(server, key),
            None => alias::alias(server, key),
        };
        definition.with(list.key(), Some(RawJson::of(&name)))
    })
}
