//! MCP's HTTP headers. The modern revision mirrors parts of a request's body in headers, so that proxies can route by
//! them.

use std::borrow::Cow;

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderMap, HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Arguments, RawJson, Revision, RpcError};

pub(crate) const PROTOCOL_VERSION: HeaderName = HeaderName::from_static("mcp-protocol-version");
pub(crate) const SESSION_ID: HeaderName = HeaderName::from_static("mcp-session-id");
pub(crate) const METHOD: HeaderName = HeaderName::from_static("mcp-method");
pub(crate) const NAME: HeaderName = HeaderName::from_static("mcp-name");
const KEYWORD: &str = "x-mcp-header";
const MAX_PARAM_HEADERS: usize = 100;

/// The MCP headers of one request.
pub(crate) type Headers = Vec<(HeaderName, HeaderValue)>;

/// The headers of a modern request: `param_headers`, the protocol version, the method and the name of its subject.
pub(crate) fn request_headers(method: &str, params: &[(&str, RawJson)], param_headers: &Headers) -> Headers {
    let mut headers = Vec::with_capacity(6);
    headers.extend_from_slice(param_headers);
    headers.push((PROTOCOL_VERSION, HeaderValue::from_static(Revision::MODERN.as_str())));
    headers.push((METHOD, encode(method)));
    let subject = match method {
        "tools/call" | "prompts/get" => "name",
        "resources/read" => "uri",
        "tasks/get" | "tasks/update" | "tasks/cancel" => "taskId",
        _ => return headers,
    };
    let name = params.iter().find(|(key, _)| *key == subject).and_then(|(_, name)| name.text());
    headers.extend(name.map(|name| (NAME, encode(&name))));
    headers
}

/// Makes a header value of `text`, as `=?base64?...?=` if a header cannot carry it as it is.
fn encode(text: &str) -> HeaderValue {
    let looks_encoded = text.starts_with("=?base64?") && text.ends_with("?=");
    let is_plain = text.bytes().all(|byte| matches!(byte, b' '..=b'~')) && text.trim() == text && !looks_encoded;
    let value = if is_plain { text.try_into() } else { format!("=?base64?{}?=", STANDARD.encode(text)).try_into() };
    value.expect("visible ASCII is a header value")
}

fn decode(value: &str) -> Option<Cow<'_, str>> {
    match value.strip_prefix("=?base64?").and_then(|rest| rest.strip_suffix("?=")) {
        Some(encoded) => String::from_utf8(STANDARD.decode(encoded).ok()?).ok().map(Cow::Owned),
        None => Some(value.into()),
    }
}

/// Checks that the header `name` has the same value as the part of the body that it mirrors.
pub(crate) fn check_matches(name: &str, header: Option<&str>, in_body: Option<&str>) -> Result<(), RpcError> {
    let fault = match (header.map(decode), in_body) {
        (None, None) => return Ok(()),
        (Some(Some(header)), Some(in_body)) if header == in_body => return Ok(()),
        (None, _) => "is missing",
        _ => "does not match the body",
    };
    Err(RpcError::new(RpcError::HEADER_MISMATCH, format!("the header {name} {fault}")))
}

/// The `Mcp-Param-*` headers of a request that is being served.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct McpParamHeaders(Vec<(String, String)>);

impl McpParamHeaders {
    pub(crate) fn of(headers: &HeaderMap) -> Self {
        let mirrored = headers.iter().filter(|(name, _)| name.as_str().starts_with("mcp-param-"));
        // Replace a value that is not ASCII by invalid base64, so that it never matches the body.
        Self(
            mirrored.map(|(name, value)| (name.to_string(), value.to_str().unwrap_or("=?base64?!?=").into())).collect(),
        )
    }

    /// Checks the headers against the arguments that the tool's `definition` marks with `x-mcp-header`.
    ///
    /// # Errors
    /// A header is missing, or differs from its argument.
    pub fn verify(&self, definition: &RawJson, arguments: &Arguments) -> Result<(), RpcError> {
        HeaderAnnotations::of(definition).unwrap_or_default().values(arguments).try_for_each(|(name, value)| {
            let header = self.0.iter().find(|(given, _)| given == name.as_str()).map(|(_, header)| header.as_str());
            check_matches(name.as_str(), header, value.as_deref())
        })
    }
}

/// The `Mcp-Param-*` headers that a tool's definition asks for, each with the path to its argument.
#[derive(Debug, Default)]
pub(crate) struct HeaderAnnotations(Vec<(HeaderName, Vec<String>)>);

impl HeaderAnnotations {
    /// Reads the `x-mcp-header` annotations of a tool. Fails with the reason if one breaks the specification's rules.
    pub(crate) fn of(definition: &RawJson) -> Result<Self, &'static str> {
        let mut annotations = Self::default();
        if definition.as_str().contains(KEYWORD) {
            annotations.collect(&definition.field("inputSchema").unwrap_or_default(), Some(&[]))?;
        }
        Ok(annotations)
    }

    /// Collects the annotations in `schema`. `path` holds the property names that lead to it from the root. It is
    /// `None` below any keyword other than `properties`, where annotations are not allowed.
    fn collect(&mut self, schema: &Value, path: Option<&[String]>) -> Result<(), &'static str> {
        if let Some(items) = schema.as_array() {
            return items.iter().try_for_each(|item| self.collect(item, None));
        }

        for (keyword, value) in schema.as_object().into_iter().flatten() {
            match keyword.as_str() {
                KEYWORD => self.add(value, schema, path)?,
                "const" | "default" | "enum" | "examples" => {}
                "properties" => {
                    for (name, property) in value.as_object().into_iter().flatten() {
                        let path = path.map(|path| [path, std::slice::from_ref(name)].concat());
                        self.collect(property, path.as_deref())?;
                    }
                }
                _ => self.collect(value, None)?,
            }
        }
        Ok(())
    }

    fn add(&mut self, name: &Value, property: &Value, path: Option<&[String]>) -> Result<(), &'static str> {
        let path = path.filter(|path| !path.is_empty()).ok_or("x-mcp-header is not on a plain property")?;
        let name = name.as_str().filter(|name| !name.is_empty());
        let name = name.and_then(|name| HeaderName::try_from(format!("mcp-param-{name}")).ok());
        let name = name.ok_or("x-mcp-header is not a header name")?;
        let types = property["type"].as_array().map_or(std::slice::from_ref(&property["type"]), Vec::as_slice);
        let is_primitive = |name: &Value| matches!(name.as_str(), Some("string" | "integer" | "boolean"));
        if !types.iter().any(is_primitive) || !types.iter().all(|name| is_primitive(name) || name == "null") {
            return Err("x-mcp-header is on a property that is not a string, an integer or a boolean");
        }
        if self.0.len() >= MAX_PARAM_HEADERS || self.0.iter().any(|(taken, _)| *taken == name) {
            return Err("x-mcp-header names a header twice, or more than 100");
        }

        self.0.push((name, path.to_vec()));
        Ok(())
    }

    /// Each header's name, with the text of its argument if that is present and is not an object or array.
    fn values(&self, arguments: &Arguments) -> impl Iterator<Item = (&HeaderName, Option<String>)> {
        let text = |path: &[String]| {
            let value = path.iter().try_fold(arguments.as_json().clone(), |value, key| value.get(key));
            match value.filter(|value| !value.as_str().starts_with(['{', '[']))?.read().ok()? {
                Value::String(text) => Some(text),
                other => Some(other.to_string().trim_end_matches(".0").to_owned()),
            }
        };
        self.0.iter().map(move |(name, path)| (name, text(path)))
    }

    pub(crate) fn headers(&self, arguments: &Arguments) -> Headers {
        self.values(arguments).filter_map(|(name, value)| Some((name.clone(), encode(&value?)))).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn encodes_whatever_a_header_could_not_carry_or_would_misread() {
        assert_eq!(encode("eu west"), "eu west");
        for text in ["Zürich", " padded", "two\nlines", "=?base64?x?="] {
            assert_eq!(encode(text), format!("=?base64?{}?=", STANDARD.encode(text)).as_str());
        }
    }

    #[test]
    fn accepts_annotations_only_on_primitive_properties_reached_through_properties() {
        let of = |schema: Value| HeaderAnnotations::of(&RawJson::of(&json!({"inputSchema": schema})));
        let marked = |kind| json!({"type": kind, "x-mcp-header": "Zone"});
        let nested = of(json!({"properties": {"a": {"properties": {"b": marked("integer")}}}})).unwrap();
        let headers = nested.headers(&Arguments::parse(r#"{"a": {"b": 42.0}}"#).unwrap());
        assert_eq!(headers, [(HeaderName::from_static("mcp-param-zone"), HeaderValue::from_static("42"))]);
        assert!(of(json!({"properties": {"x-mcp-header": {"type": "string"}}})).unwrap().0.is_empty());
        for (properties, reason) in [
            (json!({"a": marked("number")}), "not a string, an integer or a boolean"),
            (json!({"a": {"items": marked("string")}}), "not on a plain property"),
            (json!({"a": marked("string"), "b": marked("boolean")}), "names a header twice"),
        ] {
            let error = of(json!({"properties": properties})).unwrap_err();
            assert!(error.contains(reason), "{error}");
        }
    }
}
