//! Audit, usage, retention and erasure.

use toolway_tests::fixture::model::{Model, call, say};

use crate::{isolation, support::*};

async fn rows(api: &Api, path: &str, fields: &str) -> Value {
    api.get(path).await.ok()["data"].as_array().unwrap().iter().map(|row| pick(row, fields)).collect()
}

#[tokio::test]
async fn the_audit_log_names_who_changed_which_fields_and_no_value() {
    let app = App::start().await;
    let server = json!({"url": "http://127.0.0.1/unused", "auth": {"type": "bearer", "per_user": true}});
    let key = app.column("/v1/keys", "id").await.remove(0);
    for _ in 0..2 {
        app.put("/v1/servers/s", &server).await;
    }
    app.operator().patch("/v1/servers/s", json!({"timeout_seconds": 5, "auth": {"token": "t"}})).await.ok();
    app.put("/v1/servers/s", json!({"builtin": "none"})).await.expect(400);
    let alice = app.new_token(json!({"user": "alice"})).await;
    alice.put("/v1/servers/s/credential", json!({"token": "t"})).await.expect(201);
    let expected = json!([
        ["credential.stored", format!("token:{}", text(&key)), "alice", []],
        ["server.updated", "operator", null, ["auth", "timeout_seconds"]],
        ["server.created", key, null, []],
    ]);
    assert_eq!(rows(&app, "/v1/audit?target=s", "action actor user fields").await, expected);
    assert_eq!(app.user("alice").column("/v1/audit", "action").await, ["credential.stored", "token.created"]);

    let operator = app.node.operator();
    app.node.tenant("rival").await;
    assert_eq!(operator.column("/v1/audit?action=tenant.created", "tenant").await, ["rival", "acme"]);
    operator.delete("/v1/tenants/rival").await.expect(204);
    assert_eq!(rows(&operator, "/v1/audit?target=rival", "action tenant").await, json!([["tenant.deleted", null]]));

    let mut paged = Vec::new();
    let mut cursor = String::new();
    loop {
        let page = app.get(&format!("/v1/audit?limit=2{cursor}")).await.ok();
        paged.extend(page["data"].as_array().unwrap().iter().map(|entry| entry["id"].clone()));
        let Some(next) = page["next_cursor"].as_str() else { break };
        cursor = format!("&cursor={next}");
    }
    assert_eq!(paged, app.column("/v1/audit", "id").await);
}

#[tokio::test]
async fn a_change_that_cannot_be_audited_is_not_made() {
    let app = App::start().await;
    app.database.execute("ALTER TABLE audit ADD CHECK (false) NOT VALID").await;
    app.put("/v1/servers/s", json!({"builtin": "demo"})).await.expect(500);
    app.get("/v1/servers/s").await.expect(404);
}

#[tokio::test]
async fn usage_counts_every_call_and_token_once_by_day_server_user_and_model() {
    let mut app = App::start().await;
    let model = Model::scripted([call(&[("s__count", "")]), say("Done.")]).await;
    let _server = app.fixture("s", json!({}), json!({})).await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    let alice = app.user("alice");
    let bob = app.user("bob");
    alice.post("/v1/runs", json!({"model": "p/m", "input": "Go."})).await.ok();
    alice.call("s.refuse", "").await.expect(502);
    for _ in 0..2 {
        bob.call("s.count", "").await.ok();
        bob.with("Idempotency-Key", "k").call("s.count", "").await.ok();
    }
    let expected =
        json!([["alice", null, "p/m", 0, 0, 30], ["alice", "s", null, 2, 1, 0], ["bob", "s", null, 3, 0, 0]]);
    let path = "/v1/usage?group_by=user,server,model";
    let fields = "user server model calls failed_calls total_tokens";
    assert_eq!(rows(&app, path, fields).await, expected);

    app.restart(Signal::TERM).await;
    until("the rows are folded", async || {
        app.database.number("SELECT count(*) FROM usage WHERE NOT is_total").await == 0
    })
    .await;
    assert_eq!(rows(&app, path, fields).await, expected);
    app.database.execute("UPDATE usage SET day = '2100-01-01' WHERE end_user = 'bob'").await;
    assert_eq!(rows(&app, "/v1/usage?since=2100-01-01", "day calls").await, json!([["2100-01-01", 3]]));
    assert_eq!(rows(&app, "/v1/usage?until=2100-01-01&group_by=", "calls").await, json!([[2]]));
    assert_eq!(rows(&app.user("bob"), "/v1/usage?group_by=", "calls").await, json!([[3]]));
    assert_eq!(rows(&app.node.operator(), "/v1/usage?group_by=tenant", "tenant calls").await, json!([["acme", 5]]));
    let cursor = app.get(&format!("{path}&limit=2")).await.ok()["next_cursor"].take();
    assert_eq!(rows(&app, &format!("{path}&cursor={}", text(&cursor)), fields).await, json!([expected[2]]));
    app.get("/v1/usage?group_by=colour").await.problem(400, "invalid_request", "day, tenant");
}

#[tokio::test]
async fn old_records_go_in_batches_and_those_still_due_stay() {
    let mut app = App::start().await;
    app.database
        .execute(
            "INSERT INTO audit SELECT tenant_id, 'old' || n, '', 'operator', 'a', 't', '{}', now() - interval '401 days'
                 FROM tenants, generate_series(1, 25000) n WHERE name = 'acme';
             UPDATE audit SET created_at = now() - interval '399 days' WHERE id = 'old1';
             INSERT INTO usage (tenant_id, day, end_user, calls)
                 SELECT tenant_id, current_date - age, '', age FROM tenants, unnest(ARRAY[399, 401]) age WHERE name = 'acme';
             INSERT INTO deliveries (tenant_id, id, end_user, webhook_id, is_shared, payload, due_at, created_at)
                 SELECT tenant_id, age, '', 'w', false, '', NULL, now() - make_interval(days => age)
                 FROM tenants, unnest(ARRAY[29, 31]) age WHERE name = 'acme';
             CREATE TABLE batches (size bigint); GRANT INSERT ON batches TO PUBLIC;
             CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
                 $$ BEGIN INSERT INTO batches SELECT count(*) FROM gone; RETURN NULL; END $$;
             CREATE TRIGGER note AFTER DELETE ON audit REFERENCING OLD TABLE AS gone EXECUTE FUNCTION note()",
        )
        .await;
    app.restart(Signal::TERM).await;
    until("usage is swept", async || app.column("/v1/usage", "calls").await == [399]).await;
    let deliveries = "SELECT count(*) FROM deliveries";
    until("the deliveries are swept too", async || app.database.number(deliveries).await < 2).await;
    assert_eq!(app.column("/v1/audit?action=a", "id").await, ["old1"]);
    assert_eq!(app.database.number("SELECT max(size) FROM batches").await, 10_000);
    assert_eq!(app.database.number("SELECT sum(id::integer) FROM deliveries").await, 29);
}

#[tokio::test]
async fn erasing_a_user_leaves_no_trace_of_them_on_any_node_and_spares_all_others() {
    let app = App::start().await;
    let _peers = isolation::populate(&app, &["alice", "bob"]).await;
    let other = app.another_node().await;
    app.node.operator().delete("/v1/tenants/rival").await.expect(204);
    let key = app.new_key(json!({"user": "alice"})).await.at(&other.url);
    key.call("s.count", "").await.ok();
    assert_eq!(key.column("/v1/calls?tool=count", "user").await, ["alice"]);
    let total = async || app.column("/v1/usage?group_by=", "calls").await;
    let calls = total().await;
    let bobs = app.column("/v1/calls?user=bob", "id").await;
    assert!(!calls.is_empty() && !bobs.is_empty());

    for _ in 0..2 {
        app.delete("/v1/users/alice").await.expect(204);
    }
    let dump = app.database.dump().await;
    assert!(dump.contains("bob") && !dump.contains("alice"));
    until("her key and sessions are gone", async || {
        key.get("/v1/calls").await.status == 401
            && app.api.at(&other.url).column("/v1/sessions?user=alice", "id").await.is_empty()
    })
    .await;
    assert_eq!((total().await, app.column("/v1/calls?user=bob", "id").await), (calls, bobs));
    app.user("bob").call("s.whoami", "").await.ok();
    app.user("alice").call("s.whoami", "").await.expect(424);
}

#[tokio::test]
async fn a_call_is_logged_while_its_tenant_is_being_changed_and_with_a_short_error() {
    let app = App::start().await;
    let schema = json!({"type": "object", "additionalProperties": {"type": "number"}});
    let _server = app.fixture("s", json!({"tools": [{"name": "strict", "inputSchema": schema}]}), json!({})).await;
    let mut changing = app.database.superuser().await;
    let change = "BEGIN; UPDATE tenants SET issuer = 'i', audience = 'a' WHERE name = 'acme'";
    sqlx::raw_sql(change).execute(&mut changing).await.unwrap();
    app.call("s.strict", json!({"k".repeat(100_000): "text"})).await.expect(422);
    let errors = app.column("/v1/calls", "error").await;
    assert!(matches!(&errors[..], [error] if error["code"] == "invalid_arguments" && error.to_string().len() < 3000));
}

#[tokio::test]
async fn a_call_whose_logging_is_being_retried_is_erased_with_its_user() {
    let app = App::start().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    app.database.execute(REFUSE_CALL_LOG).await;
    for user in ["erased", "spared"] {
        app.user(user).call("demo.now", "").await.ok();
    }
    until("a write has failed", async || app.node.log().contains("the database is unavailable")).await;
    app.delete("/v1/users/erased").await.expect(204);
    app.database.execute("DROP TRIGGER refuse ON call_log").await;
    until("the other's is logged", async || app.column("/v1/calls", "user").await.contains(&json!("spared"))).await;
    assert_eq!(app.column("/v1/calls", "user").await, ["spared"]);
}

#[tokio::test]
async fn the_log_does_not_name_a_user_who_is_erased() {
    let app = App::start().await;
    app.delete("/v1/users/forgotten-one").await.expect(204);
    until("the request is in the log", async || app.node.log().contains("/v1/users/{user}")).await;
    for mistyped in ["/v1/users/forgotten-one/", "/v1/user/forgotten-one/tokens", "/users/forgotten-one"] {
        app.delete(mistyped).await.expect(404);
    }
    until("those are in the log too", async || app.node.log().matches("/…").count() == 3).await;
    assert!(!app.node.log().contains("forgotten-one"));
}

#[tokio::test]
async fn a_page_of_calls_with_two_filters_reads_no_more_than_a_page() {
    let mut app = App::start().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    let fill = "SET session_replication_role = replica;
        INSERT INTO call_log (tenant_id, id, end_user, server, tool, status, created_at, finished_at)
        SELECT tenant_id, first_call_id(now()) || lpad(n::text, 18, '0'), 'u' || n % 1000, 's' || n % 20, 't' || n % 40,
               'succeeded', now(), now() FROM definitions, generate_series(1, 60000) AS n;
        ANALYZE call_log";
    app.database.execute(fill).await;
    assert_eq!(app.column("/v1/calls?server=s7&tool=t7&limit=50", "tool").await, ["t7"; 50]);
    app.node.end(Signal::TERM).await;
    let read = "SELECT sum(idx_tup_read)::bigint FROM pg_stat_user_indexes WHERE starts_with(relname, 'call_log')";
    let entries = app.database.statistic(read).await;
    assert!((50..100).contains(&entries), "{entries} of 1,500 matches were read");
}
