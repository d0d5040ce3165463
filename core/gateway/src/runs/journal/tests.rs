use serde_json::{Value, json};

use super::*;

/// Entries as they are stored. Every later release must read them to the same steps.
const STORED: [(&str, &str); 14] = [
    (r#"{"login_required":{"id":"l"}}"#, "AwaitCalls"),
    (r#"{"action_answered":{"id":"l"}}"#, "Start"),
    (r#"{"started":{"tools":{"specs":[],"targets":[]},"server_errors":[]}}"#, "OpenRound"),
    (r#""round_started""#, "Ask { may_call_tools: true }"),
    (r#""discarded""#, "Ask { may_call_tools: true }"),
    (
        r#"{"broken_off":{"yielded_after":0,
            "usage":{"input_tokens":2,"output_tokens":1,"cached_input_tokens":0,"estimated_tokens":3}}}"#,
        "Ask { may_call_tools: true }",
    ),
    (r#"{"repaired":{"change":{"leave_out_tool":"u"},"reason":"no"}}"#, "Ask { may_call_tools: true }"),
    (
        r#"{"said":{"text":"","stop":"finished","native":["openai_chat",{}],
            "calls":[{"id":"a","name":"t","arguments":"{}"},{"id":"b","name":"t","arguments":"{}"}],
            "usage":{"input_tokens":3,"output_tokens":4,"cached_input_tokens":0}}}"#,
        "StartCalls",
    ),
    (r#"{"call_started":{"call_id":"1"}}"#, "AwaitCalls"),
    (r#"{"call_started":{"call_id":"2"}}"#, "AwaitCalls"),
    (r#"{"action_required":{"id":"x"}}"#, "AwaitCalls"),
    (
        r#"{"call_completed":{"call_id":"2","result":{"call_id":"b","parts":[{"text":"B"}],"is_error":false}}}"#,
        "AwaitCalls",
    ),
    (r#"{"call_completed":{"call_id":"1","result":{"call_id":"a","parts":[],"is_error":true}}}"#, "OpenRound"),
    (r#""round_started""#, "Ask { may_call_tools: false }"),
];

fn journal_of(request: &RunRequest) -> Journal {
    let mut history = History::default();
    history.add_messages(request.input.transcript("run_1"));
    Journal::new(history)
}

#[test]
fn stored_entries_lead_to_the_same_steps() {
    let request: RunRequest = serde_json::from_str(r#"{"model": "p/m", "input": "hi", "max_rounds": 1}"#).unwrap();
    let mut journal = journal_of(&request);
    assert_eq!(journal.next(&request), Step::Start);
    for (entry, step) in STORED {
        journal.apply(serde_json::from_str(entry).unwrap());
        assert!(format!("{:?}", journal.next(&request)).starts_with(step), "after {entry}");
    }
    let Some(Message::Results(results)) = journal.messages.last() else { panic!("no results") };
    assert_eq!(results.iter().map(|result| &*result.call_id).collect::<Vec<_>>(), ["a", "b"]);
    assert_eq!((journal.summary.usage.total_tokens, journal.summary.usage.estimated_tokens), (10, 3));
}

#[test]
fn entries_are_written_under_their_released_names() {
    let aborted = Entry::AttemptAborted { usage: toolway_llm::Usage::default(), requeued_at_recoveries: Some(2) };
    assert_eq!(json!(aborted)["broken_off"]["yielded_after"], 2);
    assert_eq!(json!(Entry::TurnCompleted(Turn::saying("hi".into())))["said"]["text"], "hi");
}

/// A run with one round of calls and 100 tokens.
fn request(input: Value) -> RunRequest {
    serde_json::from_value(json!({"model": "p/m", "input": input, "max_rounds": 1, "max_total_tokens": 100})).unwrap()
}

fn started_journal(request: &RunRequest, entries: impl IntoIterator<Item = Entry>) -> Journal {
    let mut journal = journal_of(request);
    journal.apply(Entry::Started {
        tools: Some(Toolbox::default()),
        tools_of: None,
        server_errors: Vec::new(),
        forgets_reasoning: false,
        unmatched_patterns: Vec::new(),
    });
    entries.into_iter().for_each(|entry| journal.apply(entry));
    journal
}

fn step_after(entries: impl IntoIterator<Item = Entry>) -> Step {
    let request = request(json!("hi"));
    started_journal(&request, entries).next(&request)
}

fn tokens(count: u64) -> toolway_llm::Usage {
    let mut usage = toolway_llm::Usage::default();
    usage.input_tokens = count;
    usage
}

fn call() -> ToolCall {
    serde_json::from_value(json!({"id": "a", "name": "t", "arguments": "{}"})).unwrap()
}

/// The entries of a round, up to its turn.
fn round(stop: Stop, calls: Vec<ToolCall>, token_count: u64) -> Vec<Entry> {
    let mut turn = Turn::saying("text".into());
    turn.stop = stop;
    turn.calls = calls;
    turn.usage = tokens(token_count);
    vec![Entry::RoundStarted, Entry::TurnCompleted(turn)]
}

#[test]
fn a_turn_without_calls_is_the_answer() {
    assert_eq!(step_after(round(Stop::Finished, vec![], 1)), Step::Finish(StopReason::Answered));
}

#[test]
fn an_answer_that_uses_the_last_token_is_still_the_answer() {
    assert_eq!(step_after(round(Stop::Finished, vec![], 100)), Step::Finish(StopReason::Answered));
}

#[test]
fn an_answer_that_the_provider_cut_off_ends_with_max_tokens() {
    assert_eq!(step_after(round(Stop::Length, vec![], 1)), Step::Finish(StopReason::MaxTokens));
}

#[test]
fn the_calls_of_a_turn_that_was_cut_off_are_started() {
    assert_eq!(step_after(round(Stop::Length, vec![call()], 1)), Step::StartCalls(vec![call()]));
}

#[test]
fn a_refusal_ends_the_run_without_its_calls() {
    assert_eq!(step_after(round(Stop::Refused, vec![call()], 1)), Step::Finish(StopReason::Refused));
}

#[test]
fn calls_are_started_only_while_tokens_are_left() {
    assert_eq!(step_after(round(Stop::Finished, vec![call()], 99)), Step::StartCalls(vec![call()]));
    assert_eq!(step_after(round(Stop::Finished, vec![call()], 100)), Step::Finish(StopReason::MaxTokens));
}

#[test]
fn an_aborted_attempt_that_uses_up_the_tokens_is_not_repeated() {
    let aborted = Entry::AttemptAborted { usage: tokens(100), requeued_at_recoveries: None };
    assert_eq!(step_after([Entry::RoundStarted, aborted]), Step::Finish(StopReason::MaxTokens));
}

#[test]
fn the_turn_after_the_last_round_ends_the_run_even_if_it_has_calls() {
    let mut entries = round(Stop::Finished, vec![call()], 1);
    entries.push(Entry::CallStarted { call_id: "call_1".into() });
    entries.push(Entry::CallCompleted {
        call_id: "call_1".into(),
        result: ToolResult::new("a".into(), vec![], false),
        is_cut: false,
    });
    entries.extend(round(Stop::Finished, vec![call()], 1));
    assert_eq!(step_after(entries), Step::Finish(StopReason::MaxRounds));
}

#[test]
fn an_assistants_message_in_the_input_is_not_the_answer() {
    let request = request(json!([{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]));
    assert_eq!(started_journal(&request, []).next(&request), Step::OpenRound);
}

#[test]
fn a_call_that_was_never_started_gets_an_error_in_the_transcript() {
    let transcript = started_journal(&request(json!("hi")), round(Stop::Finished, vec![call()], 100)).into_transcript();
    let Some(Message::Results(results)) = transcript.last() else { panic!("no results") };
    assert_eq!(results.iter().map(|result| (&*result.call_id, result.is_error)).collect::<Vec<_>>(), [("a", true)]);
}

#[test]
fn a_call_that_was_started_is_not_said_not_to_have_run() {
    let mut entries = round(Stop::Finished, vec![call()], 1);
    entries.push(Entry::CallStarted { call_id: "call_1".into() });
    let transcript = started_journal(&request(json!("hi")), entries).into_transcript();
    let Some(Message::Results(results)) = transcript.last() else { panic!("no results") };
    assert!(Part::join(&results[0].parts).ends_with("The call may have run"));
}

#[test]
fn a_stored_start_can_refer_to_an_earlier_runs_tools() {
    let mut journal = Journal::default();
    journal.apply(serde_json::from_str(r#"{"started":{"tools":null,"tools_of":"run_1","server_errors":[]}}"#).unwrap());
    assert_eq!(journal.tools_of.as_deref(), Some("run_1"));
}
