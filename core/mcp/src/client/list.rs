//! Fetches a server's lists, page by page.

use std::{collections::HashSet, time::Duration};

use super::connection::RequestParts;
use crate::{
    Client, Error, ErrorKind, List, RawJson, RpcError, Transport, headers::HeaderAnnotations, router::MAX_VALUES,
};

const MAX_PAGES: usize = 1000;
const MAX_ITEMS: usize = 50_000;
const EMPTY: &str = r#""""#;

/// The items from all pages of a list.
#[derive(Debug)]
#[non_exhaustive]
pub struct Listing<T> {
    /// The items, in the server's order.
    pub items: Vec<T>,
    /// How long the server allows the items to be cached: the smallest `ttlMs` of any page.
    pub ttl: Option<Duration>,
}

/// A tool that can be called.
#[derive(Debug)]
pub struct Tool {
    name: String,
    definition: RawJson,
    pub(crate) header_annotations: HeaderAnnotations,
    pub(crate) needs_task: bool,
}

impl Tool {
    /// A tool that no MCP server has listed, such as one that stands for an operation of a REST API.
    pub fn new(name: String, definition: RawJson) -> Self {
        Self { name, definition, header_annotations: HeaderAnnotations::default(), needs_task: false }
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The definition, as the server wrote it.
    pub fn definition(&self) -> &RawJson {
        &self.definition
    }
}

impl Client {
    /// Fetches all pages of a list. The result is empty if the server does not offer the list.
    ///
    /// # Errors
    /// A page fails, a cursor repeats, or the pages together exceed 1,000 pages, 50,000 items or the size limits of one
    /// result.
    pub async fn list(&self, list: List) -> Result<Listing<RawJson>, Error> {
        let method = list.method();
        let is_declared = self.info().offers(&[list.capability()]);
        let mut listing = Listing { items: Vec::new(), ttl: None };

        // Some servers declare no capability at all, and still have lists.
        if !is_declared && !self.info().capabilities.members().is_empty() {
            return Ok(listing);
        }

        let is_end = |cursor: &str| cursor == "null" || (cursor == EMPTY && !self.is_modern());
        let max_bytes = self.0.connection.router.options.max_result_bytes;
        let mut request = RequestParts::new(method, []);
        let mut cursors = HashSet::new();
        let mut bytes = 0;
        let mut values = 0;

        loop {
            let page = match self.send_internal(&request).await {
                Err(error) if cursors.is_empty() && error.has_code(RpcError::METHOD_NOT_FOUND) => return Ok(listing),
                page => page?,
            };
            bytes += page.as_bytes().len();
            values += page.count();
            if values > MAX_VALUES {
                return Err(
                    ErrorKind::Protocol(format!("{method} has more than {MAX_VALUES} JSON values")).maybe_sent()
                );
            }

            let page = page.members();
            let part = |name| page.iter().find(|(key, _)| key == name).map(|(_, value)| value);
            let items = part(list.member()).map(|items| self.0.connection.router.options.masked(items.clone()).items());
            let items = items.unwrap_or_default();

            // In the modern revision an empty string is a valid cursor. But some servers send it to mean "no more
            // pages", and answer it with the first page again.
            if request.params.iter().any(|(_, cursor)| cursor.as_str() == EMPTY)
                && items.first() == listing.items.first()
            {
                return Ok(listing);
            }

            listing.items.extend(items);
            let ttl = part("ttlMs").and_then(|ttl| ttl.read::<f64>().ok()).map(|ms| Duration::from_millis(ms as u64));
            listing.ttl = listing.ttl.into_iter().chain(ttl).min();
            if bytes > max_bytes {
                return Err(ErrorKind::TooLarge(max_bytes).maybe_sent());
            }
            if listing.items.len() > MAX_ITEMS || cursors.len() >= MAX_PAGES {
                return Err(ErrorKind::Protocol(format!(
                    "{method} has more than {MAX_ITEMS} items or {MAX_PAGES} pages"
                ))
                .maybe_sent());
            }

            let Some(cursor) = part("nextCursor").filter(|cursor| !is_end(cursor.as_str())) else {
                return Ok(listing);
            };

            if cursors.insert(cursor.to_string()) {
                request.params = vec![("cursor", cursor.clone())];
            } else {
                return Err(
                    ErrorKind::Protocol(format!("{method} repeats a cursor, so its pages never end")).maybe_sent()
                );
            }
        }
    }

    /// Fetches the tools. A tool is left out if it has no name, repeats an earlier tool's name, or has an invalid
    /// `x-mcp-header` on a connection that would send such headers.
    ///
    /// # Errors
    /// As [`Client::list`].
    pub async fn tools(&self) -> Result<Listing<Tool>, Error> {
        let Listing { items, ttl } = self.list(List::Tools).await?;
        let sends_param_headers = self.is_modern() && self.info().dialect.transport == Transport::StreamableHttp;
        let asks_for_tasks = !self.is_modern() && self.info().offers(&["tasks", "requests", "tools", "call"]);
        let mut names = HashSet::new();
        let tools = items.into_iter().filter_map(|definition| {
            let name = definition.field::<String>("name").filter(|name| names.insert(name.clone()))?;
            let header_annotations =
                if sends_param_headers { HeaderAnnotations::of(&definition) } else { Ok(HeaderAnnotations::default()) };
            let header_annotations =
                header_annotations.inspect_err(|reason| tracing::warn!(tool = name, reason, "tool left out")).ok()?;
            let task_support = || definition.get("execution")?.field::<String>("taskSupport");
            let needs_task = asks_for_tasks && task_support().is_some_and(|support| support == "required");
            Some(Tool { name, definition, header_annotations, needs_task })
        });
        Ok(Listing { items: tools.collect(), ttl })
    }
}
