//! Evaluates the conditions of the rules that are about a call.

use std::sync::Arc;

use super::{
    CompiledRule, Facts, Policy,
    condition::{Evaluation, Unevaluable, WORK_LIMIT},
};
use crate::{
    actions::ApprovalReason,
    base::{Result, Trail},
    settings::{Effect, RuleMode},
};

/// Conditions that need more work than this are evaluated again on a blocking thread.
const INLINE_WORK_LIMIT: usize = 1 << 19;

/// The rules that apply to a call, in the order of the tenant's policy.
#[derive(Default)]
pub(crate) struct Matches(pub(super) Vec<Match>);

pub(super) struct Match {
    pub(super) rule: Arc<CompiledRule>,
    /// Set if the rule applies only because its condition could not be evaluated.
    failure: Option<Unevaluable>,
}

impl Match {
    /// The rule's message, or `default`. If the condition could not be evaluated, it says so.
    fn message(&self, default: impl FnOnce(&str) -> String) -> String {
        let message = self.rule.settings.message.clone().unwrap_or_else(|| default(&self.rule.name));
        match &self.failure {
            Some(cause) => format!("{message} (The rule applies because its condition cannot be evaluated: {cause}.)"),
            None => message,
        }
    }
}

impl Policy {
    pub(crate) async fn evaluate(&self, rules: &[&Arc<CompiledRule>], facts: &Facts) -> Result<Matches> {
        let matches = evaluate(rules.iter().copied(), facts, INLINE_WORK_LIMIT);
        if !matches.0.iter().any(|it| it.failure == Some(Unevaluable::TooMuchWork)) {
            return Ok(matches);
        }

        let rules: Vec<_> = rules.iter().copied().cloned().collect();
        let facts = facts.clone();
        Box::pin(self.slow_lane.run(move || evaluate(rules.iter(), &facts, WORK_LIMIT))).await
    }
}

fn evaluate<'a>(rules: impl Iterator<Item = &'a Arc<CompiledRule>> + Clone, facts: &Facts, limit: usize) -> Matches {
    let evaluation = Evaluation::new(facts, limit);
    let mut matches = Vec::new();
    // Rules that only log come last, so that their work cannot make an enforced rule apply.
    for mode in [RuleMode::Enforce, RuleMode::Log] {
        for rule in rules.clone().filter(|rule| rule.settings.mode == mode) {
            let holds = rule.when.as_ref().map_or(Ok(true), |when| evaluation.holds(when));
            if holds != Ok(false) {
                matches.push(Match { rule: rule.clone(), failure: holds.err() });
            }
        }
    }
    Matches(matches)
}

impl Matches {
    pub(crate) fn contains(&self, rule: &Arc<CompiledRule>) -> bool {
        self.0.iter().any(|it| Arc::ptr_eq(&it.rule, rule))
    }

    /// If a rule applies only because its condition could not be evaluated: why it could not.
    pub(crate) fn failure(&self) -> Option<String> {
        self.0.iter().find_map(|it| it.failure.as_ref()).map(Unevaluable::to_string)
    }

    fn enforcing(&self, effect: Effect) -> impl Iterator<Item = &Match> {
        self.0.iter().filter(move |it| it.rule.enforces(effect))
    }

    pub(crate) fn ensure_not_denied(&self) -> Result<()> {
        match self.enforcing(Effect::Deny).next() {
            Some(it) => Err(it.rule.denial(it.message(|name| format!("The rule `{name}` denies this call.")))),
            None => Ok(()),
        }
    }

    /// Each rule's reason for wanting an approval.
    pub(crate) fn approval_reasons(&self) -> impl Iterator<Item = ApprovalReason> {
        self.enforcing(Effect::RequireApproval).map(|it| ApprovalReason {
            rule: it.rule.name.to_string(),
            message: it.message(|name| format!("The rule `{name}` requires approval.")),
        })
    }

    /// Adds the rules to a call's record. A rule that redacts is added later, and only if it finds something.
    pub(crate) fn record(&self, trail: &mut Trail) {
        for it in self.0.iter().filter(|it| it.rule.settings.effect != Effect::Redact) {
            trail.add_rule(&it.rule.name);
        }
    }
}
