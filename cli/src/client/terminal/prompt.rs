//! Asks the person at the terminal.

use std::io::{self, IsTerminal};

use rustix::termios::{QueueSelector, tcflush};

use super::{escape, spinner, tell};

/// Whether there is someone to ask.
pub(crate) fn is_attended() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// `None` is the end of the input.
pub(crate) async fn ask(question: &str) -> Option<String> {
    // What was typed before the question was shown is no answer to it.
    let _ = tcflush(io::stdin(), QueueSelector::IFlush);
    spinner::erase();
    tell(&format!("{} ", escape::text(question)));
    tokio::task::spawn_blocking(|| io::stdin().lines().next()?.ok()).await.ok()?
}

pub(crate) async fn confirm(question: &str) -> bool {
    let answer = ask(&format!("{question} [y/N]")).await.unwrap_or_default();
    ["y", "yes"].iter().any(|yes| answer.trim().eq_ignore_ascii_case(yes))
}
