//! A rule's settings: how they are checked and shown. `policy` compiles and applies them.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use url::Url;
use utoipa::ToSchema;

use super::{Definition, Requester};
use crate::{
    base::{
        Error, Patterns, Result, Secret, ToolPatterns, Versioned,
        document::{self, check_range, http_url},
    },
    masking::path_keys,
    redaction::Detector,
    vault::signature,
};

const MAX_MESSAGE_BYTES: usize = 4096;
const MAX_PATTERNS: usize = 50;

/// A rule, which denies calls, makes them wait for approval, redacts their results, or passes them to a hook. Read-only
/// fields are ignored in a request, so the response to a GET can be sent back in a PUT.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"tools": ["billing.refund"], "when": "args.amount > 100", "effect": "require_approval"}))]
#[non_exhaustive]
pub struct Rule {
    /// The rule's name.
    #[serde(default)]
    #[schema(read_only)]
    pub name: String,
    /// The tools that the rule is about. A tool that is called through a toolset matches under both of its names.
    pub tools: ToolPatterns,
    /// A condition in CEL, of up to 8 KiB. It sees `args`, `server`, `tool`, `toolset`, `annotations`, `tenant`, `user`,
    /// `attributes`, `history` and `now`. The rule applies if the condition is true, or if it cannot be evaluated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub when: Option<String>,
    /// What the rule does.
    pub effect: Effect,
    /// Whether the rule is enforced, or only recorded on the calls that it matches.
    #[serde(default)]
    pub mode: RuleMode,
    /// What the caller, the model or the approver is told. It may have 4 KiB.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,

    /// With `redact`: the kinds of value to redact.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detect: Option<Vec<Detector>>,
    /// With `redact`: up to 50 regular expressions, whose matches are redacted.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(example = json!(["ACME-[0-9]{8}"]))]
    pub patterns: Option<Vec<String>>,

    /// With `hook`: the URL to post to. Its query is a secret, and so is a generated key in its path.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(example = "https://guard.example.com/check")]
    pub url: Option<String>,
    /// With `hook`: when the hook is asked. By default that is only before the call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on: Option<Vec<HookEvent>>,
    /// With `hook`: how long the hook has to answer: up to 60, and 5 by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 1, maximum = 60)]
    pub timeout_seconds: Option<u32>,
    /// With `hook`: what happens if the hook gives no valid answer in time. The default is `deny`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_failure: Option<OnFailure>,
    /// With `hook`: the secret with which requests are signed. If you give none, the stored one is kept. If there is
    /// none yet, Toolway generates one and shows it once, in the response.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub secret: Option<Secret>,

    /// For a shared rule: the tenants that it binds. By default it binds all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenants: Option<Patterns>,
    /// Whether the operator has defined the rule. Tenants cannot see a shared rule's `url`, `patterns` or `tenants`.
    #[serde(default)]
    #[schema(read_only)]
    pub shared: bool,
    /// When the rule was created.
    #[schema(read_only)]
    pub created_at: Option<DateTime<Utc>>,
    /// When the rule was last changed.
    #[schema(read_only)]
    pub updated_at: Option<DateTime<Utc>>,
}

/// What a rule does with the calls that it matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Effect {
    /// The call is not sent. This wins over `require_approval`.
    Deny,
    /// The call waits for an approval.
    RequireApproval,
    /// Values in the call's result are replaced with `[redacted]`.
    Redact,
    /// A service of yours decides.
    Hook,
}

/// Whether a rule is enforced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RuleMode {
    /// The rule has its effect.
    #[default]
    Enforce,
    /// The rule is only listed in the records of the calls that it matches.
    Log,
}

/// When a hook is asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum HookEvent {
    /// Before the call is sent.
    Call,
    /// Before the call's result is stored or passed on.
    Result,
}

/// What happens when a hook gives no valid answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum OnFailure {
    /// The call is denied, or its result is withheld.
    Deny,
    /// The call goes on.
    Allow,
}

impl Definition for Rule {
    const KIND: &'static str = "rule";
    const MAX_PER_TENANT: i64 = 500;

    /// Nothing is stored under a rule's binding.
    fn keeps_credentials_of(&self, _: &Self) -> bool {
        true
    }

    fn with_secrets_of(mut self, old: &Self) -> Self {
        if self.effect != Effect::Hook {
            return self;
        }

        self.secret = self.secret.or_else(|| old.secret.clone());
        if let (Ok(mut url), Ok(stored)) = (self.hook_url(), old.hook_url())
            && url.origin() == stored.origin()
        {
            path_keys::inherit(&mut url, &stored);
            self.url = Some(url.into());
        }
        self
    }

    fn binds(&self, tenant: &str) -> bool {
        self.tenants.as_ref().is_none_or(|tenants| tenants.restricts_tenant(tenant))
    }
}

impl Versioned for Rule {
    fn updated_at(&self) -> Option<DateTime<Utc>> {
        self.updated_at
    }
}

impl Rule {
    /// The rule that stands in for one that cannot be read or compiled.
    pub(crate) fn deny_all() -> Self {
        let message = "a rule cannot be read, so it denies every call; save it again or delete it";
        let rule = serde_json::json!({"tools": ["*"], "effect": "deny", "message": message});
        serde_json::from_value(rule).expect("a valid rule")
    }

    pub(crate) fn hook_url(&self) -> Result<Url> {
        http_url("url", self.url.as_deref().ok_or_else(|| Error::invalid("the effect `hook` needs a `url`"))?)
    }

    pub(crate) fn hook_timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.unwrap_or(5).into())
    }

    /// Applies a JSON merge patch.
    pub(crate) fn patched(&self, patch: &Value) -> Result<Self> {
        Ok(document::patched(&self.without_secrets(), patch)?.with_secrets_of(self))
    }

    /// Checks all but `when` and `patterns`, which `policy` compiles. Returns the settings in a normal form.
    pub(crate) fn checked(mut self, requester: Requester) -> Result<Self> {
        requester.check_tenants(self.tenants.as_ref())?;
        self.check_fields_belong_to_effect()?;
        if self.tools.is_empty() {
            return Err(Error::invalid("`tools` cannot be empty; write [\"*\"] for all tools"));
        }
        if self.message.as_ref().is_some_and(|message| message.len() > MAX_MESSAGE_BYTES) {
            return Err(Error::invalid(format!("`message` may have {MAX_MESSAGE_BYTES} bytes")));
        }

        match self.effect {
            Effect::Redact => self.check_redaction()?,
            Effect::Hook => self.check_hook()?,
            Effect::Deny | Effect::RequireApproval => {}
        }
        Ok(Self { name: String::new(), shared: false, created_at: None, updated_at: None, ..self })
    }

    fn check_fields_belong_to_effect(&self) -> Result<()> {
        let fields = [
            ("detect", self.detect.is_some(), Effect::Redact),
            ("patterns", self.patterns.is_some(), Effect::Redact),
            ("url", self.url.is_some(), Effect::Hook),
            ("on", self.on.is_some(), Effect::Hook),
            ("timeout_seconds", self.timeout_seconds.is_some(), Effect::Hook),
            ("on_failure", self.on_failure.is_some(), Effect::Hook),
            ("secret", self.secret.is_some(), Effect::Hook),
        ];
        match fields.into_iter().find(|(_, is_set, effect)| *is_set && *effect != self.effect) {
            Some((field, _, effect)) => {
                let effect = crate::base::json::variant_name(effect);
                Err(Error::invalid(format!("`{field}` goes only with the effect `{effect}`")))
            }
            None => Ok(()),
        }
    }

    fn check_redaction(&mut self) -> Result<()> {
        let patterns = self.patterns.as_ref().map_or(0, Vec::len);
        if patterns == 0 && self.detect.as_ref().is_none_or(Vec::is_empty) {
            return Err(Error::invalid("the effect `redact` needs `detect` or `patterns`"));
        }
        if patterns > MAX_PATTERNS {
            return Err(Error::invalid(format!("a rule may have {MAX_PATTERNS} `patterns`")));
        }
        if let Some(detectors) = &mut self.detect {
            detectors.sort();
            detectors.dedup();
        }
        Ok(())
    }

    fn check_hook(&mut self) -> Result<()> {
        self.url = Some(path_keys::checked("url", self.hook_url()?)?.into());
        check_range("timeout_seconds", self.timeout_seconds, 1..=60)?;
        self.timeout_seconds = Some(self.hook_timeout().as_secs() as u32);
        self.on_failure.get_or_insert(OnFailure::Deny);

        let events = self.on.get_or_insert_with(|| vec![HookEvent::Call]);
        events.sort();
        events.dedup();
        if events.is_empty() {
            return Err(Error::invalid("`on` needs `call`, `result` or both"));
        }
        signature::key_of(self.secret.get_or_insert_with(|| signature::secret_of(&rand::random::<[u8; 32]>())))?;
        Ok(())
    }

    fn without_secrets(&self) -> Self {
        Self { url: self.hook_url().ok().map(path_keys::shown_url), secret: None, ..self.clone() }
    }

    /// The rule as the API shows it to `requester`, without its secrets.
    pub(crate) fn shown(&self, name: &str, is_shared: bool, requester: Requester) -> Self {
        let shown = Self { name: name.to_owned(), shared: is_shared, ..self.without_secrets() };
        if !is_shared || requester.manages_shared {
            shown
        } else {
            Self { url: None, patterns: None, tenants: None, ..shown }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn hook() -> Rule {
        let rule = json!({"tools": ["*"], "effect": "hook", "url": "https://example.com/check?key=1"});
        serde_json::from_value::<Rule>(rule).unwrap().checked(Requester::TENANT).unwrap()
    }

    #[test]
    fn a_hook_that_is_sent_back_keeps_its_secrets() {
        let hook = hook();
        let shown = hook.shown("guard", false, Requester::TENANT);
        assert_eq!((shown.url.as_deref(), &shown.secret), (Some("https://example.com/check"), &None));
        assert_eq!(shown.with_secrets_of(&hook).checked(Requester::TENANT).unwrap(), hook);
    }

    #[test]
    fn a_hooks_query_does_not_follow_it_to_another_origin() {
        let moved = hook().patched(&json!({"url": "https://example.org/check"})).unwrap();
        assert_eq!(moved.url.as_deref(), Some("https://example.org/check"));
    }
}
