//! Asks for a turn, and keeps repairing the request while the provider refuses it because of its content.
//!
//! A refused request costs no tokens, so each repair that the error's text suggests is simply tried. If none helps,
//! [`super::search`] looks for the cause.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
};

use super::{
    Change, Repair, apply,
    complaint::Complaint,
    guesses::{count_images, guesses, inputs_of_refused_turns, latest_user_messages},
    search::Findings,
};
use crate::{Cause, Error, Prompt, Provider, Stop, TokenMeter, Tool, Turn, adapter::OnDelta};

/// The limit on requests in one attempt at a turn. Finding ten refused tools among 200, with no hint in the error,
/// takes about 100.
pub(super) const MAX_REQUESTS: usize = 200;

/// The state of one attempt at a turn, which may take many requests.
pub(crate) struct Repairer<'a> {
    pub(super) provider: &'a Provider,
    pub(super) prompt: &'a Prompt<'a>,
    pub(super) meter: &'a TokenMeter,
    repairs: &'a mut Vec<Repair>,
    /// The requests that have been refused, by the hash of their body, so that the same request is not sent again.
    pub(super) refused: HashMap<u64, ContentRefusal>,
    hasher: RandomState,
    /// How many requests have been sent.
    pub(super) requests: usize,
    pub(super) findings: Findings,
}

/// A refusal that is due to the request's content, so that a repair may help.
#[derive(Clone)]
pub(super) struct ContentRefusal {
    pub(super) complaint: Complaint,
    pub(super) error: Error,
}

/// The provider's answer to a request. Failures that no repair can fix are an [`Error`] instead.
pub(super) enum Reply<T> {
    Accepted(T),
    Refused(ContentRefusal),
}

impl<'a> Repairer<'a> {
    pub(crate) fn new(
        provider: &'a Provider,
        prompt: &'a Prompt<'a>,
        meter: &'a TokenMeter,
        repairs: &'a mut Vec<Repair>,
    ) -> Self {
        Self {
            provider,
            prompt,
            meter,
            repairs,
            refused: HashMap::new(),
            hasher: RandomState::new(),
            requests: 0,
            findings: Findings::default(),
        }
    }

    /// Gets a turn, with whatever repairs that takes.
    ///
    /// A content filter does not refuse the request. It answers with an empty turn, and does so for every later turn
    /// while the cause is still in the conversation. So from the second filtered turn on, the model is asked again
    /// without the inputs that led to the earlier ones.
    pub(crate) async fn turn(mut self, on_delta: OnDelta<'_>) -> Result<Turn, Error> {
        let turn = self.accepted_turn(on_delta).await?;
        if turn.stop != Stop::Refused || !turn.is_empty() {
            return Ok(turn);
        }

        let made = self.changes(&[]);
        let mut suspects = inputs_of_refused_turns(self.prompt.messages);
        suspects.retain(|change| !made.contains(change));
        if suspects.is_empty() {
            return Ok(turn);
        }

        self.meter.carry_over_cost(self.prompt);
        self.record_repairs(suspects, &Error::filtered());
        let second = self.accepted_turn(on_delta).await;
        let has_helped = second.as_ref().is_ok_and(|turn| turn.stop != Stop::Refused);
        if !has_helped {
            self.repairs.truncate(made.len());
        }
        second
    }

    /// Sends the request, and repairs it until the provider accepts it or nothing is left to try.
    async fn accepted_turn(&mut self, on_delta: OnDelta<'_>) -> Result<Turn, Error> {
        'repairing: loop {
            let refusal = match self.ask(&[], on_delta).await? {
                Reply::Accepted(turn) => return Ok(turn),
                Reply::Refused(refusal) => refusal,
            };
            if refusal.complaint == Complaint::TooLong && !self.prompt.may_shorten {
                return Err(self.explained(refusal));
            }

            for guess in guesses(&refusal.complaint, self.prompt, &self.changes(&[])) {
                if self.requests >= MAX_REQUESTS {
                    return Err(self.explained(refusal));
                }
                match self.ask(&guess, on_delta).await? {
                    Reply::Accepted(turn) => {
                        self.record_repairs(guess, &refusal.error);
                        return Ok(turn);
                    }
                    // The provider now complains about something else, so this guess has fixed the first problem.
                    Reply::Refused(next) if next.complaint != refusal.complaint => {
                        self.record_repairs(guess, &refusal.error);
                        continue 'repairing;
                    }
                    Reply::Refused(_) => {}
                }
            }

            if !self.search(&refusal).await? {
                return Err(self.explained(refusal));
            }
        }
    }

    /// The error of a refusal that no repair has fixed, with what is known of its cause.
    fn explained(&self, ContentRefusal { complaint, error }: ContentRefusal) -> Error {
        let has_params = self.prompt.params.is_some_and(|params| !params.is_empty());
        let has_attachment = count_images(&self.prompt.messages[latest_user_messages(self.prompt.messages)]) > 0;
        let cause = match complaint {
            Complaint::TooLong => Cause::TooLong,
            _ if error.is_retryable() => error.cause(),
            Complaint::CallerParam(_) => Cause::Parameter,
            _ if error.refusal().is_some_and(|refusal| refusal.status == 403) => Cause::Other,
            _ if self.findings.refuses_minimal_request => {
                if has_params {
                    Cause::Parameter
                } else {
                    Cause::Other
                }
            }
            Complaint::ContentFilter => Cause::Content,
            _ if has_attachment => Cause::Attachment,
            _ => Cause::Content,
        };
        error.because(cause)
    }

    /// The changes of the repairs so far, followed by `more`.
    pub(super) fn changes(&self, more: &[Change]) -> Vec<Change> {
        self.repairs.iter().map(|repair| &repair.change).chain(more).cloned().collect()
    }

    /// Records changes as repairs, with `cause` as their reason. Of several changes, those that make no difference to
    /// the request's body are dropped.
    pub(super) fn record_repairs(&mut self, mut changes: Vec<Change>, cause: &Error) {
        let reason = self.provider.masked(cause.clone()).to_string();
        let hash_with = |changes: &[Change]| self.hash(&self.body(self.prompt, &self.changes(changes)));

        if changes.len() > 1 {
            let wanted = hash_with(&changes);
            for index in (0..changes.len()).rev() {
                let change = changes.remove(index);
                if hash_with(&changes) != wanted {
                    changes.insert(index, change);
                }
            }
        }

        self.repairs.extend(changes.into_iter().map(|change| Repair { change, reason: reason.clone() }));
    }

    /// Requests the turn with the repairs so far and `more`.
    async fn ask(&mut self, more: &[Change], on_delta: OnDelta<'_>) -> Result<Reply<Turn>, Error> {
        let changes = self.changes(more);
        let body = self.body(self.prompt, &changes);
        let hash = self.hash(&body);
        if let Some(refusal) = self.refused.get(&hash) {
            return Ok(Reply::Refused(refusal.clone()));
        }

        self.requests += 1;
        match self.provider.stream(body, self.prompt.headers, self.meter, on_delta).await {
            Ok(turn) => Ok(Reply::Accepted(turn)),
            Err(error) => {
                self.meter.carry_over_cost(self.prompt);
                self.record_refusal(hash, self.prompt, &changes, error).map(Reply::Refused)
            }
        }
    }

    pub(super) fn hash(&self, body: &str) -> u64 {
        self.hasher.hash_one(body)
    }

    /// Remembers that the request with this hash was refused because of its content. Any other error is returned as
    /// `Err`.
    pub(super) fn record_refusal(
        &mut self,
        hash: u64,
        prompt: &Prompt,
        changes: &[Change],
        error: Error,
    ) -> Result<ContentRefusal, Error> {
        let is_sent = |tool: &&Tool| prompt.text_mode.is_none() && !apply::is_left_out(tool, changes);
        let tools: Vec<_> = prompt.tools.iter().filter(is_sent).collect();
        let params = prompt.params.cloned().unwrap_or_default();
        let complaint =
            error.refusal().and_then(|refusal| Complaint::read(refusal, self.provider.kind(), &tools, &params));
        let Some(complaint) = complaint else { return Err(error) };

        let refusal = ContentRefusal { complaint, error };
        self.refused.insert(hash, refusal.clone());
        Ok(refusal)
    }

    /// The request's body for a prompt with these changes applied.
    pub(super) fn body(&self, prompt: &Prompt, changes: &[Change]) -> String {
        let params = apply::params(self.provider.params(prompt), changes);
        let messages = apply::messages(prompt.messages, changes, self.provider.kind());
        let instructions = apply::instructions(prompt, changes);
        let instructions = instructions.as_deref();
        let is_enforced = prompt.enforces_output == Some(true) && !changes.contains(&Change::OmitOutputFormat);
        let output_schema = prompt.output_schema.filter(|_| is_enforced);
        let repaired = Prompt { params: Some(&params), messages: &messages, instructions, output_schema, ..*prompt };

        match prompt.text_mode {
            Some(mode) => {
                let tools: Vec<_> =
                    prompt.tools.iter().filter(|tool| !apply::is_left_out(tool, changes)).cloned().collect();
                let (instructions, messages) = mode.rewrite(&Prompt { tools: &tools, ..repaired });
                let instructions = instructions.as_deref();
                self.provider.body(&Prompt { instructions, messages: &messages, tools: &[], ..repaired })
            }
            None => self.provider.body(&Prompt { tools: &apply::tools(prompt.tools, changes), ..repaired }),
        }
    }
}
