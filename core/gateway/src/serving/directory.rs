//! Finds the server that a name or a URI belongs to.

use std::{borrow::Cow, collections::BTreeSet};

use toolway_mcp::{List, RawJson};

use super::{apps, front::Guest};
use crate::{
    Code, Error, Result,
    catalog::{Entry, alias},
    content::Fetch,
};

const SCHEME: &str = "toolway://";
/// Hosts load an app only from a `ui://` URI, so there the server's name follows this.
const APP_PREFIX: &str = "ui://toolway.server/";

/// The URI that names its server, and so is never ambiguous.
pub(super) fn qualified(server: &str, uri: &str) -> String {
    match uri.strip_prefix(apps::SCHEME) {
        Some(rest) => format!("{APP_PREFIX}{server}/{rest}"),
        None => format!("{SCHEME}{server}/{uri}"),
    }
}

/// The server and its own URI, if `uri` is qualified.
fn unqualified(uri: &str) -> Option<(&str, Cow<'_, str>)> {
    if let Some((server, rest)) = uri.strip_prefix(APP_PREFIX).and_then(|rest| rest.split_once('/')) {
        return Some((server, format!("{}{rest}", apps::SCHEME).into()));
    }
    uri.strip_prefix(SCHEME)?.split_once('/').map(|(server, own)| (server, own.into()))
}

fn advice() -> String {
    format!("put `{}` before its URI", qualified("SERVER", ""))
}

/// A request for content, in its server's own names.
pub(super) struct Place {
    pub(super) server: String,
    pub(super) fetch: Fetch,
    is_qualified: bool,
}

impl Place {
    /// A resource's parts are named in the way that it was asked for.
    pub(super) fn as_asked(&self, result: RawJson) -> RawJson {
        let Some(contents) = self.is_qualified.then(|| result.get("contents")).flatten() else { return result };
        let contents = contents.items().into_iter().map(|content| qualify(&self.server, &content));
        result.with("contents", Some(RawJson::array(contents)))
    }
}

/// The object, with its `uri` qualified.
pub(super) fn qualify(server: &str, object: &RawJson) -> RawJson {
    object.with("uri", object.field::<String>("uri").map(|uri| RawJson::of(&qualified(server, &uri))))
}

/// How well a server's resource or template fits a URI.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    /// A tool's result can link to a resource that no list has.
    Scheme,
    /// By the length of the text before the template's first variable.
    Template(usize),
    Exact,
    /// A tool names it as its app. No list of resources needs to have it.
    App,
}

fn fit(listed: &str, uri: &str) -> Option<Fit> {
    let scheme = |uri: &str| uri.find(':').map(|end| uri[..end].to_owned());
    match listed.split_once('{') {
        _ if listed == uri => Some(Fit::Exact),
        Some((start, _)) if uri.starts_with(start) => Some(Fit::Template(start.len())),
        _ => (scheme(listed) == scheme(uri)).then_some(Fit::Scheme),
    }
}

impl Guest {
    /// The server and its own name for a tool or prompt.
    pub(super) async fn find<'a>(&'a self, list: List, name: &'a str) -> Result<(Cow<'a, str>, Cow<'a, str>)> {
        if let Some(server) = &self.server {
            return Ok((server.into(), name.into()));
        }
        let kind = if list == List::Tools { "tool" } else { "prompt" };
        if let Some((server, own)) = alias::split(name) {
            let is_known = self.caller.tenant.servers.contains_key(server) && self.caller.may_see(server);
            return is_known.then(|| (server.into(), own.into())).ok_or_else(|| Error::not_found(kind, name));
        }
        let mut failure = Error::not_found(kind, name);
        for server in self.caller.tenant.servers.keys().filter(|server| alias::may_be_of(server, name)) {
            match Box::pin(self.gateway.entries(&self.caller, Some(server), list)).await {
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

    /// The server and its own URI for a resource or template.
    pub(super) async fn find_resource<'a>(&self, uri: &'a str) -> Result<(String, Cow<'a, str>)> {
        if let Some(server) = &self.server {
            return Ok((server.clone(), uri.into()));
        }
        if let Some((server, own)) = unqualified(uri) {
            return Ok((server.to_owned(), own));
        }
        let list = |list| self.gateway.entries(&self.caller, None, list);
        let tools =
            async { Ok(if uri.starts_with(apps::SCHEME) { list(List::Tools).await?.items } else { Vec::new() }) };
        let (resources, templates, tools) =
            tokio::try_join!(list(List::Resources), list(List::ResourceTemplates), tools)?;
        let entries = resources.items.iter().chain(&templates.items);
        let mut fits: Vec<_> = entries.filter_map(|Entry { server, key, .. }| Some((fit(key, uri)?, server))).collect();
        let of_apps = tools.iter().filter(|tool| apps::resource_of(&tool.definition).is_some_and(|it| it == uri));
        fits.extend(of_apps.map(|tool| (Fit::App, &tool.server)));
        let best = fits.iter().map(|(fit, _)| fit).max();
        // The URI may be that of a server which did not answer, unless the user has not even signed in there.
        let mut unlisted = resources.errors.iter().chain(&templates.errors);
        if let Some(error) = unlisted.find(|it| it.code != Code::AuthorizationRequired && best < Some(&Fit::Exact)) {
            let detail = format!("{}. It may have this resource; to name another, {}", error.detail, advice());
            return Err(Error::new(error.code, detail));
        }
        let servers: BTreeSet<_> =
            fits.iter().filter(|(fit, _)| Some(fit) == best).map(|(_, server)| *server).collect();
        match Vec::from_iter(servers)[..] {
            [server] => Ok((server.clone(), uri.into())),
            [] => Err(Error::not_found("resource", uri)),
            [first, second, ..] => Err(Error::invalid(format!(
                "the servers `{first}` and `{second}` may both have this resource; {}",
                advice()
            ))),
        }
    }

    pub(super) async fn locate(&self, fetch: Fetch) -> Result<Place> {
        let (server, fetch, is_qualified) = match fetch {
            Fetch::Resource(params) => {
                let (server, own) = self.resolve(&params, "uri").await?;
                let is_qualified = own.get("uri") != params.get("uri");
                (server, Fetch::Resource(own), is_qualified)
            }
            Fetch::Prompt(params) => {
                let (server, own) = self.resolve(&params, "name").await?;
                (server, Fetch::Prompt(own), false)
            }
            Fetch::Completion(params) => {
                let reference = params.get("ref").ok_or_else(|| Error::invalid("`ref` is missing"))?;
                let is_prompt = reference.field::<String>("type").is_some_and(|kind| kind == "ref/prompt");
                let (server, own) = self.resolve(&reference, if is_prompt { "name" } else { "uri" }).await?;
                (server, Fetch::Completion(params.with("ref", Some(own))), false)
            }
        };
        Ok(Place { server, fetch, is_qualified })
    }

    /// The server of an object's `name` or `uri`, and the object as that server knows it.
    async fn resolve(&self, object: &RawJson, key: &str) -> Result<(String, RawJson)> {
        let given: String = object.field(key).ok_or_else(|| Error::invalid(format!("`{key}` must be a string")))?;
        let (server, own) = match key {
            "name" => self.find(List::Prompts, &given).await.map(|(server, own)| (server.into_owned(), own))?,
            _ => self.find_resource(&given).await?,
        };
        Ok((server, if own == given { object.clone() } else { object.with(key, Some(RawJson::of(&own))) }))
    }
}
