//! A client of the REST interface.

use std::fmt::Display;

use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use reqwest::{
    Method, RequestBuilder,
    header::{HeaderMap, HeaderName, HeaderValue},
};
use serde_json::{Value, json};
use sse_stream::SseByteStream;

use super::{APPLICATION, Browser, PATIENCE, until};

#[derive(Clone)]
pub struct Api {
    http: reqwest::Client,
    base: String,
    headers: HeaderMap,
}

impl Api {
    #[expect(clippy::disallowed_methods, reason = "this is the gateway's client, not the gateway")]
    pub fn new(base: &str) -> Self {
        // Loading the system's CAs would only slow the tests.
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).read_timeout(2 * PATIENCE).build().unwrap();
        Self { http, base: base.to_owned(), headers: HeaderMap::new() }
    }

    pub fn with(&self, header: &str, value: &str) -> Self {
        let mut api = self.clone();
        api.headers.insert(HeaderName::try_from(header).unwrap(), HeaderValue::from_bytes(value.as_bytes()).unwrap());
        api
    }

    pub fn with_token(&self, token: &str) -> Self {
        self.with("Authorization", &format!("Bearer {token}"))
    }

    pub fn token(&self) -> &str {
        self.headers["authorization"].to_str().unwrap().trim_start_matches("Bearer ")
    }

    pub fn user(&self, user: &str) -> Self {
        self.with("Toolway-User", user)
    }

    /// The same caller at another node.
    pub fn at(&self, base: &str) -> Self {
        Self { base: base.to_owned(), ..self.clone() }
    }

    pub fn request(&self, method: &str, path: &str) -> RequestBuilder {
        let method = Method::from_bytes(method.as_bytes()).unwrap();
        self.http.request(method, format!("{}{path}", self.base)).headers(self.headers.clone())
    }

    pub async fn send(&self, method: &str, path: &str, body: impl Display) -> Reply {
        Reply::read(self.request(method, path).body(body.to_string()).send().await.unwrap()).await
    }

    pub async fn get(&self, path: &str) -> Reply {
        self.send("GET", path, "").await
    }

    pub async fn post(&self, path: &str, body: impl Display) -> Reply {
        self.send("POST", path, body).await
    }

    pub async fn put(&self, path: &str, body: impl Display) -> Reply {
        self.send("PUT", path, body).await
    }

    pub async fn patch(&self, path: &str, body: impl Display) -> Reply {
        self.send("PATCH", path, body).await
    }

    pub async fn delete(&self, path: &str) -> Reply {
        self.send("DELETE", path, "").await
    }

    pub async fn stream(&self, method: &str, path: &str, body: impl Display) -> Events {
        let request = self.request(method, path).header("Accept", "text/event-stream").body(body.to_string());
        let response = request.send().await.unwrap();
        if response.headers()["content-type"] != "text/event-stream" {
            panic!("no stream, but {}", Reply::read(response).await.text());
        }
        Events::of(response)
    }

    /// Creates a key, and returns a client that sends only that key, without this client's other headers.
    pub async fn new_key(&self, key: Value) -> Self {
        let key = self.post("/v1/keys", key).await.expect(201);
        Self { headers: HeaderMap::new(), ..self.clone() }.with_token(key["secret"].as_str().unwrap())
    }

    /// Mints a token, and returns a client that sends only that token, without this client's other headers.
    pub async fn new_token(&self, token: Value) -> Self {
        let token = self.post("/v1/tokens", token).await.expect(201);
        Self { headers: HeaderMap::new(), ..self.clone() }.with_token(token["token"].as_str().unwrap())
    }

    /// Begins an OAuth login, and returns the URL for the browser to open.
    pub async fn authorize(&self, server: &str) -> String {
        let begun = self.post(&format!("/v1/servers/{server}/authorize"), json!({"return_url": APPLICATION})).await;
        begun.ok()["authorization_url"].as_str().unwrap().to_owned()
    }

    pub async fn complete(&self, server: &str, code: &str) -> Reply {
        self.post(&format!("/v1/servers/{server}/authorize/complete"), json!({"code": code})).await
    }

    /// Goes through a whole login at the scripted authorization server, and returns the stored credential.
    pub async fn connect(&self, server: &str, account: &str) -> Value {
        let returned = Browser::signed_in_as(account).open(&self.authorize(server).await).await;
        self.complete(server, &returned.code()).await.ok()
    }

    pub async fn add_server(&self, name: &str, settings: Value) {
        self.put(&format!("/v1/servers/{name}"), settings).await.expect(201);
    }

    /// Calls a tool, which is named as `server.tool`.
    pub async fn call(&self, tool: &str, arguments: impl Display) -> Reply {
        self.post(&tool_path(tool), arguments).await
    }

    pub async fn stream_call(&self, tool: &str, arguments: impl Display) -> Events {
        self.stream("POST", &tool_path(tool), arguments).await
    }

    /// Waits until the run has this status, and returns it.
    pub async fn run_reaching(&self, run: &Value, status: &str) -> Value {
        let path = format!("/v1/runs/{}", run["id"].as_str().unwrap());
        let mut run = Value::Null;
        until(&format!("the run is {status}"), async || {
            run = self.get(&path).await.ok();
            assert!(run["status"] == status || run["finished_at"].is_null(), "{run}");
            run["status"] == status
        })
        .await;
        run
    }

    /// Waits until the call has ended, and returns it.
    pub async fn ended(&self, call_id: &Value) -> Value {
        let mut call = Value::Null;
        until("the call ends", async || {
            call = self.get(&format!("/v1/calls/{}?wait=30", call_id.as_str().unwrap())).await.ok();
            !call["finished_at"].is_null()
        })
        .await;
        call
    }

    pub async fn answer(&self, action: &Value, answer: Value) -> Reply {
        self.post(&format!("/v1/actions/{}", action["id"].as_str().unwrap()), answer).await
    }

    /// Fetches a list, and returns one field of each item.
    pub async fn column(&self, path: &str, field: &str) -> Vec<Value> {
        self.get(path).await.ok()["data"].as_array().unwrap().iter().map(|item| item[field].clone()).collect()
    }
}

fn tool_path(tool: &str) -> String {
    format!("/v1/servers/{}", tool.replacen('.', "/tools/", 1))
}

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub bytes: Bytes,
}

impl Reply {
    pub async fn read(response: reqwest::Response) -> Self {
        Self::try_read(response).await.unwrap()
    }

    pub async fn try_read(response: reqwest::Response) -> reqwest::Result<Self> {
        let status = response.status().as_u16();
        let headers = response.headers().clone();
        Ok(Self { status, headers, bytes: response.bytes().await? })
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into_owned()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    #[track_caller]
    pub fn expect(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{:.2000}", self.text());
        serde_json::from_slice(&self.bytes).unwrap_or_default()
    }

    #[track_caller]
    pub fn ok(&self) -> Value {
        self.expect(200)
    }

    /// The text of a tool's result.
    #[track_caller]
    pub fn said(&self) -> String {
        let result = self.ok();
        result["content"][0]["text"].as_str().unwrap_or_else(|| panic!("no text in {result}")).to_owned()
    }

    /// Checks that the reply is a well-formed problem with this status and code, whose detail contains `mentioning`.
    /// Returns the problem.
    #[track_caller]
    pub fn problem(&self, status: u16, code: &str, mentioning: &str) -> Value {
        let problem = self.expect(status);
        assert_eq!(self.header("content-type"), Some("application/problem+json"));
        assert_eq!((&problem["code"], &problem["status"]), (&code.into(), &status.into()), "{problem}");
        assert_eq!(problem["request_id"].as_str(), self.header("x-request-id"));
        assert!(
            problem["retryable"].is_boolean() && problem["detail"].as_str().unwrap().contains(mentioning),
            "{problem}"
        );
        problem
    }
}

#[derive(Clone, Debug)]
pub struct Event {
    pub id: Option<u64>,
    pub name: String,
    pub data: Value,
    pub text: String,
}

pub struct Events {
    pub headers: HeaderMap,
    stream: SseByteStream<BoxStream<'static, reqwest::Result<Bytes>>>,
}

impl Events {
    pub fn of(response: reqwest::Response) -> Self {
        Self { headers: response.headers().clone(), stream: SseByteStream::new(response.bytes_stream().boxed()) }
    }

    /// Returns the next event, or `None` if the stream has ended or its connection has broken.
    pub async fn next(&mut self) -> Option<Event> {
        loop {
            let event = tokio::time::timeout(PATIENCE, self.stream.next()).await.expect("no event came")?.ok()?;
            if let Some((name, text)) = event.event.zip(event.data) {
                let data = serde_json::from_str(&text).unwrap_or_default();
                return Some(Event { id: event.id.map(|id| id.parse().unwrap()), name, data, text });
            }
        }
    }

    /// Skips to the next event of this name, and gives its data.
    pub async fn find(&mut self, name: &str) -> Value {
        let mut skipped = None;
        while let Some(event) = self.next().await {
            if event.name == name {
                return event.data;
            }
            skipped = Some(event);
        }
        panic!("the stream ended without {name}, after {skipped:?}")
    }

    pub async fn rest(mut self) -> Vec<Event> {
        let mut events = Vec::new();
        while let Some(event) = self.next().await {
            events.push(event);
        }
        events
    }
}
