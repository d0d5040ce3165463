//! Parses and writes JSON-RPC messages.

use bytes::Bytes;

use crate::{
    RawJson, RpcError,
    raw::{
        ObjectWriter, is_utf8,
        scan::{self, Trust},
    },
};

const MAX_BATCH: usize = 10_000;
const MEMBERS: [&str; 6] = ["result", "jsonrpc", "id", "method", "params", "error"];

/// A JSON-RPC message. Its `RawJson` fields are slices of the buffer that it was parsed from.
pub(crate) enum Message {
    Request { id: RawJson, method: String, params: RawJson },
    Notification { method: String, params: RawJson },
    Reply { id: Option<u64>, outcome: Result<RawJson, RpcError> },
}

/// Whether a message must have the `jsonrpc` member.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Strictness {
    /// It must. This tells messages from other JSON on the same channel, such as log lines.
    Strict,
    /// It need not, as in the HTTP response to a request, which can be nothing but a message.
    Lenient,
}

impl Message {
    /// Parses one message, or a batch as 2025-03-26 allows. Returns `None` if `bytes` are not JSON-RPC.
    pub(crate) fn parse(bytes: &Bytes, strictness: Strictness) -> Option<Vec<Self>> {
        if !is_utf8(bytes) {
            return None;
        }
        if !bytes.trim_ascii_start().starts_with(b"[") {
            return Some(vec![Self::parse_object(bytes, bytes, strictness)?]);
        }

        let mut batch = Vec::new();
        scan::items(bytes, Trust::Unchecked, |item| {
            if batch.len() <= MAX_BATCH {
                batch.push(item);
            }
        })?;
        if batch.len() > MAX_BATCH {
            return None;
        }
        batch.into_iter().map(|item| Self::parse_object(bytes, item, strictness)).collect()
    }

    /// Parses `object`, a slice of `bytes`. An object that repeats a JSON-RPC member is ambiguous, and is rejected.
    fn parse_object(bytes: &Bytes, object: &[u8], strictness: Strictness) -> Option<Self> {
        let members = scan::pick_members(object, Trust::Unchecked, &MEMBERS).ok()?;
        let has_result = members[0].is_some();
        let [result, jsonrpc, id, method, params, error] = members.map(|value| value.filter(|it| *it != b"null"));
        if strictness == Strictness::Strict && jsonrpc.is_none() {
            return None;
        }

        let raw = |part| RawJson::from_part(bytes, part);
        if let Some(method) = method {
            let method = scan::text(method)?.into_owned();
            let params = params.map_or(RawJson::empty_object(), raw);
            return Some(match id {
                Some(id) => Self::Request { id: raw(id), method, params },
                None => Self::Notification { method, params },
            });
        }

        let outcome = match error {
            Some(error) => Err(RpcError(raw(error))),
            // Some servers write an empty result as `null`.
            None if has_result => Ok(result.map_or(RawJson::empty_object(), raw)),
            None => return None,
        };
        Some(Self::Reply { id: id.and_then(|id| parse_own_id(std::str::from_utf8(id).ok()?)), outcome })
    }
}

/// The result, if `bytes` are nothing but the successful reply to the request `id`.
pub(crate) fn result_of(bytes: &Bytes, id: u64) -> Option<RawJson> {
    match Message::parse_object(bytes, bytes, Strictness::Lenient)? {
        Message::Reply { id: Some(answered), outcome: Ok(result) } if answered == id && is_utf8(bytes) => Some(result),
        _ => None,
    }
}

/// Repairs the invalid JSON that the official SDKs accept. A byte that is not UTF-8 becomes U+FFFD, and Python's `NaN`
/// and `Infinity` become `null`.
pub(crate) fn repair_json(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    let mut valid = String::with_capacity(text.len());
    let mut is_in_string = false;

    for piece in text.split_inclusive('"') {
        if is_in_string {
            valid.push_str(piece);
        } else {
            valid.push_str(&piece.replace("-Infinity", "null").replace("Infinity", "null").replace("NaN", "null"));
        }
        let backslashes = piece.bytes().rev().skip(1).take_while(|byte| *byte == b'\\').count();
        is_in_string = !is_in_string || backslashes % 2 == 1;
    }
    valid
}

/// Parses a request id or progress token that this client generated. Some servers echo the number as a string or a
/// float.
pub(crate) fn parse_own_id(json: &str) -> Option<u64> {
    json.trim_matches('"').trim_end_matches(".0").parse().ok()
}

/// Starts a message, with only its `jsonrpc` member written.
pub(crate) fn envelope(capacity: usize) -> ObjectWriter {
    let mut message = ObjectWriter::with_capacity(capacity);
    message.raw("jsonrpc", &RawJson::literal(r#""2.0""#));
    message
}

pub(crate) fn notification(method: &str, params: Option<&RawJson>) -> RawJson {
    let mut message = envelope(128);
    message.value("method", method);
    if let Some(params) = params {
        message.raw("params", params);
    }
    message.finish()
}

pub(crate) fn reply(id: &RawJson, outcome: &Result<RawJson, RpcError>) -> RawJson {
    let mut message = envelope(128 + outcome.as_ref().map_or(0, |result| result.as_bytes().len()));
    message.raw("id", id);
    match outcome {
        Ok(result) => message.raw("result", result),
        Err(error) => message.raw("error", error.as_json()),
    }
    message.finish()
}

/// Finds the id of a reply that is too long to keep or is not valid JSON, given only its first and last bytes. The id
/// comes either before or after the result, so it is in one of the two.
pub(crate) fn id_of_truncated(head: &[u8], tail: &[u8]) -> Option<u64> {
    let id_in = |parts: [&[u8]; 2]| parse_own_id(RawJson::parse(parts.concat()).ok()?.get("id")?.as_str());
    let before = [br#""result""#.as_slice(), br#""error""#]
        .into_iter()
        .find_map(|key| id_in([&head[..memchr::memmem::find(head, key)? + key.len()], b":0}"]));
    if before.is_some() {
        return before;
    }

    let is_request = memchr::memmem::find(head, br#""method""#).is_some();
    if is_request {
        return None;
    }

    let id_start = memchr::memmem::rfind(tail, br#""id""#)?;
    id_in([b"{", &tail[id_start..]])
}

#[cfg(test)]
mod tests {
    use super::{id_of_truncated, repair_json};

    #[test]
    fn only_what_json_forbids_is_replaced() {
        let valid = repair_json(b"[-Infinity, \"caf\xe9 \\\" NaN \\\\\", NaN]");
        assert_eq!(valid, "[null, \"caf\u{fffd} \\\" NaN \\\\\", null]");
    }

    #[test]
    fn finds_the_id_on_either_side_of_a_result_but_not_inside_it() {
        assert_eq!(id_of_truncated(br#"{"jsonrpc":"2.0","id":7,"result":{"a":"xx"#, b"x\"}}"), Some(7));
        assert_eq!(id_of_truncated(br#"{"result":{"a":"xx"#, br#"x"},"jsonrpc":"2.0","id":8}"#), Some(8));
        assert_eq!(id_of_truncated(br#"{"result":{"id":1,"a":"xx"#, br#"x","id":9}}"#), None);
        assert_eq!(id_of_truncated(br#"{"method":"m","params":{"a":"xx"#, br#"x"},"id":3}"#), None);
    }
}
