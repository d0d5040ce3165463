//! Builds the HTTP request for an operation from a call's arguments.

mod body;
mod credential;
mod file;
mod style;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method,
    header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE, COOKIE},
};
use indexmap::IndexMap;
use percent_encoding::utf8_percent_encode;
use toolway_mcp::{Arguments, RawJson, Violation};
use url::Url;

pub use self::credential::Credential;
use self::{
    credential::Placed,
    style::{Pair, Problem},
};
use crate::{
    Operation,
    operation::Parameter,
    routes::{as_routed, has_dot_segment},
    security::{Location, is_same_name},
};

/// The limit on the arguments that go into the URL and the headers, together. Servers accept far less.
const MAX_HEAD_BYTES: usize = 32 * 1024;
/// The limit on the arguments of one call, and on the keys of one argument that is exploded.
const MAX_NAMES: usize = 2000;
/// With these, frameworks let a request pass for one of another method.
const METHOD_OVERRIDES: [&str; 2] = ["_method", "x-http-method-override"];

pub(crate) struct Request {
    pub(crate) method: Method,
    pub(crate) url: Url,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
}

/// The parameters that have been written so far.
#[derive(Default)]
struct Head<'a> {
    /// By the name of their variable.
    path: HashMap<&'a str, String>,
    query: Vec<Pair>,
    cookies: Vec<Pair>,
    headers: HeaderMap,
}

impl Operation {
    /// Checks that a request can be made of the arguments. That goes beyond their schema: a value in the path cannot
    /// be `..`, for example.
    ///
    /// # Errors
    /// The first argument that cannot be sent.
    pub fn check(&self, arguments: &Arguments) -> Result<(), Violation> {
        self.request(arguments, &Credential::default()).map(drop)
    }

    pub(crate) fn request(&self, arguments: &Arguments, credential: &Credential) -> Result<Request, Violation> {
        let mut arguments: IndexMap<_, _> = arguments.as_json().members().into_iter().collect();
        if arguments.len() > MAX_NAMES {
            return Err(Violation::at_root("a call may have 2,000 arguments"));
        }
        let credential = credential.placed(&self.security);
        let fixed: Vec<_> = form_urlencoded::parse(self.path.query.as_bytes()).map(|(name, _)| name).collect();
        let reserved = self.reserved_names(&credential, fixed.iter().map(AsRef::as_ref));

        let mut head = Head::default();
        let mut parameters = Vec::new();
        let mut room = MAX_HEAD_BYTES;
        for parameter in &self.parameters {
            let Some(value) = arguments.shift_remove(&parameter.argument) else { continue };
            room = room.checked_sub(value.as_bytes().len()).ok_or_else(too_long)?;
            let is_fixed = parameter.location == Location::Query && fixed.iter().any(|name| *name == parameter.name);
            if !style::is_null(&value) && !is_fixed && !credential.sets(parameter.location, &parameter.name) {
                let value = if parameter.is_integer { style::as_integers(value) } else { value };
                head.add(parameter, &value, &reserved).map_err(|problem| violation(&parameter.argument, problem))?;
                parameters.push((parameter, value));
            }
        }
        let given = body::Given { arguments: &Vec::from_iter(arguments), parameters: &parameters, reserved: &reserved };
        let content = body::write(self.body.as_ref(), &given)?;

        head.query.extend_from_slice(&credential.query);
        head.cookies.extend_from_slice(&credential.cookies);
        let url = self.url(&head)?;
        let mut headers = head.headers;
        headers.insert(ACCEPT, self.responses.accept.clone());
        headers.extend(credential.headers);
        if !head.cookies.is_empty() {
            add_cookies(&mut headers, &head.cookies);
        }

        let (media_type, body) = content.unzip();
        headers.extend(media_type.and_then(|text| Some((CONTENT_TYPE, text.try_into().ok()?))));
        let body = body.unwrap_or_default();
        // Some servers answer 411 to these methods unless they have a length.
        if body.is_empty() && matches!(self.method, Method::POST | Method::PUT | Method::PATCH) {
            headers.insert(CONTENT_LENGTH, HeaderValue::from(0));
        }
        Ok(Request { method: self.method.clone(), url, headers, body })
    }

    /// The names that a key which the caller has chosen must not have.
    fn reserved_names<'a>(&'a self, credential: &'a Placed, fixed: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
        let parameters = self.parameters.iter().filter(|it| it.location != Location::Header).map(|it| &it.name);
        let keys = self.security.keys.iter().map(|key| &key.name);
        let placed = credential.query.iter().chain(&credential.cookies).map(|(name, _)| name);
        parameters.chain(keys).chain(placed).map(String::as_str).chain(fixed).chain(METHOD_OVERRIDES).collect()
    }

    fn url(&self, head: &Head) -> Result<Url, Violation> {
        let path = self.path.template.fill(|variable| {
            let missing = || violation(variable, "it is part of the path, so it needs a value");
            head.path.get(variable).cloned().ok_or_else(missing)
        })?;
        if !self.path.template.variables.is_empty() {
            self.ensure_own_route(&path)?;
        }

        let mut url = self.base.clone();
        url.set_path(&format!("{}{path}", self.base.path().trim_end_matches('/')));
        let query = [self.path.query.clone(), style::written(&head.query, "&")];
        let query: Vec<_> = query.into_iter().filter(|part| !part.is_empty()).collect();
        url.set_query((!query.is_empty()).then(|| query.join("&")).as_deref());
        if url.as_str().len() > MAX_HEAD_BYTES {
            return Err(too_long());
        }
        Ok(url)
    }

    /// Encoding is not enough, because many servers and proxies decode a path before they route it.
    fn ensure_own_route(&self, path: &str) -> Result<(), Violation> {
        let routed = as_routed(path);
        if has_dot_segment(&routed) {
            return Err(Violation::at_root("a value in the path cannot have `.` or `..` as a segment"));
        }
        if let Some(other) = self.routes.find(self.method.as_str(), &routed).filter(|route| *route != self.route) {
            let other = format!("{} {:.200}", self.method, self.routes.key_of(other));
            return Err(Violation::at_root(&format!(
                "with these values, the path would be that of another operation, `{other}`"
            )));
        }
        Ok(())
    }
}

impl<'a> Head<'a> {
    fn add(&mut self, parameter: &'a Parameter, value: &RawJson, reserved: &[&str]) -> Result<(), Problem> {
        let Parameter { name, style, .. } = parameter;
        let is_foreign = |key: &str| is_foreign(key, name, reserved.iter().copied());
        match parameter.location {
            Location::Path => drop(self.path.insert(name, style::in_path(name, value, *style)?)),
            Location::Query => self.query.extend(own_pairs(style::in_query(name, value, *style)?, is_foreign)?),
            Location::Cookie => {
                let encode = |text: &str| utf8_percent_encode(text, style::COOKIE).to_string();
                self.cookies.extend(own_pairs(style::pairs(name, value, *style, &encode)?, is_foreign)?);
            }
            Location::Header => {
                let text = style::in_header(value, *style)?;
                let value = HeaderValue::try_from(&text)
                    .ok()
                    .filter(|_| text.is_ascii())
                    .ok_or("a header can have only visible ASCII, and no line break")?;
                self.headers.insert(HeaderName::try_from(name).map_err(|_| "it has no header's name")?, value);
            }
        }
        Ok(())
    }
}

/// Adds cookies before those that the credential has in a `Cookie` header.
fn add_cookies(headers: &mut HeaderMap, cookies: &[Pair]) {
    let stored = headers.get(COOKIE).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned());
    let is_stored = |name: &str| {
        stored
            .iter()
            .flat_map(|it| it.split(';'))
            .any(|it| it.split('=').next().is_some_and(|own| is_same_name(own, name)))
    };
    let own: Vec<_> = cookies.iter().filter(|(name, _)| !is_stored(name)).cloned().collect();
    let all: Vec<_> = [style::written(&own, "; ")].into_iter().chain(stored).filter(|it| !it.is_empty()).collect();
    if let Ok(mut value) = HeaderValue::try_from(all.join("; ")) {
        value.set_sensitive(true);
        headers.insert(COOKIE, value);
    }
}

/// Whether a server could read `name` as `known`, or as a part of it such as `known[0]`.
fn is_within(name: &str, known: &str) -> bool {
    let stem = name.trim_start_matches('[').split(['[', ']']).next().unwrap_or_default();
    is_same_name(name, known) || is_same_name(stem, known)
}

/// Whether a pair with this name, which was written for the parameter `own`, would set one of the `known` instead.
fn is_foreign<'a>(name: &str, own: &str, mut known: impl Iterator<Item = &'a str>) -> bool {
    name != own && known.any(|known| known != own && is_within(name, known))
}

/// An exploded object's keys become names, so they are checked.
fn own_pairs(pairs: Vec<Pair>, is_foreign: impl Fn(&str) -> bool) -> Result<Vec<Pair>, Problem> {
    if pairs.chunk_by(|one, next| one.0 == next.0).count() > MAX_NAMES {
        return Err("it may have 2,000 keys");
    }
    if pairs.iter().any(|(name, _)| is_foreign(name)) {
        return Err("one of its keys is the name of another parameter, or of the credential");
    }
    Ok(pairs)
}

fn violation(argument: &str, problem: Problem) -> Violation {
    Violation::at_root(problem).under(argument)
}

fn too_long() -> Violation {
    Violation::at_root("the arguments that go into the URL and the headers may have 32 KiB in all")
}
