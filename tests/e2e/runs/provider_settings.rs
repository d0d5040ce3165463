//! A provider's `headers`, `timeout_seconds` and `base_url`.

use toolway_tests::fixture::{
    http::refusal,
    model::{KEY, KINDS, say, stalling},
};

use super::*;

const SECRET: &str = "f3A9c0d2B7e14c6a8d5E";

#[tokio::test]
async fn headers_reach_the_provider_in_place_of_its_adapters() {
    let (app, _server, model) = setup([say("Hello.")]).await;
    let settings = json!({"api_key": "sk-wrong", "headers": {"Authorization": format!("Bearer {KEY}")}});
    for kind in KINDS {
        app.put("/v1/providers/p", merged(model.provider_of(kind), settings.clone())).await.ok();
        assert_eq!(run(&app, json!({})).await["output_text"], "Hello.", "{kind}");
    }
}

#[tokio::test]
async fn headers_are_never_shown() {
    let app = App::start().await;
    let echo = Fixture::start(json!({})).await;
    echo.intercept(|seen| Some(refusal(401, 1, &format!("bad key {:?}", seen.headers["api-key"]))));
    let settings = json!({"kind": "openai_chat", "base_url": echo.served.url("/v1"), "headers": {"api-key": SECRET}});
    let made = app.put("/v1/providers/p", settings).await.expect(201);
    assert_eq!(pick(&made, "headers secrets"), json!([null, ["headers.api-key"]]));
    for shown in [run(&app, json!({})).await.to_string(), app.get("/v1/models").await.text()] {
        assert!(shown.contains("[redacted]") && !shown.contains(SECRET), "{shown}");
    }
    let audit = app.get("/v1/audit").await.ok().to_string();
    assert!(audit.contains("provider") && !audit.contains(SECRET), "{audit}");
}

#[tokio::test]
async fn headers_stay_with_their_origin_until_they_are_removed() {
    let app = App::start().await;
    let put = async |host: &str, more: Value| {
        let settings = json!({"kind": "openai_chat", "base_url": format!("https://{host}.example.com/v1")});
        app.put("/v1/providers/p", merged(settings, more)).await;
        app.get("/v1/providers/p").await.ok()["secrets"].take()
    };
    let stored = put("a", json!({"headers": {"api-key": SECRET}})).await;
    assert_eq!(put("a", json!({})).await, stored);
    assert_eq!(put("typo", json!({})).await, json!([]));
    assert_eq!(put("a", json!({})).await, json!(["headers.api-key"]));
    assert_eq!(put("a", json!({"headers": {}})).await, json!([]));
}

#[tokio::test]
async fn a_setting_that_cannot_work_is_refused() {
    let app = App::start().await;
    for (settings, cause) in [
        (json!({"headers": {"api key": "a"}}), "`headers` has a name"),
        (json!({"headers": {"Host": "a"}}), "cannot set host"),
        (json!({"headers": {"api-key": "a\nb"}}), "`headers.api-key`"),
        (json!({"timeout_seconds": 0}), "`timeout_seconds` must be 1 to 3600"),
    ] {
        let reply = app.put("/v1/providers/p", merged(json!({"kind": "anthropic"}), settings)).await;
        reply.problem(400, "invalid_request", cause);
    }
}

#[tokio::test]
async fn a_silent_provider_is_asked_again_after_its_timeout() {
    let model =
        Model::start(|request, earlier| if earlier == 0 { stalling("So") } else { say("Now.").response(request) })
            .await;
    let app = App::start().await;
    app.put("/v1/providers/p", merged(model.provider(), json!({"timeout_seconds": 1}))).await.expect(201);
    let run = run(&app, json!({})).await;
    let discarded = journal(&app, &run).await.into_iter().find(|event| event.name == "message.discarded").unwrap();
    assert!(run["output_text"] == "Now." && text(&discarded.data["reason"]).contains("`timeout_seconds`"));
}

#[tokio::test]
async fn the_url_of_the_endpoint_itself_works_as_the_base() {
    let (app, _server, model) = setup([say("Hello.")]).await;
    for (kind, path) in [
        ("openai_chat", "/v1/chat/completions?api-version=1"),
        ("openai_responses", "/v1/responses/"),
        ("anthropic", "/v1"),
    ] {
        app.put("/v1/providers/p", merged(model.provider_of(kind), json!({"base_url": model.served.url(path)}))).await;
        assert_eq!(run(&app, json!({})).await["output_text"], "Hello.", "{path}");
        assert_eq!(app.column("/v1/models", "id").await, ["p/big", "p/small"]);
    }
}
