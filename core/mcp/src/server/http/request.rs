//! A client's JSON-RPC request, with the members that the server needs parsed out.

use std::borrow::Cow;

use http::StatusCode;

use super::Reply;
use crate::{
    RawJson, RpcError,
    raw::scan::{self, PickError, Trust},
};

const MAX_ID_BYTES: usize = 1024;
const MAX_META_BYTES: usize = 64 * 1024;
const MEMBERS: [&str; 6] = ["name", "uri", "requestState", "arguments", "_meta", "inputResponses"];

pub(super) struct Request {
    pub(super) id: RawJson,
    pub(super) method: String,
    /// The parameters for the handler. `requestState` and `inputResponses` are removed, since this layer handles them.
    pub(super) params: RawJson,
    pub(super) meta: Meta,
    /// The name or URI of the tool, prompt or resource that the request is about.
    pub(super) subject: Option<String>,
    pub(super) arguments: Option<RawJson>,
    pub(super) state: Option<String>,
    pub(super) responses: Option<RawJson>,
}

#[derive(Default)]
pub(super) struct Meta {
    pub(super) version: Option<String>,
    pub(super) capabilities: Option<RawJson>,
    pub(super) log_level: Option<RawJson>,
    pub(super) progress_token: Option<RawJson>,
    pub(super) others: Vec<(String, RawJson)>,
}

impl Request {
    pub(super) fn read(id: RawJson, method: String, whole: RawJson) -> Result<Self, Reply> {
        if !matches!(id.as_bytes()[0], b'"' | b'-' | b'0'..=b'9') || id.as_bytes().len() > MAX_ID_BYTES {
            let detail = format!("an id is a number, or a string of up to {MAX_ID_BYTES} bytes");
            return Err(Reply::invalid(StatusCode::BAD_REQUEST, detail));
        }

        let refuse = |detail| Reply::refusal(StatusCode::BAD_REQUEST, Some(&id), &RpcError::invalid_params(detail));
        let [name, uri, state, arguments, meta, responses] =
            scan::pick_members(whole.as_bytes(), Trust::Valid, &MEMBERS)
                .map_err(|error| match error {
                    PickError::NotAnObject => refuse("`params` must be an object".into()),
                    PickError::Repeated(name) => refuse(format!("in `params`, `{name}` is given twice")),
                })?
                .map(|value| value.filter(|it| *it != b"null"));
        let text = |key, value: Option<&[u8]>| {
            let not_text = || refuse(format!("in `params`, `{key}` must be a string"));
            value.map(|value| scan::text(value).map(Cow::into_owned).ok_or_else(not_text)).transpose()
        };

        let name = text("name", name)?;
        let uri = text("uri", uri)?;
        let state = text("requestState", state)?;
        if meta.is_some_and(|meta| meta.len() > MAX_META_BYTES) {
            return Err(refuse(format!("`_meta` may have {MAX_META_BYTES} bytes")));
        }

        let [arguments, meta, responses] =
            [arguments, meta, responses].map(|part| part.map(|part| RawJson::from_part(whole.as_bytes(), part)));
        let is_retry = state.is_some() || responses.is_some();
        Ok(Self {
            subject: if method == "resources/read" { uri } else { name },
            params: if is_retry { whole.with_all([("requestState", None), ("inputResponses", None)]) } else { whole },
            meta: meta.map(Meta::read).unwrap_or_default(),
            id,
            method,
            arguments,
            state,
            responses,
        })
    }

    /// Whether the protocol allows a server to ask for input during this request.
    pub(super) fn may_ask(&self) -> bool {
        matches!(self.method.as_str(), "tools/call" | "prompts/get" | "resources/read")
    }
}

impl Meta {
    fn read(object: RawJson) -> Self {
        let mut meta = Self::default();
        object.each_member(|key, value| match key.strip_prefix("io.modelcontextprotocol/") {
            Some("protocolVersion") => meta.version = value.text().map(Cow::into_owned),
            Some("clientCapabilities") => meta.capabilities = Some(value).filter(RawJson::is_object),
            Some("logLevel") => meta.log_level = Some(value),
            Some(_) => {}
            None if key == "progressToken" => meta.progress_token = Some(value),
            None => meta.others.push((key.into_owned(), value)),
        });
        meta
    }
}
