//! Checks the request for a new run.

use std::collections::HashSet;

use serde_json::{Map, Value};
use toolway_llm::{Part, TextMode};

use super::{Role, RunRequest, fallback, options, tools};
use crate::{
    access::{Caller, Use},
    base::{Error, Result, Usd, document::check_range},
    settings::{Agent, Function, ProviderKind},
};

const MAX_FALLBACKS: usize = 8;
const MAX_FUNCTIONS: usize = 1000;
/// The members of a provider's request that the run sets itself.
const OWN_PARAMS: [&str; 11] = [
    "background",
    "conversation",
    "previous_response_id",
    "model",
    "messages",
    "input",
    "instructions",
    "system",
    "tools",
    "stream",
    "n",
];

/// The members that would give the model tools to which none of the run's patterns or approvals apply.
const TOOL_PARAMS: [&str; 3] = ["functions", "function_call", "mcp_servers"];

/// The members that only shape the answer. Others can make a router pick another model, or raise the price of a token,
/// so they are refused if the provider is shared or the caller has `allowed_models`.
const PLAIN_PARAMS: &str = "cache_control frequency_penalty logit_bias logprobs max_completion_tokens max_output_tokens \
    max_tokens metadata min_p output_config parallel_tool_calls presence_penalty prompt_cache_key reasoning \
    reasoning_effort repetition_penalty response_format safety_identifier seed stop stop_sequences stream_options \
    temperature text thinking tool_choice top_k top_logprobs top_p truncation user verbosity";

/// Checks an agent's options. A shared agent may name providers and servers that only its tenants have.
pub(crate) fn check_agent(caller: &Caller, agent: &Agent) -> Result<()> {
    let request = options::request_of(agent)?;
    request.check_options(caller)?;
    if caller.tenant.id.is_shared() {
        return Ok(());
    }
    for model in request.models().filter(|model| !model.is_empty()) {
        caller.model(model)?;
    }
    if agent.model.is_some() {
        request.check_params_for_model(caller)?;
    }
    request.check_servers(caller)
}

/// An answer is checked against the whole of its schema, or not at all. A function's arguments are checked as far as
/// their schema can be evaluated, as an MCP tool's are.
pub(crate) async fn check_schemas(output_schema: Option<&Value>, functions: Option<&[Function]>) -> Result<()> {
    for function in functions.unwrap_or_default() {
        let kind = function.input_schema.as_ref().and_then(|schema| schema.get("type"));
        if kind.is_some_and(|kind| kind.is_string() && kind != "object") {
            let detail = format!("the `input_schema` of `{:.64}` must have the `type` `object`", function.name);
            return Err(Error::invalid(detail));
        }
    }

    let Some(schema) = output_schema else { return Ok(()) };
    if !schema.is_object() {
        return Err(Error::invalid("`output_schema` must be a JSON Schema, as an object"));
    }
    super::output::compile(schema).await.map(drop)
}

pub(super) fn check_params_are_plain(params: &Map<String, Value>) -> Result<()> {
    let is_plain = |param: &str| PLAIN_PARAMS.split(' ').any(|plain| plain == param);
    let Some(param) = params.keys().find(|param| !is_plain(param)) else { return Ok(()) };
    Err(Error::forbidden(format!(
        "`params.{param:.100}` cannot be given with a shared provider or `allowed_models`; these can: {PLAIN_PARAMS}"
    )))
}

impl RunRequest {
    /// Checks a request that has all of its options. Fallbacks that it has not named itself are skipped when they
    /// cannot be used, so that a deleted fallback does not stop an agent or a conversation.
    pub(super) fn validate(&self, caller: &Caller, names_fallbacks: bool) -> Result<()> {
        self.check_options(caller)?;
        if self.model.is_empty() {
            return Err(Error::invalid("`model` is missing; give it as `provider/model`, or name an `agent` with one"));
        }
        for model in self.models().take(if names_fallbacks { usize::MAX } else { 1 }) {
            fallback::ensure_usable(caller, self, model)?;
        }
        self.check_params_for_model(caller)?;
        self.check_attachments_of_results(caller)?;
        self.check_servers(caller)
    }

    /// A result is only text in Chat Completions and in text mode, so the model would not see its attachments.
    fn check_attachments_of_results(&self, caller: &Caller) -> Result<()> {
        let (provider, _) = caller.model(&self.model)?;
        if provider.kind != ProviderKind::OpenAiChat && self.text_mode().is_none() {
            return Ok(());
        }
        let mut results = self.input.messages().iter().filter(|message| message.role == Role::Tool);
        if results.any(|result| result.parts().iter().any(Part::is_attachment)) {
            let detail =
                format!("`{}` takes only text as a function's result; attach the file to a user's message", self.model);
            return Err(Error::invalid(detail));
        }
        Ok(())
    }

    /// The checks that do not depend on the tenant's providers and servers.
    fn check_options(&self, caller: &Caller) -> Result<()> {
        check_range("max_rounds", self.max_rounds, 1..=200)?;
        check_range("max_total_tokens", self.max_total_tokens, 1..=u32::MAX)?;
        check_range("timeout_seconds", self.timeout_seconds, 1..=86_400)?;
        if self.max_cost_usd == Some(Usd::default()) {
            return Err(Error::invalid("`max_cost_usd` must be more than 0"));
        }
        if self.output_schema().is_some() && self.find_param(&["response_format"]).is_some() {
            return Err(Error::invalid("give either `output_schema` or `params.response_format`"));
        }
        self.check_model_names()?;
        self.check_reserved_params(caller)?;
        self.check_functions()?;
        self.check_text_mode()
    }

    fn check_model_names(&self) -> Result<()> {
        if self.models().count() > 1 + MAX_FALLBACKS {
            return Err(Error::invalid(format!("`fallback_models` may have {MAX_FALLBACKS} models")));
        }
        for (place, model) in self.models().enumerate() {
            let field = if place == 0 { "`model`" } else { "each of `fallback_models`" };
            if model.len() > 512 || model.contains(char::is_control) {
                return Err(Error::invalid(format!("{field} must have at most 512 visible characters")));
            }
            if !model.contains('/') && (place > 0 || !model.is_empty()) {
                return Err(Error::invalid(format!("{field} is a provider's name, `/` and the model")));
            }
        }
        Ok(())
    }

    fn check_functions(&self) -> Result<()> {
        if self.functions().len() > MAX_FUNCTIONS {
            return Err(Error::invalid(format!("`tools` may have {MAX_FUNCTIONS} functions")));
        }
        let mut names = HashSet::new();
        for Function { name, .. } in self.functions() {
            let is_allowed = |character: char| character.is_ascii_alphanumeric() || "_-".contains(character);
            let fault = if !(1..=64).contains(&name.len()) || !name.chars().all(is_allowed) {
                "must be 1 to 64 letters, digits, `_` and `-`"
            } else if !names.insert(name) {
                "is there twice"
            } else if tools::is_reserved(self, name) {
                "belongs to a tool that the run provides itself"
            } else {
                continue;
            };
            return Err(Error::invalid(format!("the name `{name:.100}` in `tools` {fault}")));
        }
        Ok(())
    }

    fn check_params_for_model(&self, caller: &Caller) -> Result<()> {
        let Some(params) = &self.params else { return Ok(()) };
        let (provider, _) = caller.model(&self.model)?;
        let Some(name) = toolway_llm::params::unsupported(provider.kind.adapter(), params).into_iter().next() else {
            return Ok(());
        };
        let advice = if name == "response_format" { "use `output_schema`" } else { "leave it out" };
        Err(Error::invalid(format!(
            "the provider of `{}` has nothing like the parameter `{name}`; {advice}",
            self.model
        )))
    }

    fn check_servers(&self, caller: &Caller) -> Result<()> {
        self.servers.iter().flatten().try_for_each(|server| caller.permit(server, Use::SomeTools).map(drop))
    }

    fn check_reserved_params(&self, caller: &Caller) -> Result<()> {
        if let Some(param) = self.find_param(&OWN_PARAMS) {
            return Err(Error::invalid(format!("`params.{param}` cannot be given: the run sets it")));
        }
        if let Some(param) = self.find_param(&TOOL_PARAMS) {
            return Err(Error::invalid(format!(
                "`params.{param}` cannot be given: a run's tools are its servers' and its `tools`"
            )));
        }
        // A prompt that is stored at OpenAI can bring tools of its own.
        if caller.is_restricted()
            && let Some(param) = self.find_param(&["prompt"])
        {
            return Err(Error::forbidden(format!("`params.{param}` cannot be given by a restricted key or token")));
        }
        Ok(())
    }

    /// Ignores case, because providers that are written in Go, such as Ollama, do so when they read JSON. Converting to
    /// upper case first also folds letters such as `ſ`.
    fn find_param(&self, names: &[&str]) -> Option<&String> {
        self.param_names().find(|key| names.contains(&&*key.to_uppercase().to_lowercase()))
    }

    fn check_text_mode(&self) -> Result<()> {
        let Some(TextMode { task_tag, result_tag, .. }) = self.text_mode() else {
            if self.task_tag.is_some() || self.result_tag.is_some() || self.tool_prompt.is_some() {
                return Err(Error::invalid("`task_tag`, `result_tag` and `tool_prompt` need `\"mode\": \"text\"`"));
            }
            return Ok(());
        };

        let is_tag = |tag: &str| {
            (1..=64).contains(&tag.len()) && tag.chars().all(|it| it.is_alphanumeric() || "_-.:".contains(it))
        };
        if !is_tag(&task_tag) || !is_tag(&result_tag) || task_tag == result_tag {
            return Err(Error::invalid("`task_tag` and `result_tag` are two different names, without `<` and `>`"));
        }
        Ok(())
    }
}
