//! Searches the keys, strings and numbers of valid JSON, in one pass and without building it.

use std::{collections::HashMap, ops::Range};

use base64::{Engine, engine::general_purpose::STANDARD};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use serde::Deserialize;

use super::{
    Edit, GaveUp, apply,
    escapes::{self, Syntax},
    search::{Finders, Search},
};
use crate::{base::blob, masking::string_length};

const QUOTED_MARKER: &str = "\"[redacted]\"";

/// The members that hold more of MCP's own structure.
const STRUCTURE_KEYS: [&str; 6] = ["content", "contents", "messages", "resource", "annotations", "completion"];
/// The members whose values a client needs to understand a message. Patterns are not applied to them.
const VOCABULARY_KEYS: [&str; 16] = [
    "type",
    "mimeType",
    "role",
    "level",
    "mode",
    "resultType",
    "code",
    "progress",
    "total",
    "progressToken",
    "priority",
    "audience",
    "size",
    "ttlMs",
    "cacheScope",
    "maxTokens",
];
/// The other members that MCP defines. Their values are the server's data.
const DATA_KEYS: [&str; 17] = [
    "text",
    "data",
    "blob",
    "uri",
    "url",
    "name",
    "title",
    "description",
    "message",
    "structuredContent",
    "isError",
    "_meta",
    "logger",
    "values",
    "hasMore",
    "requestedSchema",
    "systemPrompt",
];

/// Whether an object or array is part of MCP's structure, or of a server's data.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Protocol,
    Data,
}

/// An object or array that has not been closed yet.
struct Container<'a> {
    start: usize,
    place: Place,
    /// The key whose value is being read. An array keeps the key that it is the value of.
    key: &'a str,
    /// Where that key begins, at its opening quote. It is `None` in an array.
    key_start: Option<usize>,
}

impl Container<'_> {
    /// Whether MCP defines the current key.
    fn has_protocol_key(&self) -> bool {
        let known_keys = [&STRUCTURE_KEYS[..], &VOCABULARY_KEYS, &DATA_KEYS];
        self.place == Place::Protocol && known_keys.iter().any(|keys| keys.contains(&self.key))
    }

    fn holds_vocabulary(&self) -> bool {
        self.place == Place::Protocol && VOCABULARY_KEYS.contains(&self.key)
    }
}

impl Search<'_> {
    /// The edits of a JSON text, in order.
    pub(super) fn in_json(&mut self, json: &str, place: Place, depth: usize) -> Result<Vec<Edit>, GaveUp> {
        let bytes = json.as_bytes();
        let mut edits = Vec::new();
        let mut current = Container { start: 0, place, key: "", key_start: None };
        let mut outer = Vec::new();
        // How often each object has had each redacted key.
        let mut redacted_keys = HashMap::new();
        let mut at = 0;
        while let Some(byte) = bytes.get(at) {
            let mut length = 1;
            match byte {
                b'{' | b'[' => {
                    // The message itself has no key, and nor have the items of a list of resources.
                    let has_no_key = current.key.is_empty() && current.key_start.is_none();
                    let is_structure = has_no_key || STRUCTURE_KEYS.contains(&current.key);
                    let is_structure = is_structure || current.holds_vocabulary();
                    let place = if is_structure { current.place } else { Place::Data };
                    let inner = Container { start: at, place, key: current.key, key_start: None };
                    outer.push(std::mem::replace(&mut current, inner));
                }
                b'}' | b']' => {
                    self.in_member(json, &current, at, &mut edits)?;
                    current = outer.pop().expect("valid JSON closes only what it has opened");
                }
                b',' => self.in_member(json, &current, at, &mut edits)?,
                b'"' => {
                    length = string_length(&bytes[at..]);
                    let written = &json[at + 1..at + length - 1];
                    let found = if json[at + length..].trim_ascii_start().starts_with(':') {
                        current.key = written;
                        current.key_start = Some(at);
                        self.in_key(&current, &mut redacted_keys, depth)?
                    } else {
                        self.in_value(written, &current, json, depth)?
                    };
                    edits.extend(found.into_iter().map(|edit| Edit { range: shifted(edit.range, at + 1), ..edit }));
                }
                b'-' | b'0'..=b'9' => {
                    length = bytes[at..].iter().take_while(|it| it.is_ascii_digit() || b"+-.eE".contains(it)).count();
                    let finders = if current.holds_vocabulary() { Finders::Detectors } else { Finders::All };
                    if !self.in_plain_text(&json[at..at + length], finders)?.is_empty() {
                        edits.push(Edit { range: at..at + length, replacement: QUOTED_MARKER.into() });
                    }
                }
                _ => {}
            }
            at += length;
        }
        Ok(edits)
    }

    /// If a pattern names the object's member that ends at `end`, an edit of its whole value takes the place of the
    /// edits within that value.
    fn in_member(&mut self, json: &str, object: &Container, end: usize, edits: &mut Vec<Edit>) -> Result<(), GaveUp> {
        let Some(start) = object.key_start.filter(|_| !object.has_protocol_key()) else { return Ok(()) };
        let member = json[start..end].trim_ascii_end();
        let key_end = object.key.len() + 2;
        let value = member[key_end..].trim_ascii_start()[1..].trim_ascii_start();
        let value_start = member.len() - value.len();

        if self.names_member(member, &member[..key_end], value)? {
            let range = shifted(value_start..member.len(), start);
            edits.truncate(edits.partition_point(|edit| edit.range.start < range.start));
            edits.push(Edit { range, replacement: QUOTED_MARKER.into() });
        }
        Ok(())
    }

    /// The edits of a string, which is given as it is written between its quotes.
    fn in_string(&mut self, written: &str, depth: usize) -> Result<Vec<Edit>, GaveUp> {
        let mut edits = self.in_text(&escapes::undo(written, Syntax::Json), depth)?;
        if !edits.is_empty() {
            escapes::map_back(written, Syntax::Json, &mut edits);
        }
        Ok(edits)
    }

    /// Keys that become equal are numbered, because a parser would keep only one of their values.
    fn in_key(
        &mut self,
        object: &Container,
        seen: &mut HashMap<(usize, String), usize>,
        depth: usize,
    ) -> Result<Vec<Edit>, GaveUp> {
        let key = object.key;
        if object.has_protocol_key() {
            return Ok(Vec::new());
        }

        let mut edits = self.in_string(key, depth)?;
        if !edits.is_empty() {
            let count = seen.entry((object.start, apply(key, &edits))).or_default();
            *count += 1;
            if *count > 1 {
                edits.push(Edit { range: key.len()..key.len(), replacement: format!(" ({count})").into() });
            }
        }
        Ok(edits)
    }

    fn in_value(&mut self, written: &str, parent: &Container, json: &str, depth: usize) -> Result<Vec<Edit>, GaveUp> {
        let bytes = match parent.key {
            "blob" | "data" => self
                .label_of(&json[parent.start..], parent.key)?
                .and_then(|label| Some((blob::decode(&escapes::undo(written, Syntax::Json))?, label))),
            _ => None,
        };
        if let Some((bytes, label)) = &bytes
            && let Some(redacted) = self.redact_blob(bytes, label, depth)?
        {
            return Ok(vec![Edit { range: 0..written.len(), replacement: STANDARD.encode(redacted).into() }]);
        }

        // A pattern would match base64 by chance, and damage a picture.
        if bytes.is_some() || parent.holds_vocabulary() {
            let mut edits = self.in_plain_text(&escapes::undo(written, Syntax::Json), Finders::Detectors)?;
            escapes::map_back(written, Syntax::Json, &mut edits);
            return Ok(edits);
        }
        self.in_string(written, depth)
    }

    /// The media type of the base64 in the member `key` of the object that `json` begins with. It is `None` if the
    /// object is not MCP content.
    fn label_of(&mut self, json: &str, key: &str) -> Result<Option<String>, GaveUp> {
        #[derive(Default, Deserialize)]
        struct Content {
            #[serde(rename = "mimeType")]
            media_type: Option<String>,
            uri: Option<serde::de::IgnoredAny>,
            r#type: Option<String>,
        }

        if !json.starts_with('{') {
            return Ok(None);
        }
        let mut objects = serde_json::Deserializer::from_str(json).into_iter::<Content>();
        let content = objects.next().and_then(Result::ok).unwrap_or_default();
        self.count_bytes(objects.byte_offset())?;

        let is_content = match key {
            "blob" => content.uri.is_some() || content.media_type.is_some(),
            _ => matches!(content.r#type.as_deref(), Some("image" | "audio")),
        };
        Ok(is_content.then(|| content.media_type.unwrap_or_default()))
    }

    /// Returns `None` if the bytes are not text, or if there is nothing to redact in them.
    fn redact_blob(&mut self, bytes: &[u8], label: &str, depth: usize) -> Result<Option<Vec<u8>>, GaveUp> {
        let Some((text, encoding)) = text_to_search(bytes, label) else { return Ok(None) };
        let edits = self.in_text(&text, depth + 1)?;
        if edits.is_empty() {
            return Ok(None);
        }

        let text = apply(&text, &edits);
        let byte_order_mark = Encoding::for_bom(bytes).filter(|(marked, _)| *marked == encoding);
        let mut redacted = bytes[..byte_order_mark.map_or(0, |(_, length)| length)].to_vec();
        // `encoding_rs` reads UTF-16, but does not write it.
        if encoding == UTF_16LE {
            redacted.extend(text.encode_utf16().flat_map(u16::to_le_bytes));
        } else if encoding == UTF_16BE {
            redacted.extend(text.encode_utf16().flat_map(u16::to_be_bytes));
        } else {
            redacted.extend_from_slice(&encoding.encode(&text).0);
        }
        Ok(Some(redacted))
    }
}

/// A blob's text, with an encoding that writes it back as it was. Text that is neither UTF-8 nor labelled is read as
/// Windows-1252, in which every byte is a character.
fn text_to_search(bytes: &[u8], label: &str) -> Option<(String, &'static Encoding)> {
    let is_binary =
        || bytes.starts_with(b"%PDF-") || bytes.iter().any(|it| it.is_ascii_control() && !it.is_ascii_whitespace());
    match blob::text_of(bytes, label) {
        Some((text, encoding)) if encoding != UTF_8 || str::from_utf8(bytes).is_ok() => Some((text, encoding)),
        None if is_binary() => None,
        _ => Some((WINDOWS_1252.decode_without_bom_handling(bytes).0.into_owned(), WINDOWS_1252)),
    }
}

fn shifted(range: Range<usize>, offset: usize) -> Range<usize> {
    range.start + offset..range.end + offset
}
