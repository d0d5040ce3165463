//! Rules that ask a service of the tenant's.

use std::sync::{Arc, Mutex};

use axum::{Router, http::HeaderMap, response::IntoResponse};
use toolway_tests::fixture::scripted::Seen;

use super::*;

struct Hook {
    served: Served,
    requests: Arc<Mutex<Vec<Seen>>>,
}

impl Hook {
    /// Starts a hook that answers each request's JSON with `answer`.
    async fn start<R: IntoResponse>(answer: impl Fn(&Value) -> R + Clone + Send + Sync + 'static) -> Self {
        let requests = Arc::<Mutex<Vec<_>>>::default();
        let received = requests.clone();
        let receive = async move |headers: HeaderMap, body: String| {
            let seen = Seen::new(body, "", headers, String::new());
            received.lock().unwrap().push(seen.clone());
            answer(&seen.json).into_response()
        };
        Self { served: Served::start(Router::new().fallback(receive)).await, requests }
    }

    async fn answering(answer: Value) -> Self {
        Self::start(move |_| answer.to_string()).await
    }

    fn rule(&self, settings: Value) -> Value {
        merged(json!({"tools": ["shop.*"], "effect": "hook", "url": self.served.url("/check")}), settings)
    }

    fn requests(&self) -> Vec<Seen> {
        self.requests.lock().unwrap().clone()
    }
}

fn on_result() -> Value {
    json!({"on": ["result"]})
}

#[tokio::test]
async fn a_hook_is_told_of_the_call_as_it_will_be_sent_and_of_its_redacted_result() {
    let (app, _shop, _model) = setup().await;
    let hook = Hook::answering(json!({"decision": "allow"})).await;
    app.add_server("support", support_toolset()).await;
    add_rule(&app, "guard", hook.rule(json!({"on": ["call", "result"]}))).await;
    add_rule(&app, "cards", json!({"tools": ["*"], "effect": "redact", "detect": ["card_number"]})).await;
    let reply = as_customer(&app, "c1").user("alice").call("support.my_orders", json!({"region": CARD})).await;

    let call = json!({
        "rule": "guard", "call_id": reply.header("toolway-call-id"), "run_id": null,
        "server": "shop", "tool": "orders", "toolset": "support", "annotations": {"readOnlyHint": true},
        "arguments": {"region": CARD, "customer_id": "c1"}, "user": "alice", "attributes": {"customer_id": "c1"},
    });
    let told: Vec<_> = hook.requests().iter().map(|request| pick(&request.json, "type tenant data")).collect();
    assert_eq!(
        told,
        [json!(["call", "acme", call]), json!(["result", "acme", merged(call, json!({"result": reply.ok()}))])]
    );
    assert_eq!(reply.ok()["structuredContent"]["region"], "[redacted]");
}

#[tokio::test]
async fn a_hook_hears_of_a_call_once_however_the_call_is_made() {
    let (fleet, _shop, model) = setup_cluster().await;
    let hook = Hook::answering(json!({"decision": "allow"})).await;
    fleet.set("PUT", "/v1/rules/guard", hook.rule(json!({"on": ["call", "result"]}))).await;
    in_every_way(&fleet, &model, "shop.echo", "{}").await;
    let types: Vec<_> = hook.requests().iter().map(|request| request.json["type"].clone()).collect();
    assert_eq!(types, ["call", "result"].repeat(WAYS));
}

#[tokio::test]
async fn a_hook_hears_once_of_a_key_that_many_requests_bring_at_once() {
    let (app, shop, _model) = setup().await;
    let hook = Hook::answering(json!({"decision": "allow"})).await;
    add_rule(&app, "guard", hook.rule(json!({}))).await;
    let waiting = app.with("Idempotency-Key", "waiting");
    let detached = app.with("Idempotency-Key", "detached").with("Prefer", "respond-async");
    for api in [waiting, detached] {
        let replies = join_all((0..16).map(|_| api.call("shop.echo", "{}"))).await;
        app.ended(&replies[0].header("toolway-call-id").unwrap().into()).await;
    }
    assert_eq!((hook.requests().len(), arguments_seen(&shop).len()), (2, 2));
}

#[tokio::test]
async fn a_hook_is_not_asked_again_about_a_call_that_waits_for_approval() {
    let (mut app, shop, model) = setup().await;
    let answer = json!({"decision": "require_approval", "message": "Looks odd.", "arguments": {"checked": true}});
    let hook = Hook::answering(answer).await;
    add_rule(&app, "guard", hook.rule(json!({}))).await;
    for (way, told) in in_every_way(&app, &model, "shop.echo", "{}").await {
        assert!(told.contains("Looks odd."), "{way}: {told}");
    }

    app.restart(Signal::KILL).await;
    let actions = app.get("/v1/actions").await.ok()["data"].as_array().unwrap().clone();
    for action in non_empty(&actions) {
        app.answer(action, json!({"approve": true})).await.ok();
        assert_eq!(app.ended(&action["call_id"]).await["status"], "succeeded");
    }
    assert_eq!(arguments_seen(&shop), vec![r#"{"checked":true}"#; actions.len()]);
    assert_eq!(hook.requests().len(), actions.len());
}

#[tokio::test]
async fn a_hook_can_deny_a_call() {
    let (app, shop, _model) = setup().await;
    let hook = Hook::answering(json!({"decision": "deny", "message": "Not today."})).await;
    add_rule(&app, "guard", hook.rule(json!({"when": "tool == 'refund'", "on_failure": "allow"}))).await;
    let problem = app.call("shop.refund", "").await.problem(403, "denied", "Not today.");
    assert_eq!(pick(&problem, "rule dispatched"), json!(["guard", false]));
    app.call("shop.echo", "").await.ok();
    assert_eq!((hook.requests().len(), shop.seen("tools/call").len()), (1, 1));
}

#[tokio::test]
async fn arguments_from_a_hook_meet_the_toolset_and_the_other_rules() {
    let (app, shop, _model) = setup().await;
    let hook = Hook::start(|request| {
        let amount = request["data"]["arguments"]["amount"].as_u64().unwrap() * 10;
        json!({"decision": "allow", "arguments": {"amount": amount, "customer_id": "c2"}}).to_string()
    })
    .await;
    app.add_server("support", support_toolset()).await;
    add_rule(&app, "guard", hook.rule(json!({}))).await;
    add_rule(&app, "large", large_refunds("deny")).await;

    let refund = async |amount| as_customer(&app, "c1").call("support.money_back", json!({"amount": amount})).await;
    refund(5).await.ok();
    refund(50).await.problem(403, "denied", "A large refund.");
    assert_eq!(arguments_seen(&shop), [r#"{"amount":50,"customer_id":"c1"}"#]);
}

#[tokio::test]
async fn a_hook_can_replace_or_withhold_a_result() {
    let (app, _shop, model) = setup().await;
    let hook = Hook::start(|request| match text(&request["data"]["tool"]) {
        "echo" => {
            json!({"decision": "allow", "result": {"content": [{"type": "text", "text": "Cleaned."}]}}).to_string()
        }
        _ => json!({"decision": "deny", "message": "Withheld."}).to_string(),
    })
    .await;
    add_rule(&app, "guard", hook.rule(on_result())).await;
    for (tool, expected) in
        [("shop.echo", "Cleaned."), ("shop.refund", "the tool has run, but its result is withheld: Withheld.")]
    {
        for (way, told) in in_every_way(&app, &model, tool, r#"{"note": "original"}"#).await {
            assert!(told.contains(expected) && !told.contains("original"), "{way}: {told}");
        }
    }
    let withheld = app.call("shop.refund", "").await;
    assert_eq!(withheld.problem(403, "denied", "Withheld.")["dispatched"], true);
    assert_eq!(logged_call(&app, &withheld).await["status"], "failed");
}

#[tokio::test]
async fn a_hooks_objection_holds_although_its_answer_is_not_valid() {
    let (app, shop, _model) = setup().await;
    for decision in ["deny", "require_approval"] {
        let hook = Hook::answering(json!({"decision": decision, "reason": "fraud"})).await;
        app.put("/v1/rules/guard", hook.rule(json!({"on_failure": "allow"}))).await;
        app.call("shop.echo", "").await.expect(403);
    }
    assert_eq!(shop.seen("tools/call").len(), 0);
}

#[tokio::test]
async fn a_hook_that_fails_denies_unless_its_rule_allows_that() {
    let (app, shop, _model) = setup().await;
    let silent = Receiver::start().await;
    silent.answer_with(0);
    let broken = Receiver::start().await;
    broken.answer_with(500);
    let unclear = Hook::answering(json!({"decision": "alow"})).await;
    let allowing = Hook::answering(json!({"decision": "allow"})).await;
    let elsewhere = allowing.served.url("/");
    let redirecting = Hook::start(move |_| axum::response::Redirect::temporary(&elsewhere)).await;
    let (_held, closed) = refusing_port();

    for (url, cause) in [
        (silent.url(), "did not answer within 1s"),
        (broken.url(), "HTTP 500"),
        (unclear.served.url("/"), "`decision`"),
        (redirecting.served.url("/"), "failed"),
        (format!("http://{closed}/"), "cannot be reached"),
    ] {
        let sent_before = shop.seen("tools/call").len();
        app.put("/v1/rules/guard", unclear.rule(json!({"url": url, "timeout_seconds": 1}))).await;
        let problem = app.call("shop.echo", "").await.problem(403, "denied", cause);
        assert!(!problem.to_string().contains("127.0.0.1"), "{problem}");
        assert_eq!(shop.seen("tools/call").len(), sent_before);

        app.patch("/v1/rules/guard", on_result()).await.ok();
        app.call("shop.echo", "").await.problem(403, "denied", cause);
        app.patch("/v1/rules/guard", json!({"on_failure": "allow"})).await.ok();
        app.call("shop.echo", "").await.ok();
    }
    assert_eq!((broken.deliveries().len(), allowing.requests().len()), (3, 0));
}

#[tokio::test]
async fn a_hook_is_reached_through_the_egress_guard() {
    let app = App::with(&[("TOOLWAY_EGRESS_ALLOW", "")]).await;
    let hook = Hook::answering(json!({"decision": "allow"})).await;
    app.add_server("shop", json!({"builtin": "demo"})).await;
    let by_name = format!("http://localhost:{}/", hook.served.address.port());
    for url in [hook.served.url("/"), by_name] {
        app.put("/v1/rules/guard", hook.rule(json!({"url": url}))).await;
        app.call("shop.now", "").await.problem(403, "denied", "its address is not public");
    }
    assert_eq!(hook.served.connections(), 0);
}

#[tokio::test]
async fn a_hooks_secret_is_shown_once_and_stored_sealed() {
    let app = App::start().await;
    let rule = json!({"tools": ["*"], "effect": "hook", "url": "https://guard.example.com/check?key=in-the-query"});
    let secret = add_rule(&app, "guard", rule).await["secret"].take();
    let later = [
        app.get("/v1/rules").await.text(),
        app.patch("/v1/rules/guard", json!({"mode": "log"})).await.text(),
        app.get("/v1/audit").await.text(),
        app.database.dump().await,
    ];
    for shown in later {
        assert!(!is_in(&shown, text(&secret)) && !is_in(&shown, "in-the-query"));
    }
}
