//! Translates the usual parameters of OpenAI's Chat Completions for each kind of provider. A parameter that is not
//! known here is passed on as it is, since compatible servers have many of their own.

use serde_json::{Map, Value, json};

use crate::Kind;

type Params = Map<String, Value>;

/// The parameters that mean the same to every vendor that has them, as Chat Completions names them.
const PORTABLE: &str = "frequency_penalty max_completion_tokens max_tokens parallel_tool_calls presence_penalty \
    reasoning_effort response_format seed stop temperature tool_choice top_p user verbosity";
/// The parameters that only Chat Completions has.
const CHAT_ONLY: &str =
    "audio frequency_penalty logit_bias logprobs modalities prediction presence_penalty seed web_search_options";
/// The parameters that Responses has, and Messages does not.
const OPENAI_ONLY: &str = "moderation top_logprobs verbosity";
/// These only tune OpenAI's storage and cache, so an answer is the same without them.
const OPENAI_HINTS: &str = "prompt_cache_key prompt_cache_options prompt_cache_retention store";

/// The names of the parameters that a provider of this kind has no equivalent for.
pub fn unsupported(kind: Kind, params: &Params) -> Vec<String> {
    translate(kind, params.clone()).unsupported
}

/// Whether a parameter has the value that is its default, so that leaving it out changes nothing.
pub fn is_default(name: &str, value: &Value) -> bool {
    match name {
        // Its presence switches the search on.
        "web_search_options" => value.is_null(),
        _ if value.is_null() || *value == json!([]) || *value == json!({}) => true,
        "frequency_penalty" | "presence_penalty" | "top_logprobs" => value.as_f64() == Some(0.0),
        "logprobs" => *value == false,
        "modalities" => *value == json!(["text"]),
        "parallel_tool_calls" => *value == true,
        "response_format" => value["type"] == "text",
        "service_tier" | "tool_choice" => *value == "auto",
        "verbosity" => *value == "medium",
        _ => false,
    }
}

/// The parameters that carry over to another vendor, from parameters that were written for any kind of provider.
pub fn portable(params: &Params) -> Params {
    let mut params = params.clone();
    rename(&mut params, &["max_output_tokens"], "max_tokens");
    rename(&mut params, &["stop_sequences"], "stop");
    if let Some(effort) =
        ["reasoning", "output_config"].iter().find_map(|name| params.get(*name)?.get("effort").cloned())
    {
        params.entry("reasoning_effort").or_insert(effort);
    }
    if let Some(choice) = params.get_mut("tool_choice")
        && let Some(kind) = choice["type"].as_str()
    {
        *choice = match (kind, choice.get("name")) {
            (_, Some(name)) => json!({"type": "function", "function": {"name": name}}),
            ("any", _) => "required".into(),
            ("auto" | "none", _) => kind.into(),
            _ => choice.clone(),
        };
    }

    params.retain(|name, _| lists(PORTABLE, name));
    params
}

/// Parameters in one API's own form.
pub(crate) struct Translated {
    pub(crate) params: Params,
    /// Those that were left out, because the API has no equivalent.
    unsupported: Vec<String>,
}

pub(crate) fn translate(kind: Kind, params: Params) -> Translated {
    let mut translated = Translated { params, unsupported: Vec::new() };
    match kind {
        Kind::OpenAiChat => rename(&mut translated.params, &["max_output_tokens"], "max_tokens"),
        Kind::OpenAiResponses => translated.for_responses(),
        Kind::Anthropic => translated.for_anthropic(),
    }
    translated
}

impl Translated {
    fn for_responses(&mut self) {
        self.leave_out(CHAT_ONLY);
        self.leave_out("stop");
        rename(&mut self.params, &["max_tokens", "max_completion_tokens"], "max_output_tokens");

        if let Some(effort) = self.take("reasoning_effort") {
            set_member(&mut self.params, "reasoning", "effort", effort);
        }
        if let Some(verbosity) = self.take("verbosity") {
            set_member(&mut self.params, "text", "verbosity", verbosity);
        }
        if let Some(mut format) = self.take("response_format") {
            if let Some(Value::Object(schema)) = format.get_mut("json_schema").map(Value::take) {
                format = [("type".to_owned(), "json_schema".into())].into_iter().chain(schema).collect();
            }
            set_member(&mut self.params, "text", "format", format);
        }
        if let Some(choice) = self.params.get_mut("tool_choice")
            && let Some(name) = choice.pointer("/function/name")
        {
            *choice = json!({"type": "function", "name": name});
        }
    }

    fn for_anthropic(&mut self) {
        self.leave_out(CHAT_ONLY);
        self.leave_out(OPENAI_ONLY);
        self.params.retain(|name, _| !lists(OPENAI_HINTS, name));
        rename(&mut self.params, &["max_completion_tokens", "max_output_tokens"], "max_tokens");
        rename(&mut self.params, &["safety_identifier"], "user");

        if let Some(stop) = self.take("stop") {
            self.params.insert("stop_sequences".into(), if stop.is_string() { json!([stop]) } else { stop });
        }
        if let Some(user) = self.take("user") {
            set_member(&mut self.params, "metadata", "user_id", user);
        }
        if let Some(tier) = self.params.get_mut("service_tier").filter(|tier| **tier == "default") {
            *tier = "standard_only".into();
        }
        match self.take("reasoning_effort") {
            None => {}
            Some(effort) if effort == "none" => set_member(&mut self.params, "thinking", "type", "disabled".into()),
            Some(effort) if effort == "minimal" => {
                set_member(&mut self.params, "output_config", "effort", "low".into())
            }
            Some(effort) => set_member(&mut self.params, "output_config", "effort", effort),
        }
        if let Some(format) = self.take("response_format") {
            match crate::output_format::for_anthropic(&format["json_schema"]["schema"]) {
                Some(format) => set_member(&mut self.params, "output_config", "format", format),
                None => self.unsupported.push("response_format".into()),
            }
        }
        self.tool_choice_for_anthropic();
    }

    fn tool_choice_for_anthropic(&mut self) {
        if let Some(choice) = self.take("tool_choice") {
            let choice = match (choice.as_str(), choice.pointer("/function/name")) {
                (Some("required"), _) => json!({"type": "any"}),
                (Some(kind), _) => json!({"type": kind}),
                (_, Some(name)) => json!({"type": "tool", "name": name}),
                _ => choice,
            };
            self.params.insert("tool_choice".into(), choice);
        }

        let calls_none = self.params.get("tool_choice").is_some_and(|choice| choice["type"] == "none");
        if self.take("parallel_tool_calls").is_some() && !calls_none {
            set_member(&mut self.params, "tool_choice", "type", "auto".into());
            set_member(&mut self.params, "tool_choice", "disable_parallel_tool_use", true.into());
        }
    }

    /// Removes a parameter, and returns it unless it has its default.
    fn take(&mut self, name: &str) -> Option<Value> {
        self.params.shift_remove(name).filter(|value| !is_default(name, value))
    }

    fn leave_out(&mut self, names: &str) {
        for name in names.split(' ') {
            if self.take(name).is_some() {
                self.unsupported.push(name.to_owned());
            }
        }
    }
}

fn lists(names: &str, name: &str) -> bool {
    names.split(' ').any(|listed| listed == name)
}

/// Renames a parameter from the names that other providers use to this API's `own` name. A value that is already under
/// `own` wins.
pub(crate) fn rename(params: &mut Params, others: &[&str], own: &str) {
    for other in others {
        if let Some(value) = params.shift_remove(*other) {
            params.entry(own).or_insert(value);
        }
    }
}

/// Sets a member of the object `name`, unless the caller has set it or has removed the object with `null`.
pub(crate) fn set_member(params: &mut Params, name: &str, member: &str, value: Value) {
    if let Value::Object(object) = params.entry(name).or_insert(json!({})) {
        object.entry(member).or_insert(value);
    }
}

/// Leaves the choice of calling a tool to the model, if `tool_choice` forces a call. It works on any API's form.
pub(crate) fn stop_forcing_calls(params: &mut Params) {
    let Some(choice) = params.get_mut("tool_choice") else { return };
    if matches!(choice.as_str().or(choice["type"].as_str()), Some("auto" | "none")) {
        return;
    }
    if choice["disable_parallel_tool_use"] == true {
        *choice = json!({"type": "auto", "disable_parallel_tool_use": true});
    } else {
        params.shift_remove("tool_choice");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn params(json: Value) -> Params {
        serde_json::from_value(json).unwrap()
    }

    fn usual() -> Params {
        params(json!({"tool_choice": {"type": "function", "function": {"name": "f"}}, "parallel_tool_calls": false,
            "reasoning_effort": "high", "max_completion_tokens": 9, "user": "u", "presence_penalty": 0}))
    }

    #[test]
    fn anthropic_gets_the_usual_parameters_in_its_own_form() {
        let expected = json!({"tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": true},
            "output_config": {"effort": "high"}, "max_tokens": 9, "metadata": {"user_id": "u"}});
        assert_eq!(translate(Kind::Anthropic, usual()).params, params(expected));
    }

    #[test]
    fn responses_gets_the_usual_parameters_in_its_own_form() {
        let expected = json!({"tool_choice": {"type": "function", "name": "f"}, "parallel_tool_calls": false,
            "reasoning": {"effort": "high"}, "max_output_tokens": 9, "user": "u"});
        assert_eq!(translate(Kind::OpenAiResponses, usual()).params, params(expected));
    }

    #[test]
    fn a_parameter_without_an_equivalent_is_named_unless_it_has_its_default() {
        let given = params(json!({"seed": 1, "stop": "x", "logprobs": false, "top_k": 3}));
        assert_eq!(unsupported(Kind::OpenAiResponses, &given), ["seed", "stop"]);
        assert_eq!(unsupported(Kind::Anthropic, &given), ["seed"]);
        assert!(unsupported(Kind::OpenAiChat, &given).is_empty());
    }

    #[test]
    fn only_what_every_vendor_understands_is_portable() {
        let given = params(json!({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"},
            "tool_choice": {"type": "any"}, "stop_sequences": ["x"]}));
        let expected = json!({"reasoning_effort": "low", "tool_choice": "required", "stop": ["x"]});
        assert_eq!(portable(&given), params(expected));
    }

    #[test]
    fn a_choice_that_forces_no_call_stays() {
        for (choice, expected) in [
            (json!("none"), Some(json!("none"))),
            (json!("required"), None),
            (
                json!({"type": "any", "disable_parallel_tool_use": true}),
                Some(json!({"type": "auto", "disable_parallel_tool_use": true})),
            ),
        ] {
            let mut given = params(json!({"tool_choice": choice}));
            stop_forcing_calls(&mut given);
            assert_eq!(given.get("tool_choice"), expected.as_ref());
        }
    }
}
