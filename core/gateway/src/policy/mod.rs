//! Rules: which of them apply to a call, and what they do with it and with its result.
//!
//! - Whatever restricts a call fails closed. A condition that cannot be evaluated applies, a hook that does not answer
//!   denies, and a result that cannot be redacted is withheld.
//! - A rule reads the values that the server will read. Where a server could read one differently, the condition cannot
//!   be evaluated.
//! - The work for one call is bounded, and more than a little of it moves off the threads that serve requests.
//!
//! `calls/admission` is the one place that applies rules to a call, and `rules` manages them.

mod condition;
mod facts;
mod hook;
mod matches;
mod screen;

use std::sync::Arc;

use chrono::{DateTime, Utc};
use tokio::sync::Semaphore;
use toolway_egress::Client;

use self::condition::Condition;
pub(crate) use self::{
    condition::Reads,
    facts::{Facts, PastCall},
    hook::HookDecision,
    matches::Matches,
    screen::Screen,
};
use crate::{
    base::{Code, Error, Name, Result},
    redaction::Redactor,
    settings::{Definition, Effect, HookEvent, Requester, Rule, RuleMode},
};

/// The most memory that one tenant's compiled rules may take.
pub(crate) const MAX_COMPILED_BYTES: usize = 32 << 20;

/// A rule that is ready to be applied.
pub(crate) struct CompiledRule {
    pub(crate) name: Name,
    pub(crate) is_shared: bool,
    pub(crate) settings: Rule,
    when: Option<Condition>,
    redactor: Redactor,
}

impl CompiledRule {
    /// Compiles on a blocking thread, since a large pattern takes milliseconds.
    pub(crate) async fn new(name: Name, is_shared: bool, settings: Rule) -> Result<Self> {
        let compile = move || {
            let when = settings.when.as_deref().map(Condition::compile).transpose()?;
            let (detectors, patterns) = (settings.detect.as_deref(), settings.patterns.as_deref());
            let redactor = Redactor::new(detectors.unwrap_or_default(), patterns.unwrap_or_default())?;
            let rule = Self { name, is_shared, settings, when, redactor };
            if rule.bytes() > MAX_COMPILED_BYTES {
                return Err(Error::invalid("the rule's regular expressions are too large; use smaller counts in `{}`"));
            }
            Ok(rule)
        };
        tokio::task::spawn_blocking(compile).await.map_err(Error::internal)?
    }

    /// The rule that stands in for one that cannot be read or compiled.
    pub(crate) fn deny_all(name: Name, is_shared: bool, updated_at: DateTime<Utc>) -> Self {
        let settings = Rule { updated_at: Some(updated_at), ..Rule::deny_all() };
        Self { name, is_shared, settings, when: None, redactor: Redactor::default() }
    }

    /// An estimate of the memory that it takes.
    pub(crate) fn bytes(&self) -> usize {
        1024 + self.when.as_ref().map_or(0, Condition::bytes) + self.redactor.bytes()
    }

    pub(crate) fn shown(&self, requester: Requester) -> Rule {
        self.settings.shown(&self.name, self.is_shared, requester)
    }

    /// Which of the facts that take work to get are needed for its condition.
    pub(crate) fn reads(&self) -> Reads {
        self.when.as_ref().map(|when| when.reads).unwrap_or_default()
    }

    /// Whether its `tools` match any of a tool's names.
    pub(crate) fn is_about<'a>(&self, mut names: impl Iterator<Item = (&'a str, &'a str)>) -> bool {
        names.any(|(server, tool)| self.settings.tools.restricts(server, tool))
    }

    fn enforces(&self, effect: Effect) -> bool {
        self.settings.effect == effect && self.settings.mode == RuleMode::Enforce
    }

    /// Whether it has a hook that is asked about this event.
    pub(crate) fn asks_hook_on(&self, event: HookEvent) -> bool {
        self.enforces(Effect::Hook) && self.settings.on.iter().any(|events| events.contains(&event))
    }

    pub(crate) fn may_change_results(&self) -> bool {
        self.enforces(Effect::Redact) || self.asks_hook_on(HookEvent::Result)
    }

    /// The error with which it denies a call.
    pub(crate) fn denial(&self, detail: String) -> Error {
        Error::new(Code::Denied, detail).with_rule(Some(self.name.to_string()))
    }
}

/// All the rules that bind one tenant.
pub(crate) struct Policy {
    /// The tenant's own rules by name, and then the operator's.
    rules: Vec<Arc<CompiledRule>>,
    /// The tenant's client, and the operator's. A hook is reached through the egress guard of its rule's owner.
    own_http: Client,
    shared_http: Option<Client>,
    slow_lane: SlowLane,
}

impl Policy {
    pub(crate) fn new(rules: Vec<Arc<CompiledRule>>, http: Client) -> Self {
        Self { rules, own_http: http, shared_http: None, slow_lane: SlowLane(Arc::new(Semaphore::new(1))) }
    }

    /// Adds the operator's rules that bind this tenant. A tenant's rule of the same name does not hide one.
    pub(crate) fn add_shared(&mut self, shared: &Self, tenant: &str) {
        self.rules.extend(shared.rules.iter().filter(|rule| rule.settings.binds(tenant)).cloned());
        self.shared_http = Some(shared.own_http.clone());
    }

    pub(crate) fn rules(&self) -> &[Arc<CompiledRule>] {
        &self.rules
    }

    /// The rules whose `tools` match a tool. `names` has its server and name in each toolset, and at its source.
    pub(crate) fn about<'a, 'n>(
        &'a self,
        names: impl Iterator<Item = (&'n str, &'n str)> + Clone,
    ) -> impl Iterator<Item = &'a Arc<CompiledRule>> {
        self.rules.iter().filter(move |rule| rule.is_about(names.clone()))
    }
}

/// Runs long work on a blocking thread. A tenant has one such thread at a time, so it cannot take a node's cores.
#[derive(Clone)]
struct SlowLane(Arc<Semaphore>);

impl SlowLane {
    async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        let turn = self.0.clone().acquire_owned().await.map_err(Error::internal)?;
        let task = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            work()
        });
        task.await.map_err(Error::internal)
    }
}
