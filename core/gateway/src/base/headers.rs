//! Checks the headers that a tenant gives for a server or a provider. Their values are secrets.

use std::collections::BTreeMap;

use http::{HeaderMap, HeaderName, HeaderValue};

use super::{Error, Result, Secret};

const MAX_HEADERS: usize = 64;
/// Headers that belong to the connection or to the protocol.
const RESERVED: &str = "connection content-length keep-alive last-event-id mcp-method mcp-name \
    mcp-protocol-version mcp-session-id proxy-authorization te trailer transfer-encoding upgrade host";

/// `field` is the name of the setting that holds the headers. Errors quote it.
pub(crate) fn parse(field: &str, headers: Option<&BTreeMap<String, Secret>>) -> Result<HeaderMap> {
    if headers.is_some_and(|headers| headers.len() > MAX_HEADERS) {
        return Err(Error::invalid(format!("`{field}` may have {MAX_HEADERS} headers")));
    }
    let header = |(given, text): (&String, &Secret)| {
        Ok((name(field, given)?, value(&format!("{field}.{given}"), text.expose())?))
    };
    headers.into_iter().flatten().map(header).collect()
}

fn name(field: &str, name: &str) -> Result<HeaderName> {
    match HeaderName::try_from(name) {
        Ok(name) if !RESERVED.split(' ').any(|reserved| name == reserved) => Ok(name),
        Ok(name) => Err(Error::invalid(format!("`{field}` cannot set {name}, which belongs to the protocol"))),
        Err(_) => Err(Error::invalid(format!("`{field}` has a name that is not a header's: no spaces and no colon"))),
    }
}

pub(crate) fn value(field: &str, text: &str) -> Result<HeaderValue> {
    let invalid = |_| Error::invalid(format!("`{field}` may hold only visible ASCII: no line break or no-break space"));
    let mut value = HeaderValue::try_from(text.trim()).map_err(invalid)?;
    value.set_sensitive(true);
    Ok(value)
}
