//! A conversation stores its tools and instructions once for each change, and a turn reads only what its prompt needs.

use toolway_tests::fixture::model::{KINDS, call, say};

use super::*;

/// The bytes of all payloads of runs and their events.
const STORED_BYTES: &str = "SELECT ((SELECT sum(octet_length(data) + octet_length(entry)) FROM run_events)
    + (SELECT sum(octet_length(request) + octet_length(summary) + coalesce(octet_length(instructions), 0)
        + coalesce(octet_length(transcript) + octet_length(reasoning), 0)) FROM runs))::bigint";

/// An app whose server `s` has 100 more tools, of 1 KB each.
async fn with_many_tools() -> (App, Fixture, Model) {
    let (app, server, model) = setup([say("Yes.")]).await;
    let tool = |number| json!({"name": format!("t{number}"), "description": "words ".repeat(170)});
    server.script.lock().unwrap().tools.extend((0..100).map(tool));
    (app, server, model)
}

/// Continues `previous` this many times, and returns the last run.
async fn go_on(api: &Api, mut previous: Value, turns: usize, options: Value) -> Value {
    for _ in 0..turns {
        previous = run(api, merged(options.clone(), json!({"previous_run": previous["id"]}))).await;
        assert_eq!(ending(&previous), ("completed", "answered"), "{}", previous["error"]);
    }
    previous
}

/// What one more turn reads from Postgres, as a multiple of its prompt.
async fn read_for_a_turn(app: &App, model: &Model, last: Value) -> f64 {
    let traffic = Traffic::to(&app.database).await;
    let node = Node::start(&traffic.url, &[]).await;
    let api = app.at(&node.url);
    let last = go_on(&api, last, 1, json!({})).await;

    let before = traffic.bytes_read();
    go_on(&api, last, 1, json!({})).await;
    (traffic.bytes_read() - before) as f64 / model.requests().pop().unwrap().to_string().len() as f64
}

#[tokio::test]
async fn a_turn_reads_the_tools_and_the_instructions_of_no_earlier_turn() {
    let (app, _server, model) = with_many_tools().await;
    let first = run(&app, json!({"instructions": "Be brief. ".repeat(10_000)})).await;
    let last = go_on(&app, first, 20, json!({})).await;
    let multiple = read_for_a_turn(&app, &model, last).await;
    assert!((0.9..=5.0).contains(&multiple), "{multiple}");
}

#[tokio::test]
async fn a_turn_reads_none_of_the_tools_and_instructions_that_have_been_replaced() {
    let (app, _server, model) = with_many_tools().await;
    let mut last = Value::Null;
    for number in 0..12 {
        let options = json!({"instructions": format!("Rule {number}. ").repeat(10_000),
            "disabled_tools": [format!("s.t{number}")], "metadata": {"padding": "x".repeat(10_000)}});
        last = go_on(&app, last, 1, options).await;
    }
    let multiple = read_for_a_turn(&app, &model, last).await;
    assert!((0.9..=5.0).contains(&multiple), "{multiple}");
}

#[tokio::test]
async fn tools_and_instructions_are_stored_again_only_when_they_change() {
    let (app, _server, _model) = with_many_tools().await;
    let instructions = json!({"instructions": "Be brief. ".repeat(5_000)});
    let mut last = run(&app, instructions.clone()).await;
    let mut stored_by = async |options: Value| {
        let before = app.database.number(STORED_BYTES).await;
        last = go_on(&app, last.take(), 1, options).await;
        (app.database.number(STORED_BYTES).await - before) / 10_000
    };
    assert_eq!([stored_by(json!({})).await, stored_by(instructions).await], [0, 0]);
    assert!(stored_by(json!({"disabled_tools": ["s.t1"]})).await >= 10);
    assert!(stored_by(json!({"instructions": "Be kind. ".repeat(5_000)})).await >= 4);
    assert_eq!(stored_by(json!({})).await, 0);
}

#[tokio::test]
async fn a_run_shows_the_instructions_that_an_earlier_run_holds() {
    let (app, _server, _model) = setup([say("Yes.")]).await;
    let receiver = app.webhook().await;
    let first = run(&app, json!({"instructions": "Be brief."})).await;
    let keyed = app.with("Idempotency-Key", "k");
    let options = json!({"previous_run": first["id"], "metadata": {"order": "17"}});
    let second = run(&keyed, options.clone()).await;

    assert_eq!(second["request"]["instructions"], "Be brief.");
    assert_eq!(app.get("/v1/runs").await.ok()["data"][0], second);
    assert_eq!(journal(&app, &second).await.pop().unwrap().data, second);
    assert_eq!(run(&keyed, options.clone()).await, second);
    let changed = request(merged(options, json!({"instructions": "Be kind."})));
    keyed.post("/v1/runs", changed).await.problem(422, "idempotency_mismatch", "");

    app.all_delivered().await;
    let ended = receiver.of_type("run.completed").into_iter().find(|event| event["data"]["id"] == second["id"]);
    assert_eq!(ended.unwrap()["data"]["metadata"]["order"], "17");
}

#[tokio::test]
async fn a_stored_transcript_gives_the_same_prompt_as_the_journal() {
    let (app, _server, model) = setup([call(&[("s__echo", r#"{"a":"private-call"}"#)]), say("private-answer")]).await;
    for kind in KINDS {
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        let last = go_on(&app, Value::Null, 3, json!({"instructions": "private-instructions"})).await;
        let prompt_of_fork = async || {
            go_on(&app, last.clone(), 1, json!({})).await;
            model.requests().pop().unwrap()
        };
        let (first, second) = (prompt_of_fork().await, prompt_of_fork().await);
        app.database.execute("UPDATE runs SET transcript = NULL, reasoning = NULL").await;
        assert_eq!([&second, &prompt_of_fork().await], [&first; 2], "{kind}");
        assert!(first.to_string().contains("private-call"));
    }
    assert_eq!(app.database.number("SELECT count(transcript) FROM runs").await, 3);
    assert!(!is_in(&app.database.dump().await, "private-"));
}

#[tokio::test]
async fn a_fork_has_nothing_of_its_sibling_and_outlasts_it() {
    let (app, _server, model) = setup([say("Yes.")]).await;
    let root = run(&app, json!({"instructions": "Root rules.", "input": "Root input."})).await;
    let other = json!({"instructions": "Sibling rules.", "input": "Sibling input.", "disabled_tools": ["s.echo"]});
    let sibling = go_on(&app, root.clone(), 1, other).await;
    let child = go_on(&app, sibling.clone(), 1, json!({})).await;
    let fork = go_on(&app, root, 1, json!({})).await;
    for run in [child, sibling] {
        app.delete(&format!("/v1/runs/{}", text(&run["id"]))).await.expect(204);
    }

    go_on(&app, fork, 1, json!({})).await;
    let prompt = model.requests().pop().unwrap().to_string();
    let has = ["Root rules.", "Root input.", "s__echo", "Sibling"].map(|words| prompt.contains(words));
    assert_eq!(has, [true, true, true, false]);
}

#[tokio::test]
async fn a_run_that_waits_for_an_approval_finds_the_tools_of_an_earlier_run_again() {
    let (app, server, _model) = setup([say("Yes."), call(&[("s__count", "")]), say("Done.")]).await;
    let first = run(&app, json!({"auto_execute": false})).await;
    let waiting = run(&app, json!({"previous_run": first["id"]})).await;
    app.answer(&waiting["actions"][0], json!({"approve": true})).await.ok();
    assert_eq!(app.run_reaching(&waiting, "completed").await["output_text"], "Done.");
    assert_eq!(server.executions(), 1);
}
