//! Checks that an answer fits its action.

use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};
use toolway_mcp::{Arguments, Feature, RawJson, Schema};
use utoipa::ToSchema;

use super::settle::Resolution;
use crate::{
    actions::{Action, ActionKind},
    base::{Error, Result},
};

const MAX_REASON_BYTES: usize = 4096;
/// The types of MCP's content blocks.
const BLOCK_TYPES: [&str; 5] = ["text", "image", "audio", "resource", "resource_link"];

/// The answer to an action. Give exactly one of `approve`, `result` and `response`.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ActionAnswer {
    /// `true` lets the call run. For a login, it says that the user has signed in, so the server is tried again.
    /// `false` denies the call, declines a question, or lets a run go on without the login.
    pub approve: Option<bool>,
    /// With `approve: true`, for an approval: the arguments to run the call with, in place of all that it has. A
    /// toolset's fixed arguments, the tool's schema and `deny` rules still apply.
    #[schema(value_type = Option<Object>)]
    pub arguments: Option<Arguments>,
    /// With `approve: false`: why you refuse. If the call is part of a run, the model is told the reason.
    pub reason: Option<String>,
    /// For the kind `tool`, or for an approval whose tool you have run yourself: the result. It is any JSON value, or
    /// an MCP result, whose `isError` marks a failure.
    #[serde(default, deserialize_with = "keeping_null")]
    #[schema(value_type = Option<Value>)]
    pub result: Option<RawJson>,
    /// For a question: the MCP result of the server's request, such as `{"action": "accept", "content": {…}}`.
    #[schema(value_type = Option<Object>)]
    pub response: Option<RawJson>,
}

/// A function that returns nothing has the result `null`.
fn keeping_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<RawJson>, D::Error> {
    RawJson::deserialize(deserializer).map(Some)
}

impl ActionAnswer {
    pub(super) async fn resolution(mut self, action: &Action) -> Result<Resolution> {
        use ActionKind::{Approval, Authorization, Input, Tool};

        // Generated clients send `null` for the fields that they do not use.
        if action.kind != Tool || self.approve.is_some() {
            self.result.take_if(|result| result.as_str() == "null");
        }

        if self.reason.as_ref().is_some_and(|reason| reason.len() > MAX_REASON_BYTES) {
            return Err(Error::invalid("`reason` may have 4,096 bytes"));
        }
        if self.arguments.is_some() && (action.kind, self.approve) != (Approval, Some(true)) {
            return Err(Error::invalid("`arguments` goes only with `\"approve\": true` for an approval"));
        }

        match (action.kind, self.approve, self.result, self.response) {
            (_, Some(false), None, None) => Ok(Resolution::Deny(self.reason)),
            (Approval | Authorization, Some(true), None, None) => Ok(self
                .arguments
                .map_or(Resolution::Approve, |arguments| Resolution::Correct(arguments.as_json().clone()))),
            (Tool, None, Some(result), None) if has_vendors_attachment(&result) => Err(Error::invalid(
                "`result` has an attachment as OpenAI or Anthropic write it; give an MCP result, as in \
                 {\"content\": [{\"type\": \"image\", \"data\": …, \"mimeType\": …}]}",
            )),
            (Approval | Tool, None, Some(result), None) => Ok(Resolution::SupplyResult(as_tool_result(result))),
            (Input, None, None, Some(response)) => {
                check_response(action, &response).await?;
                Ok(Resolution::Respond(response))
            }
            (Approval, ..) => Err(Error::invalid("an approval takes either `approve` or `result`")),
            (Tool, ..) => Err(Error::invalid("a function takes either `result` or `\"approve\": false`")),
            (Authorization, ..) => Err(Error::invalid("a login is settled by its credential, or by `approve`")),
            (Input, ..) => Err(Error::invalid("a question takes either `response` or `\"approve\": false`")),
        }
    }
}

/// Such a block would reach the model as a long text of base64.
fn has_vendors_attachment(result: &RawJson) -> bool {
    let content = result.get("content").unwrap_or_else(|| result.clone());
    let blocks = if content.is_object() { vec![content] } else { content.items() };
    blocks.iter().any(|block| {
        let data = match block.field::<String>("type").as_deref() {
            Some("image_url" | "input_image") => block.get("image_url"),
            Some("input_file") => block.get("file_data"),
            Some("file") => block.get("file").and_then(|file| file.get("file_data")),
            Some("image" | "document") => block.get("source").and_then(|source| source.get("data")),
            _ => None,
        };
        data.is_some()
    })
}

/// An MCP result stays as it is. Any other value becomes a text block, and an object `structuredContent` too.
fn as_tool_result(value: RawJson) -> RawJson {
    // Data can have a member `content` too, as a page of search results often does.
    let is_block = |block: &RawJson| block.field::<String>("type").is_some_and(|kind| BLOCK_TYPES.contains(&&*kind));
    if value.get("content").is_some_and(|list| list.as_str().starts_with('[') && list.items().iter().all(is_block)) {
        return value;
    }
    let text = value.read().unwrap_or_else(|_| value.to_string());
    let mut members = vec![("content", RawJson::of(&json!([{"type": "text", "text": text}])))];
    if value.is_object() {
        members.push(("structuredContent", value));
    }
    members.into_iter().collect()
}

/// A response that the server refuses would fail the whole call. It is refused here instead, where it can be corrected.
async fn check_response(action: &Action, response: &RawJson) -> Result<()> {
    let request: Value = action.request.as_ref().and_then(|request| request.read().ok()).unwrap_or_default();
    let shape = match request["method"].as_str().and_then(Feature::of_method) {
        Some(Feature::Roots) => {
            json!({"required": ["roots"], "properties": {"roots": {"type": "array", "items": {"required": ["uri"]}}}})
        }
        Some(Feature::Sampling) => json!({"required": ["role", "content", "model"]}),
        _ => json!({"required": ["action"], "properties": {"action": {"enum": ["accept", "decline", "cancel"]}}}),
    };
    ensure_fits(&shape, response, "/response").await?;

    let mut form = request["params"]["requestedSchema"].clone();
    let is_accepted = response.field::<String>("action").is_some_and(|action| action == "accept");
    if !form.is_object() || !is_accepted {
        return Ok(());
    }
    // A required field with a default may be left out, because it is filled in on the way to the server.
    let properties = form["properties"].clone();
    if let Some(Value::Array(required)) = form.get_mut("required") {
        required.retain(|name| properties[name.as_str().unwrap_or_default()].get("default").is_none());
    }
    ensure_fits(&form, &response.get("content").unwrap_or(RawJson::empty_object()), "/response/content").await
}

/// `pointer` is where the value is in the answer.
async fn ensure_fits(schema: &Value, value: &RawJson, pointer: &str) -> Result<()> {
    let value = Arguments::of(Some(value.clone()))
        .map_err(|_| Error::invalid(format!("`{pointer}` must be an object that repeats no key")))?;
    // If the server's form is not a schema, the server has to judge the response itself.
    let Ok(schema) = Schema::compile(RawJson::of(schema)).await else { return Ok(()) };

    let mut violations = schema.violations(&value).await;
    if violations.is_empty() {
        return Ok(());
    }
    for violation in &mut violations {
        violation.pointer.insert_str(0, pointer);
    }
    Err(Error::from_violations("the response does not fit the question", violations))
}
