//! Links the transcript that an OpenAI client sends to the run that wrote its latest answer.
//!
//! Such a client keeps the conversation itself, and has never seen the calls to MCP servers. Continuing the run gives
//! the model those calls and their results again, and keeps them in the `history` of rules. The ids of a run's function
//! calls and messages contain the run's id, and that is how it is found. If the client has changed that answer or
//! what came before, or the run is gone, the transcript is used as it was sent.

use super::{FunctionCall, Input, InputContent, InputMessage, OpenAiApi, Role, RunRequest, store};
use crate::{
    access::Caller,
    base::{Code, Error, Result, RunId, json, sha256_hex},
    limits::Room,
    store::Tx,
};

/// The most messages that one transcript may give by reference.
const MAX_REFERENCES: usize = 2000;

/// A message from an OpenAI client.
#[derive(Debug)]
#[non_exhaustive]
pub struct ResentMessage {
    /// The message.
    pub message: InputMessage,
    /// The id of the message or of one of its calls, if it has one.
    pub id: Option<String>,
    /// Whether the client has sent the id in place of the message's text.
    pub is_reference: bool,
}

impl ResentMessage {
    /// A message that the client has sent whole.
    pub fn new(message: InputMessage, id: Option<&str>) -> Self {
        Self { message, id: id.map(str::to_owned), is_reference: false }
    }
}

/// The run that has written a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Author {
    index: usize,
    run: RunId,
    /// The item's id, if the client has sent nothing else.
    reference: Option<String>,
}

/// Which of a run's text a message holds. The message's id says so, because a client may send only that id back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MessageText {
    /// The run's `output_text`.
    Output,
    /// The text of every turn, as paragraphs.
    AllTurns,
}

impl RunId {
    /// The id of the `number`th function call that an OpenAI client gets from this run. It has the 40 characters that
    /// OpenAI allows.
    pub(super) fn function_call_id(&self, number: usize) -> String {
        self.item_id("call", number)
    }

    /// The id of the message that an OpenAI client gets from this run.
    pub fn message_id(&self, text: MessageText) -> String {
        self.item_id("msg", text as usize)
    }

    fn item_id(&self, prefix: &str, number: usize) -> String {
        format!("{prefix}_{}_{number:x}", self.trim_start_matches("run_"))
    }

    fn of_item(id: &str) -> Option<Self> {
        let [_, digits, _] = id.split('_').collect::<Vec<_>>().try_into().ok()?;
        let is_id = digits.len() == 32 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        is_id.then(|| format!("run_{digits}").as_str().into())
    }
}

impl RunRequest {
    /// Makes this the request of an OpenAI client, with these messages as its input.
    ///
    /// # Errors
    /// A reference is not to a message of a run.
    pub fn with_openai_messages(mut self, api: OpenAiApi, messages: Vec<ResentMessage>) -> Result<Self> {
        for (index, ResentMessage { id, is_reference, .. }) in messages.iter().enumerate() {
            match id.as_deref().and_then(RunId::of_item) {
                Some(run) => {
                    let reference = if *is_reference { id.clone() } else { None };
                    self.origin.authors.push(Author { index, run, reference });
                }
                None if *is_reference => return Err(Error::not_found("item", id.as_deref().unwrap_or_default())),
                None => {}
            }
        }
        if self.origin.authors.iter().filter(|author| author.reference.is_some()).count() > MAX_REFERENCES {
            return Err(Error::invalid(format!("the input may have {MAX_REFERENCES} references to items")));
        }

        self.input = Input::Messages(messages.into_iter().map(|resent| resent.message).collect());
        self.origin.openai_api = Some(api);
        self.origin.transcript_digest = Some(self.digest_of_first(usize::MAX));
        Ok(self)
    }

    /// A digest of the first messages, however their text is spelt, and of the run that they follow. System messages
    /// do not count, since a client may change them at any step.
    fn digest_of_first(&self, count: usize) -> String {
        let messages = self.input.messages().iter().take(count).filter(|message| message.role != Role::System);
        let messages = messages.map(|it| (it.role, it.parts(), &it.tool_calls, &it.tool_call_id));
        let authors = self.origin.authors.iter().filter(|author| author.index < count).map(|author| &author.run);
        sha256_hex(&json::to_text(&(&self.previous_run, messages.collect::<Vec<_>>(), authors.collect::<Vec<_>>())))
    }
}

/// Sets `previous_run` and removes the messages that it stands for, if the transcript continues a run. Then it fills in
/// the references that are left.
pub(super) async fn link(tx: &mut Tx, caller: &Caller, request: &mut RunRequest, room: &mut Room) -> Result<()> {
    let mut known = 0;
    if let Some(last) = request.origin.authors.last().filter(|it| request.previous_run.as_ref() == Some(&it.run)) {
        // The client has named the run, and has repeated its answer too.
        known = last.index + 1;
    } else if request.conversation.is_none()
        && let Some((run, end)) = continued_run(tx, caller, request, room).await?
    {
        request.origin.is_resent = request.previous_run.is_none();
        request.previous_run = Some(run);
        known = end;
    }

    let authors = std::mem::take(&mut request.origin.authors);
    let Input::Messages(messages) = &mut request.input else { return Ok(()) };
    for Author { index, run, reference } in authors.iter().filter(|author| author.index >= known) {
        if let Some(id) = reference {
            store::status(tx, run, store::required_tag(caller)).await?;
            fill_in(tx, run, id, &mut messages[*index], room).await?;
        }
    }

    let mut indexes = 0..;
    messages.retain(|message| indexes.next() >= Some(known) || message.role == Role::System);
    // A turn's text and each of its calls are separate items.
    messages.dedup_by(|later, earlier| {
        let is_same_turn = earlier.role == Role::Assistant && !later.tool_calls.is_empty() && later.text().is_empty();
        if is_same_turn {
            earlier.tool_calls.append(&mut later.tool_calls);
        }
        is_same_turn
    });
    Ok(())
}

/// Gives `message` the text or the call that the item `id` of this run has.
async fn fill_in(tx: &mut Tx, run: &RunId, id: &str, message: &mut InputMessage, room: &mut Room) -> Result<()> {
    if id == run.message_id(MessageText::AllTurns) {
        message.content = InputContent::Text(store::turn_texts(tx, run, room).await?.join("\n\n"));
        return Ok(());
    }

    let summary = store::summary(tx, run).await?;
    if id == run.message_id(MessageText::Output) {
        room.keep(summary.output_text.len())?;
        message.content = InputContent::Text(summary.output_text);
        return Ok(());
    }
    let call = summary.function_calls.into_iter().find(|call| call.item_id() == id);
    let call = call.ok_or_else(|| Error::not_found("item", id))?;
    room.keep(call.arguments.len())?;
    message.tool_calls.insert(0, call);
    Ok(())
}

impl FunctionCall {
    /// The id that the call has as an item of the Responses API.
    pub fn item_id(&self) -> String {
        self.id.replacen("call", "fc", 1)
    }
}

/// The run that has written the transcript's latest answer to exactly the messages before it, and the index of the
/// first message after that answer.
async fn continued_run(
    tx: &mut Tx,
    caller: &Caller,
    request: &RunRequest,
    room: &mut Room,
) -> Result<Option<(RunId, usize)>> {
    let messages = request.input.messages();
    let Some(latest) = request.origin.authors.last() else { return Ok(None) };
    let end = latest.index + 1;
    let follows = |role| messages[end..].iter().any(|message| message.role == role);
    if follows(Role::Assistant) || !(follows(Role::User) || follows(Role::Tool)) {
        return Ok(None);
    }

    let run = match store::predecessor(tx, &latest.run, store::required_tag(caller)).await {
        Err(error) if error.code == Code::NotFound => return Ok(None),
        found => found?,
    };
    let has_same_caller = run.end_user.0 == caller.user
        && store::key_digests(tx, &latest.run).await?.attributes_digest == caller.attributes_digest();
    if !run.has_ended || !has_same_caller {
        return Ok(None);
    }

    let start = request.origin.authors.iter().find(|author| author.run == latest.run).map_or(0, |first| first.index);
    let answered = store::request(tx, &latest.run, room).await?.parse()?.origin.transcript_digest;
    let answer = &messages[start..end];
    if answer.iter().any(|message| message.role != Role::Assistant) || answered != Some(request.digest_of_first(start))
    {
        return Ok(None);
    }

    let has_reference = request.origin.authors.iter().any(|it| it.index >= start && it.reference.is_some());
    Ok(is_unchanged(tx, &latest.run, answer, has_reference, room).await?.then(|| (latest.run.clone(), end)))
}

/// Whether `answer` is what the run gave its client. Many clients send back only the calls of an answer that has any.
/// Arguments are not compared, because clients parse them and fill in defaults.
async fn is_unchanged(
    tx: &mut Tx,
    run: &RunId,
    answer: &[InputMessage],
    has_reference: bool,
    room: &mut Room,
) -> Result<bool> {
    let summary = store::summary(tx, run).await?;
    let calls: Vec<_> = answer.iter().flat_map(|message| &message.tool_calls).collect();
    let has_same_calls = (has_reference || calls.len() == summary.function_calls.len())
        && calls
            .iter()
            .all(|call| summary.function_calls.iter().any(|own| (&own.id, &own.name) == (&call.id, &call.name)));
    if !has_same_calls {
        return Ok(false);
    }

    let text: String = answer.iter().map(InputMessage::text).collect();
    let is_same_text = |own: &str| own.split_whitespace().eq(text.split_whitespace());
    if is_same_text(&summary.output_text) || (text.is_empty() && (has_reference || !calls.is_empty())) {
        return Ok(true);
    }

    // A stream has every turn's text, and that of attempts which broke off.
    let turns = store::turn_texts(tx, run, room).await?;
    let has_all_turns = turns.iter().all(|turn| text.contains(turn.trim()));
    Ok(is_same_text(&turns.join("\n\n")) || (has_all_turns && store::has_discarded_turn(tx, run).await?))
}
