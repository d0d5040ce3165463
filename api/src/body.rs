//! Request bodies. They are read under a limit, whatever their `Content-Type`.

use std::time::Duration;

use axum::{
    body::{Body, HttpBody},
    extract::{FromRequest, Request},
    http::{HeaderMap, header::EXPECT},
};
use bytes::Bytes;
use http_body_util::BodyExt;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::time::timeout;
use toolway_gateway::{Code, Error};

use crate::{
    context,
    problem::{Problem, Result},
};

const MIB: usize = 1024 * 1024;
pub(crate) const SETTINGS: usize = MIB;
/// Arguments, a run's input, and an action's result.
pub(crate) const PAYLOAD: usize = 8 * MIB;
const READ_TIMEOUT: Duration = Duration::from_secs(60);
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
        let bytes = match timeout(READ_TIMEOUT, read(&mut body, LIMIT)).await {
            Ok(read) => read.map_err(|error| refuse(Some(body), error))?,
            Err(_) => return Err(Error::invalid(format!("the body took more than {READ_TIMEOUT:?}")).into()),
        };
        Ok(Self(bytes.slice_ref(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))))
    }
}

async fn read(body: &mut Body, limit: usize) -> std::result::Result<Bytes, Error> {
    let (mut chunks, mut length) = (Vec::new(), 0);
    while let Some(frame) = body.frame().await {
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
        let text = if bytes.trim_ascii().is_empty() { b"{}" } else { &bytes[..] };
        serde_json::from_slice::<IgnoredAny>(text).map_err(malformed)?;
        if !text.trim_ascii_start().starts_with(b"{") {
            return Err(Error::invalid("the body must be a JSON object").into());
        }
        let value = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(text));
        Ok(Self(value.map_err(Error::misshapen)?))
    }
}

/// serde's message has the line and column.
pub(crate) fn malformed(error: serde_json::Error) -> Error {
    if error.is_data() { Error::invalid(error) } else { Error::invalid(format!("the body is not valid JSON: {error}")) }
}
