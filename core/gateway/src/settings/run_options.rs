//! The options of a run, which a request to start one and a stored agent have in common.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

/// Declares a struct with the given fields, followed by the options of a run.
///
/// `#[serde(flatten)]` would lose the path to a wrong field in errors, and would split the struct's schema in two.
macro_rules! with_run_options {
    ($(#[$attribute:meta])* pub struct $name:ident { $($own_fields:tt)* }) => {
        $(#[$attribute])*
        pub struct $name {
            $($own_fields)*
            /// The system prompt.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub instructions: Option<String>,
            /// The servers whose tools the model gets. The default is all servers that are not toolsets.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub servers: Option<Vec<String>>,
            /// If this is set, the model gets only those of the servers' tools that match it.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub allowed_tools: Option<ToolPatterns>,
            /// The servers' tools that the model can neither see nor call.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub disabled_tools: Option<ToolPatterns>,
            /// Your own functions. A call of one is an action of the kind `tool`, which you answer with its `result`.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub tools: Option<Vec<Function>>,
            /// Whether the model gets one tool that searches the servers' tools and one that calls them, in place of
            /// all their definitions.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub tool_search: Option<bool>,
            /// How the model calls tools. The default is `function`, its provider's function calling.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub mode: Option<Mode>,
            /// In text mode: the tag around a call. The default is `MCP_HOST_TASK`.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub task_tag: Option<String>,
            /// In text mode: the tag around a result. The default is `MCP_HOST_RESULT`.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub result_tag: Option<String>,
            /// In text mode: the prompt that tells the model how to call tools. `{task_tag}`, `{result_tag}` and
            /// `{tools}` are filled in. If the prompt has no `{tools}`, the tools are added after it.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub tool_prompt: Option<String>,
            /// `false` makes every call to a server wait for an approval.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub auto_execute: Option<bool>,
            /// The tools whose calls wait for an approval, in addition to those in their server's `require_approval`.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub require_approval: Option<ToolPatterns>,
            /// A JSON Schema that the answer must fit. The answer is then in the run's `output`. `{}` asks for none.
            #[serde(skip_serializing_if = "Option::is_none")]
            #[schema(value_type = Option<HashMap<String, Value>>, example = json!({}))]
            pub output_schema: Option<Value>,
            /// Up to 8 models that are tried in order if a provider is down, silent, overloaded or out of quota.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub fallback_models: Option<Vec<String>>,
            /// Whether a conversation that outgrows the model's context is compacted. The default is `true`.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub compaction: Option<bool>,
            /// The maximum number of turns in which the model may call tools: up to 200, and 10 by default. The model
            /// then gets one more turn, to answer.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub max_rounds: Option<u32>,
            /// Once the run has used this many tokens, it starts no more calls or turns.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub max_total_tokens: Option<u32>,
            /// Once the run has cost this many US dollars, it starts no more calls or turns. Its models need a price.
            #[serde(skip_serializing_if = "Option::is_none")]
            #[schema(value_type = Option<f64>, example = 0.5)]
            pub max_cost_usd: Option<Usd>,
            /// How many seconds the run may take, not counting waits for actions: up to 86,400, and 600 by default.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub timeout_seconds: Option<u32>,
            /// Extra fields for the request to the provider, such as `temperature`.
            #[serde(skip_serializing_if = "Option::is_none")]
            #[schema(value_type = Option<HashMap<String, Value>>, nullable = false)]
            pub params: Option<Map<String, Value>>,
        }
    };
}
pub(crate) use with_run_options;

/// A function that you run yourself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Function {
    /// The name that the model calls it by: up to 64 letters, digits, `_` and `-`.
    #[schema(example = "get_weather")]
    pub name: String,
    /// What it does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// The JSON Schema of its arguments. A call that does not fit goes back to the model, and does not reach you.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<HashMap<String, Value>>, example = json!({"type": "object"}))]
    pub input_schema: Option<Map<String, Value>>,
}

/// How a model calls tools.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Mode {
    /// The model uses its provider's function calling.
    #[default]
    Function,
    /// The model writes its calls between tags. This is for models without function calling.
    Text,
}
