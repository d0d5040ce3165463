use std::{env, error::Error, process::Command, sync::Arc};

use serde_json::json;
use tokio::sync::mpsc;
use toolway_mcp::{
    Arguments, CallOptions, Client, Description, Endpoint, Event, Handler, Options, Peer, RawJson, RpcError, egress,
};

/// A server of our own, with one tool.
struct Greeter;

impl Handler for Greeter {
    async fn describe(&self) -> Result<Description, RpcError> {
        Ok(Description::new("greeter", "1.0.0", RawJson::of(&json!({"tools": {"listChanged": true}}))))
    }

    async fn handle(&self, method: &str, params: RawJson, peer: Peer) -> Result<RawJson, RpcError> {
        let result = match method {
            "tools/list" => json!({"tools": [{"name": "greet", "inputSchema": {"type": "object"}}]}),
            "tools/call" => {
                peer.progress(1.0, Some(1.0));
                peer.notify("notifications/tools/list_changed", RawJson::empty_object());
                let name: Option<String> = params.get("arguments").and_then(|arguments| arguments.field("name"));
                json!({"content": [{"type": "text", "text": format!("Hello, {}!", name.unwrap_or_default())}]})
            }
            _ => return Err(RpcError::method_not_found(method)),
        };
        Ok(RawJson::of(&result))
    }
}

fn endpoint(target: &[String]) -> Result<Endpoint, Box<dyn Error>> {
    Ok(match target {
        [] => Endpoint::in_process(Greeter),
        // This finds Streamable HTTP or HTTP+SSE; `Endpoint::streamable_http` and `Endpoint::sse` insist on one.
        [url] if url.starts_with("http") => {
            let mut network = egress::Options::default();
            network.allow = egress::Allowlist::loopback();
            Endpoint::url(egress::Client::new(&network)?, url.parse()?, Default::default())
        }
        [program, arguments @ ..] => {
            let program = program.clone();
            let arguments = arguments.to_vec();
            Endpoint::command(move || {
                let mut command = Command::new(&program);
                command.args(&arguments);
                Ok(command)
            })
        }
    })
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let words: Vec<String> = env::args().skip(1).collect();
    let [name, arguments, target @ ..] = &words[..] else {
        return Err("usage: connect TOOL ARGUMENTS [URL | COMMAND...]".into());
    };

    // Notifications about the server as a whole.
    let mut options = Options::default();
    options.on_notice = Some(Arc::new(|notice| println!("server: {}", notice.method)));
    let client = Client::connect(&endpoint(target)?, &options).await?;
    println!("connected: {:?}", client.info().dialect);

    // Notifications about this call.
    let (events, mut received) = mpsc::channel(16);
    let mut call = CallOptions::default();
    call.events = Some(events);
    let printer = tokio::spawn(async move {
        while let Some(Event::Notice(notice)) = received.recv().await {
            println!("call: {}", notice.method);
        }
    });

    let tools = client.tools().await?.items;
    let tool = tools.iter().find(|tool| tool.name() == name).ok_or("the server has no such tool")?;
    let result = client.call_tool(tool, &Arguments::parse(arguments.clone())?, call).await?;
    printer.await?;
    println!("result: {result}");
    client.close().await;
    Ok(())
}
