//! Shows a run's events: the model's text on stdout, and its tool calls on stderr.

use std::{collections::HashMap, fmt::Display};

use toolway_mcp::RawJson;

use crate::client::{
    error::Result,
    gateway::warn_server_skipped,
    terminal::{self, Layout, Spinner, summary},
    tools::progress_label,
};

const THINKING: &str = "Waiting for the model";

/// Whether the model's text is printed. It is hidden when stdout is reserved for JSON.
#[derive(PartialEq, Eq)]
pub(super) enum ModelText {
    Shown,
    Hidden,
}

pub(super) struct Transcript {
    model_text: ModelText,
    /// The text of the model's current turn that has been printed so far.
    turn: String,
    is_mid_line: bool,
    /// The tool name of each call in progress, by call id.
    calls: HashMap<String, String>,
    spinner: Spinner,
}

fn text(object: &RawJson, key: &str) -> String {
    object.field(key).unwrap_or_default()
}

impl Transcript {
    pub(super) fn new(model_text: ModelText) -> Self {
        Self {
            model_text,
            turn: String::new(),
            is_mid_line: false,
            calls: HashMap::new(),
            spinner: Spinner::new(THINKING),
        }
    }

    /// Waits for the next event with the spinner running, unless the spinner would overwrite a partly printed line.
    pub(super) async fn with_spinner<T>(&mut self, event: impl Future<Output = T>) -> T {
        if self.is_mid_line { event.await } else { self.spinner.during(event).await }
    }

    pub(super) fn show(&mut self, event: &str, data: &RawJson) -> Result {
        let tool = || summary(format!("{}.{}", text(data, "server"), text(data, "tool")).trim_start_matches('.'));
        match event {
            "run.started" => {
                data.get("server_errors").iter().flat_map(RawJson::items).for_each(|it| warn_server_skipped(&it))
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
            "model.switched" => {
                self.note(format_args!("toolway: {} takes over: {}", text(data, "to"), text(data, "reason")))?;
            }
            "output.rejected" => {
                self.note(format_args!("toolway: that answer was rejected: {}", text(data, "reason")))?
            }
            "tool_call.started" => {
                let arguments = data.get("arguments").map(|it| terminal::json(&it, Layout::Line)).unwrap_or_default();
                self.note(format_args!("→ {} {}", tool(), summary(&arguments)))?;
                self.spinner = Spinner::new(&format!("Calling {}", tool()));
                self.calls.insert(text(data, "id"), tool());
            }
            "tool_call.progress" => {
                if let Some((tool, progress)) = self.calls.get(&text(data, "call_id")).zip(data.get("progress")) {
                    self.spinner.set_label(&progress_label(tool, &progress));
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
        self.end_line()?;
        terminal::note(line);
        Ok(())
    }

    pub(super) fn end_line(&mut self) -> Result {
        if std::mem::take(&mut self.is_mid_line) { terminal::print("\n") } else { Ok(()) }
    }

    fn end_turn(&mut self) -> Result {
        self.turn.clear();
        self.end_line()
    }

    fn append(&mut self, more: &str) -> Result {
        if self.model_text == ModelText::Hidden || more.is_empty() {
            return Ok(());
        }
        self.turn.push_str(more);
        self.is_mid_line = !more.ends_with('\n');
        // Restart the spinner's delay, so that it does not appear in the short pause between two lines of a long turn.
        self.spinner = Spinner::new(THINKING);
        terminal::print(more)
    }

    /// Prints whatever part of the turn's full text has not been printed yet. Deltas can be missed, and without Redis
    /// there are none from a run on another node.
    fn catch_up(&mut self, full_text: &str) -> Result {
        match full_text.strip_prefix(&self.turn) {
            Some(rest) => self.append(rest),
            None if self.turn.starts_with(full_text) || self.turn.trim() == full_text.trim() => Ok(()),
            None => self.end_turn().and_then(|()| self.append(full_text)),
        }
    }
}

/// Describes a finished call by its result, or by its error if it has no result.
fn outcome(call: &RawJson) -> String {
    let Some(result) = call.get("result") else {
        return call.get("error").map(|it| text(&it, "detail")).unwrap_or_default();
    };
    let first_text =
        result.get("content").and_then(|content| content.items().iter().find_map(|block| block.field("text")));
    first_text.unwrap_or_else(|| result.get("structuredContent").unwrap_or(result).to_string())
}
