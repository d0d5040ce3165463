//! A client of the gateway's REST interface.

mod actions;
mod find;
mod login;
mod server;

use std::time::Duration;

use http::{
    HeaderMap, HeaderValue, Method,
    header::{ACCEPT, CONTENT_TYPE},
};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::time::timeout;
use toolway_egress::{Events, Response};
use toolway_gateway::{Code, Failure};
use toolway_mcp::RawJson;
use url::Url;

pub(super) use self::{
    find::{Acting, Tenant},
    server::Server,
};
use super::{
    error::{Error, Exit, Result},
    terminal::{self, Spinner},
};

/// Longer than a server may take to start and then to list its tools.
const PATIENCE: Duration = Duration::from_secs(300);
/// Twice the longest result that a gateway can be set to pass on.
const MAX_ANSWER_BYTES: usize = 512 << 20;
const MAX_PAGES: usize = 1000;
const PAGE_SIZE: &str = "1000";

pub(super) struct Gateway {
    http: toolway_egress::Client,
    base: Url,
    headers: HeaderMap,
}

pub(super) struct Request<'a> {
    gateway: &'a Gateway,
    method: Method,
    url: Url,
    headers: HeaderMap,
    body: Option<RawJson>,
}

/// All pages of a list.
#[derive(Default, Deserialize, serde::Serialize)]
pub(super) struct Listing {
    pub(super) data: Vec<RawJson>,
    /// The servers that are missing from it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    errors: Vec<RawJson>,
    #[serde(skip_serializing)]
    next_cursor: Option<String>,
}

impl Gateway {
    /// `path` is below `/v1`. Each of its parts stays one segment, whatever it holds.
    pub(super) fn request(&self, method: Method, path: &[&str]) -> Result<Request<'_>> {
        // A URL has no way to write these: they would be dropped, and another route be reached.
        if let Some(part) = path.iter().find(|it| matches!(**it, "" | "." | "..") || it.contains(char::is_control)) {
            return Err(Exit::Arguments.because(format_args!("{part:?} cannot be a name")));
        }
        let mut url = self.base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().push("v1").extend(path);
        }
        Ok(Request { gateway: self, method, url, headers: self.headers.clone(), body: None })
    }

    pub(super) fn get(&self, path: &[&str]) -> Result<Request<'_>> {
        self.request(Method::GET, path)
    }

    pub(super) fn post(&self, path: &[&str], body: RawJson) -> Result<Request<'_>> {
        Ok(self.request(Method::POST, path)?.body(body))
    }

    /// Says on stderr which servers are left out.
    pub(super) async fn list(&self, path: &[&str], filter: &[(&str, &str)]) -> Result<Listing> {
        let mut all = Listing::default();
        for _ in 0..MAX_PAGES {
            let mut request = self.get(path)?.query(filter).query(&[("limit", PAGE_SIZE)]);
            if let Some(cursor) = &all.next_cursor {
                request = request.query(&[("cursor", cursor)]);
            }
            let page: Listing = request.read().await?;
            all.data.extend(page.data);
            (all.errors, all.next_cursor) = (page.errors, page.next_cursor);
            if all.next_cursor.is_none() {
                all.errors.iter().for_each(note_left_out);
                return Ok(all);
            }
        }
        Err(Exit::Connection.because(format_args!("the list has more than {MAX_PAGES} pages")))
    }

    /// Says what has become of the attempt, for the end of a message.
    pub(super) async fn cancel(&self, kind: &str, id: &str) -> String {
        let cancel = async { self.post(&[kind, id, "cancel"], RawJson::empty_object())?.bytes().await };
        match timeout(Duration::from_secs(10), cancel).await {
            Ok(Ok(_)) => format!("{id} is cancelled"),
            _ => format!("{id} may still be going on"),
        }
    }

    pub(super) fn origin(&self) -> String {
        self.base.origin().ascii_serialization()
    }
}

pub(super) fn note_left_out(error: &RawJson) {
    let [server, detail] = ["server", "detail"].map(|key| error.field::<String>(key).unwrap_or_default());
    terminal::note(format_args!("toolway: {server} is left out: {detail}"));
}

/// Reads an answer or an event of the gateway.
pub(super) fn read<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    let foreign =
        |error| Exit::Connection.because(format!("the answer is not a gateway's; check TOOLWAY_URL: {error}"));
    serde_json::from_slice(json).map_err(foreign)
}

pub(super) fn broken(error: toolway_egress::Error) -> Error {
    Exit::Connection.because(format_args!("the gateway: {error}"))
}

impl Request<'_> {
    pub(super) fn query(mut self, pairs: &[(&str, &str)]) -> Self {
        self.url.query_pairs_mut().extend_pairs(pairs);
        self
    }

    pub(super) fn body(mut self, body: RawJson) -> Self {
        self.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        Self { body: Some(body), ..self }
    }

    pub(super) fn after_event(mut self, id: u64) -> Self {
        self.headers.insert("last-event-id", id.into());
        self
    }

    async fn send(self) -> Result<Response> {
        let body = self.body.map(|body| body.as_bytes().clone()).unwrap_or_default();
        let response = self.gateway.http.send(self.method, self.url, self.headers, body).await.map_err(broken)?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let problem = serde_json::from_slice::<Failure>(&response.bytes(MAX_ANSWER_BYTES).await.map_err(broken)?);
        let foreign = |_| format!("{} answered HTTP {status}, and not as a gateway does", self.gateway.origin());
        let error = Error::from(problem.map_err(foreign).map_err(|message| Exit::Connection.because(message))?);
        Err(if error.is(Code::Unauthenticated) { error.adding("check TOOLWAY_KEY") } else { error })
    }

    pub(super) async fn bytes(self) -> Result<Vec<u8>> {
        patiently(async { Ok(self.send().await?.bytes(MAX_ANSWER_BYTES).await.map_err(broken)?.into()) }).await
    }

    pub(super) async fn read<T: DeserializeOwned>(self) -> Result<T> {
        read(&self.bytes().await?)
    }

    /// Gives the events, and the header that names what they are about.
    pub(super) async fn stream(mut self, id_header: &str) -> Result<(Events, Option<String>)> {
        self.headers.insert(ACCEPT, HeaderValue::from_static("text/event-stream"));
        let response = patiently(self.send()).await?;
        if !response.is_event_stream() {
            return Err(Exit::Connection.because("the answer is not a gateway's event stream; check TOOLWAY_URL"));
        }
        let id = response.header(id_header).map(str::to_owned);
        Ok((response.events(MAX_ANSWER_BYTES), id))
    }
}

async fn patiently<T>(request: impl Future<Output = Result<T>>) -> Result<T> {
    let answer = Spinner::new("Waiting for the gateway").during(timeout(PATIENCE, request)).await;
    answer.unwrap_or_else(|_| Err(Exit::Connection.because("the gateway did not answer within 5 minutes")))
}
