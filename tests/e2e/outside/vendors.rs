//! OpenAI's and Anthropic's own Python packages, as judges of our wire formats.

use toolway_tests::fixture::model::{KEY, KINDS, Model, Say, call, say};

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
    let (app, model) = (
        App::start().await,
        Model::scripted([Say { text: "Let me see.".into(), ..calculate }, say("It is 42.")]).await,
    );
    app.add_server("demo", json!({"builtin": "demo"})).await;
    app.put("/v1/providers/p", model.provider_of("anthropic")).await.expect(201);
    app.put("/v1/providers/wrong", merged(model.provider(), json!({"api_key": "sk-wrong"}))).await.expect(201);
    let key = app.new_key(json!({"allowed_models": ["*", "!wrong/big", "!wrong/small"]})).await;
    python("openai_client.py", &[&app.node.url, key.token()]).await;
    assert_eq!((model.results(), &model.requests()[0]["system"]), (vec!["42".to_owned()], &json!("Be brief.")));
}
