//! Passes what a server sends through the rules that redact it, and through the hooks that check results.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::mpsc;
use toolway_egress::{Client, Share};
use toolway_mcp::{CallOptions, Event, RawJson};

use super::{
    CompiledRule, Facts, Matches, Policy, SlowLane,
    hook::{self, Subject},
};
use crate::{
    base::{Error, Result, ToolPatterns, Trail},
    masking::REDACTED,
    redaction::{self, GaveUp, Redacted},
    settings::{Effect, HookEvent, RuleMode},
};

/// A search that may take more steps than this, or that takes longer than this, runs on a blocking thread.
const MAX_INLINE_STEPS: usize = 1 << 20;
const MAX_INLINE_TIME: Duration = Duration::from_millis(2);
const MAX_TIME: Duration = Duration::from_secs(10);

/// The rules that apply to what a server sends for one request.
pub(crate) struct Screen {
    redactions: Vec<Arc<CompiledRule>>,
    /// The rules with the effect `redact` that only log.
    observers: Vec<Arc<CompiledRule>>,
    /// The operator's come first, so that a tenant's hook does not see what those withhold.
    hooks: Vec<(Arc<CompiledRule>, Client)>,
    facts: Facts,
    slow_lane: SlowLane,
}

impl Policy {
    /// `None` if no rule looks at the result. `memory` gives the share that hooks' answers count against.
    pub(crate) fn screen(&self, matches: Matches, facts: Facts, memory: impl Fn() -> Share) -> Option<Box<Screen>> {
        let (mut redactions, mut observers, mut hooks) = (Vec::new(), Vec::new(), Vec::new());
        for rule in matches.0.into_iter().map(|it| it.rule) {
            match (rule.settings.effect, rule.settings.mode) {
                (Effect::Redact, RuleMode::Enforce) => redactions.push(rule),
                (Effect::Redact, RuleMode::Log) => observers.push(rule),
                _ if rule.asks_hook_on(HookEvent::Result) => hooks.push((rule.clone(), self.http_for(&rule, memory()))),
                _ => {}
            }
        }
        if redactions.is_empty() && observers.is_empty() && hooks.is_empty() {
            return None;
        }

        hooks.sort_by_key(|(rule, _)| !rule.is_shared);
        Some(Box::new(Screen { redactions, observers, hooks, facts, slow_lane: self.slow_lane.clone() }))
    }

    /// The screen for output that is not a server's answer to a call. It has the enforced rules that redact, and whose
    /// `tools` pass `is_selected`.
    pub(crate) async fn redaction_screen(
        &self,
        is_selected: impl Fn(&ToolPatterns) -> bool,
        facts: impl FnOnce() -> Facts,
    ) -> Result<Option<Box<Screen>>> {
        let redacts = |rule: &&Arc<CompiledRule>| rule.enforces(Effect::Redact) && is_selected(&rule.settings.tools);
        let rules: Vec<_> = self.rules.iter().filter(redacts).collect();
        if rules.is_empty() {
            return Ok(None);
        }

        let facts = facts();
        let matches = self.evaluate(&rules, &facts).await?;
        Ok(self.screen(matches, facts, || self.own_http.reserve().share().clone()))
    }
}

impl Screen {
    /// Screens a server's answer, and adds the rules that have found something to `trail`.
    pub(crate) async fn answer(&self, answer: Result<RawJson>, trail: &mut Trail) -> Result<RawJson> {
        let mut answer = self.redact_answer(answer, trail).await;
        for (rule, http) in &self.hooks {
            let subject = match &answer {
                Ok(result) => Subject::Result(result),
                Err(error) => match &error.upstream {
                    Some(upstream) => Subject::Error(upstream),
                    None => break,
                },
            };
            let replacement = match Box::pin(hook::ask(http, rule, &self.facts, subject)).await {
                Ok(hook_answer) => hook_answer.result.map(Ok),
                Err(denial) => Some(Err(denial)),
            };
            if let Some(replacement) = replacement {
                answer = self.redact_answer(replacement, trail).await;
            }
        }
        answer
    }

    async fn redact_answer(&self, answer: Result<RawJson>, trail: &mut Trail) -> Result<RawJson> {
        match answer {
            Ok(result) => self.redact(result, trail).await,
            Err(error) => Err(Box::pin(self.redact_error(error, trail)).await?),
        }
    }

    async fn redact_error(&self, error: Error, trail: &mut Trail) -> Result<Error> {
        let upstream = match &error.upstream {
            Some(upstream) => Some(self.redact(upstream.clone(), trail).await?),
            None => None,
        };
        let detail = if self.redactions.is_empty() { error.detail.clone() } else { without_cut_words(&error.detail) };
        let detail = self.redact(RawJson::of(&detail), trail).await?;
        Ok(error.with_upstream(upstream).with_detail(detail.read::<String>().map_err(Error::internal)?))
    }

    /// An error means that the JSON has to be withheld.
    pub(crate) async fn redact(&self, json: RawJson, trail: &mut Trail) -> Result<RawJson> {
        if !self.observers.is_empty() {
            let _ = self.search(&self.observers, &json, trail).await;
        }
        if self.redactions.is_empty() { Ok(json) } else { self.search(&self.redactions, &json, trail).await }
    }

    async fn search(&self, rules: &[Arc<CompiledRule>], json: &RawJson, trail: &mut Trail) -> Result<RawJson> {
        let weight: usize = rules.iter().map(|rule| rule.redactor.weight()).sum();
        let mut searched = Err(GaveUp::Deadline);
        if json.as_bytes().len().saturating_mul(weight) <= MAX_INLINE_STEPS {
            searched = redact_within(rules, json, MAX_INLINE_TIME);
        }
        if matches!(searched, Err(GaveUp::Deadline)) {
            let (rules, json) = (rules.to_vec(), json.clone());
            searched = Box::pin(self.slow_lane.run(move || redact_within(&rules, &json, MAX_TIME))).await?;
        }

        let redacted = searched.map_err(|gave_up| {
            let cause = match gave_up {
                GaveUp::Deadline => format!("redacting the result takes more than {MAX_TIME:?}"),
                GaveUp::TooManyMatches => "the result has more than a million values to redact".to_owned(),
            };
            trail.add_rule(&rules[0].name);
            rules[0].denial(cause)
        })?;
        for (rule, _) in rules.iter().zip(redacted.found).filter(|(_, found)| *found) {
            trail.add_rule(&rule.name);
        }
        Ok(redacted.json)
    }

    /// Runs `request`, and redacts the progress, log lines and questions that it gets on their way to `options.events`.
    pub(crate) async fn redact_events<F: Future>(
        &self,
        mut options: CallOptions,
        trail: &mut Trail,
        request: impl FnOnce(CallOptions) -> F,
    ) -> F::Output {
        let Some(destination) = options.events.take() else { return request(options).await };
        let (sender, mut events) = mpsc::channel(destination.max_capacity());
        options.events = Some(sender);

        let mut request = pin!(request(options));
        let output = loop {
            tokio::select! {
                biased;
                output = &mut request => break output,
                Some(event) = events.recv() => self.pass_on(event, &destination, trail).await,
            }
        };
        events.close();
        while let Ok(event @ Event::Notice(_)) = events.try_recv() {
            self.pass_on(event, &destination, trail).await;
        }
        output
    }

    /// An event that cannot be redacted is dropped, which declines a question.
    async fn pass_on(&self, event: Event, destination: &mpsc::Sender<Event>, trail: &mut Trail) {
        match event {
            Event::Notice(mut notice) => {
                let Ok(params) = self.redact(notice.params, trail).await else { return };
                notice.params = params;
                let _ = destination.try_send(Event::Notice(notice));
            }
            Event::Question(question) => {
                let Ok(params) = self.redact(question.params().clone(), trail).await else { return };
                let _ = destination.send(Event::Question(question.with_params(params))).await;
            }
            _ => {}
        }
    }
}

fn redact_within(rules: &[Arc<CompiledRule>], json: &RawJson, time: Duration) -> Result<Redacted, GaveUp> {
    let redactors: Vec<_> = rules.iter().map(|rule| &rule.redactor).collect();
    redaction::redact(json, &redactors, Instant::now() + time)
}

/// An error's detail may quote the start of a server's message, up to a `…`. A value that is cut there no longer
/// matches, so the last word before the cut, or the last group of numbers, is redacted too.
fn without_cut_words(detail: &str) -> String {
    let without_last_word = |part: &str| {
        let Some(kept) = part.strip_suffix('…') else { return part.to_owned() };
        let kept = kept.trim_end().trim_end_matches(|it: char| !it.is_whitespace());
        format!("{} {REDACTED}…", kept.trim_end_matches(|it: char| it.is_ascii_digit() || it.is_whitespace()))
    };
    detail.split_inclusive('…').map(without_last_word).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_start_of_a_value_that_was_cut_is_not_shown() {
        assert_eq!(without_cut_words("card 4111 1111 1111 111…; check it"), "card [redacted]…; check it");
        assert_eq!(without_cut_words("to ann@examp…"), "to [redacted]…");
    }
}
