//! Writes one value in the style of its parameter.

use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode};
use toolway_mcp::RawJson;

use crate::operation::{Style, StyleKind};

/// Everything but RFC 3986's unreserved characters.
const STRICT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// For `allowReserved`. The characters that would end the value, or change it when it is decoded, are still encoded.
const LENIENT: &AsciiSet = &STRICT
    .remove(b':')
    .remove(b'/')
    .remove(b'?')
    .remove(b'@')
    .remove(b'!')
    .remove(b'$')
    .remove(b'(')
    .remove(b')')
    .remove(b'*')
    .remove(b',');
/// Only what a cookie cannot hold, since many servers do not decode cookies.
pub(super) const COOKIE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b',').add(b';').add(b'\\').add(b'%');

/// What is wrong with a value.
pub(super) type Problem = &'static str;

pub(super) fn encoded(text: &str) -> String {
    utf8_percent_encode(text, STRICT).to_string()
}

pub(super) fn is_null(value: &RawJson) -> bool {
    value.as_bytes() == "null"
}

pub(super) fn is_list(value: &RawJson) -> bool {
    value.as_bytes().starts_with(b"[")
}

/// A string's text, or else the value as JSON. A number so keeps its digits.
pub(super) fn text(value: &RawJson) -> Result<String, Problem> {
    match value.as_bytes()[0] {
        b'"' => value.text().map(String::from).ok_or("it has half of a surrogate pair, which is no text"),
        b'n' => Err("a list that is sent as text cannot have `null` in it"),
        _ => Ok(value.one_line().to_string()),
    }
}

/// Writes `7.0` as `7`, also in a list. JSON Schema takes both for integers, and some models send only the first.
pub(super) fn as_integers(value: RawJson) -> RawJson {
    /// Beyond this, a float does not hold every integer.
    const MAX_EXACT: f64 = 9e15;
    let as_integer = |value: RawJson| match value.as_str().parse::<f64>() {
        Ok(number) if number.fract() == 0.0 && number.abs() < MAX_EXACT => RawJson::of(&(number as i64)),
        _ => value,
    };
    if is_list(&value) { RawJson::array(value.items().into_iter().map(as_integer)) } else { as_integer(value) }
}

/// A value, taken apart one level deep.
enum Value {
    Single(String),
    List(Vec<String>),
    Map(Vec<(String, String)>),
}

impl Value {
    fn of(value: &RawJson, style: Style) -> Result<Self, Problem> {
        Ok(if style.kind == StyleKind::Json {
            Self::Single(value.one_line().to_string())
        } else if is_list(value) {
            Self::List(value.items().iter().map(text).collect::<Result<_, _>>()?)
        } else if value.is_object() {
            let members = value.members().into_iter().filter(|(_, member)| !is_null(member));
            Self::Map(members.map(|(key, member)| Ok((key, text(&member)?))).collect::<Result<_, Problem>>()?)
        } else {
            Self::Single(text(value)?)
        })
    }

    /// Joins the items, or the keys and values, as a style that is not exploded does.
    fn joined(self, delimiter: char, encode: &impl Fn(&str) -> String) -> Result<String, Problem> {
        let items = match self {
            Self::Single(text) => return Ok(encode(&text)),
            Self::List(items) => items,
            Self::Map(members) => members.into_iter().flat_map(<[String; 2]>::from).collect(),
        };
        // A comma between items is left as it is, so an encoded one can be told from it.
        let separator = if delimiter == ',' { ",".to_owned() } else { encode(&delimiter.to_string()) };
        join(items.iter().map(|item| encode(item)), &separator)
    }
}

fn join(items: impl Iterator<Item = String>, separator: &str) -> Result<String, Problem> {
    let items: Vec<_> = items.collect();
    if items.iter().any(|item| item.contains(separator)) {
        return Err("an item has the character that separates the items, so it would arrive as two");
    }
    Ok(items.join(separator))
}

/// The text that takes the place of a variable in a path.
pub(super) fn in_path(name: &str, value: &RawJson, style: Style) -> Result<String, Problem> {
    let name = encoded(name);
    let named = |text: String| if text.is_empty() { name.clone() } else { format!("{name}={text}") };
    let (prefix, separator) = match style.kind {
        StyleKind::Label => (".", "."),
        StyleKind::Matrix => (";", ";"),
        _ => ("", ","),
    };
    let is_matrix = style.kind == StyleKind::Matrix;
    let text = match Value::of(value, style)? {
        Value::List(items) if style.explode => {
            join(items.iter().map(|item| if is_matrix { named(encoded(item)) } else { encoded(item) }), separator)?
        }
        Value::Map(members) if style.explode => {
            join(members.iter().map(|(key, text)| format!("{}={}", encoded(key), encoded(text))), separator)?
        }
        whole if is_matrix => named(whole.joined(style.delimiter, &encoded)?),
        whole => whole.joined(style.delimiter, &encoded)?,
    };
    if text.is_empty() {
        return Err("it is part of the path, so it cannot be empty");
    }
    Ok(format!("{prefix}{text}"))
}

pub(super) fn in_header(value: &RawJson, style: Style) -> Result<String, Problem> {
    match Value::of(value, style)? {
        Value::Map(members) if style.explode => join(members.iter().map(|(key, text)| format!("{key}={text}")), ","),
        whole => whole.joined(style.delimiter, &str::to_owned),
    }
}

/// A name, and a value that has been encoded.
pub(super) type Pair = (String, String);

/// The pairs for a query or a form.
pub(super) fn in_query(name: &str, value: &RawJson, style: Style) -> Result<Vec<Pair>, Problem> {
    let set = if style.allow_reserved && !is_list(value) && !value.is_object() { LENIENT } else { STRICT };
    pairs(name, value, style, &|text| utf8_percent_encode(text, set).to_string())
}

pub(super) fn pairs(
    name: &str,
    value: &RawJson,
    style: Style,
    encode: &impl Fn(&str) -> String,
) -> Result<Vec<Pair>, Problem> {
    if style.kind == StyleKind::DeepObject {
        let mut pairs = Vec::new();
        add_deep_pairs(name.to_owned(), value, encode, &mut pairs)?;
        return Ok(pairs);
    }
    Ok(match Value::of(value, style)? {
        Value::List(items) if style.explode => items.iter().map(|item| (name.to_owned(), encode(item))).collect(),
        Value::Map(members) if style.explode => members.into_iter().map(|(key, text)| (key, encode(&text))).collect(),
        whole => vec![(name.to_owned(), whole.joined(style.delimiter, encode)?)],
    })
}

/// OpenAPI defines only one level of `deepObject`. Deeper values follow Rails, PHP and Stripe: `a[b][0][c]=1`.
fn add_deep_pairs(
    name: String,
    value: &RawJson,
    encode: &impl Fn(&str) -> String,
    pairs: &mut Vec<Pair>,
) -> Result<(), Problem> {
    if !value.is_object() && !is_list(value) {
        pairs.extend(if is_null(value) { None } else { Some((name, encode(&text(value)?))) });
        return Ok(());
    }
    if name.len() > 1024 {
        return Err("its keys make a name of more than 1,024 bytes");
    }

    let items = value.items().into_iter().enumerate().map(|(index, item)| (index.to_string(), item));
    for (key, child) in items.chain(value.members()) {
        if key.contains(['[', ']']) {
            return Err("a key has a square bracket, so it would arrive as another key");
        }
        add_deep_pairs(format!("{name}[{key}]"), &child, encode, pairs)?;
    }
    Ok(())
}

/// Joins pairs with `&` or `; `.
pub(super) fn written(pairs: &[Pair], separator: &str) -> String {
    pairs.iter().map(|(name, value)| format!("{}={value}", encoded(name))).collect::<Vec<_>>().join(separator)
}
