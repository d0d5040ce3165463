//! Properties that the fuzzer checks. Each function panics if its property does not hold for the input, and returns
//! whether the input was well-formed.

use bytes::Bytes;
use serde_json::{Value, value::RawValue};

use crate::{
    Arguments, RawJson,
    message::{self, Message, Strictness},
};

/// Checks that the JSON scanner and the message parser read `input` as `serde_json` does.
pub fn framing(input: &[u8]) -> bool {
    let bytes = Bytes::copy_from_slice(input);
    let raw = RawJson::parse(bytes.clone()).ok();
    let messages = Message::parse(&bytes, Strictness::Lenient);
    let expected = serde_json::from_slice::<&RawValue>(input).ok().map(RawValue::get);
    assert_eq!(crate::raw::scan::value(input).filter(|it| crate::raw::is_utf8(it)), expected.map(str::as_bytes));
    assert!(messages.is_none() || raw.is_some(), "a message is JSON");
    assert!(messages.is_some() || Message::parse(&bytes, Strictness::Strict).is_none(), "strictness only refuses");
    let id_at_edges = message::id_of_truncated(input, input);

    // Some valid JSON, such as `1e400`, cannot be represented as a `Value`.
    let Some((raw, value)) = raw.zip(serde_json::from_slice::<Value>(input).ok()) else { return false };
    assert_eq!(raw.one_line().read::<Value>().ok().as_ref(), Some(&value));
    if Arguments::parse(bytes.clone()).is_ok() {
        assert_eq!(raw.count(), count(&value), "arguments that are taken repeat no key");
    }

    let Some(messages) = messages else { return false };
    let objects = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
    assert_eq!(messages.len(), objects.len());

    for (message, object) in messages.into_iter().zip(objects) {
        if let Message::Reply { id: id @ Some(_), .. } = &message {
            let may_mislead = value.is_array() || input.contains(&b'\\');
            assert!(id_at_edges.is_none() || id_at_edges == *id || may_mislead);
        }
        compare(message, object);
    }
    true
}

fn compare(message: Message, object: &Value) {
    let assert_is = |part: &RawJson, key: &str| match &object[key] {
        Value::Null => assert_eq!(part.as_str(), "{}"),
        expected => assert_eq!(part.read::<Value>().ok().as_ref(), Some(expected)),
    };

    match message {
        Message::Request { id, method, params } => {
            assert_eq!(object["method"], method);
            assert_is(&id, "id");
            assert_is(&params, "params");
        }
        Message::Notification { method, params } => {
            assert!(object["method"] == method && object["id"].is_null());
            assert_is(&params, "params");
        }
        Message::Reply { id, outcome } => {
            assert!(object["method"].is_null() && object["id"].as_u64().is_none_or(|number| id == Some(number)));
            let written = message::reply(&RawJson::of(&id), &outcome).one_line();
            assert!(!written.as_bytes().contains(&b'\n'));
            match Message::parse(written.as_bytes(), Strictness::Strict).as_deref() {
                Some([Message::Reply { id: again, outcome: Ok(result) }]) if *again == id => {
                    assert_is(result, "result")
                }
                Some([Message::Reply { id: again, outcome: Err(error) }]) if *again == id => {
                    assert_is(&error.0, "error")
                }
                _ => panic!("{written} is not read as it was written"),
            }
        }
    }
}

fn count(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(count).sum(),
        Value::Object(members) => members.values().map(count).sum(),
        _ => 0,
    }
}
