//! A client for the gateway's REST API.

mod actions;
mod connect;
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
    actions::Unattended,
    connect::{ActingFlags, Tenant},
    server::GatewayServer,
};
use super::{
    error::{Error, Exit, Result},
    terminal::{self, Spinner},
};

/// The timeout is longer than the time that the gateway gives a server to start and then list its tools.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(300);
/// The limit is twice the largest result that a gateway can be configured to return.
const MAX_RESPONSE_BYTES: usize = 512 << 20;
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

/// The items of a list, collected from all its pages.
#[derive(Default, Deserialize, serde::Serialize)]
pub(super) struct Listing {
    pub(super) data: Vec<RawJson>,
    /// The errors of the servers whose items are missing from the list.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    errors: Vec<RawJson>,
    #[serde(skip_serializing)]
    next_cursor: Option<String>,
}

impl Gateway {
    /// Starts a request to `path` under `/v1`. Each part is percent-encoded, so it stays one path segment.
    pub(super) fn request(&self, method: Method, path: &[&str]) -> Result<Request<'_>> {
        // URL normalization would drop these parts or characters, and the request would reach another route.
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

    /// Fetches all pages of a list, and warns on stderr about each server that failed.
    pub(super) async fn list(&self, path: &[&str], filter: &[(&str, &str)]) -> Result<Listing> {
        let mut all = Listing::default();
        for _ in 0..MAX_PAGES {
            let mut request = self.get(path)?.query(filter).query(&[("limit", PAGE_SIZE)]);
            if let Some(cursor) = &all.next_cursor {
                request = request.query(&[("cursor", cursor)]);
            }

            let page: Listing = request.read().await?;
            all.data.extend(page.data);
            all.errors = page.errors;
            all.next_cursor = page.next_cursor;
            if all.next_cursor.is_none() {
                all.errors.iter().for_each(warn_server_skipped);
                return Ok(all);
            }
        }
        Err(Exit::Connection.because(format_args!("the list has more than {MAX_PAGES} pages")))
    }

    /// Tries to cancel a call or a run; `kind` is `calls` or `runs`. Returns a clause that tells the user whether it
    /// worked.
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

pub(super) fn warn_server_skipped(error: &RawJson) {
    let server = error.field::<String>("server").unwrap_or_default();
    let detail = error.field::<String>("detail").unwrap_or_default();
    terminal::note(format_args!("toolway: {server} is left out: {detail}"));
}

/// Parses a response body or an event from the gateway.
pub(super) fn parse_json<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    let not_a_gateway =
        |error| Exit::Connection.because(format!("the answer is not a gateway's; check TOOLWAY_URL: {error}"));
    serde_json::from_slice(json).map_err(not_a_gateway)
}

pub(super) fn connection_error(error: toolway_egress::Error) -> Error {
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
        let response =
            self.gateway.http.send(self.method, self.url, self.headers, body).await.map_err(connection_error)?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }

        let problem =
            serde_json::from_slice::<Failure>(&response.bytes(MAX_RESPONSE_BYTES).await.map_err(connection_error)?);
        let not_a_gateway = |_| format!("{} answered HTTP {status}, and not as a gateway does", self.gateway.origin());
        let error = Error::from(problem.map_err(not_a_gateway).map_err(|message| Exit::Connection.because(message))?);
        Err(if error.is(Code::Unauthenticated) { error.adding("check TOOLWAY_KEY") } else { error })
    }

    pub(super) async fn bytes(self) -> Result<Vec<u8>> {
        with_timeout(async { Ok(self.send().await?.bytes(MAX_RESPONSE_BYTES).await.map_err(connection_error)?.into()) })
            .await
    }

    pub(super) async fn read<T: DeserializeOwned>(self) -> Result<T> {
        parse_json(&self.bytes().await?)
    }

    /// Sends the request for an event stream. Returns the events and the value of `id_header`, which holds the id of
    /// the call or run.
    pub(super) async fn stream(mut self, id_header: &str) -> Result<(Events, Option<String>)> {
        self.headers.insert(ACCEPT, HeaderValue::from_static("text/event-stream"));
        let response = with_timeout(self.send()).await?;
        if !response.is_event_stream() {
            return Err(Exit::Connection.because("the answer is not a gateway's event stream; check TOOLWAY_URL"));
        }
        let id = response.header(id_header).map(str::to_owned);
        Ok((response.events(MAX_RESPONSE_BYTES), id))
    }
}

async fn with_timeout<T>(request: impl Future<Output = Result<T>>) -> Result<T> {
    let answer = Spinner::new("Waiting for the gateway").during(timeout(REQUEST_TIMEOUT, request)).await;
    answer.unwrap_or_else(|_| Err(Exit::Connection.because("the gateway did not answer within 5 minutes")))
}
