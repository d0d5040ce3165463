//! `tools/list` and the other lists. Each is answered as a single page.

use std::collections::HashMap;

use toolway_mcp::{List, Peer, RawJson};
use url::Url;

use super::{apps, directory::qualified_uri, errors::with_meta, handler::RequestContext};
use crate::{
    base::{Error, Result, alias},
    catalog::{Entry, Gathered, is_for_models},
};

impl RequestContext {
    pub(super) async fn list(&self, list: List, params: &RawJson, peer: &Peer) -> Result<RawJson> {
        if params.field::<String>("cursor").is_some_and(|cursor| !cursor.is_empty()) {
            return Err(Error::invalid("a list is one page, and has no cursor"));
        }
        if self.is_search && list == List::Tools {
            return Ok(self.list_meta_tools());
        }
        let mut gathered = self.serving.catalogs.entries(&self.caller, self.server.as_deref(), list).await?;
        gathered.items.retain(|entry| !entry.key.is_empty());
        // Many requests can have waited for the same servers, and each is about to make a copy of the list.
        let bytes = gathered.items.iter().map(|entry| entry.definition.as_bytes().len()).sum();
        self.caller.memory().ensure_room(bytes).map_err(Error::no_memory)?;

        if list == List::Tools {
            if !peer.has_apps() {
                // A client that knows nothing of MCP Apps would give every tool to its model.
                gathered.items.retain(|tool| is_for_models(&tool.definition));
            } else if self.server.is_none() {
                self.remember_app_tools(&gathered);
                apps::qualify_shared_app_uris(&mut gathered.items);
            }
        }

        let Gathered { items, errors } = gathered;
        let result = match (&self.server, list) {
            (Some(_), _) => list.result(items.into_iter().map(|entry| entry.definition)),
            (None, List::Tools | List::Prompts) => list.result(with_aliases(list, &items)),
            (None, _) => list.result(with_unique_uris(list, &items)),
        };
        Ok(if errors.is_empty() { result } else { with_meta(&result, "toolway/errors", RawJson::of(&errors)) })
    }
}

fn with_aliases(list: List, entries: &[Entry]) -> impl Iterator<Item = RawJson> {
    entries.iter().map(move |Entry { server, key, definition }| {
        definition.with(list.key(), Some(RawJson::of(&alias::alias(server, key))))
    })
}

/// A URI stays as it is, because results and prompts refer to it. It is qualified only if two servers have it, or if it
/// is no valid URI, such as a bare file name. Version 1 of the Python SDK would refuse the whole list over that.
fn with_unique_uris(list: List, entries: &[Entry]) -> impl Iterator<Item = RawJson> {
    // For each URI, its server, or `None` if it has several.
    let mut sole_servers = HashMap::new();
    for Entry { server, key, .. } in entries {
        let sole_server = sole_servers.entry(key).or_insert(Some(server));
        if *sole_server != Some(server) {
            *sole_server = None;
        }
    }

    entries.iter().map(move |Entry { server, key, definition }| {
        let is_valid = list != List::Resources || Url::parse(key).is_ok();
        if is_valid && sole_servers[key].is_some() {
            return definition.clone();
        }
        definition.with(list.key(), Some(RawJson::of(&qualified_uri(server, key))))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn listed_uris(resources: &[(&str, &str)]) -> Vec<String> {
        let entry = |(server, uri): &(&str, &str)| Entry {
            server: server.to_string(),
            key: uri.to_string(),
            definition: RawJson::of(&json!({"uri": uri})),
        };
        let entries: Vec<_> = resources.iter().map(entry).collect();
        with_unique_uris(List::Resources, &entries).map(|resource| resource.field("uri").unwrap()).collect()
    }

    #[test]
    fn only_a_uri_that_two_servers_have_is_qualified() {
        let listed = listed_uris(&[("a", "file:///x"), ("a", "file:///y"), ("b", "file:///x")]);
        assert_eq!(listed, ["toolway://a/file:///x", "file:///y", "toolway://b/file:///x"]);
    }

    #[test]
    fn a_bare_file_name_is_qualified() {
        assert_eq!(listed_uris(&[("a", "notes.txt")]), ["toolway://a/notes.txt"]);
    }
}
