//! OpenAI's and Anthropic's own Python packages, as judges of our wire formats.

use std::sync::{Arc, Mutex};

use toolway_tests::fixture::{
    http::refusal,
    model::{KEY, KINDS, Model, Say, call, say},
};

use super::*;
use crate::runs::providers::converse;

#[tokio::test]
#[ignore = "needs the vendors' SDKs; run tests/outside.sh"]
async fn each_adapters_requests_and_its_scripted_answers_fit_the_vendors_types() {
    let app = App::start().await;
    let _server = app.fixture("s", json!({}), json!({})).await;
    for kind in KINDS {
        let (model, _) = converse(&app, kind).await;
        let requests = file_with(&json!(model.requests()).to_string());
        python("vendor_types.py", &[&model.served.url(""), KEY, path_of(&requests)]).await;
    }
}

#[tokio::test]
#[ignore = "needs the vendors' SDKs; run tests/outside.sh"]
async fn the_official_openai_client_works_unchanged() {
    let calculate = call(&[("demo__calculate", r#"{"operation": "multiply", "x": 6, "y": 7}"#)]);
    let app = App::start().await;
    let model = Model::scripted([Say { text: "Let me see.".into(), ..calculate }, say("It is 42.")]).await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    app.put("/v1/providers/p", model.provider_of("anthropic")).await.expect(201);
    app.put("/v1/providers/wrong", merged(model.provider(), json!({"api_key": "sk-wrong"}))).await.expect(201);
    let key = app.new_key(json!({"allowed_models": ["*", "!wrong/big", "!wrong/small"]})).await;
    python("openai_client.py", &[&app.node.url, key.token()]).await;
    assert_eq!((model.results(), &model.requests()[0]["system"]), (vec!["42".to_owned()], &json!("Be brief.")));
    assert!(model.refusals().iter().all(|refusal| refusal.contains("temperature")));
}

#[tokio::test]
#[ignore = "needs the vendors' SDKs; run tests/outside.sh"]
async fn the_manuals_recipes_send_what_the_vendors_sdks_send() {
    let app = App::start().await;
    let echo = Fixture::start(json!({})).await;
    let requests = Arc::new(Mutex::new(Vec::new()));
    let seen_by_echo = requests.clone();
    echo.intercept(move |seen| {
        seen_by_echo.lock().unwrap().push(seen.clone());
        Some(refusal(401, 1, "no"))
    });
    let mut sent = json!({});
    for row in non_empty(include_str!("../../../docs/providers.md").lines().filter(|row| row.contains(r#"| `{"kind""#)))
    {
        let cells: Vec<_> = row.split('|').map(|cell| cell.trim_matches([' ', '`'])).collect();
        let mut recipe: Value = serde_json::from_str(cells[2]).unwrap();
        let base_url = reqwest::Url::parse(text(&recipe["base_url"])).unwrap();
        let origin = base_url.origin().ascii_serialization();
        recipe["base_url"] = echo.served.url(&base_url.as_str()[origin.len()..]).into();
        app.delete("/v1/providers/p").await;
        app.put("/v1/providers/p", recipe).await.expect(201);
        app.post("/v1/runs", json!({"model": "p/m", "input": "Hi"})).await.ok();
        let seen = requests.lock().unwrap().pop().unwrap();
        let headers: Value = seen.headers.iter().map(|(name, it)| (name.as_str(), it.to_str().unwrap())).collect();
        sent[cells[1]] = json!({"url": origin + &seen.target, "headers": headers});
    }
    python("vendor_recipes.py", &[path_of(&file_with(&sent.to_string()))]).await;
}
