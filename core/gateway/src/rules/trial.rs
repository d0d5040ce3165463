//! Tries a rule on a tenant's stored calls. Nothing is changed, and no hook is asked.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use chrono::{DateTime, Utc};
use serde::Serialize;
use tokio::time::{Instant, timeout};
use toolway_mcp::RawJson;
use utoipa::ToSchema;

use super::{Rules, find};
use crate::{
    access::{Caller, Use},
    base::{Paging, Result, Trail},
    calls::{Call, CallFilter, HistoryScope, PlaceInRun},
    catalog::{Deadlines, Tool},
    policy::{CompiledRule, Facts},
    settings::{Effect, Rule},
};

/// A trial stops after this many calls, or after this long.
const MAX_CALLS: usize = 10_000;
const MAX_TIME: Duration = Duration::from_secs(10);
const MAX_SHOWN_CALLS: usize = 100;
/// How long to wait for a server's tools, if the rule reads `annotations`.
const LISTING_DEADLINE: Duration = Duration::from_secs(3);

/// What a rule would have done with the newest stored calls.
#[derive(Debug, Default, Serialize, ToSchema)]
#[non_exhaustive]
pub struct RuleTrial {
    /// The number of calls that the rule was tried on.
    pub tried: usize,
    /// The number of those that it matches. A rule that redacts matches if it finds something in the stored result.
    pub matched: usize,
    /// The number of those matches for which `when` cannot be evaluated.
    pub unevaluable: usize,
    /// For each of those in `calls`, by the call's id: why `when` cannot be evaluated.
    pub reasons: BTreeMap<String, String>,
    /// The number of calls of the rule's `tools` that could not be tried, because they have not kept what the rule
    /// reads. Plain calls keep their arguments and results only if the tenant's `log_payloads` says so.
    pub skipped: usize,
    /// The newest 100 calls that the rule matches, without their results and actions.
    pub calls: Vec<Call>,
    /// Set if the trial has stopped at its limit of 10,000 calls or 10 seconds. Pass it as `until` to try older calls.
    pub stopped_at: Option<DateTime<Utc>>,
}

enum Finding {
    NoMatch,
    Match,
    /// With the reason.
    Unevaluable(String),
    Skipped,
}

struct Trial<'a> {
    rules: &'a Rules,
    caller: &'a Caller,
    rule: Arc<CompiledRule>,
    /// The current tools of each server that has been asked for them.
    tools: HashMap<String, Vec<Tool>>,
}

impl Rules {
    /// Tries `rule`, or with `None` the saved rule of this name, on the stored calls that pass `filter`.
    ///
    /// # Errors
    /// The caller lacks `manage` or `call` or sees only part of its tenant, or the rule is missing or not valid.
    pub async fn test(
        &self,
        caller: &Caller,
        name: &str,
        rule: Option<Rule>,
        filter: &CallFilter,
    ) -> Result<RuleTrial> {
        caller.require_whole_tenant("rules")?;
        let rule = match rule {
            Some(rule) => Arc::new(CompiledRule::new(name.parse()?, false, rule.checked(caller.into())?).await?),
            None => find(caller, name)?.clone(),
        };
        let mut trial = Trial { rules: self, caller, rule, tools: HashMap::new() };

        let deadline = Instant::now() + MAX_TIME;
        let mut report = RuleTrial::default();
        let mut paging = Paging::default();
        let mut previous = None;
        loop {
            let page = self.calls.list(caller, filter, &paging).await?;
            for call in page.data {
                if previous.is_some() && (report.tried + report.skipped >= MAX_CALLS || Instant::now() > deadline) {
                    return Ok(RuleTrial { stopped_at: previous, ..report });
                }
                previous = Some(call.created_at);
                report.add(trial.try_on(&call).await?, call);
            }
            if page.next_cursor.is_none() {
                return Ok(report);
            }
            paging.cursor = page.next_cursor;
        }
    }
}

impl RuleTrial {
    fn add(&mut self, finding: Finding, call: Call) {
        match finding {
            Finding::Skipped => self.skipped += 1,
            Finding::NoMatch => self.tried += 1,
            Finding::Match | Finding::Unevaluable(_) => {
                self.tried += 1;
                self.matched += 1;
                self.unevaluable += usize::from(matches!(finding, Finding::Unevaluable(_)));
                if self.calls.len() < MAX_SHOWN_CALLS {
                    if let Finding::Unevaluable(reason) = finding {
                        self.reasons.insert(call.id.to_string(), reason);
                    }
                    self.calls.push(Call { result: None, actions: Vec::new(), ..call });
                }
            }
        }
    }
}

impl Trial<'_> {
    async fn try_on(&mut self, call: &Call) -> Result<Finding> {
        let named = (&*call.server, &*call.tool);
        let target = call.source.as_ref().map_or(named, |source| (&*source.server, &*source.tool));
        // A call without a server is one that its run has answered or refused itself.
        if call.server.is_empty() || !self.rule.is_about([named, target].into_iter()) {
            return Ok(Finding::NoMatch);
        }
        let Some(facts) = self.facts(call, target).await? else { return Ok(Finding::Skipped) };

        let policy = &self.caller.tenant.policy;
        let matches = policy.evaluate(&[&self.rule], &facts).await?;
        if !matches.contains(&self.rule) {
            return Ok(Finding::NoMatch);
        }
        let finding = matches.failure().map_or(Finding::Match, Finding::Unevaluable);
        if self.rule.settings.effect != Effect::Redact {
            return Ok(finding);
        }

        let answer = call.result.clone().or_else(|| call.error.as_ref()?.upstream.clone());
        let (Some(answer), Some(screen)) = (answer, policy.screen(matches, facts, || self.caller.memory())) else {
            return Ok(Finding::Skipped);
        };
        let mut trail = Trail::default();
        // A result that would be withheld puts the rule on the trail too.
        let _ = screen.redact(answer, &mut trail).await;
        Ok(if trail.is_empty() { Finding::NoMatch } else { finding })
    }

    /// `None` if something that the rule reads is no longer known.
    async fn facts(&mut self, call: &Call, (server, tool): (&str, &str)) -> Result<Option<Facts>> {
        let reads = self.rule.reads();
        let definition = if reads.annotations { self.definition(server, tool).await } else { None };
        if (reads.payloads && call.arguments.is_none()) || (reads.annotations && definition.is_none()) {
            return Ok(None);
        }

        let run =
            call.run_id.clone().filter(|_| reads.history).map(|id| PlaceInRun { id, unstored_history: Vec::new() });
        let scope = HistoryScope { with_arguments: reads.past_arguments, with_later_calls: false };
        Ok(Some(Facts {
            user: call.user.as_deref().map(Arc::from),
            attributes: call.attributes.clone(),
            tool: Some(tool.to_owned()),
            toolset: call.source.is_some().then(|| call.server.clone()),
            arguments: call.arguments.clone(),
            definition,
            time: call.created_at,
            history: self.rules.calls.history(self.caller, &call.id, run.as_ref(), scope).await?,
            ..self.caller.facts(server)
        }))
    }

    /// A call does not keep its tool's definition, so the current one stands in.
    async fn definition(&mut self, server: &str, tool: &str) -> Option<RawJson> {
        if !self.tools.contains_key(server) {
            let list = async {
                let permit = self.caller.permit(server, Use::SomeTools)?;
                self.rules.catalogs.clone().tool_list(permit, Deadlines::within(LISTING_DEADLINE)).await
            };
            let tools = timeout(LISTING_DEADLINE, list).await.ok().and_then(Result::ok).map(|list| list.permitted);
            self.tools.insert(server.to_owned(), tools.unwrap_or_default());
        }
        self.tools[server].iter().find(|listed| listed.name == tool).map(|listed| listed.definition.clone())
    }
}
