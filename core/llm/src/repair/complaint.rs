//! Reads from a refusal what the provider objects to. A wrong reading costs only a request, since a repair is kept
//! only once it has changed the provider's answer.

use serde_json::{Map, Value};

use crate::{
    Kind, Tool,
    error::{Refusal, has_any},
};

/// Anthropic's own API refuses these, and other servers of its kind take them.
pub(super) const SAMPLING: [&str; 3] = ["temperature", "top_p", "top_k"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Complaint {
    /// The definition of this tool.
    Tool(String),
    /// The schema of a tool that is not named.
    SomeSchema,
    /// A parameter that the adapter adds of its own accord.
    OwnParam(&'static str),
    Sampling,
    MaxTokensName,
    /// The `max_tokens` that the adapter gives where the caller has none.
    OwnMaxTokens,
    /// A parameter that the caller gave. Only the caller can mend that.
    CallersParam,
    NoVision,
    TooManyImages,
    SomeImage,
    TooLong,
    /// The reasoning, signatures, ids or names in the model's earlier turns.
    EarlierTurns,
    ContentFilter,
    RoleOrder,
    Unknown,
}

impl Complaint {
    /// `None` if the refusal is not about the request's content, as a wrong key or an outage is not. `tools` are those
    /// of the request, in their order.
    pub(super) fn read(refusal: &Refusal, kind: Kind, tools: &[&Tool], params: &Map<String, Value>) -> Option<Self> {
        let complaint = Self::from_words(refusal, kind, tools, params);
        let is_about_content = match refusal.status {
            // A firewall in front of the provider answers 403 for a text that looks like an attack.
            400 | 403 | 413 | 422 | 451 => true,
            402 => complaint == Self::TooLong,
            // Local servers answer 500 where their template or grammar fails, and OpenRouter has 404.
            404 | 500 => !matches!(complaint, Self::Unknown | Self::CallersParam),
            // One request has more tokens than a whole minute, or the account's plan, may have.
            429 => has_any(&refusal.words, &["request too large", "long context"]),
            _ => false,
        };
        is_about_content.then_some(complaint)
    }

    fn from_words(refusal: &Refusal, kind: Kind, tools: &[&Tool], params: &Map<String, Value>) -> Self {
        let words = refusal.words.as_str();
        let says = |phrases: &[&str]| has_any(words, phrases);
        let is_blamed = |name: &String| refusal.param == *name || says(&[&format!("'{name}'"), &format!(" {name}: ")]);
        if let Some(tool) = named_tool(words, tools) {
            Self::Tool(tool.name.clone())
        } else if says(&["stream_options"]) {
            Self::OwnParam("stream_options")
        } else if refusal.param == "include" || says(&["encrypted content is not supported", "'include'", "`include`"])
        {
            Self::OwnParam("include")
        } else if kind == Kind::Anthropic && says(&SAMPLING) {
            Self::Sampling
        } else if kind == Kind::OpenAiChat && says(&["max_completion_tokens"]) && !says(&["context"]) {
            Self::MaxTokensName
        } else if says(&["many-image", "too many images", "too much media", "image(s)", "number of images"]) {
            Self::TooManyImages
        } else if says(&NO_VISION) {
            Self::NoVision
        } else if says(&["image"]) {
            Self::SomeImage
        } else if says(&ABOUT_CALLS) {
            Self::EarlierTurns
        } else if refusal.status == 413 || says(&TOO_LONG) {
            Self::TooLong
        } else if says(&FILTERED) {
            Self::ContentFilter
        } else if says(&["after role", "must alternate", "message_order", "successive user", "first message"]) {
            Self::RoleOrder
        } else if params.keys().any(is_blamed) {
            Self::CallersParam
        } else if kind == Kind::Anthropic && says(&["max_tokens"]) && !says(&["thinking"]) {
            Self::OwnMaxTokens
        } else if says(&["signature", "thinking", "reasoning", "encrypted", "'rs_"]) {
            Self::EarlierTurns
        } else if says(&["schema", "grammar", "function_declarations", "function.parameters", "template:"]) {
            Self::SomeSchema
        } else {
            Self::Unknown
        }
    }
}

const NO_VISION: [&str; 8] = [
    "support image",
    "support vision",
    "image input",
    "images are not supported",
    "image_url is only supported",
    "variant `image_url`",
    "multimodal",
    "multi-modal",
];
const ABOUT_CALLS: [&str; 9] = [
    "tool_use",
    "tooluse",
    "tool_calls",
    "tool call id",
    "tool_call_id",
    "call_id",
    "duplicate item",
    "].name",
    "toolconfig field",
];
const TOO_LONG: [&str; 17] = [
    "long context",
    "prompt tokens limit",
    "input length",
    "model length",
    "prompt too long",
    "too many tokens",
    "reduce the length",
    "must be at least 1, got -",
    "context length",
    "context_length",
    "context window",
    "context size",
    "prompt is too long",
    "input is too long",
    "request too large",
    "maximum number of tokens",
    "token limit",
];
const FILTERED: [&str; 11] = [
    "content_filter",
    "content management",
    "policy",
    "flagged",
    "inappropriate",
    "exists risk",
    "invalid_prompt",
    "new_sensitive",
    "sensitive content",
    "censorship",
    "moderation",
];

/// The tool that an error points to, by its name or by its place in the request.
fn named_tool<'a>(words: &str, tools: &[&'a Tool]) -> Option<&'a Tool> {
    let by_name = || {
        let names: Vec<_> = words.split(|it: char| !it.is_ascii_alphanumeric() && !"_-".contains(it)).collect();
        tools.iter().find(|tool| names.contains(&tool.name.to_lowercase().as_str()))
    };
    // An error about an earlier call names its tool too.
    let is_about_definition = has_any(words, &["schema", "parameters", "description", "definition"]);
    let by_place = || tools.get(place_of_tool(words)?);
    is_about_definition.then(by_name).flatten().or_else(by_place).copied()
}

fn place_of_tool(words: &str) -> Option<usize> {
    let number_after = |prefix: &str| {
        words.split(prefix).skip(1).find_map(|rest| rest.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok())
    };
    // Bedrock counts from 1.
    if let Some(place) = number_after("toolconfig.tools.").filter(|_| words.contains(".member.")) {
        return usize::checked_sub(place, 1);
    }
    let in_tools =
        ["tools[", "tools.", "tools/", "tools\",", "tools\", ", "tools', "].into_iter().find_map(number_after);
    // Gemini has either one entry of `tools` for all functions, or one for each.
    [in_tools, number_after("function_declarations[")].into_iter().flatten().max()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Error;

    fn read(status: u16, message: &str) -> Option<Complaint> {
        let tools = ["a__first", "a__make_image", "a__third"].map(|it| Tool::new(it.into(), String::new(), json!({})));
        let error = Error::in_stream(&json!({"code": status, "message": message}));
        let params = Map::from_iter([("seed".to_owned(), json!(1))]);
        Complaint::read(error.refusal()?, Kind::OpenAiChat, &tools.each_ref(), &params)
    }

    #[test]
    fn a_tool_is_recognised_in_each_vendors_notation() {
        for message in [
            "tools.1.custom.input_schema: not valid",
            "Invalid 'tools[1].function.description': string too long",
            "Invalid schema for function 'a__make_image': bad pattern",
            "Unknown name \"const\" at 'tools[0].function_declarations[1].parameters'",
            "Value at 'toolConfig.tools.2.member.toolSpec' failed to satisfy a constraint",
            r#"{"detail":[{"loc":["body","tools",1,"function"]}]}"#,
        ] {
            assert_eq!(read(400, message), Some(Complaint::Tool("a__make_image".into())), "{message}");
        }
    }

    #[test]
    fn an_error_about_an_earlier_call_blames_no_definition() {
        for message in
            ["Invalid 'messages[2].tool_calls[0].function.name'", "The call a__first lacks a thought_signature"]
        {
            assert_eq!(read(400, message), Some(Complaint::EarlierTurns), "{message}");
        }
    }

    #[test]
    fn only_a_refusal_of_the_content_is_a_complaint() {
        assert_eq!(read(400, "Unknown parameter: 'seed'"), Some(Complaint::CallersParam));
        assert_eq!(read(500, "JSON schema conversion failed"), Some(Complaint::SomeSchema));
        assert_eq!(read(500, "input new_sensitive (1026)"), Some(Complaint::ContentFilter));
        assert_eq!(read(451, "censorship_blocked"), Some(Complaint::ContentFilter));
        assert_eq!(read(402, "Prompt tokens limit exceeded: 30601 > 25000"), Some(Complaint::TooLong));
        for (status, message) in [(401, "no image key"), (404, "no such model"), (429, "token limit"), (500, "oops")] {
            assert_eq!(read(status, message), None, "{message}");
        }
    }
}
