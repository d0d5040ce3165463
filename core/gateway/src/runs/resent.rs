//! Links the transcript that an OpenAI client sends to the run that wrote its latest answer.
//!
//! Such a client keeps the conversation itself, and has never seen the calls to MCP servers. Continuing the run gives
//! the model those calls and their results again, and keeps them in the `history` of rules. The ids of a run's function
//! calls and messages contain the run's id, and that is how it is found. If the client has changed what came before,
//! or the run is gone, the transcript is used as it was sent.

use super::{Input, InputContent, InputMessage, Role, RunRequest, store};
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
    is_reference: bool,
}

impl RunId {
    /// The id of the `number`th function call or message that an OpenAI client gets from this run. With the prefix
    /// `call`, it has the 40 characters that OpenAI allows.
    pub fn item_id(&self, prefix: &str, number: usize) -> String {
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
    pub fn with_openai_messages(mut self, messages: Vec<ResentMessage>) -> Result<Self> {
        for (index, ResentMessage { id, is_reference, .. }) in messages.iter().enumerate() {
            match id.as_deref().and_then(RunId::of_item) {
                Some(run) => self.origin.authors.push(Author { index, run, is_reference: *is_reference }),
                None if *is_reference => return Err(Error::not_found("item", id.as_deref().unwrap_or_default())),
                None => {}
            }
        }
        if self.origin.authors.iter().filter(|author| author.is_reference).count() > MAX_REFERENCES {
            return Err(Error::invalid(format!("the input may have {MAX_REFERENCES} references to items")));
        }

        self.input = Input::Messages(messages.into_iter().map(|resent| resent.message).collect());
        self.origin.is_openai = true;
        self.origin.transcript_digest = Some(self.digest_of_first(usize::MAX));
        Ok(self)
    }

    /// A digest of the first messages. System messages do not count, since a client may change them at any step.
    fn digest_of_first(&self, count: usize) -> String {
        let messages = self.input.messages().iter().take(count).filter(|message| message.role != Role::System);
        let authors = self.origin.authors.iter().filter(|author| author.index < count).map(|author| &author.run);
        sha256_hex(&json::to_text(&(messages.collect::<Vec<_>>(), authors.collect::<Vec<_>>())))
    }
}

/// Sets `previous_run` and removes the messages that it stands for, if the transcript continues a run. Then it fills in
/// the text of the references that are left.
pub(super) async fn link(tx: &mut Tx, caller: &Caller, request: &mut RunRequest, room: &mut Room) -> Result<()> {
    let mut known = 0;
    if request.previous_run.is_none()
        && request.conversation.is_none()
        && let Some((run, end)) = continued_run(tx, caller, request, room).await?
    {
        request.previous_run = Some(run);
        known = end;
    }

    let authors = std::mem::take(&mut request.origin.authors);
    let Input::Messages(messages) = &mut request.input else { return Ok(()) };
    for (place, author) in authors.iter().enumerate().filter(|(_, it)| it.is_reference && it.index >= known) {
        // A run keeps the text of its last turn, which is the last of its messages.
        if authors.get(place + 1).is_none_or(|next| next.run != author.run || !next.is_reference) {
            store::status(tx, &author.run, store::required_tag(caller)).await?;
            let text = store::summary(tx, &author.run).await?.output_text;
            room.keep(text.len())?;
            messages[author.index].content = InputContent::Text(text);
        }
    }

    let mut indexes = 0..;
    messages.retain(|message| indexes.next() >= Some(known) || message.role == Role::System);
    Ok(())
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
    let is_one_answer = messages[start..end].iter().all(|message| message.role == Role::Assistant);
    Ok((is_one_answer && answered == Some(request.digest_of_first(start))).then(|| (latest.run.clone(), end)))
}
