//! Reads a run's journal, on top of what its prompts need of the conversation's earlier runs.
//!
//! Memory is reserved before each read. If the run's room cannot grow, the load fails, and the room says what it lacks.

use super::{
    RunRequest,
    conversation::{PreviousRun, StartedTools},
    journal::{Entry, Journal},
    store::{self, ChainLink},
    transcript::{History, StoredTranscript},
};
use crate::{
    base::{Code, Error, Result, RunId},
    limits::{COPIES, Room, parsed_size},
    store::Tx,
};

/// A run whose journal has been replayed.
pub(super) struct LoadedRun {
    pub(super) request: RunRequest,
    pub(super) journal: Journal,
    /// It is read only for a run that has not started yet.
    pub(super) previous: Option<PreviousRun>,
}

/// Fails with `too_large` if a run that needs this many bytes could never be given them.
pub(super) fn ensure_fits(room: &Room, bytes: usize) -> Result<()> {
    if bytes <= room.limit() {
        return Ok(());
    }
    let [needed, limit] = [bytes.div_ceil(1 << 20), room.limit() >> 20];
    let detail = format!(
        "the run needs {needed} MiB of memory for its conversation and its tools, and a run may have {limit} MiB; start \
         a new conversation, or send less"
    );
    Err(Error::new(Code::TooLarge, detail))
}

/// Adds to what a run keeps in memory.
pub(super) fn keep(room: &mut Room, bytes: usize) -> Result<()> {
    ensure_fits(room, room.kept() + bytes)?;
    room.keep(bytes)
}

/// Commit `tx` afterwards, because this stores the transcripts of the earlier runs that have none yet.
pub(super) async fn load(tx: &mut Tx, id: &RunId, room: &mut Room) -> Result<LoadedRun> {
    let chain = store::chain(tx, id).await?;
    let (_, earlier) = chain.split_last().ok_or_else(|| Error::not_found("run", id))?;
    let start_bytes = store::start_entry_bytes(tx, id).await?;
    let stored_bytes = chain.iter().map(|link| link.bytes as usize).sum::<usize>() + start_bytes.unwrap_or(0);
    ensure_fits(room, COPIES * stored_bytes)?;
    room.ensure_spare(COPIES * stored_bytes)?;

    let stored = store::request(tx, id, room).await?;
    keep(room, stored.memory())?;
    let request = stored.with_instructions(tx).await?;
    let previous = match (earlier.last(), start_bytes) {
        (Some(link), None) => Some(previous_run(tx, &link.id, &request, stored.instructions_run.as_ref(), room).await?),
        _ => None,
    };
    drop(stored);

    let mut history = history(tx, earlier, room).await?;
    history.add_messages(request.input.transcript(id));
    let mut journal = Journal::new(history);
    let apply = |json| {
        keep(room, parsed_size(&json))?;
        Entry::parse(&json).map(|entry| journal.apply(entry))
    };
    store::for_each_entry(tx, id, apply).await?;

    if let Some(holder) = journal.tools_of.clone() {
        journal.set_tools(started_tools(tx, &holder, room).await?.ok_or_else(missing_tools)?.toolbox);
    }
    Ok(LoadedRun { request, journal, previous })
}

async fn history(tx: &mut Tx, earlier: &[ChainLink], room: &mut Room) -> Result<History> {
    let kept_before = room.kept();
    let mut history = History::default();
    for links in earlier.chunk_by(|first, second| first.has_transcript && second.has_transcript) {
        if links[0].has_transcript {
            store::for_each_transcript(tx, links, |transcript| append(&mut history, &transcript, room)).await?;
        } else {
            let transcript;
            (history, transcript) = replay(tx, &links[0].id, history, room).await?;
            if transcript.is_checkpoint {
                room.keep_only(kept_before);
            }
            append(&mut history, &transcript, room)?;
            store::save_transcript(tx, &links[0].id, &transcript).await?;
        }
    }
    Ok(history)
}

fn append(history: &mut History, transcript: &StoredTranscript, room: &mut Room) -> Result<()> {
    keep(room, transcript.memory())?;
    history.append(transcript)
}

/// Makes the transcript of a run that has ended from its request and its journal, and returns the history with it.
async fn replay(tx: &mut Tx, id: &RunId, history: History, room: &mut Room) -> Result<(History, StoredTranscript)> {
    let input = store::request(tx, id, room).await?.parse()?.input.transcript(id);
    let (mut journal, replay) = history.into_replay(input);
    room.ensure_spare(COPIES * store::start_entry_bytes(tx, id).await?.unwrap_or(0))?;
    store::for_each_entry(tx, id, |json| Entry::parse(&json).map(|entry| journal.apply(entry))).await?;
    Ok(replay.finish(journal))
}

/// `next` is the request that continues the run, and `instructions_run` holds that request's instructions.
async fn previous_run(
    tx: &mut Tx,
    id: &RunId,
    next: &RunRequest,
    instructions_run: Option<&RunId>,
    room: &mut Room,
) -> Result<PreviousRun> {
    let stored = store::request(tx, id, room).await?;
    let request = if instructions_run.is_some() && stored.instructions_run.as_ref() == instructions_run {
        RunRequest { instructions: next.instructions.clone(), ..stored.parse()? }
    } else {
        stored.with_instructions(tx).await?
    };

    let switched_to = match request.fallback_models {
        Some(_) => store::summary(tx, id).await?.model_used,
        None => None,
    };
    let mut previous = PreviousRun::new(&request, switched_to.as_ref().unwrap_or(&request.model));
    previous.tools = started_tools(tx, id, room).await?;
    Ok(previous)
}

/// `None` if the run has not started.
async fn started_tools(tx: &mut Tx, id: &RunId, room: &mut Room) -> Result<Option<StartedTools>> {
    let Some(Entry::Started { tools, tools_of, server_errors, .. }) = start_entry(tx, id, room).await? else {
        return Ok(None);
    };
    let stored_in = tools_of.unwrap_or_else(|| id.clone());
    let toolbox = match tools {
        Some(toolbox) => toolbox,
        None => match start_entry(tx, &stored_in, room).await? {
            Some(Entry::Started { tools: Some(toolbox), .. }) => toolbox,
            _ => return Err(missing_tools()),
        },
    };
    Ok(Some(StartedTools { toolbox, stored_in, all_servers_answered: server_errors.is_empty() }))
}

async fn start_entry(tx: &mut Tx, id: &RunId, room: &mut Room) -> Result<Option<Entry>> {
    let Some(bytes) = store::start_entry_bytes(tx, id).await? else { return Ok(None) };
    room.ensure_spare(COPIES * bytes)?;
    let json = store::start_entry(tx, id).await?;
    keep(room, parsed_size(&json))?;
    Entry::parse(&json).map(Some)
}

fn missing_tools() -> Error {
    Error::internal("a run refers to the tools of an earlier run that has stored none")
}
