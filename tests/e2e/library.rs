//! `toolway-mcp` on its own, as its example uses it.

use serde_json::json;
use tokio::sync::mpsc;
use toolway_mcp::*;
use toolway_tests::fixture::{http::Fixture, real, sibling};

struct Curious;

impl Handler for Curious {
    async fn describe(&self) -> Result<Description, RpcError> {
        Ok(Description::new("curious", "1", RawJson::of(&json!({"tools": {}}))))
    }

    async fn handle(&self, method: &str, _: RawJson, peer: Peer) -> Result<RawJson, RpcError> {
        assert_ne!(method, "panic");
        peer.progress(1.0, None);
        peer.notify("notifications/tools/list_changed", RawJson::empty_object());
        peer.ask(Feature::Roots, RawJson::empty_object()).await
    }
}

#[tokio::test]
async fn an_in_process_server_reports_notifies_asks_and_may_panic() {
    let (heard, mut notices) = mpsc::channel(4);
    let (sender, mut events) = mpsc::channel(4);
    let mut options = Options::default();
    let mut call = CallOptions::default();
    options.features = vec![Feature::Roots];
    options.on_notice = Some(std::sync::Arc::new(move |notice| heard.try_send(notice.method).unwrap()));
    call.events = Some(sender);
    let client = Client::connect(&Endpoint::in_process(Curious), &options).await.unwrap();
    let params = RawJson::empty_object();
    let answer = async {
        assert!(
            matches!(events.recv().await, Some(Event::Notice(notice)) if notice.method == "notifications/progress")
        );
        let Some(Event::Question(question)) = events.recv().await else { panic!("no question") };
        question.answer(RawJson::of(&json!({"roots": [1]})));
    };
    assert_eq!(tokio::join!(client.request("any", &params, call), answer).0.unwrap().as_str(), r#"{"roots":[1]}"#);
    assert_eq!(notices.recv().await.unwrap(), "notifications/tools/list_changed");
    assert!(client.request("panic", &params, CallOptions::default()).await.unwrap_err().dispatched());
}

#[tokio::test]
async fn the_client_connects_by_each_transport() {
    let mut network = egress::Options::default();
    network.allow = egress::Allowlist::loopback();
    let by_url =
        |url: String| Endpoint::url(egress::Client::new(&network).unwrap(), url.parse().unwrap(), Default::default());
    let streamable = real::serve_http().await;
    let old = Fixture::start(json!({})).await;
    let command = Endpoint::command(|| {
        let mut command = std::process::Command::new(sibling("fixture"));
        command.arg("real");
        Ok(command)
    });
    for (endpoint, transport) in [
        (by_url(streamable.url("/mcp")), Transport::StreamableHttp),
        (by_url(old.served.url("/sse")), Transport::Sse),
        (command, Transport::Stdio),
    ] {
        let client = Client::connect(&endpoint, &Options::default()).await.unwrap();
        let echo = client.tools().await.unwrap().items.into_iter().find(|tool| tool.name() == "echo").unwrap();
        let result =
            client.call_tool(&echo, &Arguments::parse(r#"{"text": "hello"}"#).unwrap(), CallOptions::default()).await;
        assert_eq!((client.info().dialect.transport, result.unwrap().as_str().contains("hello")), (transport, true));
        client.close().await;
        assert!(!client.tools().await.unwrap_err().dispatched());
    }
}
