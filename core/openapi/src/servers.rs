//! Decides the base URL of each operation, and keeps operations away from origins that the credential is not for.

use toolway_mcp::RawJson;
use url::Url;

use crate::{
    ReadError, ReadOptions,
    document::{Defect, Document, Object},
    routes::Template,
};

pub(crate) struct Servers<'a> {
    document: &'a Document,
    options: &'a ReadOptions,
    /// The base URL that the description names for all operations, if it names a usable one.
    described: Option<Url>,
    pub(crate) base: Url,
}

impl<'a> Servers<'a> {
    /// `operations` has each operation with its path item. If all name a server, the first stands for the description.
    pub(crate) fn read<'b>(
        document: &'a Document,
        options: &'a ReadOptions,
        operations: impl Iterator<Item = [&'b Object; 2]>,
    ) -> Result<Self, ReadError> {
        let of_operations: Option<Vec<_>> = operations.map(own_servers).collect();
        let of_first = of_operations.and_then(|all| all.first().copied());
        let described = if document.is_swagger {
            swagger_base(document, options)
        } else {
            choose(document, options, of_first.or(document.root.get("servers")))
        };
        let base = match (&options.base, &described) {
            (Some(base), _) | (None, Ok(base)) => without_query(base.clone()),
            (None, Err(Defect(reason))) => {
                return Err(ReadError::Invalid(format!("the description has no base URL: {reason}; set `url`")));
            }
        };
        if options.credential.as_ref().is_some_and(|credential| credential.origin != base.origin()) {
            return Err(ReadError::ForeignOrigin(base.origin().ascii_serialization()));
        }
        Ok(Self { document, options, described: described.ok(), base })
    }

    /// The base URL of an operation, which it or its path may set for itself.
    pub(crate) fn base_of(&self, operation: [&Object; 2]) -> Result<Url, Defect> {
        let Some(own) = own_servers(operation) else { return Ok(self.base.clone()) };

        let own = choose(self.document, self.options, Some(own))?;
        if self.described.as_ref() == Some(&own) {
            return Ok(self.base.clone());
        }
        let is_at_described_host = self.described.as_ref().is_some_and(|it| it.authority() == own.authority());
        if (is_at_described_host && self.options.base.is_some()) || own.origin() == self.base.origin() {
            let mut base = self.base.clone();
            base.set_path(own.path());
            return Ok(base);
        }
        if self.options.base.is_some() || self.options.credential.is_some() {
            return Err(Defect::new(
                "it has a server of its own, on another origin; to call it, save a second server with that origin as its `url`",
            ));
        }
        Ok(own)
    }

    /// As much of an operation's base URL as the description has chosen.
    pub(crate) fn described_part<'b>(&self, base: &'b Url) -> &'b str {
        match &self.options.base {
            Some(_) if *base == self.base => "",
            Some(_) => base.path(),
            None => base.as_str(),
        }
    }
}

fn own_servers(operation_and_path_item: [&Object; 2]) -> Option<&RawJson> {
    let is_empty = |list: &RawJson| !list.as_bytes().contains(&b'{');
    operation_and_path_item.into_iter().filter_map(|it| it.get("servers")).find(|list| !is_empty(list))
}

/// The first usable server of a list. One at the origin that the description came from is preferred.
fn choose(document: &Document, options: &ReadOptions, servers: Option<&RawJson>) -> Result<Url, Defect> {
    let url_of = |server: &RawJson| absolute(&filled_in(document, &document.object(server)?)?, options);
    let urls: Vec<_> = document.items(servers)?.iter().map(url_of).collect();
    let home = options.base.as_ref().or(options.location.as_ref()).map(Url::origin);

    let usable = || urls.iter().flatten();
    match usable().find(|url| Some(url.origin()) == home).or_else(|| usable().next()) {
        Some(url) => Ok(url.clone()),
        None => urls.first().cloned().unwrap_or_else(|| absolute("/", options)),
    }
}

/// A server's URL, with the default of each of its variables.
fn filled_in(document: &Document, server: &Object) -> Result<String, Defect> {
    let variables = document.object(server.get("variables"))?;
    Template::parse(&server.text("url").unwrap_or_default())?.fill(|name| {
        let variable = document.object(variables.get(name))?;
        let default = variable.text("default").or(document.texts(variable.get("enum"))?.into_iter().next());
        default.ok_or_else(|| Defect(format!("the variable `{name:.100}` of its server has no default")))
    })
}

fn swagger_base(document: &Document, options: &ReadOptions) -> Result<Url, Defect> {
    let path = format!("/{}", document.root.text("basePath").unwrap_or_default().trim_start_matches('/'));
    let Some(host) = document.root.text("host").filter(|host| !host.is_empty()) else {
        return absolute(&path, options);
    };

    let schemes = document.texts(document.root.get("schemes"))?;
    let own_scheme = options.location.as_ref().map_or("https", Url::scheme);
    let is_listed = |scheme: &&str| schemes.iter().any(|listed| listed == scheme);
    let scheme = [own_scheme, "https", "http"].into_iter().find(is_listed).unwrap_or(own_scheme);
    absolute(&format!("{scheme}://{}{path}", host.trim_end_matches('/')), options)
}

/// Resolves a server's URL against the URL of the description.
fn absolute(text: &str, options: &ReadOptions) -> Result<Url, Defect> {
    let location = options.base.as_ref().or(options.location.as_ref());
    let text = if text.trim().is_empty() { "/" } else { text };
    let url = match Url::options().base_url(location).parse(text) {
        Ok(url) => url,
        Err(url::ParseError::RelativeUrlWithoutBase) => return Err(Defect::new("its server is relative or missing")),
        Err(error) => return Err(Defect(format!("its server is not a URL: {error}"))),
    };
    if !matches!(url.scheme(), "http" | "https") || !url.username().is_empty() || url.password().is_some() {
        return Err(Defect::new("its server is not an HTTP URL without a user or password"));
    }
    if url.as_str().len() > 2048 {
        return Err(Defect::new("its server's URL is longer than 2,048 bytes"));
    }
    Ok(without_query(url))
}

fn without_query(mut url: Url) -> Url {
    url.set_query(None);
    url.set_fragment(None);
    url
}
