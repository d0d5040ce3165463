//! Under load, calls share rows of the log. Nobody who uses the API can tell.

use std::collections::BTreeMap;

use crate::support::*;

const CALLS: usize = 300;

/// Makes calls of two tools for two users while the log cannot be written, so that they are written together. Returns
/// the request id, tool and user of each by its id.
async fn burst(app: &App) -> BTreeMap<String, Value> {
    let _server = app.fixture("s", json!({}), json!({})).await;
    app.get("/v1/tools").await.ok();
    app.database.execute(REFUSE_CALL_LOG).await;
    let call = async |number: usize| {
        let (tool, user) = (["echo", "count"][number % 2], ["ann", "bob", "bob"][number % 3]);
        let request_id = format!("\"{number}\\");
        let api = app.with("X-Request-Id", &request_id).with("Toolway-User", user);
        let reply = api.call(&format!("s.{tool}"), "").await;
        reply.ok();
        (reply.header("toolway-call-id").unwrap().to_owned(), json!([request_id, tool, user]))
    };
    let mut calls = BTreeMap::new();
    for first in (0..CALLS).step_by(50) {
        calls.extend(join_all((first..first + 50).map(call)).await);
    }
    app.database.execute("DROP TRIGGER refuse ON call_log").await;
    let logged = async || app.database.number("SELECT count(*) FROM plain_calls").await;
    until("every call is logged", async || logged().await == CALLS as i64).await;
    assert!(app.database.number("SELECT count(*) FROM call_log").await < CALLS as i64, "no calls share a row");
    calls
}

/// Every page of a list, seven calls at a time.
async fn list_all(api: &Api, query: &str) -> Vec<Value> {
    let (mut calls, mut cursor) = (Vec::new(), String::new());
    loop {
        let page = api.get(&format!("/v1/calls?limit=7{query}{cursor}")).await.ok();
        calls.extend(page["data"].as_array().unwrap().iter().cloned());
        let Some(next) = page["next_cursor"].as_str() else { return calls };
        cursor = format!("&cursor={next}");
    }
}

fn ids<'a>(calls: impl IntoIterator<Item = &'a Value>) -> Vec<&'a str> {
    calls.into_iter().map(|call| call["id"].as_str().unwrap()).collect()
}

#[tokio::test]
async fn each_call_is_listed_once_in_order_and_can_be_read() {
    let app = App::start().await;
    let made = burst(&app).await;
    let listed = list_all(&app, "").await;
    assert_eq!(ids(&listed), made.keys().rev().collect::<Vec<_>>());
    for call in &listed {
        let id = call["id"].as_str().unwrap();
        assert_eq!(pick(call, "request_id tool user"), made[id]);
        assert_eq!(app.get(&format!("/v1/calls/{id}")).await.ok(), *call);
    }
    assert_eq!(app.get("/v1/usage?group_by=tenant").await.ok()["data"][0]["calls"], CALLS);

    let call = &listed[CALLS / 2];
    let in_view = sqlx::query_scalar::<_, i64>(
        "SELECT count(*) FROM plain_calls
         WHERE (id, request_id, created_at, finished_at) = ($1, $2, $3::timestamptz, $4::timestamptz)",
    );
    let in_view = ["id", "request_id", "created_at", "finished_at"]
        .iter()
        .fold(in_view, |query, name| query.bind(text(&call[name])));
    assert_eq!(in_view.fetch_one(&mut app.database.superuser().await).await.unwrap(), 1);
}

#[tokio::test]
async fn filters_and_times_choose_calls_and_not_rows() {
    let app = App::start().await;
    burst(&app).await;
    let all = list_all(&app, "").await;
    let expected = all.iter().filter(|call| call["tool"] == "echo" && call["user"] == "bob");
    assert_eq!(ids(&list_all(&app, "&tool=echo&user=bob").await), ids(expected));

    let time_of = |call: &Value| call["id"].as_str().unwrap()[..19].to_owned();
    for (newest, oldest) in [(10, 11), (40, 140), (0, CALLS - 1)] {
        let [until, since] = [newest, oldest].map(|place| text(&all[place]["created_at"]));
        let range = time_of(&all[oldest])..time_of(&all[newest]);
        let expected = all.iter().filter(|call| range.contains(&time_of(call)));
        assert_eq!(ids(&list_all(&app, &format!("&since={since}&until={until}")).await), ids(expected));
    }
}

#[tokio::test]
async fn a_user_sees_and_loses_only_their_own_calls() {
    let app = App::start().await;
    let made = burst(&app).await;
    let of_user = |user: &str| made.iter().rev().filter(|(_, it)| it[2] == user).map(|(id, _)| id).collect::<Vec<_>>();
    let ann = app.new_token(json!({"user": "ann"})).await;
    assert_eq!(ids(&list_all(&ann, "").await), of_user("ann"));
    for id in of_user("bob").iter().step_by(10) {
        ann.get(&format!("/v1/calls/{id}")).await.expect(404);
    }

    app.delete("/v1/users/bob").await.expect(204);
    assert_eq!(ids(&list_all(&app, "").await), of_user("ann"));
}
