//! The `standardwebhooks` package, as the judge of our signatures.

use super::*;

#[tokio::test]
#[ignore = "needs the standardwebhooks package; run tests/outside.sh"]
async fn first_and_repeated_deliveries_pass_the_standard_verifier() {
    let app = App::start().await;
    let receiver = Receiver::start().await;
    let webhook = app.post("/v1/webhooks", json!({"url": receiver.url()})).await.expect(201);
    app.add_server("demo", json!({"builtin": "demo", "require_approval": ["*"]})).await;
    receiver.answer_with(503);
    app.user("Zoë").call("demo.now", "{\n\"note\": \"日本語 \\u0000\"}").await.expect(409);
    until("it is sent twice", async || receiver.deliveries().len() >= 2).await;
    verify_all("action.required", &webhook, &receiver).await;
}

#[tokio::test]
#[ignore = "needs the standardwebhooks package; run tests/outside.sh"]
async fn a_hooks_request_passes_the_standard_verifier() {
    let app = App::start().await;
    let receiver = Receiver::start().await;
    let rule = json!({"tools": ["*"], "effect": "hook", "url": receiver.url(), "on_failure": "allow"});
    let rule = app.put("/v1/rules/guard", rule).await.expect(201);
    app.add_server("demo", json!({"builtin": "demo"})).await;
    app.user("Zoë").call("demo.now", "{\n\"note\": \"日本語 \\u0000\"}").await.ok();
    assert_eq!(receiver.deliveries().len(), 1);
    verify_all("call", &rule, &receiver).await;
}

/// `sender` is the webhook or the rule, as it was shown with its secret.
async fn verify_all(kind: &str, sender: &Value, receiver: &Receiver) {
    for delivery in receiver.deliveries() {
        let headers = delivery.headers.iter().map(|(name, value)| (name.as_str(), value.to_str().unwrap()));
        let headers = headers.collect::<Value>().to_string();
        python("verify_webhook.py", &[kind, text(&sender["secret"]), &headers, &delivery.text]).await;
    }
}
