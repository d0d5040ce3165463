//! A client's request, read as far as serving it needs.

use http::StatusCode;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::Reply;
use crate::{RawJson, RpcError};

const MAX_ID_BYTES: usize = 1024;
const MAX_META_BYTES: usize = 64 * 1024;

pub(super) struct Request {
    pub(super) id: RawJson,
    pub(super) method: String,
    /// Without `requestState` and `inputResponses`, which are ours.
    pub(super) params: RawJson,
    pub(super) meta: Meta,
    /// The tool, prompt or resource that it is about.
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

/// serde refuses a member that is given twice, which a proxy could read one way and a server another.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Params<'a> {
    name: Option<String>,
    uri: Option<String>,
    #[serde(borrow)]
    arguments: Option<&'a RawValue>,
    #[serde(rename = "_meta")]
    meta: Option<&'a RawValue>,
    request_state: Option<String>,
    input_responses: Option<&'a RawValue>,
}

impl Request {
    pub(super) fn read(id: RawJson, method: String, whole: RawJson) -> Result<Self, Reply> {
        if !matches!(id.as_bytes()[0], b'"' | b'-' | b'0'..=b'9') || id.as_bytes().len() > MAX_ID_BYTES {
            let detail = format!("an id is a number, or a string of up to {MAX_ID_BYTES} bytes");
            return Err(Reply::invalid(StatusCode::BAD_REQUEST, detail));
        }
        let refuse = |detail| Reply::refusal(StatusCode::BAD_REQUEST, Some(&id), &RpcError::invalid_params(detail));
        let params = match whole.read::<Params>() {
            _ if !whole.is_object() => return Err(refuse("`params` must be an object".into())),
            params => params.map_err(|error| refuse(format!("in `params`, {error}")))?,
        };
        let raw = |part: Option<&RawValue>| part.map(|part| RawJson::within(whole.as_bytes(), part.get().as_bytes()));
        let (meta, responses) = (raw(params.meta), raw(params.input_responses));
        if meta.as_ref().is_some_and(|meta| meta.as_bytes().len() > MAX_META_BYTES) {
            return Err(refuse(format!("`_meta` may have {MAX_META_BYTES} bytes")));
        }
        let is_retry = params.request_state.is_some() || responses.is_some();
        Ok(Self {
            subject: if method == "resources/read" { params.uri } else { params.name },
            arguments: raw(params.arguments),
            state: params.request_state,
            params: if is_retry {
                whole.with("requestState", None).with("inputResponses", None)
            } else {
                whole.clone()
            },
            meta: meta.map(Meta::read).unwrap_or_default(),
            id,
            method,
            responses,
        })
    }

    /// Whether the protocol lets a server ask for input during it.
    pub(super) fn may_ask(&self) -> bool {
        matches!(self.method.as_str(), "tools/call" | "prompts/get" | "resources/read")
    }
}

impl Meta {
    fn read(object: RawJson) -> Self {
        let mut meta = Self::default();
        for (key, value) in object.members() {
            match key.strip_prefix("io.modelcontextprotocol/") {
                Some("protocolVersion") => meta.version = value.read().ok(),
                Some("clientCapabilities") => meta.capabilities = Some(value).filter(RawJson::is_object),
                Some("logLevel") => meta.log_level = Some(value),
                Some(_) => {}
                None if key == "progressToken" => meta.progress_token = Some(value),
                None => meta.others.push((key, value)),
            }
        }
        meta
    }
}
