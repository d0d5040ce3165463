//! Prompts the user at the terminal.

use std::io::{self, IsTerminal};

use rustix::termios::{QueueSelector, tcflush};

use super::{escape, spinner, write_stderr};

/// Whether a user can be prompted, which needs both stdin and stderr to be a terminal.
pub(crate) fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// Prints a question and reads one line. Returns `None` at the end of the input.
pub(crate) async fn ask(question: &str) -> Option<String> {
    // Discard anything that was typed before the question appeared, so that it cannot count as the answer.
    let _ = tcflush(io::stdin(), QueueSelector::IFlush);
    spinner::erase();
    write_stderr(&format!("{} ", escape::text(question)));
    tokio::task::spawn_blocking(|| io::stdin().lines().next()?.ok()).await.ok()?
}

pub(crate) async fn confirm(question: &str) -> bool {
    let answer = ask(&format!("{question} [y/N]")).await.unwrap_or_default();
    ["y", "yes"].iter().any(|yes| answer.trim().eq_ignore_ascii_case(yes))
}
