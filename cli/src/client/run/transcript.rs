//! Shows a run's events: the model's text on stdout, and its tool calls on stderr.

use std::{collections::HashMap, fmt::Display};

use toolway_mcp::RawJson;

use crate::client::{
    error::Result,
    gateway::note_left_out,
    terminal::{self, Layout, Spinner, summary},
    tools::progress_label,
};

const THINKING: &str = "Waiting for the model";

pub(super) struct Transcript {
    shows_text: bool,
    /// What has been printed of the model's turn.
    turn: String,
    is_mid_line: bool,
    /// The calls under way: each one's tool, by its id.
    calls: HashMap<String, String>,
    spinner: Spinner,
}

fn text(object: &RawJson, key: &str) -> String {
    object.field(key).unwrap_or_default()
}

impl Transcript {
    pub(super) fn new(shows_text: bool) -> Self {
        Self {
            shows_text,
            turn: String::new(),
            is_mid_line: false,
            calls: HashMap::new(),
            spinner: Spinner::new(THINKING),
        }
    }

    /// A spinner would draw over a line that has been begun.
    pub(super) async fn awaiting<T>(&mut self, event: impl Future<Output = T>) -> T {
        if self.is_mid_line { event.await } else { self.spinner.during(event).await }
    }

    pub(super) fn show(&mut self, event: &str, data: &RawJson) -> Result {
        let tool = || summary(&format!("{}.{}", text(data, "server"), text(data, "tool")));
        match event {
            "run.started" => {
                data.get("server_errors").iter().flat_map(RawJson::items).for_each(|it| note_left_out(&it))
            }
            "round.started" => self.spinner = Spinner::new(THINKING),
            "text.delta" => self.append(&text(data, "text"))?,
            "text.snapshot" => self.catch_up(&text(data, "text"))?,
            "message.completed" => {
                self.catch_up(&text(data, "text"))?;
                self.end_turn()?;
            }
            "message.discarded" => {
                self.end_turn()?;
                self.note(format_args!("toolway: that turn does not count: {}", text(data, "reason")))?;
            }
            "request.repaired" => {
                self.note(format_args!("toolway: {}, because {}", text(data, "repair"), text(data, "reason")))?;
            }
            "tool_call.started" => {
                let arguments = data.get("arguments").map(|it| terminal::json(&it, Layout::Line)).unwrap_or_default();
                self.note(format_args!("→ {} {}", tool(), summary(&arguments)))?;
                self.spinner = Spinner::new(&format!("Calling {}", tool()));
                self.calls.insert(text(data, "id"), tool());
            }
            "tool_call.progress" => {
                if let Some((tool, progress)) = self.calls.get(&text(data, "call_id")).zip(data.get("progress")) {
                    self.spinner.relabel(&progress_label(tool, &progress));
                }
            }
            "tool_call.completed" => {
                self.calls.remove(&text(data, "id"));
                self.note(format_args!("← {} {}: {}", tool(), text(data, "status"), summary(&outcome(data))))?;
            }
            _ => {}
        }
        Ok(())
    }

    pub(super) fn note(&mut self, line: impl Display) -> Result {
        self.end_line().map(|()| terminal::note(line))
    }

    pub(super) fn end_line(&mut self) -> Result {
        if std::mem::take(&mut self.is_mid_line) { terminal::print("\n") } else { Ok(()) }
    }

    fn end_turn(&mut self) -> Result {
        self.turn.clear();
        self.end_line()
    }

    fn append(&mut self, more: &str) -> Result {
        if !self.shows_text || more.is_empty() {
            return Ok(());
        }
        self.turn.push_str(more);
        // A pause between two lines is no long wait, however long the turn has taken.
        (self.is_mid_line, self.spinner) = (!more.ends_with('\n'), Spinner::new(THINKING));
        terminal::print(more)
    }

    /// Deltas can be missed, and another node sends none without Redis.
    fn catch_up(&mut self, whole: &str) -> Result {
        match whole.strip_prefix(&self.turn) {
            Some(rest) => self.append(rest),
            None if self.turn.starts_with(whole) || self.turn.trim() == whole.trim() => Ok(()),
            None => self.end_turn().and_then(|()| self.append(whole)),
        }
    }
}

/// What a call has given, or why it has not.
fn outcome(call: &RawJson) -> String {
    let Some(result) = call.get("result") else {
        return call.get("error").map(|it| text(&it, "detail")).unwrap_or_default();
    };
    let said = result.get("content").and_then(|content| content.items().iter().find_map(|block| block.field("text")));
    said.unwrap_or_else(|| result.get("structuredContent").unwrap_or(result).to_string())
}
