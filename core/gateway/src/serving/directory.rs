//! Finds the server that a name or a URI belongs to.
//!
//! At the endpoint for all servers, a tool or prompt is named by its alias. A resource is named by its own URI, or by a
//! *qualified* URI, which has its server's name in it.

use std::{borrow::Cow, collections::BTreeSet};

use toolway_mcp::{List, RawJson};

use super::{apps, handler::RequestContext};
use crate::{
    base::{Code, Error, Result, alias},
    catalog::Entry,
};

const QUALIFIED_PREFIX: &str = "toolway://";
/// Hosts load an MCP App only from a `ui://` URI, so an app's qualified URI has to keep that scheme.
const QUALIFIED_APP_PREFIX: &str = "ui://toolway.server/";

pub(super) fn qualified_uri(server: &str, uri: &str) -> String {
    match uri.strip_prefix(apps::SCHEME) {
        Some(rest) => format!("{QUALIFIED_APP_PREFIX}{server}/{rest}"),
        None => format!("{QUALIFIED_PREFIX}{server}/{uri}"),
    }
}

/// Returns the object with its `uri` member qualified.
pub(super) fn qualify_uri_of(server: &str, object: &RawJson) -> RawJson {
    object.with("uri", object.field::<String>("uri").map(|uri| RawJson::of(&qualified_uri(server, &uri))))
}

/// If `uri` is qualified, returns its server and that server's own URI.
fn split_qualified(uri: &str) -> Option<(&str, Cow<'_, str>)> {
    if let Some((server, rest)) = uri.strip_prefix(QUALIFIED_APP_PREFIX).and_then(|rest| rest.split_once('/')) {
        return Some((server, format!("{}{rest}", apps::SCHEME).into()));
    }
    uri.strip_prefix(QUALIFIED_PREFIX)?.split_once('/').map(|(server, own)| (server, own.into()))
}

fn how_to_qualify() -> String {
    format!("put `{}` before its URI", qualified_uri("SERVER", ""))
}

/// How strongly something that a server lists suggests that a URI is that server's. The weakest comes first.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum UriMatch {
    /// Only the scheme is the same. That counts because a tool's result can link to a resource that no list has.
    Scheme,
    /// The URI begins as a template does. Holds the length of the text before the template's first variable.
    Template(usize),
    Exact,
    /// A tool names the URI as its app. No list of resources needs to have it.
    App,
}

impl UriMatch {
    /// `listed` is a resource's URI or a URI template.
    fn of(listed: &str, uri: &str) -> Option<Self> {
        fn scheme(uri: &str) -> Option<&str> {
            uri.split_once(':').map(|(scheme, _)| scheme)
        }

        if listed == uri {
            return Some(Self::Exact);
        }
        match listed.split_once('{') {
            Some((start, _)) if uri.starts_with(start) => Some(Self::Template(start.len())),
            _ => (scheme(listed) == scheme(uri)).then_some(Self::Scheme),
        }
    }
}

impl RequestContext {
    /// Returns the server of a tool or prompt, and that server's own name for it.
    pub(super) async fn resolve_name<'a>(&'a self, list: List, name: &'a str) -> Result<(Cow<'a, str>, Cow<'a, str>)> {
        if let Some(server) = &self.server {
            return Ok((server.into(), name.into()));
        }
        let not_found = || Error::not_found(if list == List::Tools { "tool" } else { "prompt" }, name);

        // No alias has a dot. A model that has searched in a run knows tools as `server.tool`.
        if let Some((server, own)) = alias::split(name).or_else(|| name.split_once('.').filter(|_| self.is_search)) {
            let is_known = self.caller.tenant.servers.contains_key(server) && self.caller.may_see(server);
            return if is_known { Ok((server.into(), own.into())) } else { Err(not_found()) };
        }

        // A shortened alias cannot be taken apart, so it is looked up in the lists of the servers that it may be from.
        let mut failure = not_found();
        for server in self.caller.tenant.servers.keys().filter(|server| alias::may_be_of(server, name)) {
            match Box::pin(self.serving.catalogs.entries(&self.caller, Some(server), list)).await {
                Ok(listed) => {
                    if let Some(entry) = listed.items.into_iter().find(|it| alias::alias(server, &it.key) == name) {
                        return Ok((entry.server.into(), entry.key.into()));
                    }
                }
                Err(error) if error.code == Code::NotFound => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// Returns the server of a resource or template, and that server's own URI for it.
    pub(super) async fn resolve_uri<'a>(&self, uri: &'a str) -> Result<(String, Cow<'a, str>)> {
        if let Some(server) = &self.server {
            return Ok((server.clone(), uri.into()));
        }
        if let Some((server, own)) = split_qualified(uri) {
            return Ok((server.to_owned(), own));
        }
        Ok((self.find_server_of_uri(uri).await?, uri.into()))
    }

    /// The one server whose lists match an unqualified URI best.
    async fn find_server_of_uri(&self, uri: &str) -> Result<String> {
        let list = |list| self.serving.catalogs.entries(&self.caller, None, list);
        let tools =
            async { Ok(if uri.starts_with(apps::SCHEME) { list(List::Tools).await?.items } else { Vec::new() }) };
        let (resources, templates, tools) =
            tokio::try_join!(list(List::Resources), list(List::ResourceTemplates), tools)?;

        let listed = resources.items.iter().chain(&templates.items);
        let mut matches: Vec<_> =
            listed.filter_map(|Entry { server, key, .. }| Some((UriMatch::of(key, uri)?, server))).collect();
        let with_this_app = tools.iter().filter(|tool| apps::app_uri(&tool.definition).is_some_and(|it| it == uri));
        matches.extend(with_this_app.map(|tool| (UriMatch::App, &tool.server)));
        let best = matches.iter().map(|(strength, _)| strength).max();

        // Without an exact match, the URI may belong to a server that did not answer. A server at which the user has
        // not even signed in does not count.
        let mut failures = resources.errors.iter().chain(&templates.errors);
        if best < Some(&UriMatch::Exact)
            && let Some(error) = failures.find(|error| error.code != Code::AuthorizationRequired)
        {
            let detail = format!("{}. It may have this resource; to name another, {}", error.detail, how_to_qualify());
            return Err(Error::new(error.code, detail));
        }

        let best_matches = matches.iter().filter(|(strength, _)| Some(strength) == best);
        let servers: BTreeSet<_> = best_matches.map(|(_, server)| *server).collect();
        match Vec::from_iter(servers)[..] {
            [server] => Ok(server.clone()),
            [] => Err(Error::not_found("resource", uri)),
            [first, second, ..] => Err(Error::invalid(format!(
                "the servers `{first}` and `{second}` may both have this resource; {}",
                how_to_qualify()
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_qualified_uri_splits_into_its_server_and_its_own_uri() {
        for uri in ["file:///a/b", "notes.txt", "ui://chart/main"] {
            assert_eq!(split_qualified(&qualified_uri("files", uri)), Some(("files", uri.into())));
        }
    }

    #[test]
    fn the_more_specific_listing_is_the_stronger_match() {
        let listed = ["note://a", "file:///other", "file:///{path}", "file:///docs/{name}", "file:///docs/a"];
        let matches = listed.map(|listed| UriMatch::of(listed, "file:///docs/a"));
        assert!(matches[0].is_none() && matches.is_sorted_by(|weaker, stronger| weaker < stronger), "{matches:?}");
    }
}
