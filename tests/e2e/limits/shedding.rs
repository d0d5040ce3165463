//! An overloaded node refuses requests, and says why.

use futures_util::future::select_all;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    sync::watch,
};
use toolway_tests::fixture::model::{Model, call, say, turn_of};

use crate::support::*;

#[tokio::test]
async fn a_full_node_still_answers_its_probes_and_its_operator() {
    let app = App::with(&[("TOOLWAY_MAX_REQUESTS", "2")]).await;
    let second = app.node.tenant("second").await;
    let third = app.node.tenant("third").await;
    let streams = [app.stream("GET", "/v1/events", "").await, second.stream("GET", "/v1/events", "").await];

    third.get("/v1/tools").await.problem(503, "overloaded", "other work holds 2 of this node's 2 requests");
    app.get("/readyz").await.ok();
    app.node.operator().get("/v1/tenants").await.ok();
    assert_eq!(app.node.metric("toolway_requests_in_flight").await, Some(2.0));
    drop(streams);
    until("there is room", async || third.get("/v1/tools").await.status == 200).await;
}

#[tokio::test]
async fn a_tenants_unfinished_bodies_fill_only_its_own_share_of_memory() {
    const BODY: usize = 8 * 1024 * 1024;
    let app = App::start().await;
    let demo = json!({"builtin": "demo"});
    let neighbour = app.node.tenant("neighbour").await;
    let head = format!(
        "POST /v1/servers/s/tools/t HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {}\r\nContent-Length: {BODY}\r\n\r\n",
        app.token()
    );
    let almost_all = head + &" ".repeat(BODY - 1);
    let mut uploads = Vec::new();
    // This is one more than the limit allows.
    for _ in 0..49 {
        let mut upload = TcpStream::connect(app.node.url.trim_start_matches("http://")).await.unwrap();
        upload.write_all(almost_all.as_bytes()).await.unwrap();
        uploads.push(upload);
    }
    let answers = uploads.iter_mut().map(|upload| {
        Box::pin(async {
            let mut answer = Vec::new();
            BufReader::new(upload).read_until(b'}', &mut answer).await.unwrap();
            String::from_utf8(answer).unwrap()
        })
    });
    let (refusal, ..) = select_all(answers).await;
    assert!(refusal.starts_with("HTTP/1.1 503") && refusal.contains("of this node's 536870912 bytes"), "{refusal}");
    let large = format!("{demo}{}", " ".repeat(1_000_000));
    neighbour.put("/v1/servers/s", &large).await.expect(201);
    drop(uploads);
    until("all are gone", async || app.node.metric("toolway_requests_in_flight").await == Some(0.0)).await;
    app.put("/v1/servers/s", &large).await.expect(201);
}

#[tokio::test]
async fn a_tenants_runs_take_only_its_share_of_the_database() {
    const HOLD: &str = "CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NULL; END';
        CREATE TRIGGER hold BEFORE INSERT ON calls EXECUTE FUNCTION hold(); SELECT pg_advisory_lock(1)";
    let app = App::start().await;
    let (release, released) = watch::channel(false);
    let server = app.fixture("s", json!({}), json!({})).await;
    let neighbour = app.node.tenant("neighbour").await;
    // No run gets to its call before all have started.
    let model = Model::start(move |request, _| {
        let turn = if turn_of(request) == 0 { call(&[("s__count", "{}")]) } else { say("Done.") };
        turn.response_after(request, &released)
    })
    .await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    let mut blocker = app.database.superuser().await;
    sqlx::raw_sql(HOLD).execute(&mut blocker).await.unwrap();
    let start =
        async |_| app.post("/v1/runs", json!({"model": "p/m", "input": "Go.", "background": true})).await.expect(202);
    let runs = join_all((0..10).map(start)).await;
    until("all have asked the model", async || model.requests().len() == 10).await;
    release.send_replace(true);
    until("three of the five shared connections wait", async || app.database.waiting_for_locks().await >= 3).await;
    neighbour.get("/v1/runs").await.ok();
    assert_eq!(app.database.waiting_for_locks().await, 3);
    drop(blocker);
    join_all(runs.iter().map(|run| app.run_reaching(run, "completed"))).await;
    assert_eq!(server.executions(), 10);
}
