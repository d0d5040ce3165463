//! Finds the cause of a refusal whose error does not name it, by sending probes: requests with only parts of the
//! prompt.
//!
//! A probe is cancelled as soon as the model begins to write. The tokens of accepted probes count towards the turn.

use std::slice;

use serde_json::json;

use super::{
    Change, Repairer, apply,
    complaint::Complaint,
    guesses::{count_images, latest_user_message, results_newest_first},
    repairer::{ContentRefusal, MAX_REQUESTS, Reply},
};
use crate::{Error, Message, Part, Prompt, TokenMeter, Tool};

/// Replaces the transcript in probes of tools. It mentions JSON because a provider that is asked for JSON output
/// requires that word in the prompt.
const GREETING: &str = "Say hello, in JSON.";
/// The search ends once its probes have used this many times the prompt's input tokens, plus [`SPARE_TOKENS`].
const MAX_COST_IN_PROMPTS: u64 = 10;
const SPARE_TOKENS: u64 = 10_000;
/// Once this many tools have been refused one by one, check whether the provider refuses every tool.
const SUSPICIOUS_REFUSALS: usize = 16;

/// What the search has established in this attempt at a turn, so that it is not checked again.
#[derive(Default)]
pub(super) struct Findings {
    /// A greeting, with at most one trivial tool, was accepted.
    accepts_minimal_request: bool,
    /// That greeting was refused.
    pub(super) refuses_minimal_request: bool,
    /// A greeting with all of the prompt's tools was accepted.
    accepts_tools: bool,
    /// The refused request has been sent a second time, unchanged.
    has_asked_twice: bool,
}

impl Repairer<'_> {
    /// Looks for the cause of a refusal, and records its repair. Returns whether the request is worth sending again.
    pub(super) async fn search(&mut self, refusal: &ContentRefusal) -> Result<bool, Error> {
        let made = self.changes(&[]);
        let tools: Vec<_> = self.prompt.tools.iter().filter(|tool| !apply::is_left_out(tool, &made)).cloned().collect();
        if !self.may_probe() || matches!(refusal.complaint, Complaint::CallerParam(_) | Complaint::TooLong) {
            return Ok(false);
        }

        // If the error names a tool, leave that tool out, but only once it has been refused on its own in the same way.
        if let Complaint::Tool(name) = &refusal.complaint
            && let Some(tool) = tools.iter().find(|tool| tool.name == *name)
            && let Reply::Refused(alone) = self.probe_tools(slice::from_ref(tool), &[]).await?
            && alone.complaint == refusal.complaint
        {
            let refused = self.prompt.tools.len() - tools.len() + 1;
            let is_suspicious = refused == self.prompt.tools.len().clamp(2, SUSPICIOUS_REFUSALS);
            if is_suspicious && !self.accepts_minimal_request(&[trivial_tool()]).await? {
                return Ok(false);
            }
            self.record_repairs(vec![Change::LeaveOutTool(name.clone())], &alone.error);
            return Ok(true);
        }

        let minimal_tools = if tools.is_empty() { Vec::new() } else { vec![trivial_tool()] };
        if !self.accepts_minimal_request(&minimal_tools).await? {
            return Ok(false);
        }

        if !tools.is_empty() && !self.findings.accepts_tools {
            if let Reply::Refused(_) = self.probe_tools(&tools, &[]).await? {
                return self.search_tools(&tools, refusal).await;
            }
            self.findings.accepts_tools = true;
        }
        self.search_transcript(refusal).await
    }

    /// Whether the search is still within its limits on requests and tokens.
    fn may_probe(&self) -> bool {
        let allowed = MAX_COST_IN_PROMPTS * self.prompt.estimated_input().input_tokens + SPARE_TOKENS;
        self.requests < MAX_REQUESTS && self.meter.earlier().input_tokens < allowed
    }

    /// Whether the provider accepts a greeting with these tools. If it does not, no repair can help: the model's name
    /// or the parameters are wrong, or the model has no function calling.
    async fn accepts_minimal_request(&mut self, tools: &[Tool]) -> Result<bool, Error> {
        if !self.findings.accepts_minimal_request {
            let reply = self.probe_tools(tools, &[]).await?;
            self.findings.accepts_minimal_request = matches!(reply, Reply::Accepted(()));
            self.findings.refuses_minimal_request = !self.findings.accepts_minimal_request;
        }
        Ok(self.findings.accepts_minimal_request)
    }

    /// Tries simplifying all tools. If that is not enough, bisects them to find each tool that is refused on its own,
    /// and leaves it out. Tools that are refused only together, for example because there are too many, yield no
    /// repair.
    async fn search_tools(&mut self, tools: &[Tool], refusal: &ContentRefusal) -> Result<bool, Error> {
        let simplify = [Change::SimplifyAllTools];
        if let Reply::Accepted(()) = self.probe_tools(tools, &simplify).await? {
            self.record_repairs(simplify.into(), &refusal.error);
            return Ok(true);
        }

        let mut has_found_one = false;
        let mut pending = vec![tools];
        while self.may_probe()
            && let Some(group) = pending.pop()
        {
            let Reply::Refused(refusal) = self.probe_tools(group, &simplify).await? else { continue };
            if let [tool] = group {
                self.record_repairs(vec![Change::LeaveOutTool(tool.name.clone())], &refusal.error);
                has_found_one = true;
            } else {
                let (first, second) = group.split_at(group.len() / 2);
                pending.extend([second, first]);
            }
        }
        Ok(has_found_one)
    }

    /// Finds the part of the transcript that is refused. The candidate changes are in a list, and this searches for the
    /// shortest prefix of the list with which the request is accepted. The last change of that prefix is the repair.
    async fn search_transcript(&mut self, refusal: &ContentRefusal) -> Result<bool, Error> {
        let mut suspects = suspects_that_keep_turns(self.prompt);
        let keeping_turns = suspects.len();
        suspects.extend(other_suspects(self.prompt.messages));

        let unchanged = self.hash(&self.body(self.prompt, &self.changes(&[])));
        if unchanged == self.hash(&self.body(self.prompt, &self.changes(&suspects))) {
            return Ok(false);
        }

        // A router may have picked a strict provider only this once. So send the same request again, and withhold
        // nothing from the model until it has been refused twice.
        if !self.findings.has_asked_twice {
            self.findings.has_asked_twice = true;
            self.refused.remove(&unchanged);
            return Ok(true);
        }

        // Double the prefix until a probe is accepted, then bisect. Starting small keeps the accepted probes few, and
        // only those cost tokens.
        let mut too_few = 0;
        let mut enough = None;
        while self.may_probe() {
            let count = match enough {
                Some(enough) if enough == too_few + 1 => {
                    self.record_repairs(vec![suspects[too_few].clone()], &refusal.error);
                    return Ok(true);
                }
                Some(enough) => usize::midpoint(too_few, enough),
                None if too_few == suspects.len() => break,
                // Gemini refuses a call without its signature, so the model's turns are changed only after all other
                // changes have failed.
                None if too_few < keeping_turns => (2 * too_few + 1).min(keeping_turns),
                None => (2 * too_few + 1).min(suspects.len()),
            };
            match self.probe(self.prompt, &suspects[..count]).await? {
                Reply::Accepted(()) => enough = Some(count),
                Reply::Refused(_) => too_few = count,
            }
        }
        Ok(false)
    }

    /// Sends these tools with a greeting in place of the transcript.
    async fn probe_tools(&mut self, tools: &[Tool], more: &[Change]) -> Result<Reply<()>, Error> {
        let messages = [Message::User(vec![Part::Text(GREETING.into())])];
        // `tool_choice` may name a tool that is not in this probe.
        let mut params = self.prompt.params.cloned().unwrap_or_default();
        params.shift_remove("tool_choice");
        let greeting = Prompt { messages: &messages, instructions: None, tool_instructions: &[], ..*self.prompt };
        self.probe(&Prompt { tools, params: Some(&params), ..greeting }, more).await
    }

    /// Sends `prompt` with the repairs so far and `more`, only to see whether it is accepted.
    async fn probe(&mut self, prompt: &Prompt<'_>, more: &[Change]) -> Result<Reply<()>, Error> {
        let changes = self.changes(more);
        let body = self.body(prompt, &changes);
        let hash = self.hash(&body);
        if let Some(refusal) = self.refused.get(&hash) {
            return Ok(Reply::Refused(refusal.clone()));
        }

        self.requests += 1;
        let meter = TokenMeter::default();
        let outcome = self.provider.probe(body, prompt.headers, &meter).await;
        self.meter.record_probe(meter.unfinished(prompt));
        match outcome {
            Ok(()) => Ok(Reply::Accepted(())),
            Err(error) => self.record_refusal(hash, prompt, &changes, error).map(Reply::Refused),
        }
    }
}

/// A tool that every provider with function calling accepts.
fn trivial_tool() -> Tool {
    let schema = json!({"type": "object", "properties": {"text": {"type": "string"}}});
    Tool::new("note".into(), "Takes a note.".into(), schema)
}

/// The candidate changes that leave the model's turns as it wrote them. Newer content comes first.
fn suspects_that_keep_turns(prompt: &Prompt) -> Vec<Change> {
    let images = (0..count_images(prompt.messages)).rev().map(|image| Change::WithholdImages(image..image + 1));
    let instructions = (0..prompt.tool_instructions.len()).rev().map(Change::WithholdToolInstructions);
    let content = images.chain(results_newest_first(prompt.messages)).chain(instructions);
    [Change::AlternateRoles].into_iter().chain(content).collect()
}

/// The remaining candidate changes: dropping the turns' reasoning, and then withholding each message, newest first.
fn other_suspects(messages: &[Message]) -> impl Iterator<Item = Change> {
    let question = latest_user_message(messages);
    let is_suspect = move |index: &usize| Some(*index) != question && !matches!(messages[*index], Message::Results(_));
    let each = (0..messages.len()).rev().filter(is_suspect).map(Change::WithholdMessage);
    [Change::ForgetReasoning { before: messages.len() }].into_iter().chain(each)
}
