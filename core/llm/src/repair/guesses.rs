//! Suggests repairs for a complaint. Those that withhold the least from the model come first.

use std::ops::Range;

use super::{
    Change,
    complaint::{Complaint, SAMPLING},
};
use crate::{Message, Prompt, Stop, Tool};

/// Once this many tools have had to be simplified, all tools are.
const MAX_SIMPLIFIED_SINGLY: usize = 3;
/// How many of the latest images or results are tried one by one.
const MAX_TRIED_SINGLY: usize = 16;
/// The lengths, in bytes, to which messages and results are truncated in turn when a prompt is too long.
const TRUNCATED_LENGTHS: [usize; 3] = [16 * 1024, 4 * 1024, 1024];
/// A tool whose definition has more bytes than this may be the reason that a prompt is too long.
const OVERSIZED_TOOL_BYTES: usize = 16 * 1024;
const MAX_OVERSIZED_TOOLS: usize = 4;

/// The guesses for a complaint, in the order in which to try them. Each is a set of changes to apply together, in
/// addition to those that have been `made` already.
pub(super) fn guesses(complaint: &Complaint, prompt: &Prompt, made: &[Change]) -> Vec<Vec<Change>> {
    let before = prompt.messages.len();
    let images = count_images(prompt.messages);
    let one_at_a_time = |changes: Vec<Change>| changes.into_iter().map(|change| vec![change]).collect::<Vec<_>>();

    match complaint {
        Complaint::Tool(name) => {
            let simplified = made.iter().filter(|change| matches!(change, Change::SimplifyTool(_))).count();
            let only_this = Change::SimplifyTool(name.clone());
            vec![vec![if simplified < MAX_SIMPLIFIED_SINGLY { only_this } else { Change::SimplifyAllTools }]]
        }
        Complaint::SomeSchema => one_at_a_time(vec![Change::OmitOutputFormat, Change::SimplifyAllTools]),
        Complaint::AdapterParam(name) => one_at_a_time(vec![Change::OmitParam((*name).into())]),
        Complaint::Sampling => {
            let given =
                SAMPLING.into_iter().filter(|name| prompt.params.is_some_and(|params| params.contains_key(*name)));
            vec![given.map(|name| Change::OmitParam(name.into())).collect()]
        }
        Complaint::MaxTokensName => one_at_a_time(vec![Change::UseMaxCompletionTokens]),
        Complaint::DefaultMaxTokens => one_at_a_time([4096, 1024].map(Change::DefaultMaxTokens).into()),
        Complaint::NoVision => one_at_a_time(vec![Change::WithholdImages(0..images)]),
        Complaint::TooManyImages => one_at_a_time(keep_latest_images(images)),
        Complaint::SomeImage => {
            // Try each recent image alone, then all images of the last message, then more and more of the oldest.
            let recent = (0..images).rev().take(MAX_TRIED_SINGLY);
            let mut changes: Vec<_> = recent.map(|image| Change::WithholdImages(image..image + 1)).collect();
            let older = count_images(&prompt.messages[..before.saturating_sub(1)]);
            changes.push(Change::WithholdImages(older..images));
            changes.extend(keep_latest_images(images));
            one_at_a_time(changes)
        }
        Complaint::TooLong => guesses_for_too_long(prompt, images),
        Complaint::EarlierTurns => {
            one_at_a_time(vec![Change::ForgetReasoning { before }, Change::CallsAsText { before }])
        }
        Complaint::RoleOrder => one_at_a_time(vec![Change::AlternateRoles]),
        Complaint::ContentFilter => {
            one_at_a_time(results_newest_first(prompt.messages).take(MAX_TRIED_SINGLY).collect())
        }
        Complaint::CallerParam(name) if prompt.may_omit_params => one_at_a_time(vec![Change::OmitParam(name.clone())]),
        Complaint::CallerParam(_) => Vec::new(),
        Complaint::Unknown => one_at_a_time(vec![Change::OmitOutputFormat]),
    }
}

pub(super) fn count_images(messages: &[Message]) -> usize {
    messages.iter().flat_map(Message::contents).flatten().filter(|part| part.is_attachment()).count()
}

/// One change for each result, which withholds it. The results of the newest message come first.
pub(super) fn results_newest_first(messages: &[Message]) -> impl Iterator<Item = Change> {
    messages.iter().enumerate().rev().flat_map(|(message, content)| {
        let results = if let Message::Results(results) = content { results.len() } else { 0 };
        (0..results).map(move |result| Change::WithholdResult { message, result })
    })
}

/// Changes that keep fewer and fewer of the latest images. The last keeps none.
fn keep_latest_images(images: usize) -> Vec<Change> {
    let kept = [50, 10, 4, 1, 0].into_iter().filter(|kept| *kept < images);
    kept.map(|kept| Change::WithholdImages(0..images - kept)).collect()
}

/// The index of the user's latest message. No repair changes it, because an answer to anything else would be worthless.
pub(super) fn latest_user_message(messages: &[Message]) -> Option<usize> {
    messages.iter().rposition(|message| matches!(message, Message::User(_)))
}

/// The indexes of the user's latest message, and of those of the user's that come straight before it.
pub(super) fn latest_user_messages(messages: &[Message]) -> Range<usize> {
    let end = latest_user_message(messages).map_or(0, |last| last + 1);
    let count = messages[..end].iter().rev().take_while(|message| matches!(message, Message::User(_))).count();
    end - count..end
}

/// The guesses for a prompt that is too long. Each adds one step to the one before. Old images go first, then the ends
/// of the messages that the model has already read or written, and only then parts of the results that it has yet to
/// read. If all steps together are not enough, they start again without the largest tool.
fn guesses_for_too_long(prompt: &Prompt, images: usize) -> Vec<Vec<Change>> {
    let before = prompt.messages.len();
    let question = latest_user_message(prompt.messages);

    let mut steps = keep_latest_images(images);
    let no_images = steps.pop();
    for max_bytes in TRUNCATED_LENGTHS {
        steps.push(Change::ShortenResults { before: before.saturating_sub(1), max_bytes });
        steps.push(Change::ShortenMessages { before, question, max_bytes });
    }
    steps.extend(TRUNCATED_LENGTHS.map(|max_bytes| Change::ShortenResults { before, max_bytes }));
    steps.extend(no_images);
    steps.extend((0..prompt.tool_instructions.len()).rev().map(Change::WithholdToolInstructions));

    let tools = oversized_tools(prompt.tools);
    let mut guesses = Vec::new();
    for tool_count in 0..=tools.len() {
        for step_count in 0..=steps.len() {
            if tool_count + step_count > 0 {
                guesses.push([&tools[..tool_count], &steps[..step_count]].concat());
            }
        }
    }
    guesses
}

/// Changes that each leave out one oversized tool, the largest first.
fn oversized_tools(tools: &[Tool]) -> Vec<Change> {
    let sizes = tools.iter().map(|tool| (tool.description.len() + tool.schema.to_string().len(), &tool.name));
    let mut oversized: Vec<_> = sizes.filter(|(bytes, _)| *bytes > OVERSIZED_TOOL_BYTES).collect();
    oversized.sort();
    oversized.iter().rev().take(MAX_OVERSIZED_TOOLS).map(|(_, name)| Change::LeaveOutTool((*name).clone())).collect()
}

/// Changes that withhold what the model was given just before each turn that a content filter stopped.
pub(super) fn inputs_of_refused_turns(messages: &[Message]) -> Vec<Change> {
    let question = latest_user_message(messages);
    let mut changes = Vec::new();
    let mut is_before_refusal = false;

    for (message, content) in messages.iter().enumerate().rev() {
        match content {
            Message::Assistant(turn) => is_before_refusal = turn.stop == Stop::Refused,
            Message::Results(results) if is_before_refusal => {
                changes.extend((0..results.len()).map(|result| Change::WithholdResult { message, result }));
            }
            Message::User(_) if is_before_refusal && question != Some(message) => {
                changes.push(Change::WithholdMessage(message));
            }
            _ => {}
        }
    }
    changes
}
