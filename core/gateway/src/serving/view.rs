//! What the query of an MCP endpoint asks for.

use crate::base::{Error, Name, Result};

const MAX_SERVERS: usize = 1000;

/// How an MCP endpoint shows its servers.
#[derive(Clone, Default)]
pub(super) struct View {
    /// Whether `search_tools` and `call_tool` are listed in place of the servers' tools.
    pub(super) is_search: bool,
    /// The only servers to offer, sorted.
    pub(super) servers: Option<Vec<Name>>,
}

impl View {
    /// `server` is the one in the endpoint's path, if it has one.
    pub(super) fn parse(query: Option<&str>, server: Option<&str>) -> Result<Self> {
        let mut view = Self::default();
        for (name, value) in form_urlencoded::parse(query.unwrap_or_default().as_bytes()) {
            match (&*name, &*value) {
                ("tools", "search") => view.is_search = true,
                ("tools", _) => return Err(Error::invalid("in the query, `tools` can only be `search`")),
                ("servers", _) if server.is_none() => {
                    view.servers.get_or_insert_default().extend(server_names(&value)?)
                }
                _ => {
                    let accepted = if server.is_none() { "`tools`, `servers`" } else { "`tools`" };
                    let detail = format!("in the query, unknown parameter `{name:.100}`; this route takes {accepted}");
                    return Err(Error::invalid(detail));
                }
            }
        }
        if let Some(servers) = &mut view.servers {
            servers.sort();
            servers.dedup();
            if servers.len() > MAX_SERVERS {
                return Err(Error::invalid(format!("in the query, `servers` may have {MAX_SERVERS} names")));
            }
        }
        Ok(view)
    }

    /// A text that is equal for equal views.
    pub(super) fn fingerprint(&self) -> String {
        let servers = self.servers.iter().flatten().map(Name::as_str);
        self.is_search.then_some("?").into_iter().chain(servers).collect::<Vec<_>>().join(",")
    }
}

fn server_names(list: &str) -> Result<Vec<Name>> {
    let invalid = |_| Error::invalid("in the query, `servers` has the names of servers, with commas between them");
    list.split(',').map(|name| name.trim().parse().map_err(invalid)).collect()
}
