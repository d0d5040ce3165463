//! The repairs that may answer a complaint. Those that take least away from the model come first.

use super::{
    Change,
    complaint::{Complaint, SAMPLING},
};
use crate::{Message, Part, Prompt, Stop, Tool};

/// Once this many tools have needed simpler terms, the provider is taken to need them for all.
const MAX_SIMPLIFIED_SINGLY: usize = 3;
/// How many of the latest images or results are tried one by one.
const MAX_TRIED_SINGLY: usize = 16;
const SHORTER: [usize; 3] = [16 * 1024, 4 * 1024, 1024];
/// A definition of more bytes than this may be why a prompt is too long.
const OUTSIZED_TOOL: usize = 16 * 1024;
const MAX_OUTSIZED_TOOLS: usize = 4;

/// Each guess is a set of changes to try together, on top of those that have been `made`.
pub(super) fn guesses(complaint: &Complaint, prompt: &Prompt, made: &[Change]) -> Vec<Vec<Change>> {
    let before = prompt.messages.len();
    let images = images_in(prompt.messages);
    let singly = |changes: Vec<Change>| changes.into_iter().map(|change| vec![change]).collect::<Vec<_>>();
    match complaint {
        Complaint::Tool(name) => {
            let simplified = made.iter().filter(|change| matches!(change, Change::SimplifyTool(_))).count();
            let only_this = Change::SimplifyTool(name.clone());
            vec![vec![if simplified < MAX_SIMPLIFIED_SINGLY { only_this } else { Change::SimplifyAllTools }]]
        }
        Complaint::SomeSchema => singly(vec![Change::SimplifyAllTools]),
        Complaint::OwnParam(name) => singly(vec![Change::OmitParam((*name).into())]),
        Complaint::Sampling => {
            let given = SAMPLING.into_iter().filter(|name| prompt.params.is_some_and(|it| it.contains_key(*name)));
            vec![given.map(|name| Change::OmitParam(name.into())).collect()]
        }
        Complaint::MaxTokensName => singly(vec![Change::UseMaxCompletionTokens]),
        Complaint::OwnMaxTokens => singly([4096, 1024].map(Change::DefaultMaxTokens).into()),
        Complaint::NoVision => singly(vec![Change::WithholdImages(0..images)]),
        Complaint::TooManyImages => singly(keeping_latest(images)),
        Complaint::SomeImage => {
            let older = images_in(&prompt.messages[..before.saturating_sub(1)]);
            let each = (0..images).rev().take(MAX_TRIED_SINGLY).map(|image| image..image + 1);
            singly(each.chain(Some(older..images)).map(Change::WithholdImages).chain(keeping_latest(images)).collect())
        }
        Complaint::TooLong => shortenings(prompt, images),
        Complaint::EarlierTurns => singly(vec![Change::ForgetReasoning { before }, Change::CallsAsText { before }]),
        Complaint::RoleOrder => singly(vec![Change::AlternateRoles]),
        Complaint::ContentFilter => singly(results_newest_first(prompt.messages).take(MAX_TRIED_SINGLY).collect()),
        Complaint::CallersParam | Complaint::Unknown => Vec::new(),
    }
}

pub(super) fn images_in(messages: &[Message]) -> usize {
    messages.iter().flat_map(Message::contents).flatten().filter(|part| matches!(part, Part::Image { .. })).count()
}

pub(super) fn results_newest_first(messages: &[Message]) -> impl Iterator<Item = Change> {
    messages.iter().enumerate().rev().flat_map(|(message, content)| {
        let results = if let Message::Results(results) = content { results.len() } else { 0 };
        (0..results).map(move |result| Change::WithholdResult { message, result })
    })
}

/// Keeps ever fewer of the latest images, and at last none.
fn keeping_latest(images: usize) -> Vec<Change> {
    let kept = [50, 10, 4, 1, 0].into_iter().filter(|kept| *kept < images);
    kept.map(|kept| Change::WithholdImages(0..images - kept)).collect()
}

/// The place of the user's latest message. It is never changed, since an answer without it would be worthless.
pub(super) fn question(messages: &[Message]) -> Option<usize> {
    messages.iter().rposition(|message| matches!(message, Message::User(_)))
}

/// Old images go first, then the ends of what the model has read or written, and only then parts of what it has yet to read.
/// If all that is not enough, it starts again without the largest tool.
fn shortenings(prompt: &Prompt, images: usize) -> Vec<Vec<Change>> {
    let (before, question) = (prompt.messages.len(), question(prompt.messages));
    let mut steps = keeping_latest(images);
    let no_images = steps.pop();
    for max_bytes in SHORTER {
        steps.push(Change::ShortenResults { before: before.saturating_sub(1), max_bytes });
        steps.push(Change::ShortenMessages { before, question, max_bytes });
    }
    steps.extend(SHORTER.map(|max_bytes| Change::ShortenResults { before, max_bytes }));
    steps.extend(no_images);
    steps.extend((0..prompt.tool_instructions.len()).rev().map(Change::WithholdToolInstructions));
    let tools = outsized_tools(prompt.tools);
    let counts = (0..=tools.len()).flat_map(|tools| (0..=steps.len()).map(move |steps| (tools, steps)));
    counts.skip(1).map(|(left_out, taken)| [&tools[..left_out], &steps[..taken]].concat()).collect()
}

/// From the largest.
fn outsized_tools(tools: &[Tool]) -> Vec<Change> {
    let sizes = tools.iter().map(|tool| (tool.description.len() + tool.schema.to_string().len(), &tool.name));
    let mut outsized: Vec<_> = sizes.filter(|(bytes, _)| *bytes > OUTSIZED_TOOL).collect();
    outsized.sort();
    outsized.iter().rev().take(MAX_OUTSIZED_TOOLS).map(|(_, name)| Change::LeaveOutTool((*name).clone())).collect()
}

/// Withholds what the model was given just before each turn that a filter has stopped.
pub(super) fn inputs_of_refused_turns(messages: &[Message]) -> Vec<Change> {
    let (question, mut changes, mut is_before_refusal) = (question(messages), Vec::new(), false);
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
