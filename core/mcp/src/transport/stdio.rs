//! The stdio transport: a child process with one message on each line.

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{ChildStderr, ChildStdin, ChildStdout},
    sync::mpsc,
    task::{spawn_blocking, yield_now},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use super::{Outgoing, endpoint::Program, process::Process};
use crate::{Error, ErrorKind, Options, RawJson, StderrTail, message, router::Router};

const QUEUE_CAPACITY: usize = 64;
/// Messages are batched into one write until it has this many bytes. Batches are kept small because all of their
/// requests count as possibly sent as soon as the write starts.
const BATCH_BYTES: usize = 8 * 1024;
/// A line is read in steps of this size. One that takes a single step does not count against [`Options::memory`].
const READ_STEP_BYTES: usize = 64 * 1024;
/// How much of each end of an oversized line is kept, to find its id.
const EDGE_BYTES: usize = 256;
/// How many bytes of an oversized line are skipped before giving up on it and closing the connection.
const MAX_SKIPPED_BYTES: u64 = 256 << 20;
/// How long to keep reading the output of a process that is exiting.
const EXIT_OUTPUT_TIMEOUT: Duration = Duration::from_millis(500);

pub(crate) struct Stdio {
    /// The queue of the writer task. Only that task writes to stdin, so a cancelled request never leaves half a line.
    queue: mpsc::Sender<Outgoing>,
    /// Cancelled once the child and its descendants have been stopped.
    pub(crate) released: CancellationToken,
}

impl Stdio {
    pub(crate) async fn open(program: &Program, router: &Arc<Router>) -> Result<Self, Error> {
        let Program { make_command, explain_exit } = program.clone();
        // Spawning waits until the program has been read from disk. If the caller gives up meanwhile, the process is
        // dropped, which kills it.
        let spawned = spawn_blocking(move || {
            let command = make_command().map_err(|error| format!("the command: {error}"))?;
            let name = command.get_program().display().to_string();
            Process::spawn(command).map_err(|error| format!("`{name}`: {error}"))
        });
        let spawned = spawned.await.unwrap_or_else(|error| Err(format!("the command: {error}")));
        let (mut process, mut stdin, stdout, stderr) = spawned.map_err(|detail| ErrorKind::Spawn(detail).not_sent())?;

        let (queue, queued) = mpsc::channel(QUEUE_CAPACITY);
        let released = CancellationToken::new();
        let router = router.clone();
        let release = released.clone().drop_guard();

        // This task supervises the child: it runs until either side ends the connection, and then stops the process.
        tokio::spawn(async move {
            let _release = release;
            let mut reader = tokio::spawn(read_messages(stdout, router.clone()));
            let mut logger = tokio::spawn(read_stderr(stderr, router.options.stderr.clone()));
            let ended_by_itself = tokio::select! {
                () = router.closed.cancelled() => false,
                _ = write_messages(&mut stdin, queued, &router) => true,
                () = process.watch() => true,
                _ = &mut reader => true,
            };

            if ended_by_itself {
                let remaining_output = async {
                    if !reader.is_finished() {
                        let _ = (&mut reader).await;
                    }
                    let _ = tokio::join!(&mut logger, process.exited());
                };
                let _ = timeout(EXIT_OUTPUT_TIMEOUT, remaining_output).await;
                router.close(ErrorKind::Closed(explain_exit().unwrap_or_else(|| process.exit_description())));
            }

            process.stop(stdin).await;
            reader.abort();
            logger.abort();
        });
        Ok(Self { queue, released })
    }

    pub(crate) async fn send(&self, message: Outgoing) -> Result<(), Error> {
        // Sending fails only if the writer has stopped. The router then fails every request with the process's exit
        // status.
        let _ = self.queue.send(message).await;
        Ok(())
    }
}

async fn write_messages(
    stdin: &mut ChildStdin,
    mut queued: mpsc::Receiver<Outgoing>,
    router: &Router,
) -> io::Result<()> {
    while let Some(first) = queued.recv().await {
        // Yield so that requests which are about to be queued join this write, and the server wakes up only once.
        yield_now().await;
        let mut next = Some(first);
        let mut lines = Vec::new();

        // Each request's id with its offset in `lines`, to tell which were not sent if the write fails.
        let mut starts = Vec::new();
        while let Some(Outgoing { body, id, .. }) = next.take() {
            if id.is_none_or(|id| router.mark_sent(id)) {
                starts.extend(id.map(|id| (id, lines.len())));
                lines.reserve(body.as_bytes().len() + 1);
                lines.extend_from_slice(body.one_line().as_bytes());
                lines.push(b'\n');
            }
            if lines.len() < BATCH_BYTES {
                next = queued.try_recv().ok();
            }
        }

        let mut unwritten = &lines[..];
        if let Err(error) = stdin.write_all_buf(&mut unwritten).await {
            let written = lines.len() - unwritten.len();
            for (id, start) in starts {
                if start >= written {
                    router.mark_unsent(id);
                }
            }
            return Err(error);
        }
    }
    Ok(())
}

async fn read_messages(stdout: ChildStdout, router: Arc<Router>) -> io::Result<()> {
    let mut stdout = BufReader::with_capacity(16 * 1024, stdout);
    loop {
        // One read can buffer thousands of lines, so let other tasks run between them.
        tokio::task::coop::consume_budget().await;
        let mut line = Vec::new();
        if let Some(refusal) = read_line(&mut stdout, &mut line, &router.options).await? {
            skip_refused(line, refusal, &mut stdout, &router).await?;
            continue;
        }
        if line.is_empty() {
            return Ok(());
        }

        let line = Bytes::from(line);
        if router.receive(&line, None) {
            continue;
        }

        match unparsable_reply(&line) {
            Some((id, error)) => {
                let cause = ErrorKind::Protocol(format!("the server's reply is not JSON: {error}"));
                router.complete(id, Err(cause.maybe_sent()));
            }
            None => router.options.stderr.push(&line),
        }
    }
}

/// Reads up to the end of a line or of the output. If it has to stop in the middle of a line, it returns why.
async fn read_line(
    stdout: &mut BufReader<ChildStdout>,
    line: &mut Vec<u8>,
    options: &Options,
) -> io::Result<Option<ErrorKind>> {
    let limit = options.max_message_bytes();
    let mut memory = None;
    loop {
        let step = READ_STEP_BYTES.min(limit - line.len());
        if stdout.take(step as u64).read_until(b'\n', line).await? < step || line.ends_with(b"\n") {
            return Ok(None);
        }
        if line.len() == limit {
            return Ok(Some(ErrorKind::TooLarge(options.max_result_bytes)));
        }
        if let Some(share) = &options.memory
            && let Err(exceeded) = memory.get_or_insert_with(|| share.reserve()).add(step)
        {
            return Ok(Some(ErrorKind::Network(toolway_egress::Error::OverBudget(exceeded))));
        }
    }
}

/// If `line` looks like a reply but is not valid JSON, returns the id that it answers and the parse error.
fn unparsable_reply(line: &Bytes) -> Option<(u64, serde_json::Error)> {
    memchr::memmem::find(line, br#""jsonrpc""#)?;
    let head = &line[..line.len().min(EDGE_BYTES)];
    let tail = &line[line.len().saturating_sub(EDGE_BYTES)..];
    let id = message::id_of_truncated(head, tail)?;
    let error = RawJson::parse(line.clone()).err()?;
    Some((id, error))
}

/// Skips the rest of a line that is too long or that there is no room for, and fails the request that it answers. If that request cannot
/// be identified, the connection is closed.
async fn skip_refused(
    mut line: Vec<u8>,
    refusal: ErrorKind,
    stdout: &mut BufReader<ChildStdout>,
    router: &Router,
) -> io::Result<()> {
    let head = line[..EDGE_BYTES].to_vec();
    let mut tail = line.split_off(line.len() - EDGE_BYTES);
    drop(line);
    let mut rest = stdout.take(MAX_SKIPPED_BYTES);

    while !tail.ends_with(b"\n") && (&mut rest).take(64 * 1024).read_until(b'\n', &mut tail).await? > 0 {
        tail.drain(..tail.len() - EDGE_BYTES);
    }

    let has_ended = rest.limit() > 0;
    match message::id_of_truncated(&head, &tail) {
        Some(id) if has_ended => router.complete(id, Err(refusal.maybe_sent())),
        _ => router.close_for_oversized_message(),
    }
    Ok(())
}

async fn read_stderr(mut stderr: ChildStderr, tail: StderrTail) {
    let mut buffer = vec![0; 8 * 1024];
    while let Ok(length @ 1..) = stderr.read(&mut buffer).await {
        tail.push(&buffer[..length]);
    }
}
