//! The second half of admission: applies the tenant's rules to a call, and asks their hooks.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::{Checked, HistoryScope, ProposedCall, Stage, check::fixed_and_valid};
use crate::{
    access::Permit,
    actions::ApprovalReason,
    base::{Code, Result, Trail},
    calls::Calls,
    policy::{CompiledRule, Facts, HookDecision, Matches, Screen},
    settings::HookEvent,
};

/// What the rules want for a call that they do not deny.
#[derive(Default)]
pub(super) struct Applied {
    pub(super) reason: Option<ApprovalReason>,
    pub(super) screen: Option<Box<Screen>>,
}

/// Whether a toolset or a rule may change or deny the call. Nobody is asked to approve it before they have.
pub(in crate::calls) fn is_governed(permit: &Permit, call: &ProposedCall) -> bool {
    !permit.hops().is_empty() || permit.caller().tenant.policy.about(permit.names(&call.tool)).next().is_some()
}

impl ProposedCall {
    /// Whether admitting this call may ask a hook.
    pub(crate) fn may_ask_hook(&self, permit: &Permit) -> bool {
        permit.caller().tenant.policy.about(permit.names(&self.tool)).any(|rule| self.asks_hook_of(rule))
    }

    fn asks_hook_of(&self, rule: &CompiledRule) -> bool {
        let is_unheard = match self.stage {
            Stage::New => true,
            Stage::Corrected => rule.is_shared,
            Stage::Admitted => false,
        };
        is_unheard && rule.asks_hook_on(HookEvent::Call)
    }
}

impl Calls {
    /// Adds the rules that match to `trail`, also if the call is then denied. A hook may replace `checked.arguments`.
    pub(super) fn apply_rules<'a>(
        &'a self,
        checked: &'a mut Checked,
        trail: &'a mut Trail,
    ) -> BoxFuture<'a, Result<Applied>> {
        Box::pin(self.match_rules_and_ask_hooks(checked, trail))
    }

    async fn match_rules_and_ask_hooks(&self, checked: &mut Checked, trail: &mut Trail) -> Result<Applied> {
        let Checked { permit, call, arguments, tool, .. } = checked;
        let caller = permit.caller();
        let policy = &caller.tenant.policy;
        let rules: Vec<_> = policy.about(permit.names(&call.tool)).collect();
        if rules.is_empty() {
            return Ok(Applied::default());
        }

        let mut facts = Facts {
            tool: Some(permit.own_name(&call.tool).to_owned()),
            toolset: permit.hops().first().map(|hop| hop.toolset.name.to_string()),
            arguments: Some(arguments.as_json().clone()),
            definition: Some(tool.tool.definition().clone()),
            call_id: Some(call.id.clone()),
            run_id: call.checks.run.as_ref().map(|run| run.id.clone()),
            ..caller.facts(&permit.server().name)
        };
        if rules.iter().any(|rule| rule.reads().history) {
            let scope = HistoryScope {
                with_arguments: rules.iter().any(|rule| rule.reads().past_arguments),
                with_later_calls: call.stage == Stage::Corrected,
            };
            facts.history = Box::pin(self.history(caller, &call.id, call.checks.run.as_deref(), scope)).await?;
        }
        let mut matches = evaluate(permit, &rules, &facts, trail).await?;

        // The operator's hooks come last, so they see the arguments that the tenant's have left.
        let mut reasons_of_hooks = Vec::new();
        for rule in rules.iter().filter(|rule| call.asks_hook_of(rule)) {
            if !matches.contains(rule) {
                continue;
            }
            let answer = Box::pin(policy.ask_hook(rule, &facts, caller.memory())).await?;
            if answer.decision == HookDecision::RequireApproval {
                let message = answer.message(rule, "requires approval");
                reasons_of_hooks.push(ApprovalReason { rule: rule.name.to_string(), message });
            }
            if let Some(replaced) = &answer.arguments {
                let valid = Box::pin(fixed_and_valid(&self.catalogs.schemas, permit, tool, replaced)).await;
                *arguments = valid.map_err(|error| match error.code {
                    Code::InvalidArguments => {
                        rule.denial(format!("the hook of the rule `{}` failed: {error}", rule.name))
                    }
                    _ => error,
                })?;
                facts.arguments = Some(arguments.as_json().clone());
                matches = evaluate(permit, &rules, &facts, trail).await?;
            }
        }

        let reason = matches.approval_reasons().chain(reasons_of_hooks).reduce(ApprovalReason::and);
        Ok(Applied { reason, screen: policy.screen(matches, facts, || caller.memory()) })
    }
}

/// Fails if a rule denies the call.
async fn evaluate(permit: &Permit, rules: &[&Arc<CompiledRule>], facts: &Facts, trail: &mut Trail) -> Result<Matches> {
    let matches = permit.caller().tenant.policy.evaluate(rules, facts).await?;
    matches.record(trail);
    matches.ensure_not_denied()?;
    Ok(matches)
}
