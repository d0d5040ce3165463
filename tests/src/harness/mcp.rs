//! An MCP client for both the legacy and the modern revisions, which lets tests see the raw messages.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use serde_json::{Value, json};

use super::{Api, Events, Reply};
use crate::fixture::MODERN;

pub const LEGACY: &str = "2025-11-25";

static NEXT_ID: AtomicU64 = AtomicU64::new(1);

#[derive(Clone)]
pub struct Mcp {
    pub api: Api,
    pub path: String,
    pub revision: &'static str,
    pub session: Option<String>,
    /// The result of `initialize` or `server/discover`.
    pub server: Value,
    capabilities: Value,
}

/// The answer to one POST or GET.
pub enum Exchange {
    Whole(Option<Reply>),
    Stream(Events),
}

/// The response to one MCP request, with the messages that came before it.
#[derive(Debug, Default)]
pub struct Talk {
    pub notifications: Vec<Value>,
    pub questions: Vec<Value>,
    pub response: Value,
}

impl Talk {
    #[track_caller]
    pub fn result(&self) -> &Value {
        self.response.get("result").unwrap_or_else(|| panic!("no result: {self:?}"))
    }

    #[track_caller]
    pub fn said(&self) -> &str {
        self.result()["content"][0]["text"].as_str().unwrap_or_else(|| panic!("no text: {self:?}"))
    }

    #[track_caller]
    pub fn error(&self, code: i64, mentioning: &str) -> &Value {
        let error = &self.response["error"];
        assert!(error["code"] == code && error["message"].as_str().unwrap().contains(mentioning), "{self:?}");
        error
    }

    /// Checks that the result reports a failure at the gateway, and returns that failure.
    #[track_caller]
    pub fn failure(&self, code: &str, mentioning: &str) -> &Value {
        let failure = &self.result()["_meta"]["toolway/error"];
        let is_it = self.result()["isError"] == true && failure["code"] == code && self.said().contains(mentioning);
        assert!(is_it, "{self:?}");
        failure
    }
}

impl Exchange {
    async fn of(request: reqwest::RequestBuilder) -> Self {
        let response = request.send().await.unwrap();
        match response.headers().get("content-type").is_some_and(|kind| kind == "text/event-stream") {
            true => Self::Stream(Events::of(response)),
            false => Self::Whole(Some(Reply::read(response).await)),
        }
    }

    #[track_caller]
    pub fn whole(self) -> Reply {
        let Self::Whole(Some(reply)) = self else { panic!("it is a stream") };
        reply
    }

    pub async fn next(&mut self) -> Option<Value> {
        match self {
            Self::Whole(reply) => serde_json::from_slice(&reply.take()?.bytes).ok(),
            Self::Stream(events) => events.next().await.map(|event| event.data),
        }
    }

    /// Skips to the next notification of this method, and gives its parameters.
    pub async fn find(&mut self, method: &str) -> Value {
        let mut last = None;
        while let Some(mut message) = self.next().await {
            if message["method"] == format!("notifications/{method}") {
                return message["params"].take();
            }
            last = Some(message);
        }
        panic!("it ended without {method}, after {last:?}")
    }
}

impl Mcp {
    /// A client that has sent nothing yet.
    pub fn new(api: &Api, path: &str, revision: &'static str, capabilities: Value) -> Self {
        Self { api: api.clone(), path: path.into(), revision, session: None, server: Value::Null, capabilities }
    }

    pub async fn connect(api: &Api, path: &str, revision: &'static str, capabilities: Value) -> Self {
        let mut client = Self::new(api, path, revision, capabilities);
        let reply = client.greet().await;
        (client.server, client.session) = (reply.ok()["result"].take(), reply.header("mcp-session-id").map(Into::into));
        assert!(client.server.is_object(), "{}", reply.text());
        if !client.is_modern() {
            client.post(&json!({"jsonrpc": "2.0", "method": "notifications/initialized"})).await.whole().expect(202);
        }
        client
    }

    /// One client of each era.
    pub async fn both(api: &Api, path: &str, capabilities: Value) -> [Self; 2] {
        [
            Self::connect(api, path, LEGACY, capabilities.clone()).await,
            Self::connect(api, path, MODERN, capabilities).await,
        ]
    }

    pub async fn greet(&self) -> Reply {
        let about = json!({"protocolVersion": self.revision, "capabilities": self.capabilities,
            "clientInfo": {"name": "test", "version": "1"}});
        let (method, params) = if self.is_modern() { ("server/discover", json!({})) } else { ("initialize", about) };
        self.post(&self.message(method, params)).await.whole()
    }

    pub fn is_modern(&self) -> bool {
        self.revision == MODERN
    }

    /// The same client with the same session, but with the credentials and the node of `api`.
    pub fn by(&self, api: &Api) -> Self {
        Self { api: api.clone(), ..self.clone() }
    }

    pub fn message(&self, method: &str, mut params: Value) -> Value {
        if self.is_modern() {
            params["_meta"]["io.modelcontextprotocol/protocolVersion"] = MODERN.into();
            params["_meta"]["io.modelcontextprotocol/clientCapabilities"] = self.capabilities.clone();
        }
        json!({"jsonrpc": "2.0", "id": NEXT_ID.fetch_add(1, SeqCst), "method": method, "params": params})
    }

    pub fn headers<'a>(&'a self, message: &'a Value) -> Vec<(&'static str, &'a str)> {
        let mirrored = |value: &'a Value| value.as_str().filter(|_| self.is_modern());
        let headers = [
            ("Accept", Some("application/json, text/event-stream")),
            ("Content-Type", Some("application/json")),
            ("Mcp-Protocol-Version", Some(self.revision)),
            ("Mcp-Session-Id", self.session.as_deref()),
            ("Mcp-Method", mirrored(&message["method"])),
            ("Mcp-Name", mirrored(&message["params"]["name"]).or(mirrored(&message["params"]["uri"]))),
        ];
        headers.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }

    /// Sends `body` with the headers that `message` would have.
    pub async fn send(&self, method: &str, message: &Value, body: String) -> Exchange {
        let headers = self.headers(message).into_iter();
        let request = headers.fold(self.api.request(method, &self.path), |it, (name, value)| it.header(name, value));
        Exchange::of(request.body(body)).await
    }

    pub async fn post(&self, message: &Value) -> Exchange {
        self.send("POST", message, message.to_string()).await
    }

    /// Sends a request, and answers the server's questions with `answer`, in the way that the client's revision does.
    pub async fn talk(&self, method: &str, mut params: Value, mut answer: impl AsyncFnMut(&Value) -> Value) -> Talk {
        let mut talk = Talk::default();
        let mut exchange = self.post(&self.message(method, params.clone())).await;
        loop {
            let mut message = exchange.next().await.unwrap_or_else(|| panic!("no response after {talk:?}"));
            if message["result"]["resultType"] == "input_required" {
                let mut responses = json!({});
                for (key, question) in message["result"]["inputRequests"].as_object().unwrap() {
                    responses[key] = answer(question).await;
                    talk.questions.push(question.clone());
                }
                (params["inputResponses"], params["requestState"]) =
                    (responses, message["result"]["requestState"].take());
                exchange = self.post(&self.message(method, params.clone())).await;
            } else if message["method"].is_null() {
                return Talk { response: message, ..talk };
            } else if message["id"].is_null() {
                talk.notifications.push(message);
            } else {
                let reply = json!({"jsonrpc": "2.0", "id": message["id"], "result": answer(&message).await});
                self.post(&reply).await.whole().expect(202);
                talk.questions.push(message);
            }
        }
    }

    pub async fn request(&self, method: &str, params: Value) -> Talk {
        self.talk(method, params, async |question| panic!("it was asked {question}")).await
    }

    pub async fn call(&self, tool: &str, arguments: Value) -> Talk {
        self.request("tools/call", json!({"name": tool, "arguments": arguments})).await
    }

    /// Calls a tool, and gives each of its questions this answer.
    pub async fn call_answering(&self, tool: &str, arguments: Value, answer: Value) -> Talk {
        self.talk("tools/call", json!({"name": tool, "arguments": arguments}), async |_| answer.clone()).await
    }

    /// One field of each item of a list, such as `tools`.
    pub async fn list(&self, kind: &str, field: &str) -> Vec<String> {
        let talk = self
            .request(&format!("{}/list", kind.replace("resourceTemplates", "resources/templates")), json!({}))
            .await;
        talk.result()[kind].as_array().unwrap().iter().map(|item| item[field].as_str().unwrap().to_owned()).collect()
    }

    /// Opens the stream for changes to the lists and to these resources.
    pub async fn listen(&self, resources: &[&str]) -> Exchange {
        if self.is_modern() {
            let filter =
                json!({"toolsListChanged": true, "promptsListChanged": true, "resourceSubscriptions": resources});
            let mut stream = self.post(&self.message("subscriptions/listen", json!({"notifications": filter}))).await;
            let granted = stream.find("subscriptions/acknowledged").await["notifications"].take();
            assert_eq!(granted["resourceSubscriptions"].as_array().map_or(0, Vec::len), resources.len());
            return stream;
        }
        let stream = self.send("GET", &Value::Null, String::new()).await;
        for uri in resources {
            self.request("resources/subscribe", json!({"uri": uri})).await.result();
        }
        stream
    }
}
