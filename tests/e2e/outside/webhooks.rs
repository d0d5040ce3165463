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
    for delivery in receiver.deliveries() {
        let headers = delivery.headers.iter().map(|(name, value)| (name.as_str(), value.to_str().unwrap()));
        python(
            "verify_webhook.py",
            &[text(&webhook["secret"]), &headers.collect::<Value>().to_string(), &delivery.text],
        )
        .await;
    }
}
