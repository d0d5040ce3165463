//! Request bodies. They are read under a limit, whatever their `Content-Type`.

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
use toolway_gateway::{Code, Error};
use toolway_mcp::RawJson;

use crate::{
    context,
    problem::{Problem, Result},
};

const MIB: usize = 1024 * 1024;
pub(crate) const SETTINGS: usize = MIB;
/// Arguments, a run's input, and an action's result.
pub(crate) const PAYLOAD: usize = 8 * MIB;
/// A body gets this long, and another second for each `SLOWEST_RATE` bytes that have come.
const READ_GRACE: Duration = Duration::from_secs(10);
const SLOWEST_RATE: usize = 16 * 1024;
const MAX_VALUES: usize = 500_000;
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// A body's bytes, without a byte-order mark.
pub(crate) struct Raw<const LIMIT: usize>(pub(crate) Bytes);

impl<S: Sync, const LIMIT: usize> FromRequest<S> for Raw<LIMIT> {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let (head, body) = request.into_parts();
        Self::read(&head.headers, body).await
    }
}

impl<const LIMIT: usize> Raw<LIMIT> {
    pub(crate) async fn read(headers: &HeaderMap, mut body: Body) -> Result<Self> {
        if body.size_hint().lower() > LIMIT as u64 {
            // A client that asked first has not begun to send.
            return Err(refuse((!headers.contains_key(EXPECT)).then_some(body), too_large(LIMIT)));
        }
        let bytes = read(&mut body, LIMIT).await.map_err(|error| refuse(Some(body), error))?;
        Ok(Self(bytes.slice_ref(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))))
    }
}

async fn read(body: &mut Body, limit: usize) -> std::result::Result<Bytes, Error> {
    let (mut chunks, mut length, started) = (Vec::new(), 0, Instant::now());
    let deadline = |length| started + READ_GRACE + Duration::from_secs((length / SLOWEST_RATE) as u64);
    let too_slow = |_| Error::invalid(format!("the body came at less than {} KiB a second", SLOWEST_RATE / 1024));
    while let Some(frame) = timeout_at(deadline(length), body.frame()).await.map_err(too_slow)? {
        let chunk = frame.map_err(|_| Error::invalid("the body broke off"))?.into_data().unwrap_or_default();
        length += chunk.len();
        if length > limit {
            return Err(too_large(limit));
        }
        context::buffer(chunk.len())?;
        chunks.push(chunk);
    }
    Ok(<[Bytes; 1]>::try_from(chunks).map_or_else(|chunks| chunks.concat().into(), |[whole]| whole))
}

/// Many clients read no answer before they have sent everything, so the rest is read and dropped, for a moment.
fn refuse(rest: Option<Body>, error: Error) -> Problem {
    if let Some(mut rest) = rest {
        tokio::spawn(timeout(DRAIN_TIMEOUT, async move { while let Some(Ok(_)) = rest.frame().await {} }));
    }
    error.into()
}

fn too_large(limit: usize) -> Error {
    Error::new(Code::TooLarge, format!("the body is larger than this route's limit of {} MiB", limit / MIB))
}

/// A JSON object. No body at all means `{}`.
pub(crate) struct Object<T, const LIMIT: usize = SETTINGS>(pub(crate) T);

impl<S: Sync, T: DeserializeOwned, const LIMIT: usize> FromRequest<S> for Object<T, LIMIT> {
    type Rejection = Problem;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let Raw::<LIMIT>(bytes) = Raw::from_request(request, state).await?;
        Self::parse(if bytes.trim_ascii().is_empty() { Bytes::from_static(b"{}") } else { bytes })
    }
}

/// The body of a `PUT`. Without one, the request leaves what exists as it is.
pub(crate) struct Replacement<T>(pub(crate) Option<T>);

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for Replacement<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let Raw::<SETTINGS>(bytes) = Raw::from_request(request, state).await?;
        Ok(Self(if bytes.trim_ascii().is_empty() { None } else { Some(Object::<T>::parse(bytes)?.0) }))
    }
}

impl<T: DeserializeOwned, const LIMIT: usize> Object<T, LIMIT> {
    fn parse(text: Bytes) -> Result<Self> {
        let json = RawJson::parse(text.clone()).map_err(malformed)?;
        if !json.is_object() {
            return Err(Error::invalid("the body must be a JSON object").into());
        }
        match json.count() {
            values @ ..=MAX_VALUES => context::buffer(values * size_of::<serde_json::Value>())?,
            _ => {
                return Err(
                    Error::new(Code::TooLarge, format!("the body has more than {MAX_VALUES} JSON values")).into()
                );
            }
        }
        let value = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(&text));
        Ok(Self(value.map_err(Error::misshapen)?))
    }
}

/// serde's message has the line and column.
pub(crate) fn malformed(error: serde_json::Error) -> Error {
    if error.is_data() { Error::invalid(error) } else { Error::invalid(format!("the body is not valid JSON: {error}")) }
}
