//! Writes a handler's results in the form of the client's era. A handler may relay a server of the other era, so
//! whatever this client would reject is rewritten, and nothing else.

use http::StatusCode;

use super::{downgrade, invocation::HandlerResult, repair, reply::ResponseMessage};
use crate::{
    Feature, Question, RawJson, Revision, RpcError, message,
    raw::scan::{self, PickError, Trust},
    revision::Era,
};

/// The legacy error code for a request that cannot proceed until the user has visited a URL.
const URL_ELICITATION_REQUIRED: i64 = -32042;

pub(super) fn modern_response(id: &RawJson, method: &str, outcome: HandlerResult) -> ResponseMessage {
    let result = match outcome.map_err(repair::error) {
        Ok(result) => adapt(method, result, Era::Modern),
        Err(error) => {
            let (status, error) = match error.code() {
                RpcError::METHOD_NOT_FOUND => (StatusCode::NOT_FOUND, error),
                RpcError::UNSUPPORTED_VERSION..=RpcError::HEADER_MISMATCH => (StatusCode::BAD_REQUEST, error),
                RpcError::RESOURCE_NOT_FOUND => (StatusCode::OK, error.with_code(RpcError::INVALID_PARAMS)),
                URL_ELICITATION_REQUIRED => (StatusCode::OK, error.with_code(RpcError::INTERNAL)),
                _ => (StatusCode::OK, error),
            };
            return ResponseMessage::Final(status, message::reply(id, &Err(error)));
        }
    };

    let mut message = message::envelope(result.as_bytes().len() + 128);
    message.raw("id", id);
    match scan::pick_members(result.as_bytes(), Trust::Valid, &["resultType"]) {
        Ok([Some(br#""complete""#)]) => message.raw("result", &result),
        Ok([None]) | Err(PickError::NotAnObject) => message.object("result", |members| {
            members.value("resultType", "complete");
            members.splice(&result);
        }),
        // Overwrite any other `resultType`. A legacy server could otherwise send `input_required`, and ask the client
        // for input while bypassing every check.
        _ => message.raw("result", &result.with("resultType", Some(RawJson::of("complete")))),
    }
    ResponseMessage::Final(StatusCode::OK, message.finish())
}

pub(super) fn legacy_response(
    id: &RawJson,
    method: &str,
    revision: Revision,
    outcome: HandlerResult,
) -> ResponseMessage {
    let is_missing_resource = |error: &RpcError| {
        let names_uri = || error.as_json().get("data")?.get("uri");
        method == "resources/read" && error.code() == RpcError::INVALID_PARAMS && names_uri().is_some()
    };

    let outcome = match outcome.map_err(repair::error) {
        Ok(result) => Ok(downgrade::with_known_content(method, revision, adapt(method, result, Era::Legacy))),
        Err(error) if is_missing_resource(&error) => Err(error.with_code(RpcError::RESOURCE_NOT_FOUND)),
        failed => failed,
    };
    ResponseMessage::Final(StatusCode::OK, message::reply(id, &outcome))
}

/// Repairs a result, and adds or removes what differs between the eras.
fn adapt(method: &str, result: RawJson, era: Era) -> RawJson {
    let result = repair::result(method, result);
    let result = match method {
        "tools/call" if era == Era::Modern => return result,
        "tools/call" => return downgrade::with_object_content(result),
        "tools/list" => {
            let tools = result.get("tools").map(|tools| tools.items()).unwrap_or_default();
            result.with("tools", Some(RawJson::array(tools.into_iter().map(|tool| adapt_tool(tool, era)))))
        }
        _ => result,
    };

    let is_cacheable = method.ends_with("/list") || matches!(method, "resources/read" | "server/discover");
    if era == Era::Legacy || !is_cacheable {
        return result;
    }

    // Always `private`: a shared cache must not give one identity what only another may see.
    let ttl = result.field::<u64>("ttlMs").unwrap_or_default();
    result.with_all([("ttlMs", Some(RawJson::of(&ttl))), ("cacheScope", Some(RawJson::of("private")))])
}

fn adapt_tool(mut tool: RawJson, era: Era) -> RawJson {
    // A handler waits for a task and returns its result. A client that saw `taskSupport: required` would refuse to
    // call the tool without a task.
    if tool.as_str().contains("taskSupport")
        && let Some(execution) = tool.get("execution")
        && execution.field::<String>("taskSupport").as_deref() == Some("required")
    {
        tool = tool.with("execution", None);
    }

    if era == Era::Modern {
        return tool;
    }

    // A legacy client rejects the whole list if one output schema describes anything but an object.
    if tool.as_str().contains("outputSchema")
        && let Some(schema) = tool.get("outputSchema")
        && schema.field::<String>("type").as_deref() != Some("object")
    {
        tool = tool.with("outputSchema", None);
    }
    downgrade::with_object_properties(tool)
}

/// Writes a question as the JSON-RPC request that a legacy server sends.
pub(super) fn legacy_request(id: u64, question: &Question) -> RawJson {
    let params = question.params();
    let mut message = message::envelope(256);
    let is_url = question.feature() == Feature::Elicitation && params.get("url").is_some();
    let lacks_id = is_url && params.get("elicitationId").is_none();
    let named = lacks_id.then(|| params.with("elicitationId", Some(RawJson::of(&id.to_string()))));
    message.value("id", &id);
    message.value("method", question.feature().method());
    message.raw("params", named.as_ref().unwrap_or(params));
    message.finish()
}

/// Sets the subscription id in a notification's `_meta` to `id`, or removes it. An id that is already there belongs to
/// a subscription at an upstream server, and not to this client's.
pub(super) fn subscribed_as(params: &RawJson, id: Option<&RawJson>) -> RawJson {
    let meta = params.get("_meta").unwrap_or(RawJson::empty_object());
    let meta = meta.with("io.modelcontextprotocol/subscriptionId", id.cloned());
    params.with("_meta", Some(meta).filter(|meta| meta.as_bytes().len() > 2))
}
