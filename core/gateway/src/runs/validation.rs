//! Checks the request for a new run.

use toolway_llm::TextMode;

use super::RunRequest;
use crate::{
    access::{Caller, Use},
    base::{Error, Result, document::check_range},
};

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

impl RunRequest {
    pub(super) fn validate(&self, caller: &Caller) -> Result<()> {
        check_range("max_rounds", self.max_rounds, 1..=200)?;
        check_range("max_total_tokens", self.max_total_tokens, 1..=u32::MAX)?;
        check_range("timeout_seconds", self.timeout_seconds, 1..=86_400)?;
        self.check_reserved_params(caller)?;

        if self.model.len() > 512 || self.model.contains(char::is_control) {
            return Err(Error::invalid("`model` must have at most 512 visible characters"));
        }
        if self.messages().is_empty() {
            return Err(Error::invalid("`input` has no message of the user or the assistant"));
        }
        self.check_text_mode()?;

        caller.model(&self.model)?;
        if caller.has_model_restrictions(&self.model) {
            self.check_params_are_plain()?;
        }
        for server in self.servers.iter().flatten() {
            caller.permit(server, Use::SomeTools)?;
        }
        Ok(())
    }

    fn check_reserved_params(&self, caller: &Caller) -> Result<()> {
        if let Some(param) = self.find_param(&OWN_PARAMS) {
            return Err(Error::invalid(format!("`params.{param}` cannot be given: the run sets it")));
        }
        if let Some(param) = self.find_param(&TOOL_PARAMS) {
            return Err(Error::invalid(format!("`params.{param}` cannot be given: a run's tools are its servers'")));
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
        self.params.keys().find(|key| names.contains(&&*key.to_uppercase().to_lowercase()))
    }

    fn check_params_are_plain(&self) -> Result<()> {
        let is_plain = |param: &str| PLAIN_PARAMS.split(' ').any(|plain| plain == param);
        let Some(param) = self.params.keys().find(|param| !is_plain(param)) else { return Ok(()) };
        Err(Error::forbidden(format!(
            "`params.{param:.100}` cannot be given with a shared provider or `allowed_models`; these can: {PLAIN_PARAMS}"
        )))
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
