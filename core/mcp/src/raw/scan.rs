//! A JSON scanner that returns slices of its input and builds no values. It accepts the same texts as `serde_json`'s
//! `RawValue`, except those that have the reserved key.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::{RESERVED_KEY, string::end_of_string};

/// Whether a text is already known to be valid JSON. The scanner never checks UTF-8.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Trust {
    Unchecked,
    /// The text was validated earlier, so strings are skipped without checking their escapes.
    Valid,
}

struct Cursor<'a> {
    json: &'a [u8],
    at: usize,
    trust: Trust,
    /// How many values have been scanned so far.
    values: usize,
}

/// Validates `json` as exactly one value, and returns it without the white space around it.
pub(crate) fn value(json: &[u8]) -> Option<&[u8]> {
    let mut cursor = Cursor::new(json, Trust::Unchecked);
    let value = cursor.value()?;
    cursor.peek().is_none().then_some(value)
}

/// Counts the values in valid JSON, including the outermost one.
pub(crate) fn count(json: &[u8]) -> usize {
    let mut cursor = Cursor::new(json, Trust::Valid);
    cursor.value();
    cursor.values
}

/// Calls `each` with every key, still in its quotes, and value of an object. Returns `None` if `json` is not an object.
pub(crate) fn members<'a>(json: &'a [u8], trust: Trust, mut each: impl FnMut(&'a [u8], &'a [u8])) -> Option<()> {
    Cursor::new(json, trust).list(*b"{}", |cursor| {
        each(cursor.key()?, cursor.value()?);
        Some(())
    })
}

/// Why [`pick_members`] failed.
pub(crate) enum PickError {
    NotAnObject,
    /// This member appears twice, so a proxy and a server could each read a different value.
    Repeated(&'static str),
}

/// Finds the values of the members `names` in an object, in the order of `names`.
pub(crate) fn pick_members<'a, const N: usize>(
    json: &'a [u8],
    trust: Trust,
    names: &[&'static str; N],
) -> Result<[Option<&'a [u8]>; N], PickError> {
    let mut values = [None; N];
    let mut repeated = None;
    members(json, trust, |key, value| {
        if let Some(index) = key_index(key, names) {
            if values[index].is_some() {
                repeated = Some(names[index]);
            }
            values[index] = Some(value);
        }
    })
    .ok_or(PickError::NotAnObject)?;

    match repeated {
        Some(name) => Err(PickError::Repeated(name)),
        None => Ok(values),
    }
}

/// Calls `each` with every item of an array. Returns `None` if `json` is not an array.
pub(crate) fn items<'a>(json: &'a [u8], trust: Trust, mut each: impl FnMut(&'a [u8])) -> Option<()> {
    Cursor::new(json, trust).list(*b"[]", |cursor| cursor.value().map(&mut each))
}

/// Unescapes a valid JSON string. Returns `None` for any other value, and for a string with a lone surrogate.
pub(crate) fn text(value: &[u8]) -> Option<Cow<'_, str>> {
    let inner = value.strip_prefix(b"\"")?.strip_suffix(b"\"")?;
    if inner.contains(&b'\\') {
        return serde_json::from_slice(value).ok().map(Cow::Owned);
    }
    std::str::from_utf8(inner).ok().map(Cow::Borrowed)
}

/// The index in `names` of a quoted `key`, however that is escaped.
pub(crate) fn key_index(key: &[u8], names: &[&str]) -> Option<usize> {
    let inner = &key[1..key.len() - 1];
    if inner.contains(&b'\\') {
        return text(key).and_then(|key| names.iter().position(|name| *name == key));
    }
    names.iter().position(|name| name.as_bytes() == inner)
}

impl<'a> Cursor<'a> {
    fn new(json: &'a [u8], trust: Trust) -> Self {
        Self { json, at: 0, trust, values: 0 }
    }

    /// Skips white space, and returns the next byte without consuming it.
    fn peek(&mut self) -> Option<u8> {
        self.skip(|byte| matches!(byte, b' ' | b'\n' | b'\r' | b'\t'));
        self.json.get(self.at).copied()
    }

    /// Skips bytes while `is_skipped` holds, and returns whether it skipped any.
    fn skip(&mut self, is_skipped: impl Fn(u8) -> bool) -> bool {
        let start = self.at;
        while self.json.get(self.at).is_some_and(|byte| is_skipped(*byte)) {
            self.at += 1;
        }
        self.at > start
    }

    fn take_one_of(&mut self, bytes: &[u8]) -> bool {
        let is_there = self.json.get(self.at).is_some_and(|byte| bytes.contains(byte));
        self.at += usize::from(is_there);
        is_there
    }

    /// Skips white space, and consumes `byte` if that comes next.
    fn token(&mut self, byte: u8) -> Option<()> {
        if self.peek()? != byte {
            return None;
        }
        self.at += 1;
        Some(())
    }

    /// Scans the whole text as one object or array, calling `element` to scan each member or item.
    fn list(&mut self, [open, close]: [u8; 2], mut element: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        self.token(open)?;
        if self.token(close).is_none() {
            element(self)?;
            while self.token(b',').is_some() {
                element(self)?;
            }
            self.token(close)?;
        }
        self.peek().is_none().then_some(())
    }

    fn string(&mut self) -> Option<&'a [u8]> {
        self.token(b'"')?;
        let start = self.at - 1;
        self.at = end_of_string(self.json, self.at, self.trust)?;
        Some(&self.json[start..self.at])
    }

    fn key(&mut self) -> Option<&'a [u8]> {
        let key = self.string()?;
        let may_be_reserved = self.trust == Trust::Unchecked && key.len() > RESERVED_KEY.len();
        if may_be_reserved && key_index(key, &[RESERVED_KEY]).is_some() {
            return None;
        }
        self.token(b':').map(|()| key)
    }

    fn word(&mut self, word: &[u8]) -> Option<()> {
        if !self.json[self.at..].starts_with(word) {
            return None;
        }
        self.at += word.len();
        Some(())
    }

    fn number(&mut self) -> Option<()> {
        let digits = |cursor: &mut Self| cursor.skip(|byte| byte.is_ascii_digit()).then_some(());
        self.take_one_of(b"-");
        if !self.take_one_of(b"0") {
            digits(self)?;
        }

        if self.take_one_of(b".") {
            digits(self)?;
        }

        if self.take_one_of(b"eE") {
            self.take_one_of(b"+-");
            digits(self)?;
        }
        Some(())
    }

    /// Scans one value. It does not recurse, so deep nesting cannot overflow the stack.
    fn value(&mut self) -> Option<&'a [u8]> {
        // The bracket that ends each open object and array.
        let mut closers = SmallVec::<[u8; 16]>::new();
        self.peek()?;
        let start = self.at;

        loop {
            if closers.last() == Some(&b'}') {
                self.key()?;
            }

            self.values += 1;
            match self.peek()? {
                open @ (b'{' | b'[') => {
                    self.at += 1;
                    let close = if open == b'{' { b'}' } else { b']' };
                    if self.token(close).is_none() {
                        closers.push(close);
                        continue;
                    }
                }
                b'"' => drop(self.string()?),
                b't' => self.word(b"true")?,
                b'f' => self.word(b"false")?,
                b'n' => self.word(b"null")?,
                _ => self.number()?,
            }

            while closers.last().is_some_and(|close| self.token(*close).is_some()) {
                closers.pop();
            }

            if closers.is_empty() {
                return Some(&self.json[start..self.at]);
            }
            self.token(b',')?;
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
    use serde_json::value::RawValue;

    use super::*;

    /// Asserts that the scanner agrees with `serde_json` about `json`, and returns whether it is valid.
    fn compare(json: &str) -> bool {
        let expected = serde_json::from_str::<&RawValue>(json).ok().map(|value| value.get().as_bytes());
        assert_eq!(value(json.as_bytes()), expected, "{json:?}");
        let array = format!("[{json},0]");
        if let Some(expected) = expected {
            for trust in [Trust::Unchecked, Trust::Valid] {
                let mut found = Vec::new();
                items(array.as_bytes(), trust, |item| found.push(item)).unwrap();
                assert_eq!(found, [expected, b"0"], "{json:?}");
            }
        }

        let is_object = members(json.as_bytes(), Trust::Unchecked, |_, _| ()).is_some();
        assert_eq!(is_object, expected.is_some_and(|it| it[0] == b'{'), "{json:?}");
        expected.is_some()
    }

    #[test]
    fn every_byte_is_judged_as_serde_does_after_a_backslash_and_at_any_place_in_a_block() {
        for (padding, byte) in (25..35).flat_map(|padding| (0..128).map(move |byte| (padding, char::from(byte)))) {
            for (before, after) in [("", ""), ("\\", ""), ("\\\\", ""), ("\\\\\\", ""), ("\\u", "000"), ("\\u00A", "")]
            {
                compare(&format!("\"{}{before}{byte}{after}\"", "x".repeat(padding)));
            }
        }
    }

    #[test]
    fn random_strings_and_structures_are_judged_as_serde_does() {
        let of_strings = [r"\\", r"\\", r#"\""#, r"\n", r"\u00e9", r"\ud83d", "u", "é", "plain text", "\\", "\""];
        let of_structures = [
            "{", "}", "[", "]", "[", "]", ",", ":", "\"k\":", "\"s\"", "{\"k\":", "0", "12", "-", ".", "e", "E+",
            "true", "false", "null", "nul", " ", "\n", "\u{c}",
        ];
        let mut random = StdRng::seed_from_u64(1);
        let mut valid = [0, 0];
        let mut text = |pieces: &[&str], most| -> String {
            (0..random.random_range(0..most)).map(|_| *pieces.choose(&mut random).unwrap()).collect()
        };

        for _ in 0..20_000 {
            let long = text(&of_strings[..9], 50);
            let short = text(&of_strings, 8);
            valid[0] += u32::from(compare(&format!("\"{long}{short}\"")));
            let inner = text(&of_structures, 6);
            for json in [format!("[{inner}]"), format!("{{\"a\":[1],{inner}}}"), format!("{{\"a\":{inner}}}"), inner] {
                valid[1] += u32::from(compare(&json));
            }
        }
        assert!(valid.iter().all(|count| (5000..19_000).contains(count)), "{valid:?}");
    }

    #[test]
    fn depth_takes_no_stack() {
        assert!(compare(&("[".repeat(200_000) + &"]".repeat(200_000))));
    }
}
