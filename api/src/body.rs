//! Extractors for request bodies. They limit the size of a body and the time to send it, and ignore `Content-Type`.

use std::time::Duration;

use axum::{
    body::{Body, HttpBody},
    extract::{FromRequest, Request},
    http::{HeaderMap, header::EXPECT},
};
use bytes::Bytes;
use http_body_util::BodyExt;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout, timeout_at};
use toolway_gateway::{
    Code, Error,
    settings::{OpenApi, Server},
};
use toolway_mcp::RawJson;

use crate::{
    context,
    problem::{Problem, Result},
};

const MIB: usize = 1024 * 1024;
/// The size limit for settings, and for every body that has no other limit.
pub(crate) const SETTINGS_LIMIT: usize = MIB;
/// The size limit for a tool's arguments, a run's input and an action's result.
pub(crate) const PAYLOAD_LIMIT: usize = 8 * MIB;
/// The limit for a request that starts a run, whose input may have attachments. It is that of Anthropic's API.
pub(crate) const RUN_LIMIT: usize = 32 * MIB;
/// The limit for a server's settings. A description of 32 MiB grows by its escapes when it is sent as a string.
const SERVER_LIMIT: usize = 40 * MIB;
/// A client has this long to send a body, plus one second for every `MIN_BYTES_PER_SECOND` bytes that have arrived.
const READ_GRACE: Duration = Duration::from_secs(10);
const MIN_BYTES_PER_SECOND: usize = 16 * 1024;
const MAX_JSON_VALUES: usize = 500_000;
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// The bytes of a body of at most `LIMIT` bytes, with any leading byte-order mark removed.
pub(crate) struct RawBody<const LIMIT: usize>(pub(crate) Bytes);

impl<S: Sync, const LIMIT: usize> FromRequest<S> for RawBody<LIMIT> {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let (head, body) = request.into_parts();
        Self::read(&head.headers, body).await
    }
}

impl<const LIMIT: usize> RawBody<LIMIT> {
    pub(crate) async fn read(headers: &HeaderMap, mut body: Body) -> Result<Self> {
        if body.size_hint().lower() > LIMIT as u64 {
            // A client that sent `Expect: 100-continue` has not started to send the body, so there is nothing to drain.
            if !headers.contains_key(EXPECT) {
                drain(body);
            }
            return Err(too_large(LIMIT).into());
        }

        let bytes = collect(&mut body, LIMIT).await.inspect_err(|_| drain(body))?;
        let without_bom = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        Ok(Self(bytes.slice_ref(without_bom)))
    }
}

async fn collect(body: &mut Body, limit: usize) -> std::result::Result<Bytes, Error> {
    let started = Instant::now();
    let deadline = |length| started + READ_GRACE + Duration::from_secs((length / MIN_BYTES_PER_SECOND) as u64);
    let too_slow =
        |_| Error::invalid(format!("the body came at less than {} KiB a second", MIN_BYTES_PER_SECOND / 1024));

    let mut chunks = Vec::new();
    let mut length = 0;
    while let Some(frame) = timeout_at(deadline(length), body.frame()).await.map_err(too_slow)? {
        let chunk = frame.map_err(|_| Error::invalid("the body broke off"))?.into_data().unwrap_or_default();
        length += chunk.len();
        if length > limit {
            return Err(too_large(limit));
        }
        context::reserve_memory(chunk.len())?;
        chunks.push(chunk);
    }

    // Most bodies arrive as one chunk, which needs no copy.
    if chunks.len() == 1 { Ok(chunks.remove(0)) } else { Ok(chunks.concat().into()) }
}

/// Reads and discards the rest of a rejected body in the background, for up to `DRAIN_TIMEOUT`. Many clients do not
/// read the response until they have sent the whole request.
fn drain(mut body: Body) {
    tokio::spawn(timeout(DRAIN_TIMEOUT, async move { while let Some(Ok(_)) = body.frame().await {} }));
}

fn too_large(limit: usize) -> Error {
    Error::new(Code::TooLarge, format!("the body is larger than this route's limit of {} MiB", limit / MIB))
}

/// A body that must be a JSON object, deserialized as `T`. An empty body is read as `{}`.
pub(crate) struct JsonBody<T, const LIMIT: usize = SETTINGS_LIMIT>(pub(crate) T);

impl<S: Sync, T: DeserializeOwned, const LIMIT: usize> FromRequest<S> for JsonBody<T, LIMIT> {
    type Rejection = Problem;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let RawBody::<LIMIT>(bytes) = RawBody::from_request(request, state).await?;
        let text = if bytes.trim_ascii().is_empty() { Bytes::from_static(b"{}") } else { bytes };
        parse_object(text).map(Self)
    }
}

/// The JSON object in a `PUT`, or `None` if the body is empty. A `PUT` without a body leaves an existing object
/// unchanged.
pub(crate) struct PutBody<T>(pub(crate) Option<T>);

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for PutBody<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let RawBody::<SETTINGS_LIMIT>(bytes) = RawBody::from_request(request, state).await?;
        if bytes.trim_ascii().is_empty() {
            return Ok(Self(None));
        }
        Ok(Self(Some(parse_object(bytes)?)))
    }
}

/// The body of a `PUT` or `PATCH` for a server. Its description has a limit of its own, and is not taken apart here.
pub(crate) struct ServerBody<T> {
    /// All other members. `None` if the body is empty.
    pub(crate) settings: Option<T>,
    pub(crate) openapi: Option<OpenApi>,
}

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for ServerBody<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let RawBody::<SERVER_LIMIT>(bytes) = RawBody::from_request(request, state).await?;
        if bytes.trim_ascii().is_empty() {
            return Ok(Self { settings: None, openapi: None });
        }
        let split = tokio::task::spawn_blocking(move || split_off_description(bytes));
        let (rest, openapi) = split.await.expect("splitting JSON does not panic")?;
        Ok(Self { settings: Some(parse_object(rest)?), openapi })
    }
}

impl ServerBody<Server> {
    pub(crate) fn into_server(self) -> Option<Server> {
        let mut server = self.settings?;
        server.openapi = self.openapi;
        Some(server)
    }
}

fn split_off_description(body: Bytes) -> std::result::Result<(Bytes, Option<OpenApi>), Error> {
    let json = RawJson::parse(body.clone()).map_err(invalid_json)?;
    let openapi = json.get("openapi");
    if body.len() - openapi.as_ref().map_or(0, |openapi| openapi.as_bytes().len()) > SETTINGS_LIMIT {
        return Err(Error::new(
            Code::TooLarge,
            "without `openapi`, the body is larger than this route's limit of 1 MiB",
        ));
    }
    let Some(openapi) = openapi else { return Ok((body, None)) };
    let openapi = OpenApi::from_json(openapi).map_err(|problem| Error::invalid(format!("in `openapi`, {problem}")))?;
    Ok((json.with("openapi", None).as_bytes().clone(), Some(openapi)))
}

fn parse_object<T: DeserializeOwned>(text: Bytes) -> Result<T> {
    let json = RawJson::parse(text.clone()).map_err(invalid_json)?;
    if !json.is_object() {
        return Err(Error::invalid("the body must be a JSON object").into());
    }

    let values = json.count();
    if values > MAX_JSON_VALUES {
        return Err(Error::new(Code::TooLarge, format!("the body has more than {MAX_JSON_VALUES} JSON values")).into());
    }
    context::reserve_memory(values * size_of::<serde_json::Value>())?;

    let value = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(&text));
    Ok(value.map_err(Error::from_serde)?)
}

/// Converts a JSON parse error into a 400. It keeps serde's message, which gives the line and column.
pub(crate) fn invalid_json(error: serde_json::Error) -> Error {
    if error.is_data() { Error::invalid(error) } else { Error::invalid(format!("the body is not valid JSON: {error}")) }
}
