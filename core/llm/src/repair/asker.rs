//! Asks for a turn, and repairs the request for as long as the provider refuses it over its content.
//!
//! A refused request costs no tokens, so the repairs that the refusal's words suggest are simply tried. Where none
//! helps, [`super::search`] finds the cause.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
};

use super::{
    Change, Repair, apply,
    complaint::Complaint,
    guesses::{guesses, inputs_of_refused_turns},
    search::Findings,
};
use crate::{Error, Meter, Prompt, Provider, Stop, Turn, adapter::OnDelta};

/// The most requests for one try at a turn. Finding ten tools among 200 without any hint takes about 100.
pub(super) const MAX_REQUESTS: usize = 200;

pub(crate) struct Asker<'a> {
    pub(super) provider: &'a Provider,
    pub(super) prompt: &'a Prompt<'a>,
    pub(super) meter: &'a Meter,
    repairs: &'a mut Vec<Repair>,
    /// The requests that have been refused, by their hashes. None of them is sent again.
    pub(super) refused: HashMap<u64, Rejection>,
    hasher: RandomState,
    pub(super) requests: usize,
    pub(super) findings: Findings,
}

/// A refusal over the request's content.
#[derive(Clone)]
pub(super) struct Rejection {
    pub(super) complaint: Complaint,
    pub(super) error: Error,
}

pub(super) enum Reply<T> {
    Accepted(T),
    Rejected(Rejection),
}

impl<'a> Asker<'a> {
    pub(crate) fn new(
        provider: &'a Provider,
        prompt: &'a Prompt<'a>,
        meter: &'a Meter,
        repairs: &'a mut Vec<Repair>,
    ) -> Self {
        let (refused, hasher, findings) = Default::default();
        Self { provider, prompt, meter, repairs, refused, hasher, requests: 0, findings }
    }

    /// A filter answers with a turn, and stops every later turn of a conversation that still holds the cause. So from
    /// the second such turn on, the model is asked again without what led to the earlier ones.
    pub(crate) async fn turn(mut self, on_delta: OnDelta<'_>) -> Result<Turn, Error> {
        let turn = self.accepted_turn(on_delta).await?;
        if turn.stop != Stop::Refused || !turn.is_empty() {
            return Ok(turn);
        }
        let (made, mut suspects) = (self.changes(&[]), inputs_of_refused_turns(self.prompt.messages));
        suspects.retain(|change| !made.contains(change));
        if suspects.is_empty() {
            return Ok(turn);
        }
        self.meter.keep_cost(self.prompt);
        self.keep(suspects, &Error::filtered());
        let second = self.accepted_turn(on_delta).await;
        if !second.as_ref().is_ok_and(|turn| turn.stop != Stop::Refused) {
            self.repairs.truncate(made.len());
        }
        second
    }

    async fn accepted_turn(&mut self, on_delta: OnDelta<'_>) -> Result<Turn, Error> {
        'repairing: loop {
            let rejection = match self.ask(&[], on_delta).await? {
                Reply::Accepted(turn) => return Ok(turn),
                Reply::Rejected(rejection) => rejection,
            };
            for guess in guesses(&rejection.complaint, self.prompt, &self.changes(&[])) {
                if self.requests >= MAX_REQUESTS {
                    return Err(rejection.error);
                }
                match self.ask(&guess, on_delta).await? {
                    Reply::Accepted(turn) => {
                        self.keep(guess, &rejection.error);
                        return Ok(turn);
                    }
                    // The provider has moved on to another fault.
                    Reply::Rejected(next) if next.complaint != rejection.complaint => {
                        self.keep(guess, &rejection.error);
                        continue 'repairing;
                    }
                    Reply::Rejected(_) => {}
                }
            }
            if !self.search(&rejection).await? {
                return Err(rejection.error);
            }
        }
    }

    /// The changes so far, and `more`.
    pub(super) fn changes(&self, more: &[Change]) -> Vec<Change> {
        self.repairs.iter().map(|repair| &repair.change).chain(more).cloned().collect()
    }

    /// Keeps those of the changes that make a difference to the request.
    pub(super) fn keep(&mut self, mut changes: Vec<Change>, cause: &Error) {
        let reason = self.provider.masked(cause.clone()).to_string();
        let hash_with = |changes: &[Change]| self.hash(&self.body(self.prompt, &self.changes(changes)));
        if changes.len() > 1 {
            let wanted = hash_with(&changes);
            for place in (0..changes.len()).rev() {
                let change = changes.remove(place);
                if hash_with(&changes) != wanted {
                    changes.insert(place, change);
                }
            }
        }
        self.repairs.extend(changes.into_iter().map(|change| Repair { change, reason: reason.clone() }));
    }

    async fn ask(&mut self, more: &[Change], on_delta: OnDelta<'_>) -> Result<Reply<Turn>, Error> {
        let changes = self.changes(more);
        let body = self.body(self.prompt, &changes);
        let hash = self.hash(&body);
        if let Some(rejection) = self.refused.get(&hash) {
            return Ok(Reply::Rejected(rejection.clone()));
        }
        self.requests += 1;
        match self.provider.stream(body, self.prompt.headers, self.meter, on_delta).await {
            Ok(turn) => Ok(Reply::Accepted(turn)),
            Err(error) => {
                self.meter.keep_cost(self.prompt);
                self.note_refusal(hash, self.prompt, &changes, error).map(Reply::Rejected)
            }
        }
    }

    pub(super) fn hash(&self, body: &str) -> u64 {
        self.hasher.hash_one(body)
    }

    /// Gives the error back, unless it is a refusal over the request's content.
    pub(super) fn note_refusal(
        &mut self,
        hash: u64,
        prompt: &Prompt,
        changes: &[Change],
        error: Error,
    ) -> Result<Rejection, Error> {
        let is_sent = |tool: &&crate::Tool| prompt.text_mode.is_none() && !apply::is_left_out(tool, changes);
        let tools: Vec<_> = prompt.tools.iter().filter(is_sent).collect();
        let params = prompt.params.cloned().unwrap_or_default();
        let complaint = error.refusal().and_then(|it| Complaint::read(it, self.provider.kind(), &tools, &params));
        let Some(complaint) = complaint else { return Err(error) };
        let rejection = Rejection { complaint, error };
        self.refused.insert(hash, rejection.clone());
        Ok(rejection)
    }

    pub(super) fn body(&self, prompt: &Prompt, changes: &[Change]) -> String {
        let params = apply::params(self.provider.params(prompt), changes);
        let messages = apply::messages(prompt.messages, changes, self.provider.kind());
        let instructions = apply::instructions(prompt, changes);
        let instructions = instructions.as_deref();
        let repaired = Prompt { params: Some(&params), messages: &messages, instructions, ..*prompt };
        match prompt.text_mode {
            Some(mode) => {
                let tools: Vec<_> =
                    prompt.tools.iter().filter(|it| !apply::is_left_out(it, changes)).cloned().collect();
                let (instructions, messages) = mode.rewrite(&Prompt { tools: &tools, ..repaired });
                let instructions = instructions.as_deref();
                self.provider.body(&Prompt { instructions, messages: &messages, tools: &[], ..repaired })
            }
            None => self.provider.body(&Prompt { tools: &apply::tools(prompt.tools, changes), ..repaired }),
        }
    }
}
