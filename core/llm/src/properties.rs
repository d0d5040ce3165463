//! Properties that the fuzzer checks on arbitrary input. Each function panics if its property is violated, and returns
//! whether the input was well-formed.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use crate::{
    Delta, Message, Part, Prompt, TextMode, ToolCall, ToolResult, Turn, adapter::Adapter, anthropic::Anthropic,
    openai_chat::OpenAiChat, openai_responses::OpenAiResponses, text_mode::Scanner, transcript::end_of_reasoning,
};

/// The text-mode scanner finds the same text and calls however its input is split into pieces, and no tool result can
/// pose as a call.
pub fn text_scanner(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let mode = TextMode { task_tag: "T".into(), ..TextMode::default() };
    let scan = |text: &str, size| {
        let mut scanner = Scanner::new(&mode);
        let characters: Vec<_> = text.chars().collect();
        let mut seen: String =
            characters.chunks(size).map(|it| scanner.push(&String::from_iter(it)).to_owned()).collect();
        seen += scanner.end();
        let turn = scanner.into_turn(Turn::default());
        assert_eq!(seen, turn.text);
        (seen, turn.calls.into_iter().map(|call| (call.name, call.arguments)).collect::<Vec<_>>())
    };

    let (visible, calls) = scan(&text, usize::MAX);
    for size in [1, 2, 3, 7] {
        assert_eq!(scan(&text, size), (visible.clone(), calls.clone()));
    }

    // Every opening tag gives a call, unless it is inside the model's reasoning.
    let has_reasoning = end_of_reasoning(&visible) != Some(0);
    assert!(if calls.is_empty() { !text.contains("<T>") || has_reasoning } else { text.contains("<T>") });
    assert!(visible == text || text.contains("<T>"));

    let call = ToolCall { id: "1".into(), name: text.to_string(), arguments: text.to_string() };
    let result = ToolResult::new("1".into(), vec![Part::Text(text.to_string())], false);
    let messages = [Message::Assistant(Turn { calls: vec![call], ..Turn::default() }), Message::Results(vec![result])];
    let Some(Message::User(parts)) = mode.rewrite(&Prompt::new("m", &messages)).1.pop() else { panic!("no result") };
    assert_eq!(Part::join(&parts).matches('<').count(), 2, "only its own two tags are in a result");
    calls.iter().any(|(name, _)| !name.is_empty())
}

/// The adapters survive any stream, and reassemble a valid one exactly. The input is split at tabs. The pieces are used
/// as the fragments of a text and of a call's arguments in a valid stream, and also as raw events for each API.
pub fn provider_streams(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let pieces: Vec<_> = text.split('\t').collect();
    assert_reassembled::<OpenAiChat>(&pieces, chat_events(&pieces));
    assert_reassembled::<Anthropic>(&pieces, anthropic_events(&pieces));
    let turns = [
        collect_turn::<OpenAiChat>(&pieces),
        collect_turn::<OpenAiResponses>(&pieces),
        collect_turn::<Anthropic>(&pieces),
    ];
    turns.iter().any(Option::is_some)
}

/// Feeds events to an adapter, and returns the turn and its streamed text. Checks that the turn can be stored and then
/// sent to any provider.
fn collect_turn<A: Adapter>(events: &[impl AsRef<str>]) -> Option<(Turn, String)> {
    let mut adapter = A::default();
    let mut streamed = String::new();
    let mut on_delta = |delta: Delta| streamed += if let Delta::Text(text) = delta { text } else { "" };
    for event in events {
        if adapter.read(event.as_ref(), &mut on_delta).ok()? {
            break;
        }
    }

    let turn = adapter.finish().ok()?;
    let ids: HashSet<_> = turn.calls.iter().map(|call| &call.id).filter(|id| !id.is_empty()).collect();
    assert_eq!(ids.len(), turn.calls.len(), "each call has an id of its own");

    let stored = serde_json::to_value(Message::Assistant(turn.clone())).expect("a turn has a JSON form");
    let messages = [serde_json::from_value(stored).expect("a stored turn can be read")];
    for write in [OpenAiChat::write, OpenAiResponses::write, Anthropic::write] {
        write(&Prompt::new("m", &messages), &mut Map::new());
    }
    Some((turn, streamed))
}

fn assert_reassembled<A: Adapter>(pieces: &[&str], events: Vec<Value>) {
    let events: Vec<_> = events.iter().map(Value::to_string).collect();
    let whole = pieces.concat();
    let (turn, streamed) = collect_turn::<A>(&events).expect("the stream is whole");
    assert!(turn.text == whole && streamed == whole);
    assert_eq!(turn.calls.iter().map(|call| (&*call.name, &*call.arguments)).collect::<Vec<_>>(), [("tool", &*whole)]);
    assert!(collect_turn::<A>(&events[..events.len() - 1]).is_none(), "a stream without its end is no turn");
}

fn chat_events(pieces: &[&str]) -> Vec<Value> {
    let delta = |text, call| json!({"choices": [{"delta": {"content": text, "tool_calls": [call]}}]});
    let start = delta("", json!({"index": 0, "id": "c", "function": {"name": "tool"}}));
    let deltas = pieces.iter().map(|piece| delta(piece, json!({"index": 0, "function": {"arguments": piece}})));
    [start].into_iter().chain(deltas).chain([json!({"choices": [{"finish_reason": "tool_calls"}]})]).collect()
}

fn anthropic_events(pieces: &[&str]) -> Vec<Value> {
    let start = |index, block| json!({"type": "content_block_start", "index": index, "content_block": block});
    let delta = |index, delta| json!({"type": "content_block_delta", "index": index, "delta": delta});
    let mut events = vec![
        start(0, json!({"type": "text", "text": ""})),
        start(1, json!({"type": "tool_use", "id": "c", "name": "tool", "input": {}})),
    ];
    for piece in pieces {
        events.push(delta(0, json!({"type": "text_delta", "text": piece})));
        events.push(delta(1, json!({"type": "input_json_delta", "partial_json": piece})));
    }
    events.push(json!({"type": "message_stop"}));
    events
}
