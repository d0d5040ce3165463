//! The request that starts a run, and what follows from its options.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use toolway_llm::TextMode;
use toolway_mcp::RawJson;
use utoipa::ToSchema;

use super::{Input, InputMessage, Role};
use crate::{
    access::{Caller, Permit, Use},
    base::{ConversationId, Metadata, Result, RunId, ToolPatterns, Usd, json},
    settings::{Function, Mode, with_run_options},
};

/// The member of a stored request that holds its [`Origin`].
const ORIGIN: &str = "_origin";

with_run_options! {
    /// The request to start a run.
    #[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
    #[serde(deny_unknown_fields)]
    #[schema(example = json!({"model": "openai/gpt-6-sol", "input": "What is 6 times 7?"}))]
    #[non_exhaustive]
    pub struct RunRequest {
        /// A provider's name, `/`, and that provider's name for the model. It is needed unless the run has it from its
        /// `agent`, or from the run that it continues.
        #[serde(default, deserialize_with = "null_as_empty")]
        #[schema(example = "openai/gpt-6-sol")]
        pub model: String,
        /// The text or the messages that the model is to answer.
        pub input: Input,
        /// The stored agent whose options the run takes, except for those that it sets itself.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub agent: Option<String>,
        /// The id of a conversation, whose latest run this one continues. If that run waits for actions, they are
        /// declined and it is cancelled.
        #[serde(skip_serializing_if = "Option::is_none")]
        #[schema(value_type = Option<String>)]
        pub conversation: Option<ConversationId>,
        /// The id of a run that has ended, which this one continues. This run inherits that run's options, except for
        /// its limits and for those that this one sets itself.
        #[serde(skip_serializing_if = "Option::is_none")]
        #[schema(value_type = Option<String>)]
        pub previous_run: Option<RunId>,
        /// Whether the request returns at once, while the run goes on.
        #[serde(default)]
        pub background: bool,
        /// Your own data about the run, up to 16 KiB.
        #[serde(default)]
        pub metadata: Metadata,
        #[serde(skip)]
        pub(super) origin: Origin,
    }
}

fn null_as_empty<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// How a request came about. It is stored with the request, and the API neither takes nor shows it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Origin {
    /// With an agent: the options that the caller has set in place of the agent's. A parameter is `params.NAME`.
    pub(super) overrides: Vec<String>,
    /// Set if it came from an OpenAI client. Such a run ends when its model calls one of the client's functions.
    pub(super) openai_api: Option<OpenAiApi>,
    /// Whether the client has sent the whole transcript again, and `previous_run` was found from that.
    #[serde(skip)]
    pub(super) is_resent: bool,
    /// A digest of the messages that the OpenAI client sent.
    pub(super) transcript_digest: Option<String>,
    /// For each of those messages that a run has written: its index in the input, and who wrote it.
    #[serde(skip)]
    pub(super) authors: Vec<super::resent::Author>,
}

impl Origin {
    pub(super) fn is_openai(&self) -> bool {
        self.openai_api.is_some()
    }
}

/// The API that an OpenAI client has used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum OpenAiApi {
    /// Chat Completions.
    Chat,
    /// Responses.
    Responses {
        /// Whether the first message holds the request's `instructions`, which later responses do not get.
        has_instructions: bool,
    },
}

impl RunRequest {
    /// The form that is stored. It has no instructions, because those have a column of their own.
    pub(super) fn stored_json(&mut self) -> RawJson {
        let instructions = self.instructions.take();
        let json = RawJson::of(self);
        self.instructions = instructions;
        if self.origin == Origin::default() { json } else { json.with(ORIGIN, Some(RawJson::of(&self.origin))) }
    }

    pub(super) fn from_stored(json: &RawJson) -> Result<Self> {
        let Some(origin) = json.field(ORIGIN) else { return json::from_stored(json.as_bytes(), "request") };
        Ok(Self { origin, ..json::from_stored(json.with(ORIGIN, None).as_bytes(), "request")? })
    }

    /// The request as the API shows it. Whoever may start an agent need not be allowed to read its prompts.
    pub(super) fn shown(self) -> Self {
        if self.agent.is_some() { Self { instructions: None, tool_prompt: None, ..self } } else { self }
    }

    /// `model`, and then each of `fallback_models`.
    pub(super) fn models(&self) -> impl Iterator<Item = &str> {
        [&self.model].into_iter().chain(self.fallback_models.iter().flatten()).map(String::as_str)
    }

    pub(super) fn functions(&self) -> &[Function] {
        self.tools.as_deref().unwrap_or_default()
    }

    /// The schema that the answer must fit. `{}` is none.
    pub fn output_schema(&self) -> Option<&Value> {
        self.output_schema.as_ref().filter(|schema| schema.as_object().is_none_or(|keywords| !keywords.is_empty()))
    }

    pub(super) fn param_names(&self) -> impl Iterator<Item = &String> {
        self.params.iter().flat_map(Map::keys)
    }

    /// Not every provider obeys `tool_choice`, so the run has to know of it too.
    pub(super) fn forbids_calls(&self) -> bool {
        self.tool_choice().is_some_and(|choice| *choice == "none" || choice["type"] == "none")
    }

    /// Whether an OpenAI client requires a call of one of its own functions. Such a call ends the run, so it can be
    /// forced in every round. Forcing a server's tool in every round would run it again and again.
    pub(super) fn requires_client_call(&self) -> bool {
        let Some(choice) = self.tool_choice().filter(|_| self.origin.is_openai()) else { return false };
        self.functions().iter().any(|function| *choice == "required" || choice["function"]["name"] == *function.name)
    }

    fn tool_choice(&self) -> Option<&Value> {
        self.params.as_ref()?.get("tool_choice")
    }

    pub(super) fn compacts(&self) -> bool {
        self.compaction != Some(false)
    }

    /// The tags and the prompt of a run in text mode. It is `None` with function calling.
    pub(super) fn text_mode(&self) -> Option<TextMode> {
        if self.mode != Some(Mode::Text) {
            return None;
        }
        let mut mode = TextMode::default();
        mode.task_tag = self.task_tag.clone().unwrap_or(mode.task_tag);
        mode.result_tag = self.result_tag.clone().unwrap_or(mode.result_tag);
        mode.prompt = self.tool_prompt.clone().unwrap_or(mode.prompt);
        Some(mode)
    }

    pub(super) fn max_rounds(&self) -> u32 {
        self.max_rounds.unwrap_or(10)
    }

    pub(super) fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.unwrap_or(600).into())
    }

    /// Whether `servers` names this server, or is not set.
    pub(super) fn includes(&self, server: &str) -> bool {
        self.servers.as_ref().is_none_or(|named| named.iter().any(|name| name == server))
    }

    /// Whether `servers` or `allowed_tools` names this server. Only then does the run get a toolset's tools.
    pub(super) fn names(&self, server: &str) -> bool {
        self.servers.iter().flatten().any(|name| name == server)
            || self.allowed_tools.as_ref().is_some_and(|it| it.names(server))
    }

    /// A permit for each server that the run may use.
    pub(super) fn permits(&self, caller: &Caller) -> Vec<Permit> {
        let mut permits = caller.permits_including(Use::SomeTools, |server| self.names(server));
        permits.retain(|permit| {
            let server = &*permit.server().name;
            self.includes(server) && self.allowed_tools.as_ref().is_none_or(|allowed| allowed.may_allow_tool_of(server))
        });
        permits
    }

    /// Whether `allowed_tools` and `disabled_tools` let the model have a tool. `names` has the server and the name that
    /// the model would use, and then those behind them if that is a toolset's tool.
    pub(super) fn offers<'a>(&self, names: impl IntoIterator<Item = (&'a str, &'a str)>) -> bool {
        names.into_iter().enumerate().all(|(depth, (server, tool))| {
            let is_allowed =
                |it: &ToolPatterns| if depth == 0 { it.matches(server, tool) } else { !it.excepts(server, tool) };
            self.allowed_tools.as_ref().is_none_or(is_allowed)
                && !self.disabled_tools.as_ref().is_some_and(|it| it.restricts(server, tool))
        })
    }

    pub(super) fn needs_approval<'a>(&self, mut names: impl Iterator<Item = (&'a str, &'a str)>) -> bool {
        self.auto_execute == Some(false)
            || self.require_approval.as_ref().is_some_and(|it| names.any(|(server, tool)| it.restricts(server, tool)))
    }

    /// `instructions`, followed by the input's system messages.
    pub(super) fn all_instructions(&self) -> Option<String> {
        let system = self.input.messages().iter().filter(|message| message.role == Role::System);
        let texts = self.instructions.clone().into_iter().chain(system.map(InputMessage::text));
        texts.reduce(|first, second| format!("{first}\n\n{second}"))
    }
}
