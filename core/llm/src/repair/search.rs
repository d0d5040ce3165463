//! Finds what a provider refuses when its error does not say, by sending it parts of the request.
//!
//! Such a probe is dropped as soon as the model begins to write. The tokens of one that is accepted are counted.

use std::slice;

use serde_json::json;

use super::{
    Asker, Change, apply,
    asker::{MAX_REQUESTS, Rejection, Reply},
    complaint::Complaint,
    guesses::{images_in, question, results_newest_first},
};
use crate::{Error, Message, Meter, Part, Prompt, Tool};

/// A provider that is asked for JSON demands that word in the prompt.
const GREETING: &str = "Say hello, in JSON.";
/// The search ends once its probes have read this many times the prompt, and [`SPARE_TOKENS`] more.
const MAX_PROMPTS_READ: u64 = 10;
const SPARE_TOKENS: u64 = 10_000;
/// When so many tools have been refused one by one, the provider may be refusing all tools.
const SUSPICIOUS_REFUSALS: usize = 16;

/// What the search has shown so far, for one try at a turn.
#[derive(Default)]
pub(super) struct Findings {
    takes_a_plain_request: bool,
    takes_the_tools: bool,
    has_asked_twice: bool,
}

impl Asker<'_> {
    /// Looks for the cause of a refusal, and keeps its repair. `false` means that there is no point in asking again.
    pub(super) async fn search(&mut self, rejection: &Rejection) -> Result<bool, Error> {
        let made = self.changes(&[]);
        let tools: Vec<_> = self.prompt.tools.iter().filter(|tool| !apply::is_left_out(tool, &made)).cloned().collect();
        if !self.may_probe() || matches!(rejection.complaint, Complaint::CallersParam | Complaint::TooLong) {
            return Ok(false);
        }
        if let Complaint::Tool(name) = &rejection.complaint
            && let Some(tool) = tools.iter().find(|tool| tool.name == *name)
            && let Reply::Rejected(alone) = self.probe_tools(slice::from_ref(tool), &[]).await?
            && alone.complaint == rejection.complaint
        {
            let refused = self.prompt.tools.len() - tools.len() + 1;
            let is_suspicious = refused == self.prompt.tools.len().clamp(2, SUSPICIOUS_REFUSALS);
            if is_suspicious && !self.takes_a_plain_request(true).await? {
                return Ok(false);
            }
            self.keep(vec![Change::LeaveOutTool(name.clone())], &alone.error);
            return Ok(true);
        }
        if !self.takes_a_plain_request(!tools.is_empty()).await? {
            return Ok(false);
        }
        if !tools.is_empty() && !self.findings.takes_the_tools {
            if let Reply::Rejected(_) = self.probe_tools(&tools, &[]).await? {
                return self.search_tools(&tools, rejection).await;
            }
            self.findings.takes_the_tools = true;
        }
        self.search_transcript(rejection).await
    }

    fn may_probe(&self) -> bool {
        let allowed = MAX_PROMPTS_READ * self.prompt.estimated_input().input_tokens + SPARE_TOKENS;
        self.requests < MAX_REQUESTS && self.meter.earlier().input_tokens < allowed
    }

    /// If it does not, the fault is in the model's name or the parameters, or the model has no function calling.
    async fn takes_a_plain_request(&mut self, with_a_tool: bool) -> Result<bool, Error> {
        if !self.findings.takes_a_plain_request {
            let schema = json!({"type": "object", "properties": {"text": {"type": "string"}}});
            let tool = with_a_tool.then(|| Tool::new("note".into(), "Takes a note.".into(), schema));
            let reply = self.probe_tools(tool.as_slice(), &[]).await?;
            self.findings.takes_a_plain_request = matches!(reply, Reply::Accepted(()));
        }
        Ok(self.findings.takes_a_plain_request)
    }

    /// Halves the tools until each that is refused stands alone. Tools that are refused only together, as too many
    /// are, have no culprit among them.
    async fn search_tools(&mut self, tools: &[Tool], rejection: &Rejection) -> Result<bool, Error> {
        let simplify = [Change::SimplifyAllTools];
        if let Reply::Accepted(()) = self.probe_tools(tools, &simplify).await? {
            self.keep(simplify.into(), &rejection.error);
            return Ok(true);
        }
        let mut has_found_one = false;
        let mut pending = vec![tools];
        while let Some(group) = pending.pop().filter(|_| self.may_probe()) {
            let Reply::Rejected(refusal) = self.probe_tools(group, &simplify).await? else { continue };
            if let [tool] = group {
                self.keep(vec![Change::LeaveOutTool(tool.name.clone())], &refusal.error);
                has_found_one = true;
            } else {
                let (first, second) = group.split_at(group.len() / 2);
                pending.extend([second, first]);
            }
        }
        Ok(has_found_one)
    }

    /// Applies ever more of the suspects until the provider accepts the request. The last that it needed is the repair.
    async fn search_transcript(&mut self, rejection: &Rejection) -> Result<bool, Error> {
        let mut suspects = suspects_beside_turns(self.prompt);
        let beside_turns = suspects.len();
        suspects.extend(other_suspects(self.prompt.messages));
        let unchanged = self.hash(&self.body(self.prompt, &self.changes(&[])));
        if unchanged == self.hash(&self.body(self.prompt, &self.changes(&suspects))) {
            return Ok(false);
        }
        // A router may have refused only by chance. Nothing is taken from the model until it has refused twice.
        if !self.findings.has_asked_twice {
            self.findings.has_asked_twice = true;
            self.refused.remove(&unchanged);
            return Ok(true);
        }
        // Doubling from the start keeps the accepted probes few, and only those cost tokens.
        let mut too_few = 0;
        let mut enough = None;
        while self.may_probe() {
            let count = match enough {
                Some(enough) if enough == too_few + 1 => {
                    self.keep(vec![suspects[too_few].clone()], &rejection.error);
                    return Ok(true);
                }
                Some(enough) => usize::midpoint(too_few, enough),
                None if too_few == suspects.len() => break,
                // Gemini refuses a call without its signature, so the turns are touched only once all else has failed.
                None if too_few < beside_turns => (2 * too_few + 1).min(beside_turns),
                None => (2 * too_few + 1).min(suspects.len()),
            };
            match self.probe(self.prompt, &suspects[..count]).await? {
                Reply::Accepted(()) => enough = Some(count),
                Reply::Rejected(_) => too_few = count,
            }
        }
        Ok(false)
    }

    /// Sends these tools with a greeting in place of the transcript.
    async fn probe_tools(&mut self, tools: &[Tool], more: &[Change]) -> Result<Reply<()>, Error> {
        let messages = [Message::User(vec![Part::Text(GREETING.into())])];
        // It may name a tool that is not among these.
        let mut params = self.prompt.params.cloned().unwrap_or_default();
        params.shift_remove("tool_choice");
        let greeting = Prompt { messages: &messages, instructions: None, tool_instructions: &[], ..*self.prompt };
        self.probe(&Prompt { tools, params: Some(&params), ..greeting }, more).await
    }

    async fn probe(&mut self, prompt: &Prompt<'_>, more: &[Change]) -> Result<Reply<()>, Error> {
        let changes = self.changes(more);
        let body = self.body(prompt, &changes);
        let hash = self.hash(&body);
        if let Some(rejection) = self.refused.get(&hash) {
            return Ok(Reply::Rejected(rejection.clone()));
        }
        self.requests += 1;
        let meter = Meter::default();
        let outcome = self.provider.probe(body, prompt.headers, &meter).await;
        self.meter.note_probe(meter.unfinished(prompt));
        match outcome {
            Ok(()) => Ok(Reply::Accepted(())),
            Err(error) => self.note_refusal(hash, prompt, &changes, error).map(Reply::Rejected),
        }
    }
}

/// What can be changed while the model's turns stay as it wrote them, from the newest.
fn suspects_beside_turns(prompt: &Prompt) -> Vec<Change> {
    let images = (0..images_in(prompt.messages)).rev().map(|image| Change::WithholdImages(image..image + 1));
    let instructions = (0..prompt.tool_instructions.len()).rev().map(Change::WithholdToolInstructions);
    let content = images.chain(results_newest_first(prompt.messages)).chain(instructions);
    [Change::AlternateRoles].into_iter().chain(content).collect()
}

/// The turns' reasoning, and then each message from the newest.
fn other_suspects(messages: &[Message]) -> impl Iterator<Item = Change> {
    let question = question(messages);
    let is_suspect = move |place: &usize| Some(*place) != question && !matches!(messages[*place], Message::Results(_));
    let each = (0..messages.len()).rev().filter(is_suspect).map(Change::WithholdMessage);
    [Change::ForgetReasoning { before: messages.len() }].into_iter().chain(each)
}
