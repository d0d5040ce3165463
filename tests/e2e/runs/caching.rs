//! Prompts that a provider can cache.

use toolway_tests::fixture::model::{CachingModel, call, require, say, turn_of};

use super::*;

/// The input that was neither read from the cache nor is new, in the turns after the first. It is 0 if each prompt
/// begins with the whole of the one before it.
fn missed_tokens(turns: &[Value]) -> u64 {
    let count = |turn: &Value, key: &str| turn["usage"][key].as_u64().unwrap();
    turns.windows(2).map(|pair| count(&pair[0], "input_tokens") - count(&pair[1], "cache_read_tokens")).sum()
}

async fn caching(answer: impl Fn(&Value) -> Say + Send + Sync + 'static) -> (App, Fixture, CachingModel) {
    let model = CachingModel::start(200_000, answer).await;
    let app = App::start().await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    let server = app.fixture("s", json!({}), json!({})).await;
    (app, server, model)
}

fn long_instructions() -> Value {
    json!({"instructions": "Be kind. ".repeat(1000)})
}

#[tokio::test]
async fn each_round_and_each_turn_reads_the_whole_prompt_before_it_from_the_cache() {
    let many = vec![("s__count", "{}"); 15];
    let (app, _server, _model) = caching(move |request| match turn_of(request) % 3 {
        0 => call(&[("s__count", "{}")]),
        1 => call(&many),
        _ => say("Done."),
    })
    .await;
    let first = run(&app, long_instructions()).await;
    let second = run(&app, json!({"conversation": first["conversation"]})).await;

    let turns =
        [events_named(&app, &first, "message.completed").await, events_named(&app, &second, "message.completed").await];
    assert_eq!((turns.concat().len(), missed_tokens(&turns.concat())), (6, 0));
    let total = &app.get("/v1/usage?group_by=").await.ok()["data"][0];
    for key in ["cache_read_tokens", "cache_write_tokens"] {
        assert_eq!(total[key], first["usage"][key].as_u64().unwrap() + second["usage"][key].as_u64().unwrap());
    }
}

#[tokio::test]
async fn a_new_conversation_reads_the_tools_and_the_instructions_from_the_cache() {
    let (app, _server, _model) = caching(|_| say("Hi.")).await;
    run(&app, long_instructions()).await;
    let usage = &run(&app, merged(long_instructions(), json!({"input": "Another."}))).await["usage"];
    assert!(
        usage["cache_write_tokens"].as_u64() < Some(20) && usage["cache_read_tokens"].as_u64() > Some(2000),
        "{usage}"
    );
}

#[tokio::test]
async fn nothing_is_marked_if_the_caller_or_the_provider_does_not_want_it() {
    let (app, _server, model) = setup([say("Hi.")]).await;
    app.put("/v1/providers/p", model.provider_of("anthropic")).await.ok();
    model.enforce(|request| require(!request.to_string().contains("cache_control"), "cache_control: Extra inputs"));

    assert_eq!(run(&app, json!({"params": {"cache_control": null}})).await["output_text"], "Hi.");
    assert!(model.refusals().is_empty());
    assert_eq!((&run(&app, long_instructions()).await["output_text"], model.refusals().len()), (&json!("Hi."), 1));
}
