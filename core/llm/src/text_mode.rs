//! Text mode: tool calls for a model without function calling. The model writes each call as JSON between tags, and
//! gets each result between other tags.
//!
//! Only the model's own text is searched for calls, and every `<` in a result is escaped, so nothing that a tool
//! returns can pose as a call or close its own tag.

use std::collections::BTreeMap;

use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json, value::RawValue};

use crate::{
    Message, Part, Prompt, Tool, ToolCall, ToolResult, Turn,
    provider::MAX_CALLS_PER_TURN,
    transcript::{end_of_reasoning, ensure_unique_ids},
};

const DEFAULT_PROMPT: &str = r#"You can use tools. To call one, write exactly this and wait for its result:
<{task_tag}>{"server": "SERVER", "tool": "TOOL", "args": {ARGUMENTS}}</{task_tag}>
Write one such block for each call. Results come back between <{result_tag}> tags, which you never write.
When you need no tool, just answer.

These are the tools, each with the JSON Schema of its args:
{tools}"#;
const LAST_TURN: &str = "No more tools can be called. Answer now with what you have.";

/// The settings of text mode. In this mode a [`Tool`]'s name has the form `server.tool`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TextMode {
    /// The tag around a call.
    pub task_tag: String,
    /// The tag around a result.
    pub result_tag: String,
    /// The instructions that tell the model how to call tools. `{task_tag}`, `{result_tag}` and `{tools}` are filled
    /// in. If there is no `{tools}`, the tools are appended.
    pub prompt: String,
}

impl Default for TextMode {
    fn default() -> Self {
        Self { task_tag: "MCP_HOST_TASK".into(), result_tag: "MCP_HOST_RESULT".into(), prompt: DEFAULT_PROMPT.into() }
    }
}

/// A call as the model writes it between the tags.
#[derive(Deserialize)]
struct WrittenCall<'a> {
    server: String,
    tool: String,
    #[serde(borrow, alias = "arguments")]
    args: Option<&'a RawValue>,
}

impl<'a> WrittenCall<'a> {
    /// Parses a call. One that has no arguments but has unknown members is refused too: the model may have meant those
    /// as the arguments, and the tool must not run without them.
    fn read(block: &'a str) -> Option<Self> {
        let call: Self = serde_json::from_str(block).ok()?;
        let members: BTreeMap<String, IgnoredAny> = serde_json::from_str(block).ok()?;
        let has_others = members.keys().any(|key| !["server", "tool", "args", "arguments"].contains(&key.as_str()));
        let has_args = call.args.is_some_and(|args| args.get().contains(':'));
        (has_args || !has_others).then_some(call)
    }
}

/// Escapes every `<` in a JSON text, so that it cannot contain a tag.
fn escape_tags(json: &str) -> String {
    json.replace('<', r"\u003c")
}

/// The JSON members `server` and `tool`, without braces, for a name of the form `server.tool`.
fn name_members(name: &str) -> String {
    let (server, tool) = name.split_once('.').unwrap_or(("", name));
    format!(r#""server":{},"tool":{}"#, json!(server), json!(tool))
}

impl TextMode {
    /// Whether the model has written a made-up tool result, instead of calling a tool or answering.
    pub(crate) fn is_invented_result(&self, turn: &Turn) -> bool {
        turn.calls.is_empty() && turn.answer().starts_with(&format!("<{}>", self.result_tag))
    }

    /// Rewrites a prompt for text mode. Returns the instructions, which now describe the tools, and the messages, in
    /// which calls and results are text.
    pub(crate) fn rewrite<'a>(&self, prompt: &Prompt<'a>) -> (Option<String>, Vec<Message>) {
        let guide = (!prompt.tools.is_empty()).then(|| self.guide(prompt.tools));
        let instructions =
            prompt.instructions.map(str::to_owned).into_iter().chain(guide).reduce(|a, b| format!("{a}\n\n{b}"));

        let mut calls: &[ToolCall] = &[];
        let rewrite = |message: &'a Message| match message {
            Message::Assistant(turn) => {
                calls = &turn.calls;
                let text = turn.written.clone().unwrap_or_else(|| turn.text.clone());
                Message::Assistant(Turn { native: turn.native.clone(), ..Turn::saying(text) })
            }
            Message::Results(results) => {
                Message::User(calls.iter().zip(results).map(|(call, result)| self.write_result(call, result)).collect())
            }
            other => other.clone(),
        };

        let mut messages: Vec<_> = prompt.messages.iter().map(rewrite).collect();
        if !prompt.may_call_tools
            && let Some(Message::User(parts)) = messages.last_mut()
        {
            parts.push(Part::Text(LAST_TURN.into()));
        }
        (instructions, messages)
    }

    /// The part of the system prompt that explains how to call tools, and lists them.
    fn guide(&self, tools: &[Tool]) -> String {
        let line = |tool: &Tool| {
            format!(
                r#"{{{},"description":{},"args":{}}}"#,
                name_members(&tool.name),
                json!(tool.description),
                tool.schema
            )
        };
        let tools = escape_tags(&tools.iter().map(line).collect::<Vec<_>>().join("\n"));
        let guide = self.prompt.replace("{task_tag}", &self.task_tag).replace("{result_tag}", &self.result_tag);
        if guide.contains("{tools}") { guide.replace("{tools}", &tools) } else { format!("{guide}\n\n{tools}") }
    }

    fn write_result(&self, call: &ToolCall, result: &ToolResult) -> Part {
        let (status, key) = if result.is_error { ("error", "error") } else { ("success", "result") };
        let names = name_members(&call.name);
        let args = call.safe_arguments();
        let text = Value::from(Part::join(&result.parts));

        let json = escape_tags(&format!(r#"{{{names},"args":{args},"status":"{status}","{key}":{text}}}"#));
        Part::Text(format!("<{tag}>{json}</{tag}>", tag = self.result_tag))
    }
}

/// Splits a model's text, as it arrives in pieces, into what the user sees and the calls.
pub(crate) struct Scanner {
    open_tag: String,
    close_tag: String,
    /// Input that is not classified yet: what may be the start of an opening tag, or the inside of an unfinished block.
    pending: String,
    /// Set while the scanner is inside a block, which is the text between the tags of a call.
    block: Option<Block>,
    visible: String,
    calls: Vec<ToolCall>,
    /// For each call, the length of the visible text before it.
    call_offsets: Vec<usize>,
}

/// How far a block has been searched for its closing tag. A closing tag inside a JSON string does not count.
#[derive(Default)]
struct Block {
    at: usize,
    in_string: bool,
}

impl Scanner {
    pub(crate) fn new(mode: &TextMode) -> Self {
        Self {
            open_tag: format!("<{}>", mode.task_tag),
            close_tag: format!("</{}>", mode.task_tag),
            pending: String::new(),
            block: None,
            visible: String::new(),
            calls: Vec::new(),
            call_offsets: Vec::new(),
        }
    }

    /// Takes the next piece of the text, and returns the text that has become visible with it.
    pub(crate) fn push(&mut self, piece: &str) -> &str {
        let start = self.visible.len();
        self.pending.push_str(piece);
        while self.calls.len() <= MAX_CALLS_PER_TURN {
            let has_found_tag = if self.block.is_some() { self.close_block() } else { self.open_block() };
            if !has_found_tag {
                break;
            }
        }
        &self.visible[start..]
    }

    /// Makes the text before the next opening tag visible. Returns whether it found a whole tag.
    fn open_block(&mut self) -> bool {
        let tag = self.pending.find(&self.open_tag);
        let partial = || self.pending.rfind('<').filter(|at| self.open_tag.starts_with(&self.pending[*at..]));
        let end = tag.or_else(partial).unwrap_or(self.pending.len());
        self.visible.extend(self.pending.drain(..end));
        if tag.is_some() {
            self.pending.drain(..self.open_tag.len());
            self.block = Some(Block::default());
        }
        tag.is_some()
    }

    /// Searches on for the current block's closing tag, and turns the block into a call. Returns whether it found the
    /// tag.
    fn close_block(&mut self) -> bool {
        let Some(block) = &mut self.block else { return false };
        while let Some(rest) = self.pending.as_bytes().get(block.at..).filter(|rest| rest.len() >= self.close_tag.len())
        {
            match rest[0] {
                b'<' if !block.in_string && rest.starts_with(self.close_tag.as_bytes()) => {
                    let end = block.at;
                    self.take_block(end);
                    return true;
                }
                b'\\' if block.in_string => block.at += 1,
                b'"' => block.in_string = !block.in_string,
                _ => {}
            }
            block.at += 1;
        }
        false
    }

    /// Turns the block that ends at `end` into a call. A block that cannot be parsed becomes a call without a name, so
    /// that the model can be told of its mistake.
    fn take_block(&mut self, end: usize) {
        let inside = self.pending[..end].trim().trim_start_matches("```json").trim_matches('`');
        self.calls.push(match WrittenCall::read(inside) {
            Some(WrittenCall { server, tool, args }) => {
                let arguments = args.map_or("{}", RawValue::get).to_owned();
                ToolCall { id: String::new(), name: format!("{server}.{tool}"), arguments }
            }
            None => ToolCall { arguments: inside.to_owned(), ..ToolCall::default() },
        });

        self.call_offsets.push(self.visible.len());
        self.pending.drain(..self.pending.len().min(end + self.close_tag.len()));
        self.block = None;
    }

    /// Marks the end of the text, and returns the text that was still held back.
    pub(crate) fn end(&mut self) -> &str {
        let start = self.visible.len();
        while self.block.is_some() {
            // The model has left out the closing tag, or a closing quote so that the tag seems to be inside a string.
            self.take_block(self.pending.find(&self.close_tag).unwrap_or(self.pending.len()));
            self.push("");
        }
        self.visible.extend(self.pending.drain(..));
        &self.visible[start..]
    }

    /// Replaces the text and calls of the provider's turn with those that were scanned.
    pub(crate) fn into_turn(mut self, raw: Turn) -> Turn {
        // A call inside the model's reasoning is only a draft, and is not made.
        let drafts = match end_of_reasoning(&self.visible) {
            Some(end) => self.call_offsets.partition_point(|offset| *offset < end),
            None => self.calls.len(),
        };
        self.calls.drain(..drafts);
        ensure_unique_ids(&mut self.calls);

        // If the provider has parsed calls itself, drop its own JSON for the turn. Those calls would be sent back
        // without results.
        let native = if raw.calls.is_empty() { raw.native } else { None };
        Turn { text: self.visible, calls: self.calls, written: Some(raw.text), native, ..raw }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the visible text and the calls, and checks that they are the same for every size of piece.
    fn scan(text: &str) -> (String, Vec<(String, String)>) {
        let characters: Vec<char> = text.chars().collect();
        let mut outcomes = (1..=characters.len()).map(|size| {
            let mut scanner = Scanner::new(&TextMode { task_tag: "T".into(), ..TextMode::default() });
            let mut seen: String =
                characters.chunks(size).map(|it| scanner.push(&String::from_iter(it)).to_owned()).collect();
            seen += scanner.end();
            (seen, scanner.calls.into_iter().map(|call| (call.name, call.arguments)).collect())
        });
        let first = outcomes.next().unwrap();
        assert!(outcomes.all(|outcome| outcome == first), "{text}");
        first
    }

    #[test]
    fn blocks_are_found_wherever_the_text_is_cut() {
        let args = r#"{"q": "é \" </T> <T>", "n": 1.10}"#;
        let text = format!(
            "1 < 2 <<T>{{\"server\":\"a\",\"tool\":\"b.c\",\"args\":{args}}}</T>é<T>\n```json\n{{\"server\":\"d\",\"tool\":\"e\"}}\n```\n</T> <T"
        );
        assert_eq!(
            scan(&text),
            ("1 < 2 <é <T".into(), vec![("a.b.c".into(), args.into()), ("d.e".into(), "{}".into())])
        );
    }

    #[test]
    fn a_broken_block_is_a_call_without_a_name_and_spares_the_next() {
        let (seen, calls) = scan(r#"<T>{"server: "a"}</T>then<T>{"server":"d","tool":"e"}"#);
        assert_eq!((seen.as_str(), calls[0].0.as_str(), calls[1].0.as_str()), ("then", "", "d.e"));
    }
}
