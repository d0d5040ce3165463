use rand::{RngExt, SeedableRng, rngs::StdRng};
use toolway_llm::ToolCall;

use super::{summary::SummaryRequest, *};

fn user(tokens: usize) -> Message {
    Message::User(vec![Part::Text("word".repeat(tokens))])
}

/// A turn with one call, and its result.
fn round(result_tokens: usize) -> [Message; 2] {
    let mut turn = Turn::default();
    turn.calls.push(ToolCall::new("a".into(), "t".into(), "{}".into()));
    let mut result = ToolResult::new("a".into(), vec![Part::Text("word".repeat(result_tokens))], false);
    result.source = Some("call_1".into());
    [Message::Assistant(turn), Message::Results(vec![result])]
}

fn rounds(count: usize, result_tokens: usize) -> Vec<Message> {
    [user(10)].into_iter().chain((0..count).flat_map(|_| round(result_tokens))).collect()
}

/// Compacts until the plan is done, with a model that writes far too much. Returns the methods.
fn compact(messages: &mut Vec<Message>, pressure: Pressure) -> Vec<CompactionMethod> {
    let mut methods = Vec::new();
    while let Some(plan) = plan(messages, pressure) {
        let compaction = match plan {
            Plan::Apply(compaction) => compaction,
            Plan::Summarize { before, budget } => {
                SummaryRequest::new(messages, before, budget, 0).into_compaction(Some(&"12 ".repeat(50_000)))
            }
        };
        compaction.apply(messages);
        methods.push(compaction.method());
        assert!(methods.len() < 200, "{methods:?}");
    }
    methods
}

#[test]
fn a_conversation_that_fits_is_left_alone() {
    assert_eq!(plan(&rounds(7, 1000), Pressure::Room(10_000)), None);
}

#[test]
fn old_results_are_cleared_in_one_step_and_the_latest_stay() {
    let mut messages = rounds(9, 1000);
    assert_eq!(compact(&mut messages, Pressure::Room(10_000)), [CompactionMethod::Cleared]);
    let is_whole: Vec<_> = results(&mut messages).map(|result| text_bytes(&result.parts) == 4000).collect();
    assert_eq!(is_whole, [[false; 6].as_slice(), &[true; 3]].concat());
}

#[test]
fn a_summary_keeps_the_users_latest_message() {
    let mut messages = rounds(100, 100);
    assert_eq!(compact(&mut messages, Pressure::Room(10_000)), [CompactionMethod::Summarized]);
    assert!(summary::is_summary(&messages[0]));
    assert_eq!((question(&messages), matches!(messages[2], Message::Assistant(_))), (Some(1), true));
}

#[test]
fn a_summary_names_a_page_by_the_id_of_its_whole_result() {
    let mut messages = rounds(2, 100);
    results(&mut messages).next().unwrap().source = Some("call_whole+500".into());
    let Message::User(parts) = &SummaryRequest::new(&messages, 3, 10_000, 0).prompt()[0] else { unreachable!() };
    assert!(Part::join(parts).contains("Result call_whole: "));
}

#[test]
fn a_latest_result_that_is_too_long_by_itself_is_cut() {
    let mut messages = rounds(1, 16_000);
    assert_eq!(compact(&mut messages, Pressure::Room(4000)), [CompactionMethod::Cut]);
    let note = Part::join(&results(&mut messages).next().unwrap().parts[1..]);
    assert!(note.contains(r#"{"id": "call_1", "offset": 7716}"#), "{note}");
}

#[test]
fn a_message_that_can_never_fit_costs_the_conversation_nothing() {
    let mut messages = rounds(5, 1000);
    messages.push(user(20_000));
    assert_eq!(plan(&messages, Pressure::Room(10_000)), None);
    *messages.last_mut().unwrap() = user(100_000);
    assert_eq!(plan(&messages, Pressure::Refused), None);
}

#[test]
fn many_parallel_results_are_cut_until_they_fit() {
    let mut messages = rounds(1, 750);
    let Message::Results(results) = &mut messages[2] else { unreachable!() };
    *results = vec![results[0].clone(); 60];
    assert_eq!(compact(&mut messages, Pressure::Room(6000)), [CompactionMethod::Cut]);
    assert!(tokens_of(&messages) < 4800);
}

#[test]
fn compaction_always_ends_and_never_parts_a_call_from_its_result() {
    for seed in 0..200 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut messages = vec![user(10)];
        for _ in 0..random.random_range(0..60) {
            let tokens = 1 << random.random_range(0..14);
            match random.random_range(0..3) {
                0 => messages.extend([Message::Assistant(Turn::saying("word".repeat(tokens))), user(tokens)]),
                _ => messages.extend(round(tokens)),
            }
        }
        let room = Pressure::Room(1 << random.random_range(8..17));
        compact(&mut messages, if seed % 2 == 0 { Pressure::Refused } else { room });

        assert!(matches!(messages[0], Message::User(_)) && question(&messages).is_some(), "seed {seed}");
        for pair in messages.windows(2) {
            let has_calls = matches!(&pair[0], Message::Assistant(turn) if !turn.calls.is_empty());
            assert_eq!(has_calls, matches!(pair[1], Message::Results(_)), "seed {seed}");
        }
    }
}
