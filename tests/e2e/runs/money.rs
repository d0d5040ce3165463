//! Prices, costs and budgets.

use futures_util::future::join_all;
use toolway_tests::fixture::model::{call, say};

use super::*;

/// A turn of the stand-in on Chat Completions reads 10 tokens and writes 5, which then costs a dollar.
fn priced(model: &Model, kind: &str) -> Value {
    let price = json!({"input": 50_000, "output": 100_000, "cache_read": 5_000, "cache_write": 62_500});
    merged(model.provider_of(kind), json!({"models": {"some/*": {"price": price}}}))
}

async fn with_prices(turns: impl Into<Vec<Say>>) -> (App, Fixture, Model) {
    let (app, server, model) = setup(turns).await;
    app.put("/v1/providers/p", priced(&model, "openai_chat")).await.ok();
    (app, server, model)
}

async fn spent(app: &App) -> f64 {
    app.get("/v1/usage?group_by=").await.ok()["data"][0]["cost_usd"].as_f64().unwrap()
}

#[tokio::test]
async fn each_kind_of_token_costs_its_price_and_a_later_price_changes_nothing() {
    let (app, _server, model) = with_prices([say("Hi.")]).await;
    app.put("/v1/providers/p", priced(&model, "anthropic")).await.ok();
    let first = run(&app, json!({})).await;
    assert_eq!(pick(&first["usage"], "cache_read_tokens cache_write_tokens cost_usd"), json!([4, 3, 0.8575]));

    app.put("/v1/providers/p", model.provider()).await.ok();
    assert_eq!(run(&app, json!({})).await["usage"]["cost_usd"], Value::Null);
    assert_eq!((&at_rest(&app, &first).await["usage"], spent(&app).await), (&first["usage"], 0.8575));
}

#[tokio::test]
async fn a_run_stops_at_its_max_cost() {
    let (app, server, _model) = with_prices([call(&[("s__count", "")])]).await;
    let run = run(&app, json!({"max_cost_usd": 2.5})).await;
    assert_eq!(
        (ending(&run), &run["usage"]["cost_usd"], server.executions()),
        (("completed", "max_cost"), &json!(3.0), 2)
    );
}

#[tokio::test]
async fn a_model_without_a_price_is_refused_wherever_cost_is_limited() {
    let (app, _server, _model) = with_prices([say("Hi.")]).await;
    let unpriced = json!({"model": "p/other"});
    let capped = request(merged(unpriced.clone(), json!({"max_cost_usd": 1})));
    app.post("/v1/runs", capped).await.problem(400, "invalid_request", "a price for `p/other`");

    app.change_tenant(json!({"limits": {"per_user": {"usd_per_month": 5}}})).await;
    for options in [unpriced, json!({"fallback_models": ["p/other"]})] {
        app.user("ann").post("/v1/runs", request(options)).await.problem(400, "invalid_request", "usd_per_month");
    }
}

#[tokio::test]
async fn fifty_runs_at_once_overshoot_a_budget_by_at_most_a_turn_each() {
    let (app, _server, _model) = with_prices([call(&[("s__count", "")])]).await;
    app.change_tenant(json!({"limits": {"usd_per_month": 75}})).await;
    let replies = join_all((0..50).map(|_| app.post("/v1/runs", request(json!({}))))).await;

    assert!(replies.iter().all(|reply| reply.text().contains("quota_exceeded")));
    assert!((75.0..=125.0).contains(&spent(&app).await));
    let refusal = app.post("/v1/runs", request(json!({}))).await;
    refusal.problem(429, "quota_exceeded", "`limits.usd_per_month` of 75;");
    assert!(refusal.text().contains("-01T00:00:00Z") && refusal.header("retry-after").is_some());
}

#[tokio::test]
async fn the_webhook_comes_once_at_80_and_once_at_100_percent_of_each_limit() {
    let (app, _server, _model) = with_prices([say("Hi.")]).await;
    let receiver = app.webhook().await;
    app.change_tenant(json!({"limits": {"tokens_per_month": 90, "per_user": {"usd_per_month": 5}}})).await;
    let notices = async |count: usize| {
        until("the notices have come", async || receiver.of_type("limit.reached").len() >= count).await;
        app.all_delivered().await;
        let mut all: Vec<_> = receiver
            .of_type("limit.reached")
            .iter()
            .map(|it| pick(&it["data"], "limit user percent").to_string())
            .collect();
        all.sort();
        all
    };

    let ann = app.user("ann");
    join_all((0..4).map(|_| run(&ann, json!({})))).await;
    assert_eq!(notices(1).await, [r#"["usd_per_month","ann",80]"#]);

    run(&ann, json!({})).await;
    ann.post("/v1/runs", request(json!({}))).await.problem(429, "quota_exceeded", "limits.per_user.usd_per_month");
    run(&app.user("bob"), json!({})).await;
    let expected = [
        r#"["tokens_per_month",null,100]"#,
        r#"["tokens_per_month",null,80]"#,
        r#"["usd_per_month","ann",100]"#,
        r#"["usd_per_month","ann",80]"#,
    ];
    assert_eq!(notices(4).await, expected);
}

#[tokio::test]
async fn a_wrong_price_is_refused_by_its_path() {
    let (app, _server, model) = setup([say("Hi.")]).await;
    for (facts, cause) in [
        (json!({"price": {"input": -1, "output": 1}}), "models.m.price.input"),
        (json!({"price": {"input": 1}}), "output"),
        (json!({"context_tokens": 0}), "models.m.context_tokens"),
    ] {
        let settings = merged(model.provider(), json!({"models": {"m": facts}}));
        app.put("/v1/providers/p", settings).await.problem(400, "invalid_request", cause);
    }
}
