//! Asks a rule's hook about a call or its result. There is one attempt.

use chrono::{DateTime, Utc};
use http::{Method, StatusCode};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use toolway_egress::{Client, Share};
use toolway_mcp::{Arguments, RawJson};

use super::{CompiledRule, Facts, Policy};
use crate::{
    base::{Attributes, Error, LogSampler, Result, json, sha256_hex},
    settings::{HookEvent, OnFailure},
    vault::signature,
};

/// An answer may be this much longer than its request. So it can hold any arguments, or an edited copy of the result.
const MAX_ANSWER_GROWTH_BYTES: usize = 8 << 20;
const MAX_MESSAGE_BYTES: usize = 4096;

#[derive(Serialize)]
struct Request<'a> {
    r#type: &'a str,
    timestamp: DateTime<Utc>,
    tenant: &'a str,
    data: RequestData<'a>,
}

#[derive(Serialize)]
struct RequestData<'a> {
    rule: &'a str,
    call_id: Option<&'a str>,
    run_id: Option<&'a str>,
    server: &'a str,
    tool: Option<&'a str>,
    toolset: Option<&'a str>,
    arguments: Option<&'a RawJson>,
    annotations: Option<RawJson>,
    user: Option<&'a str>,
    attributes: &'a Attributes,
    #[serde(skip_serializing_if = "Option::is_none")]
    result: Option<&'a RawJson>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a RawJson>,
}

/// What a hook is asked about.
#[derive(Clone, Copy)]
pub(super) enum Subject<'a> {
    Call,
    Result(&'a RawJson),
    /// The JSON-RPC error with which the server has answered.
    Error(&'a RawJson),
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum HookDecision {
    Allow,
    Deny,
    RequireApproval,
}

/// A misspelt member would let the original through, so an unknown one makes the answer invalid.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct HookAnswer {
    pub(crate) decision: HookDecision,
    message: Option<String>,
    pub(crate) arguments: Option<Arguments>,
    pub(super) result: Option<RawJson>,
}

impl HookAnswer {
    const ALLOW: Self = Self { decision: HookDecision::Allow, message: None, arguments: None, result: None };

    /// The hook's message, or else the rule's, or else a sentence that ends in `verb`.
    pub(crate) fn message(&self, rule: &CompiledRule, verb: &str) -> String {
        match self.message.as_ref().or(rule.settings.message.as_ref()) {
            Some(message) => message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned(),
            None => format!("The hook of the rule `{}` {verb}.", rule.name),
        }
    }
}

/// Why a hook has given no answer.
struct HookFailure {
    /// For the caller, who must not learn where the hook is.
    summary: String,
    /// For the log.
    cause: Option<String>,
    /// The answer is not valid, but asks for an approval or a replacement. `on_failure` must not let the original
    /// through.
    is_objection: bool,
}

impl From<String> for HookFailure {
    fn from(summary: String) -> Self {
        Self { summary, cause: None, is_objection: false }
    }
}

impl From<toolway_egress::Error> for HookFailure {
    fn from(error: toolway_egress::Error) -> Self {
        let summary = match error {
            toolway_egress::Error::Denied(_) => "its address is not public, and is not in `egress_allow`",
            _ => "it cannot be reached, or its answer broke off or is too long",
        };
        Self { cause: Some(error.to_string()), ..summary.to_owned().into() }
    }
}

impl From<Error> for HookFailure {
    fn from(error: Error) -> Self {
        error.to_string().into()
    }
}

impl Policy {
    /// The client for a rule's hook. What it reads counts against `memory`.
    pub(super) fn http_for(&self, rule: &CompiledRule, memory: Share) -> Client {
        self.shared_http.as_ref().filter(|_| rule.is_shared).unwrap_or(&self.own_http).within(memory)
    }

    /// Asks a rule's hook about a call that has not been sent. The answer never has the decision `Deny`.
    pub(crate) async fn ask_hook(&self, rule: &CompiledRule, facts: &Facts, memory: Share) -> Result<HookAnswer> {
        ask(&self.http_for(rule, memory), rule, facts, Subject::Call).await
    }
}

/// A denial is returned as the error, and so is a failure unless the rule's `on_failure` is `allow`.
pub(super) async fn ask(http: &Client, rule: &CompiledRule, facts: &Facts, subject: Subject<'_>) -> Result<HookAnswer> {
    let limit = rule.settings.hook_timeout();
    let answer = timeout(limit, post(http, rule, facts, subject)).await;
    let failure = match answer.unwrap_or_else(|_| Err(format!("it did not answer within {limit:?}").into())) {
        Ok(answer) if answer.decision == HookDecision::Deny => {
            let verb = if matches!(subject, Subject::Call) { "denies this call" } else { "withholds this result" };
            return Err(rule.denial(answer.message(rule, verb)));
        }
        Ok(answer) => return Ok(answer),
        Err(failure) => failure,
    };

    static SAMPLER: LogSampler = LogSampler::new();
    let is_allowed = rule.settings.on_failure == Some(OnFailure::Allow) && !failure.is_objection;
    if let Some(sample) = SAMPLER.sample() {
        tracing::warn!(
            tenant = &*facts.tenant,
            rule = &*rule.name,
            cause = failure.cause.as_ref().unwrap_or(&failure.summary),
            allowed = is_allowed,
            skipped = sample.skipped,
            "a hook failed"
        );
    }
    if is_allowed {
        return Ok(HookAnswer::ALLOW);
    }
    let detail = format!("the hook of the rule `{}` failed: {}", rule.name, failure.summary);
    Err(rule.denial(detail).with_retryable(true))
}

async fn post(
    http: &Client,
    rule: &CompiledRule,
    facts: &Facts,
    subject: Subject<'_>,
) -> Result<HookAnswer, HookFailure> {
    let (event, result, error) = match subject {
        Subject::Call => (HookEvent::Call, None, None),
        Subject::Result(result) => (HookEvent::Result, Some(result), None),
        Subject::Error(error) => (HookEvent::Result, None, Some(error)),
    };
    let data = RequestData {
        rule: &rule.name,
        call_id: facts.call_id.as_deref(),
        run_id: facts.run_id.as_deref(),
        server: &facts.server,
        tool: facts.tool.as_deref(),
        toolset: facts.toolset.as_deref(),
        arguments: facts.arguments.as_ref(),
        annotations: facts.annotations(),
        user: facts.user.as_deref(),
        attributes: &facts.attributes,
        result,
        error,
    };
    // The same question has the same id, also if a crash makes another node ask it again.
    let id = format!("msg_{}", &sha256_hex(&json::to_text(&(event, rule.is_shared, &data)))[..32]);
    let r#type = &json::variant_name(event);
    let body = json::to_text(&Request { r#type, timestamp: Utc::now(), tenant: &facts.tenant, data });
    let memory = http.reserve();
    memory.force(body.len());

    let key = rule.settings.secret.as_ref().map(signature::key_of).transpose()?.unwrap_or_default();
    let headers = signature::headers(&key, &id, body.as_bytes())?;
    let max_answer_bytes = body.len() + MAX_ANSWER_GROWTH_BYTES;
    let response = http.send(Method::POST, rule.settings.hook_url()?, headers, body.into()).await?;
    let status = response.status();
    read_response(status, response.bytes(max_answer_bytes).await?, event)
}

/// A denial counts whatever else the response has or lacks.
fn read_response(status: StatusCode, body: bytes::Bytes, event: HookEvent) -> Result<HookAnswer, HookFailure> {
    let json = RawJson::parse(body).ok().filter(RawJson::is_object).unwrap_or(RawJson::empty_object());
    let members = json.members();
    let has_decision = |wanted: &str| {
        let is_wanted = |value: &RawJson| value.text().is_some_and(|text| text.eq_ignore_ascii_case(wanted));
        members.iter().any(|(key, value)| key == "decision" && is_wanted(value))
    };
    if has_decision("deny") {
        return Ok(HookAnswer { decision: HookDecision::Deny, message: json.field("message"), ..HookAnswer::ALLOW });
    }

    let has_replacement =
        members.iter().any(|(key, value)| (key == "arguments" || key == "result") && value.is_object());
    let is_objection = has_decision("require_approval") || (has_decision("allow") && has_replacement);
    let answer =
        if status.is_success() { read_answer(&json, event) } else { Err(format!("it answered HTTP {status}")) };
    answer.map_err(|summary| HookFailure { is_objection, ..summary.into() })
}

/// The error does not quote the answer, which may hold what the hook is meant to withhold.
fn read_answer(json: &RawJson, event: HookEvent) -> Result<HookAnswer, String> {
    let Ok(answer) = json.read::<HookAnswer>() else {
        return Err(
            "its answer must be a JSON object with a `decision` of `allow`, `deny` or `require_approval`, and \
                    may have only `message`, `arguments` and `result` besides"
                .into(),
        );
    };

    match (event, answer.decision, &answer.result) {
        (HookEvent::Call, _, Some(_)) => Err("it gave a `result` for a call that has not been sent".into()),
        (HookEvent::Result, HookDecision::RequireApproval, _) => Err("a result cannot wait for approval".into()),
        (_, _, Some(result)) if result.get("content").is_none() => {
            Err("its `result` has no `content`, so it is not an MCP result".into())
        }
        _ => Ok(answer),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_valid(answer: &'static str, event: HookEvent) -> bool {
        read_response(StatusCode::OK, answer.into(), event).is_ok()
    }

    #[test]
    fn an_answer_that_could_be_misread_is_a_failure() {
        for answer in [
            "",
            "{}",
            r#"["allow", null, null, null]"#,
            r#"{"decision": "ALLOW"}"#,
            r#"{"decision": "require_approval", "decision": "allow"}"#,
            r#"{"decision": "allow", "args": {}}"#,
            r#"{"decision": "allow", "arguments": {"a": 1, "a": 2}}"#,
            r#"{"decision": "allow", "result": {}}"#,
        ] {
            assert!(!is_valid(answer, HookEvent::Call), "{answer}");
        }
    }

    #[test]
    fn a_denial_counts_in_any_response() {
        for (status, answer) in [
            (StatusCode::OK, r#"{"decision": "deny", "reason": "fraud", "message": 1}"#),
            (StatusCode::OK, r#"{"decision": "deny", "decision": "allow"}"#),
            (StatusCode::FORBIDDEN, r#"{"decision": "deny"}"#),
        ] {
            let read = read_response(status, answer.into(), HookEvent::Call);
            assert!(read.is_ok_and(|it| it.decision == HookDecision::Deny), "{answer}");
        }
    }

    #[test]
    fn an_invalid_request_for_approval_or_a_replacement_is_an_objection() {
        for (answer, event) in [
            (r#"{"decision": "require_approval", "score": 1}"#, HookEvent::Call),
            (r#"{"decision": "allow", "arguments": {}, "score": 1}"#, HookEvent::Call),
            (r#"{"decision": "allow", "result": {"text": "no content"}}"#, HookEvent::Result),
        ] {
            assert!(read_response(StatusCode::OK, answer.into(), event).is_err_and(|it| it.is_objection), "{answer}");
        }
    }

    #[test]
    fn only_a_call_can_wait_for_approval() {
        let events = [HookEvent::Call, HookEvent::Result];
        assert_eq!(events.map(|event| is_valid(r#"{"decision": "require_approval"}"#, event)), [true, false]);
    }
}
