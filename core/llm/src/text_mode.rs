//! Tool calls for a model that has no function calling. It writes them between tags, and gets results between others.
//!
//! Only the model's own text is searched for calls, and every `<` in a result is escaped, so nothing that a tool
//! returns can pose as a call or close its own tag.

use std::collections::BTreeMap;

use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json, value::RawValue};

use crate::{
    Message, Part, Prompt, Tool, ToolCall, ToolResult, Turn,
    provider::MAX_CALLS_PER_TURN,
    transcript::{end_of_thoughts, settle_ids},
};

const DEFAULT_PROMPT: &str = r#"You can use tools. To call one, write exactly this and wait for its result:
<{task_tag}>{"server": "SERVER", "tool": "TOOL", "args": {ARGUMENTS}}</{task_tag}>
Write one such block for each call. Results come back between <{result_tag}> tags, which you never write.
When you need no tool, just answer.

These are the tools, each with the JSON Schema of its args:
{tools}"#;
const LAST_TURN: &str = "No more tools can be called. Answer now with what you have.";

/// How calls are written as text. A [`Tool`]'s name is then `server.tool`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TextMode {
    /// The tag around a call.
    pub task_tag: String,
    /// The tag around a result.
    pub result_tag: String,
    /// What tells the model how to call. `{task_tag}`, `{result_tag}` and `{tools}` are filled in; without the last,
    /// the tools follow it.
    pub prompt: String,
}

impl Default for TextMode {
    fn default() -> Self {
        Self { task_tag: "MCP_HOST_TASK".into(), result_tag: "MCP_HOST_RESULT".into(), prompt: DEFAULT_PROMPT.into() }
    }
}

#[derive(Deserialize)]
struct Task<'a> {
    server: String,
    tool: String,
    #[serde(borrow, alias = "arguments")]
    args: Option<&'a RawValue>,
}

impl<'a> Task<'a> {
    /// `None` also for a block that has other members in place of `args`. They may be the arguments, and a tool must
    /// not run without those.
    fn read(block: &'a str) -> Option<Self> {
        let task: Self = serde_json::from_str(block).ok()?;
        let members: BTreeMap<String, IgnoredAny> = serde_json::from_str(block).ok()?;
        let has_others = members.keys().any(|key| !["server", "tool", "args", "arguments"].contains(&key.as_str()));
        let has_args = task.args.is_some_and(|args| args.get().contains(':'));
        (has_args || !has_others).then_some(task)
    }
}

fn escaped(json: &str) -> String {
    json.replace('<', r"\u003c")
}

fn names_of(name: &str) -> String {
    let (server, tool) = name.split_once('.').unwrap_or(("", name));
    format!(r#""server":{},"tool":{}"#, json!(server), json!(tool))
}

impl TextMode {
    /// Whether a model has made up a result in place of calling a tool or answering.
    pub(crate) fn is_invented_result(&self, turn: &Turn) -> bool {
        turn.calls.is_empty() && turn.answer().starts_with(&format!("<{}>", self.result_tag))
    }

    /// The instructions and messages of the same prompt, with no tools of the provider's.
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
                Message::User(calls.iter().zip(results).map(|(call, it)| self.result(call, it)).collect())
            }
            other => other.clone(),
        };
        let mut messages: Vec<_> = prompt.messages.iter().map(rewrite).collect();
        if let Some(Message::User(parts)) = messages.last_mut().filter(|_| !prompt.may_call_tools) {
            parts.push(Part::Text(LAST_TURN.into()));
        }
        (instructions, messages)
    }

    fn guide(&self, tools: &[Tool]) -> String {
        let line = |it: &Tool| {
            format!(r#"{{{},"description":{},"args":{}}}"#, names_of(&it.name), json!(it.description), it.schema)
        };
        let tools = escaped(&tools.iter().map(line).collect::<Vec<_>>().join("\n"));
        let guide = self.prompt.replace("{task_tag}", &self.task_tag).replace("{result_tag}", &self.result_tag);
        if guide.contains("{tools}") { guide.replace("{tools}", &tools) } else { format!("{guide}\n\n{tools}") }
    }

    fn result(&self, call: &ToolCall, result: &ToolResult) -> Part {
        let (status, key) = if result.is_error { ("error", "error") } else { ("success", "result") };
        let (names, args, text) =
            (names_of(&call.name), call.sound_arguments(), Value::from(Part::join(&result.parts)));
        let json = escaped(&format!(r#"{{{names},"args":{args},"status":"{status}","{key}":{text}}}"#));
        Part::Text(format!("<{tag}>{json}</{tag}>", tag = self.result_tag))
    }
}

/// Splits a model's text, as it arrives in pieces, into what the user sees and the calls.
pub(crate) struct Scanner {
    open: String,
    close: String,
    /// What cannot be placed yet: the start of a tag, or the inside of a block.
    held: String,
    block: Option<Block>,
    visible: String,
    calls: Vec<ToolCall>,
    /// For each call, the length of the visible text before it.
    places: Vec<usize>,
}

/// How far a block has been searched for its closing tag, which does not count inside a JSON string.
#[derive(Default)]
struct Block {
    at: usize,
    in_string: bool,
}

impl Scanner {
    pub(crate) fn new(mode: &TextMode) -> Self {
        let (open, close) = (format!("<{}>", mode.task_tag), format!("</{}>", mode.task_tag));
        Self {
            open,
            close,
            held: String::new(),
            block: None,
            visible: String::new(),
            calls: Vec::new(),
            places: Vec::new(),
        }
    }

    /// Gives the text that has become visible.
    pub(crate) fn push(&mut self, piece: &str) -> &str {
        let start = self.visible.len();
        self.held.push_str(piece);
        while self.calls.len() <= MAX_CALLS_PER_TURN
            && if self.block.is_some() { self.close_block() } else { self.open_block() }
        {}
        &self.visible[start..]
    }

    fn open_block(&mut self) -> bool {
        let tag = self.held.find(&self.open);
        let partial = || self.held.rfind('<').filter(|at| self.open.starts_with(&self.held[*at..]));
        let end = tag.or_else(partial).unwrap_or(self.held.len());
        self.visible.extend(self.held.drain(..end));
        if tag.is_some() {
            self.held.drain(..self.open.len());
            self.block = Some(Block::default());
        }
        tag.is_some()
    }

    fn close_block(&mut self) -> bool {
        let Some(block) = &mut self.block else { return false };
        while let Some(rest) = self.held.as_bytes().get(block.at..).filter(|rest| rest.len() >= self.close.len()) {
            match rest[0] {
                b'<' if !block.in_string && rest.starts_with(self.close.as_bytes()) => {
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

    /// A block that cannot be read becomes a call without a name, so that the model can be told.
    fn take_block(&mut self, end: usize) {
        let inside = self.held[..end].trim().trim_start_matches("```json").trim_matches('`');
        self.calls.push(match Task::read(inside) {
            Some(Task { server, tool, args }) => {
                let arguments = args.map_or("{}", RawValue::get).to_owned();
                ToolCall { id: String::new(), name: format!("{server}.{tool}"), arguments }
            }
            None => ToolCall { arguments: inside.to_owned(), ..ToolCall::default() },
        });
        self.places.push(self.visible.len());
        self.held.drain(..self.held.len().min(end + self.close.len()));
        self.block = None;
    }

    /// Ends the text, and gives what has become visible with that.
    pub(crate) fn end(&mut self) -> &str {
        let start = self.visible.len();
        while self.block.is_some() {
            // The model has left out the closing tag, or a quote before it.
            self.take_block(self.held.find(&self.close).unwrap_or(self.held.len()));
            self.push("");
        }
        self.visible.extend(self.held.drain(..));
        &self.visible[start..]
    }

    pub(crate) fn into_turn(mut self, raw: Turn) -> Turn {
        // A call that the model has only thought about is not made.
        let drafts = match end_of_thoughts(&self.visible) {
            Some(end) => self.places.partition_point(|place| *place < end),
            None => self.calls.len(),
        };
        self.calls.drain(..drafts);
        settle_ids(&mut self.calls);
        // Calls that the provider made of its own accord would stay unanswered in its form of the turn.
        let native = raw.native.filter(|_| raw.calls.is_empty());
        Turn { text: self.visible, calls: self.calls, written: Some(raw.text), native, ..raw }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The visible text and the calls, which must not depend on where the pieces are cut.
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
