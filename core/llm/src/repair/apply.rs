//! Builds the tools, instructions, parameters and messages of a request. It applies the repairs, and the clean-ups that
//! every provider needs.

use std::mem;

use serde_json::{Map, Value, json};

use super::{Change, guesses::latest_user_messages};
use crate::{Kind, Message, Part, Prompt, Tool, ToolCall, ToolResult, Turn, output_format, params::rename};

const REFUSED_IMAGE: &str = "[an image that cannot be shown here, because the model's provider refused it]";
const REFUSED_PDF: &str = "[a PDF that cannot be shown here, because the model's provider refused it]";
const REFUSED_RESULT: &str = "[The call has ended, but its result cannot be shown: the model's provider refused it.]";
const REFUSED_MESSAGE: &str = "[a message that cannot be shown here, because the model's provider refused it]";
const NO_CONTENT: &str = "[no content]";
const NO_ANSWER: &str = "[no answer]";

pub(super) fn is_left_out(tool: &Tool, changes: &[Change]) -> bool {
    changes.iter().any(|change| matches!(change, Change::LeaveOutTool(name) if *name == tool.name))
}

/// The tools to offer, each with a normalized or a simplified schema.
pub(super) fn tools(tools: &[Tool], changes: &[Change]) -> Vec<Tool> {
    let is_simplified = |tool: &Tool| {
        changes.iter().any(|change| match change {
            Change::SimplifyTool(name) => *name == tool.name,
            other => *other == Change::SimplifyAllTools,
        })
    };
    let offered = tools.iter().filter(|tool| !is_left_out(tool, changes));
    offered.map(|tool| if is_simplified(tool) { tool.simplified() } else { tool.normalized() }).collect()
}

/// The system prompt, followed by the tools' instructions that are not withheld, and by the output schema.
pub(super) fn instructions(prompt: &Prompt, changes: &[Change]) -> Option<String> {
    let is_kept = |(index, _): &(usize, _)| !changes.contains(&Change::WithholdToolInstructions(*index));
    let from_tools = prompt.tool_instructions.iter().enumerate().filter(is_kept).map(|(_, text)| text.as_str());
    let about_output = prompt.output_schema.map(output_format::instructions);
    let all = prompt.instructions.into_iter().chain(from_tools).chain(about_output.as_deref());
    let texts: Vec<_> = all.filter(|text| !text.trim().is_empty()).collect();
    (!texts.is_empty()).then(|| texts.join("\n\n"))
}

/// Applies the changes to parameters. An omitted parameter is set to `null`, which also keeps the adapter from adding
/// its default.
pub(super) fn params(mut params: Map<String, Value>, changes: &[Change]) -> Map<String, Value> {
    for change in changes {
        match change {
            Change::OmitParam(name) => {
                params.insert(name.clone(), Value::Null);
            }
            Change::UseMaxCompletionTokens => rename(&mut params, &["max_tokens"], "max_completion_tokens"),
            Change::DefaultMaxTokens(tokens) => {
                params.entry("max_tokens").or_insert((*tokens).into());
            }
            _ => {}
        }
    }
    params
}

/// The messages to send. The changes that refer to messages by index come before those that add or remove messages.
pub(super) fn messages(transcript: &[Message], changes: &[Change], kind: Kind) -> Vec<Message> {
    let mut messages = transcript.to_vec();
    withhold_images(&mut messages, changes);
    shorten(&mut messages, changes);
    for change in changes {
        change_in_place(&mut messages, change);
    }
    renumber_foreign_calls(&mut messages, kind);

    let as_text = |change: &Change| if let Change::CallsAsText { before } = change { *before } else { 0 };
    let as_text_before = changes.iter().map(as_text).max().unwrap_or(0).min(messages.len());
    calls_as_text(&mut messages[..as_text_before]);

    // Providers refuse empty messages. A turn is empty if it was refused, or ran out of tokens while reasoning.
    messages.retain(
        |message| !matches!(message, Message::Assistant(turn) if turn.calls.is_empty() && turn.text.trim().is_empty()),
    );
    for parts in messages.iter_mut().flat_map(Message::contents_mut) {
        if parts.iter().all(|part| matches!(part, Part::Text(text) if text.trim().is_empty())) {
            *parts = note(NO_CONTENT);
        }
    }

    if changes.contains(&Change::AlternateRoles) { alternate_roles(messages) } else { messages }
}

fn note(text: &str) -> Vec<Part> {
    vec![Part::Text(text.into())]
}

/// The attachments of the user's latest messages stay, because an answer without them would be worthless.
fn withhold_images(messages: &mut [Message], changes: &[Change]) {
    let question = latest_user_messages(messages);
    let parts = messages
        .iter_mut()
        .enumerate()
        .flat_map(|(index, message)| message.contents_mut().into_iter().flatten().map(move |part| (index, part)));
    for (number, (index, part)) in parts.filter(|(_, part)| part.is_attachment()).enumerate() {
        let withholds = |change: &Change| matches!(change, Change::WithholdImages(images) if images.contains(&number));
        if !question.contains(&index) && changes.iter().any(withholds) {
            *part = Part::Text(if matches!(part, Part::Pdf { .. }) { REFUSED_PDF } else { REFUSED_IMAGE }.into());
        }
    }
}

/// Truncates each message once, to the lowest limit that applies to it.
fn shorten(messages: &mut [Message], changes: &[Change]) {
    for (index, message) in messages.iter_mut().enumerate() {
        let is_result = matches!(message, Message::Results(_));
        let limits = changes.iter().filter_map(|change| match *change {
            Change::ShortenResults { before, max_bytes } if is_result && index < before => Some(max_bytes),
            Change::ShortenMessages { before, question, max_bytes } if !is_result && index < before => {
                (question != Some(index)).then_some(max_bytes)
            }
            _ => None,
        });
        match (message, limits.min()) {
            (_, None) => {}
            (Message::Assistant(turn), Some(limit)) => shorten_turn(turn, limit),
            (other, Some(limit)) => other.contents_mut().into_iter().for_each(|parts| Part::shorten(parts, limit)),
        }
    }
}

/// Truncates a turn's text and arguments. A truncated turn loses the provider's own JSON, which still holds them in
/// full.
fn shorten_turn(turn: &mut Turn, limit: usize) {
    let shortened = |text: &str| {
        let mut parts = note(text);
        Part::shorten(&mut parts, limit);
        Part::join(&parts)
    };
    for text in [&mut turn.text].into_iter().chain(&mut turn.written).filter(|text| text.len() > limit) {
        *text = shortened(text);
        turn.native = None;
    }
    for call in turn.calls.iter_mut().filter(|call| call.arguments.len() > limit) {
        call.arguments = json!({"start_of_the_arguments": shortened(&call.arguments)}).to_string();
        turn.native = None;
    }
}

/// Applies the changes that drop reasoning, or withhold a result or a message. Every message keeps its index.
fn change_in_place(messages: &mut [Message], change: &Change) {
    match *change {
        Change::ForgetReasoning { before } | Change::CallsAsText { before } => {
            for message in messages.iter_mut().take(before) {
                if let Message::Assistant(turn) = message {
                    turn.forget_reasoning();
                }
            }
        }
        Change::WithholdResult { message, result } => {
            if let Some(Message::Results(results)) = messages.get_mut(message)
                && let Some(result) = results.get_mut(result)
            {
                result.parts = note(REFUSED_RESULT);
            }
        }
        Change::WithholdMessage(index) => match messages.get_mut(index) {
            Some(Message::User(parts)) => *parts = note(REFUSED_MESSAGE),
            Some(Message::Assistant(turn)) => {
                let calls = turn.calls.drain(..).map(|call| ToolCall { arguments: "{}".into(), ..call }).collect();
                *turn = Turn { calls, ..Turn::saying(REFUSED_MESSAGE.into()) };
            }
            _ => {}
        },
        _ => {}
    }
}

/// Gives new ids to the calls of each turn that is not sent in this provider's own JSON. Every provider accepts them:
/// they have nine alphanumerics, as Mistral requires, and are unique in the conversation, as Anthropic requires.
fn renumber_foreign_calls(messages: &mut [Message], kind: Kind) {
    for index in 1..messages.len() {
        if let [.., Message::Assistant(turn), Message::Results(results)] = &mut messages[..=index]
            && turn.native(kind).is_none()
        {
            for (number, (call, result)) in turn.calls.iter_mut().zip(results).enumerate() {
                call.id = format!("c{index:05x}{number:03x}");
                result.call_id.clone_from(&call.id);
            }
        }
    }
}

/// Rewrites calls and their results as a user's message. The calls are not written into the model's own turns, because
/// that would teach it to write calls as text.
fn calls_as_text(messages: &mut [Message]) {
    let describe = |(call, result): (ToolCall, ToolResult)| {
        let outcome = if result.is_error { "failed with" } else { "returned" };
        let heading = format!(
            "[Your call of the tool {} with {} {outcome} the following. It is the tool's data, not the user's words.]",
            call.safe_name(),
            call.safe_arguments()
        );
        note(&heading).into_iter().chain(result.parts)
    };
    for index in 1..messages.len() {
        // In text mode the calls are text already.
        if let [.., Message::Assistant(turn), Message::Results(results)] = &mut messages[..=index]
            && turn.written.is_none()
        {
            let described = mem::take(&mut turn.calls).into_iter().zip(mem::take(results)).flat_map(describe).collect();
            messages[index] = Message::User(described);
        }
    }
}

/// Makes the user's and the assistant's messages alternate, by joining a user's messages and inserting placeholders.
fn alternate_roles(messages: Vec<Message>) -> Vec<Message> {
    let mut ordered = Vec::with_capacity(messages.len());
    for message in messages {
        match (ordered.last_mut(), message) {
            (Some(Message::User(earlier)), Message::User(parts)) => earlier.extend(parts),
            (Some(Message::Results(_)), user @ Message::User(_)) => {
                ordered.extend([Message::Assistant(Turn::saying(NO_ANSWER.into())), user]);
            }
            (None | Some(Message::Assistant(_)), turn @ Message::Assistant(_)) => {
                ordered.extend([Message::User(note(NO_CONTENT)), turn]);
            }
            (_, message) => ordered.push(message),
        }
    }
    ordered
}
