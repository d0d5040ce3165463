//! Works out from a refusal's text what the provider objects to. A wrong guess costs only one request, because a repair
//! is kept only if it changes the provider's answer.

use serde_json::{Map, Value};

use crate::{
    Kind, Tool, cache,
    error::{Refusal, has_any},
};

/// The sampling parameters. Anthropic's own API refuses them, while other servers with the same API accept them.
pub(super) const SAMPLING: [&str; 3] = ["temperature", "top_p", "top_k"];

/// What a provider objects to in a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Complaint {
    /// The definition of this tool.
    Tool(String),
    /// The schema of some tool. The error does not say which.
    SomeSchema,
    /// A parameter that the adapter added, and not the caller.
    AdapterParam(&'static str),
    /// One of the [`SAMPLING`] parameters.
    Sampling,
    /// The name `max_tokens`: this model wants `max_completion_tokens`.
    MaxTokensName,
    /// The adapter's default for `max_tokens`.
    DefaultMaxTokens,
    /// A parameter that the caller gave. Only the caller can fix that.
    CallerParam(String),
    /// Any image: the model takes only text.
    NoVision,
    TooManyImages,
    /// One of the images. The error does not say which.
    SomeImage,
    /// The prompt's length.
    TooLong,
    /// The reasoning, signatures, ids or names in the model's earlier turns.
    EarlierTurns,
    ContentFilter,
    /// The order of the user's and the assistant's messages.
    RoleOrder,
    Unknown,
}

impl Complaint {
    /// Classifies a refusal. Returns `None` if it is not about the request's content, as with a wrong key or an outage.
    /// `tools` are the request's tools, in order.
    pub(super) fn read(refusal: &Refusal, kind: Kind, tools: &[&Tool], params: &Map<String, Value>) -> Option<Self> {
        let complaint = Self::from_text(refusal, kind, tools, params);
        let is_about_content = match refusal.status {
            // A firewall in front of the provider answers 403 for a text that looks like an attack.
            400 | 403 | 413 | 422 | 451 => true,
            402 => complaint == Self::TooLong,
            // Local servers answer 500 when their chat template or grammar fails, and OpenRouter refuses some content
            // with 404. Both count only if the text is recognised.
            404 | 500 => !matches!(complaint, Self::Unknown | Self::CallerParam(_)),
            // This one request has more tokens than the per-minute limit or the account's plan allows, so waiting would
            // not help.
            429 => has_any(&refusal.text, &["request too large", "long context"]),
            _ => false,
        };
        is_about_content.then_some(complaint)
    }

    /// Matches the refusal's text against known phrases. The first match wins, so the order matters.
    fn from_text(refusal: &Refusal, kind: Kind, tools: &[&Tool], params: &Map<String, Value>) -> Self {
        let text = refusal.text.as_str();
        let says = |phrases: &[&str]| has_any(text, phrases);
        let is_blamed = |name: &&String| {
            refusal.param.split('.').next() == Some(name) || says(&[&format!("'{name}'"), &format!(" {name}: ")])
        };

        // Vendors name PDFs among the things that a prompt can have too many tokens of.
        let is_about_pdf = says(&["pdf"]) && !says(&TOO_LONG);
        if says(&[cache::PARAM]) {
            Self::AdapterParam(cache::PARAM)
        } else if let Some(tool) = named_tool(text, tools) {
            Self::Tool(tool.name.clone())
        } else if says(&["stream_options"]) {
            Self::AdapterParam("stream_options")
        } else if refusal.param == "include" || says(&["encrypted content is not supported", "'include'", "`include`"])
        {
            Self::AdapterParam("include")
        } else if kind == Kind::Anthropic && says(&SAMPLING) {
            Self::Sampling
        } else if kind == Kind::OpenAiChat && says(&["max_completion_tokens"]) && !says(&["context"]) {
            Self::MaxTokensName
        } else if says(&["many-image", "too many images", "too much media", "image(s)", "number of images"]) {
            Self::TooManyImages
        } else if says(&NO_VISION) {
            Self::NoVision
        } else if says(&["image", "file_data", "input_file", "`file`", "'file'", ".document"]) || is_about_pdf {
            Self::SomeImage
        } else if says(&ABOUT_CALLS) {
            Self::EarlierTurns
        } else if refusal.status == 413 || says(&TOO_LONG) {
            Self::TooLong
        } else if says(&FILTERED) {
            Self::ContentFilter
        } else if says(&["after role", "must alternate", "message_order", "successive user", "first message"]) {
            Self::RoleOrder
        } else if let Some(name) = params.keys().find(is_blamed) {
            Self::CallerParam(name.clone())
        } else if kind == Kind::Anthropic && says(&["max_tokens"]) && !says(&["thinking"]) {
            Self::DefaultMaxTokens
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

/// The tool that an error points to, by its name or by its index in the request.
fn named_tool<'a>(text: &str, tools: &[&'a Tool]) -> Option<&'a Tool> {
    // An error about an earlier call also names its tool. So a name counts only in an error about a definition.
    if has_any(text, &["schema", "parameters", "description", "definition"]) {
        let is_separator = |character: char| !character.is_ascii_alphanumeric() && !"_-".contains(character);
        let names: Vec<_> = text.split(is_separator).collect();
        if let Some(tool) = tools.iter().find(|tool| names.contains(&tool.name.to_lowercase().as_str())) {
            return Some(tool);
        }
    }
    tools.get(index_of_tool(text)?).copied()
}

/// The index of a tool in a path such as `tools[3]` or `tools.3`, which each vendor writes differently.
fn index_of_tool(text: &str) -> Option<usize> {
    let number_after = |prefix: &str| {
        text.split(prefix).skip(1).find_map(|rest| rest.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok())
    };

    // Bedrock counts from 1.
    if text.contains(".member.")
        && let Some(index) = number_after("toolconfig.tools.")
    {
        return usize::checked_sub(index, 1);
    }

    let in_tools =
        ["tools[", "tools.", "tools/", "tools\",", "tools\", ", "tools', "].into_iter().find_map(number_after);
    // Gemini's path has two indexes: it uses either one entry of `tools` for all functions, or one entry for each. So
    // one index is 0, and the other is the tool's.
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
        let refusal = error.refusal().expect("the error is a refusal");
        Complaint::read(refusal, Kind::OpenAiChat, &tools.each_ref(), &params)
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
        assert_eq!(read(400, "Unknown parameter: 'seed'"), Some(Complaint::CallerParam("seed".into())));
        assert_eq!(read(500, "JSON schema conversion failed"), Some(Complaint::SomeSchema));
        assert_eq!(read(500, "input new_sensitive (1026)"), Some(Complaint::ContentFilter));
        assert_eq!(read(451, "censorship_blocked"), Some(Complaint::ContentFilter));
        assert_eq!(read(402, "Prompt tokens limit exceeded: 30601 > 25000"), Some(Complaint::TooLong));
        for (status, message) in [(401, "no image key"), (404, "no such model"), (429, "token limit"), (500, "oops")] {
            assert_eq!(read(status, message), None, "{message}");
        }
    }
}
