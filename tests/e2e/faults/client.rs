//! An end user's backend, which expects its requests to fail.

use std::{
    sync::{Arc, RwLock},
    time::{Duration, Instant},
};

use rand::seq::IndexedRandom;
use tokio::time::{sleep, timeout};

use crate::support::*;

const TIMEOUT: Duration = Duration::from_secs(10);
/// A stream that is silent for this long is resumed at another node.
const SILENCE: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct User {
    pub tenant: &'static str,
    /// The user's name at the upstream servers, which is also the user's token there.
    pub account: String,
    pub api: Api,
    pub doors: Arc<RwLock<Vec<String>>>,
}

pub fn json_of(reply: &Reply) -> Value {
    serde_json::from_slice(&reply.bytes).unwrap_or_else(|_| panic!("{}: {}", reply.status, reply.text()))
}

impl User {
    pub fn with(&self, header: &str, value: &str) -> Self {
        Self { api: self.api.with(header, value), ..self.clone() }
    }

    fn at_any_node(&self) -> Api {
        self.api.at(self.doors.read().unwrap().choose(&mut rand::rng()).unwrap())
    }

    /// Sends one request. Returns `None` if no answer came.
    pub async fn ask(&self, method: &str, path: &str, body: &Value) -> Option<Reply> {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let response = self.at_any_node().request(method, path).timeout(TIMEOUT).body(body).send().await.ok()?;
        let reply = Reply::try_read(response).await.ok()?;
        assert_ne!(reply.status, 500, "{method} {path}: {}", reply.text());
        Some(reply)
    }

    /// Repeats a request until `settles` accepts the answer.
    pub async fn repeat(&self, method: &str, path: &str, body: &Value, settles: impl Fn(u16, &Value) -> bool) -> Reply {
        let since = Instant::now();
        loop {
            match self.ask(method, path, body).await {
                Some(reply) if reply.status == 204 || settles(reply.status, &json_of(&reply)) => return reply,
                last => assert!(since.elapsed() < 2 * PATIENCE, "{path} stays {:?}", last.map(|it| it.text())),
            }
            sleep(Duration::from_millis(200)).await;
        }
    }

    /// Repeats a request for as long as the gateway says that it cannot serve it now.
    pub async fn insist(&self, method: &str, path: &str, body: &Value) -> Reply {
        self.repeat(method, path, body, |status, _| !matches!(status, 429 | 503)).await
    }

    /// Waits until the call or run at this path has ended, and returns it.
    pub async fn ended(&self, path: &str) -> Value {
        let settles = |status, it: &Value| status == 404 || !it["finished_at"].is_null();
        self.repeat("GET", path, &Value::Null, settles).await.ok()
    }

    /// Approves or denies an action. If the reply to an earlier attempt was lost, the retry gets a conflict.
    pub async fn answer(&self, action: &Value, approves: bool) {
        let path = format!("/v1/actions/{}", text(&action["id"]));
        let reply = self.insist("POST", &path, &json!({"approve": approves})).await;
        assert!(matches!(reply.status, 200 | 409), "{}", reply.text());
    }

    /// Reads a run's stored events to its end, over as many connections as that takes, and approves its calls.
    pub async fn follow(&self, run: &str) -> Vec<Event> {
        let mut stored = Vec::<Event>::new();
        let path = format!("/v1/runs/{run}/events");
        let since = Instant::now();
        while since.elapsed() < 3 * PATIENCE {
            let latest = stored.last().and_then(|event| event.id).unwrap_or(0);
            let request = self.at_any_node().request("GET", &path).header("Last-Event-ID", latest);
            let response = timeout(SILENCE, request.send()).await.ok().and_then(Result::ok);
            let mut events = response.filter(|response| response.status() == 200).map(Events::of);
            while let Some(stream) = &mut events
                && let Ok(Some(event)) = timeout(SILENCE, stream.next()).await
            {
                if event.name == "action.required" {
                    self.answer(&event.data, true).await;
                }
                let is_last = matches!(&*event.name, "run.completed" | "run.failed" | "run.cancelled");
                stored.extend(event.id.is_some().then_some(event));
                if is_last {
                    return stored;
                }
            }
            sleep(Duration::from_millis(100)).await;
        }
        panic!("the run {run} does not end: {:?}", names(&stored))
    }

    /// Goes through an OAuth login. Returns `None` if a fault interrupted it.
    pub async fn sign_in(&self) -> Option<()> {
        let begun = self.ask("POST", "/v1/servers/oauth/authorize", &json!({"return_url": APPLICATION})).await?;
        let page = json_of(&begun)["authorization_url"].take();
        let mut browser = Browser::signed_in_as(&self.account);
        let returned = timeout(TIMEOUT, browser.try_open(page.as_str()?)).await.ok()?.ok()?;
        let code = json!({"code": returned.query().remove("code")?});
        (self.ask("POST", "/v1/servers/oauth/authorize/complete", &code).await?.status == 200).then_some(())
    }
}
