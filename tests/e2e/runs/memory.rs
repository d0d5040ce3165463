//! What runs and their readers hold counts against the node's budget of bytes.

use tokio::{io::AsyncWriteExt, net::TcpSocket, sync::watch};
use toolway_tests::fixture::model::{call, delta, ending as ending_of_turn, events, say, stalling, turn_of};

use super::*;

const MIB: usize = 1024 * 1024;
const BUDGET: usize = 64 * MIB;
const SMALL_NODE: [(&str, &str); 2] =
    [("TOOLWAY_MAX_BUFFERED_BYTES", "67108864"), ("TOOLWAY_MAX_RESULT_BYTES", "8388608")];

async fn held(node: &Node) -> usize {
    node.metric("toolway_buffered_bytes").await.unwrap() as usize
}

/// A model that answers once its gate is open.
async fn gated_model() -> (Model, watch::Sender<bool>) {
    let (gate, is_open) = watch::channel(true);
    (Model::start(move |request, _| say("Yes.").response_after(request, &is_open)).await, gate)
}

/// Makes a conversation of 8 MiB, for which a small node has room only once. Returns the options that continue it.
async fn long_conversation(api: &Api) -> Value {
    let mut last = Value::Null;
    for _ in 0..2 {
        last = run(api, json!({"previous_run": last["id"], "input": "x".repeat(4 * MIB), "servers": []})).await;
    }
    json!({"previous_run": last["id"], "background": true})
}

/// A model that asks for five results of this size.
async fn model_with_results(bytes: usize) -> Model {
    let arguments = json!({"bytes": bytes}).to_string();
    Model::scripted([call(&[("s__big", arguments.as_str()); 5]), say("Done.")]).await
}

#[tokio::test]
async fn streams_that_are_not_read_stay_within_the_budget_and_lose_nothing() {
    let model = model_with_results(2 * MIB).await;
    let (app, _server) = with_model(App::with(&SMALL_NODE).await, &model).await;
    let ended = run(&app, json!({})).await;
    assert_eq!(statuses(&ended), ["succeeded"; 5]);
    let path = format!("/v1/runs/{}/events", text(&ended["id"]));
    let patient = app.stream("GET", &path, "").await;

    let peak = || if cfg!(target_os = "linux") { memory(app.node.pid(), "VmHWM") as usize } else { 0 };
    let peak_before = peak();
    let request = format!("GET {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {}\r\n\r\n", app.token());
    let mut unread = Vec::new();
    for _ in 0..60 {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_recv_buffer_size(4096).unwrap();
        let mut stream = socket.connect(app.node.url["http://".len()..].parse().unwrap()).await.unwrap();
        stream.write_all(request.as_bytes()).await.unwrap();
        unread.push(stream);
    }
    until("the streams have filled their share", async || held(&app.node).await > BUDGET / 2).await;
    let other = app.node.tenant("globex").await;
    other.put("/v1/providers/p", model.provider()).await.expect(201);
    assert_eq!(ending(&run(&other, json!({})).await), ("completed", "answered"));
    assert!(held(&app.node).await <= BUDGET);
    assert!(peak() - peak_before <= BUDGET, "{} MiB", (peak() - peak_before) / MIB);

    drop(unread);
    let events = patient.rest().await;
    assert!(events.iter().map(|event| event.id.unwrap()).eq(1..=events.len() as u64));
    assert_eq!(events.last().unwrap().data, ended);
    until("the bytes are given back", async || held(&app.node).await == 0).await;
}

#[tokio::test]
async fn a_run_for_which_there_is_no_room_is_refused_and_not_stored() {
    let (model, gate) = gated_model().await;
    let (app, _server) = with_model(App::with(&SMALL_NODE).await, &model).await;
    let next = request(long_conversation(&app).await);
    until("the earlier runs hold nothing", async || held(&app.node).await == 0).await;
    gate.send_replace(false);

    let (accepted, refused): (Vec<_>, Vec<_>) =
        join_all((0..8).map(|_| app.post("/v1/runs", &next))).await.into_iter().partition(|reply| reply.status == 202);
    for reply in non_empty(&refused) {
        reply.problem(503, "overloaded", "memory");
    }
    assert_eq!(app.database.number("SELECT count(*) FROM runs").await, 2 + accepted.len() as i64);

    gate.send_replace(true);
    for reply in non_empty(&accepted) {
        app.run_reaching(&reply.expect(202), "completed").await;
    }
}

#[tokio::test]
async fn accepted_runs_take_turns_and_one_that_waits_can_be_cancelled() {
    let (model, gate) = gated_model().await;
    let (app, _server) = with_model(App::with(&SMALL_NODE).await, &model).await;
    let api_node = Node::start(&app.database.url(), &[("TOOLWAY_ROLE", "api")]).await;
    let api = app.at(&api_node.url);
    let next = request(long_conversation(&app).await);
    gate.send_replace(false);

    let mut runs = vec![api.post("/v1/runs", &next).await.expect(202)];
    until("the first asks the model", async || model.request_count() == 3).await;
    for _ in 0..3 {
        runs.push(api.post("/v1/runs", &next).await.expect(202));
    }
    let running = "SELECT count(*) FROM runs WHERE status = 'running'";
    until("the worker has claimed all", async || app.database.number(running).await == 4).await;
    let cancelled = runs.pop().unwrap();
    api.post(&format!("/v1/runs/{}/cancel", text(&cancelled["id"])), "").await.ok();
    api.run_reaching(&cancelled, "cancelled").await;
    assert_eq!(model.request_count(), 3);

    gate.send_replace(true);
    for run in runs {
        api.run_reaching(&run, "completed").await;
    }
    assert_eq!(app.database.number("SELECT sum(attempts) FROM runs").await, 0);
    until("the bytes are given back", async || held(&app.node).await == 0).await;
}

#[tokio::test]
async fn a_run_that_has_no_room_for_a_result_waits_without_its_journal() {
    let (gate, is_open) = watch::channel(true);
    let model = Model::start(move |request, _| match request["model"].as_str() {
        Some("caller") if turn_of(request) == 0 => call(&[("s__big", r#"{"bytes": 5000000}"#)]).response(request),
        Some("caller") => say("Done.").response(request),
        _ => say("Yes.").response_after(request, &is_open),
    })
    .await;
    let (app, server) = with_model(App::with(&SMALL_NODE).await, &model).await;
    let next = request(long_conversation(&app).await);
    until("the earlier runs hold nothing", async || held(&app.node).await == 0).await;
    gate.send_replace(false);
    let hog = app.post("/v1/runs", next).await.expect(202);
    until("the long run asks the model", async || model.request_count() == 3).await;
    let of_hog = held(&app.node).await;
    assert!(of_hog > BUDGET / 2);

    let caller = app.post("/v1/runs", request(json!({"model": "p/caller", "background": true}))).await.expect(202);
    let succeeded = "SELECT count(*) FROM calls WHERE status = 'succeeded'";
    until("the result is stored", async || app.database.number(succeeded).await == 1).await;
    until("the waiting run holds nothing", async || held(&app.node).await <= of_hog).await;
    assert_eq!(app.database.number("SELECT count(*) FROM run_events WHERE type = 'tool_call.completed'").await, 0);

    gate.send_replace(true);
    let ended = "SELECT count(*) FROM runs WHERE status = 'completed'";
    until("all runs have ended", async || app.database.number(ended).await == 4).await;
    app.run_reaching(&hog, "completed").await;
    assert_eq!(app.run_reaching(&caller, "completed").await["output_text"], "Done.");
    assert_eq!(server.seen("tools/call").len(), 1);
}

#[tokio::test]
async fn a_conversation_that_could_never_fit_is_refused_or_fails_with_the_reason() {
    let (model, _gate) = gated_model().await;
    let (app, _server) = with_model(App::with(&SMALL_NODE).await, &model).await;
    let api_node = Node::start(&app.database.url(), &[("TOOLWAY_ROLE", "api")]).await;
    let previous = long_conversation(&app).await["previous_run"].take();
    let too_long = json!({"previous_run": previous, "input": "x".repeat(5 * MIB)});

    app.post("/v1/runs", request(too_long.clone())).await.problem(413, "too_large", "a run may have 48 MiB");
    let failed = run(&app.at(&api_node.url), too_long).await;
    assert_eq!(ending(&failed), ("failed", "too_large"));
    assert!(text(&failed["error"]["detail"]).contains("start a new conversation"));
}

#[tokio::test]
async fn a_read_without_room_is_refused_unless_it_waits() {
    let (model, gate) = gated_model().await;
    let (app, _server) = with_model(App::with(&SMALL_NODE).await, &model).await;
    let stored = app.with("Idempotency-Key", "k").call("s.big", json!({"bytes": 8 * MIB})).await;
    let call = format!("/v1/calls/{}", stored.header("toolway-call-id").unwrap());
    let next = request(long_conversation(&app).await);
    until("the earlier runs hold nothing", async || held(&app.node).await == 0).await;
    gate.send_replace(false);
    let hog = app.post("/v1/runs", &next).await.expect(202);
    app.post("/v1/runs", request(json!({"input": "x".repeat(2 * MIB), "background": true}))).await.expect(202);

    app.get(&call).await.problem(503, "overloaded", "memory");
    app.get(&format!("/v1/runs/{}", text(&next["previous_run"]))).await.problem(503, "overloaded", "memory");
    let release = async {
        app.get(&format!("/v1/runs/{}", text(&hog["id"]))).await.ok();
        gate.send_replace(true);
    };
    let waiting = format!("{call}?wait=100");
    assert_eq!(tokio::join!(app.get(&waiting), release).0.ok()["status"], "succeeded");
}

#[tokio::test]
async fn a_page_of_long_runs_is_cut_short_and_its_cursor_finds_the_rest() {
    let model = model_with_results(60_000).await;
    let (app, _server) = with_model(App::start().await, &model).await;
    for _ in 0..3 {
        run(&app, json!({})).await;
    }
    // A model would take long to stream an answer of 3 MB.
    app.database
        .execute("UPDATE runs SET summary = convert_to('{\"output_text\":\"' || repeat('x', 3000000) || '\"}', 'UTF8')")
        .await;

    let first = app.get("/v1/runs").await.ok();
    let rest = app.get(&format!("/v1/runs?cursor={}", text(&first["next_cursor"]))).await.ok();
    let lengths = [&first, &rest].map(|page| page["data"].as_array().unwrap().len());
    assert_eq!((lengths, &rest["next_cursor"]), ([2, 1], &Value::Null));
}

/// A model whose turn is this many pieces of 256 KiB.
async fn wordy_model(pieces: usize) -> Model {
    let piece = delta(json!({"content": "x".repeat(MIB / 4)}));
    Model::start(move |_, _| events(std::iter::repeat_n(piece.clone(), pieces).chain(ending_of_turn("stop")))).await
}

/// Holds this many MiB of the tenant's memory, as the arguments of calls that last until their server releases them.
async fn fill_memory(app: &App, server: &Fixture, mib: usize) {
    let arguments = json!({"filler": "x".repeat(MIB)});
    for _ in 0..mib {
        app.with("Prefer", "respond-async").call("s.held", &arguments).await.expect(202);
    }
    until("the calls have arrived", async || server.executions() as usize == mib).await;
}

#[tokio::test]
async fn a_turn_without_room_is_discarded_and_asked_for_again_once_there_is_room() {
    let model = wordy_model(16).await;
    let (app, server) = with_model(App::with(&SMALL_NODE).await, &model).await;
    fill_memory(&app, &server, 44).await;

    let run = app.post("/v1/runs", request(json!({"background": true, "servers": []}))).await.expect(202);
    let discarded = "SELECT count(*) FROM run_events WHERE type = 'message.discarded'";
    until("the turn is discarded", async || app.database.number(discarded).await == 1).await;
    assert_eq!(model.request_count(), 1);

    server.release.send_replace(true);
    // Until the held calls have ended, there is no room to read the run either.
    let ended = "SELECT count(*) FROM runs WHERE finished_at IS NOT NULL";
    until("the run has ended", async || app.database.number(ended).await == 1).await;
    assert_eq!(text(&app.run_reaching(&run, "completed").await["output_text"]).len(), 4 * MIB);
    assert_eq!(model.request_count(), 2);
}

#[tokio::test]
async fn each_chat_stream_counts_its_own_copy_of_the_turn() {
    let model = Model::start(|_, _| stalling(&"x".repeat(2 * MIB))).await;
    let (app, _server) = with_model(App::start().await, &model).await;
    let chat = json!({"model": "p/m", "messages": [{"role": "user", "content": "Go."}], "stream": true});
    let read_turn = async || {
        let request = app.with("Idempotency-Key", "k").request("POST", "/v1/chat/completions");
        let mut response = request.body(chat.to_string()).send().await.unwrap();
        let mut length = 0;
        while length < 2 * MIB {
            length += response.chunk().await.unwrap().unwrap().len();
        }
        response
    };
    let _first = read_turn().await;

    // The run itself holds three copies at the most.
    let mut others = Vec::new();
    for _ in 0..10 {
        others.push(read_turn().await);
    }
    assert!(held(&app.node).await > 20 * MIB);

    drop(others);
    until("their copies are given back", async || held(&app.node).await < 10 * MIB).await;
}
