//! Converts a run into a response, and builds that response's items.

use serde_json::{Value, json};
use toolway_gateway::{
    Code, Failure,
    runs::{Completion, FunctionCall, MessageText, Run, RunStatus, StopReason},
    settings::Function,
};

use crate::routes::openai::{
    add_details,
    answer::{Answer, has_schema, is_cut_short},
    error::of_failed_run,
};

pub(super) fn from_run(run: &Run) -> Value {
    let mut response = in_progress(run);
    match (run.status, &run.error) {
        (RunStatus::Completed, _) => {
            let completion = Completion::from(run);
            let part = match Answer::of(&completion, has_schema(run)) {
                Answer::None => None,
                Answer::Text(text) => Some(text_part(text)),
                Answer::Refusal(text) => Some(refusal_part(text)),
            };
            let message = part.map(|part| message_item(&run.id.message_id(MessageText::Output), &[part]));
            response["output"] = message.into_iter().chain(run.function_calls.iter().map(call_item)).collect();
            complete(&mut response, &completion);
        }
        (RunStatus::Cancelled, _) => response["status"] = "cancelled".into(),
        (_, Some(failure)) => fail(&mut response, &of_failed_run(failure.clone())),
        _ => {}
    }
    response
}

/// The response as it is before it has any output.
pub(super) fn in_progress(run: &Run) -> Value {
    let request = run.request.as_ref();
    let param = |name: &str| request.and_then(|request| request.params.as_ref()?.get(name));
    let tool = |function: &Function| {
        json!({"type": "function", "name": function.name, "description": function.description,
            "parameters": function.input_schema, "strict": false})
    };
    let tool_choice = match param("tool_choice") {
        Some(choice) if choice.is_string() => choice.clone(),
        Some(choice) => json!({"type": "function", "name": choice["function"]["name"]}),
        None => "auto".into(),
    };

    json!({
        "id": run.id,
        "object": "response",
        "created_at": run.created_at.timestamp(),
        "status": "in_progress",
        "error": null,
        "incomplete_details": null,
        "model": run.model_used,
        "output": [],
        "conversation": {"id": run.conversation},
        "previous_response_id": request.and_then(|request| request.previous_run.as_ref()),
        "tools": request.and_then(|request| request.tools.as_ref()).into_iter().flatten().map(tool).collect::<Value>(),
        "tool_choice": tool_choice,
        "parallel_tool_calls": param("parallel_tool_calls").is_none_or(|allowed| *allowed != false),
        "metadata": request.map(|request| &request.metadata),
    })
}

/// Sets all but the `output`.
pub(super) fn complete(response: &mut Value, completion: &Completion) {
    let cut_short_by = match completion.stop_reason {
        _ if is_cut_short(completion) => Some("max_output_tokens"),
        Some(StopReason::Refused) => Some("content_filter"),
        _ => None,
    };
    let usage = completion.usage;

    response["status"] = if cut_short_by.is_some() { "incomplete" } else { "completed" }.into();
    response["incomplete_details"] = cut_short_by.map(|reason| json!({"reason": reason})).into();
    response["model"] = completion.model_used.as_str().into();
    response["usage"] = json!({
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {"cached_tokens": usage.cache_read_tokens, "cache_write_tokens": usage.cache_write_tokens},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.total_tokens,
    });
    add_details(response, completion);
}

/// The clients know only OpenAI's codes here.
pub(super) fn fail(response: &mut Value, failure: &Failure) {
    let code = match failure.code {
        Code::InvalidRequest => "invalid_prompt",
        Code::RateLimited | Code::QuotaExceeded => "rate_limit_exceeded",
        _ => "server_error",
    };
    response["status"] = "failed".into();
    response["error"] = json!({"code": code, "message": failure.detail});
}

pub(super) fn text_part(text: &str) -> Value {
    json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})
}

pub(super) fn refusal_part(text: &str) -> Value {
    json!({"type": "refusal", "refusal": text})
}

pub(super) fn message_item(id: &str, parts: &[Value]) -> Value {
    json!({"type": "message", "id": id, "role": "assistant", "status": "completed", "content": parts})
}

pub(super) fn call_item(call: &FunctionCall) -> Value {
    json!({"type": "function_call", "id": call.item_id(), "call_id": call.id, "name": call.name, "arguments": call.arguments,
        "status": "completed"})
}
