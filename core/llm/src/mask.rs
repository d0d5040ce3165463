//! Takes a provider's secrets out of an error's text, also where the provider has escaped them or cut them short.

use std::{collections::HashSet, ops::Range};

use url::Url;

/// Anything shorter is no secret. People give a local model a key such as `x`, and masking that would garble the text.
const MIN_SECRET_CHARS: usize = 8;
/// A shorter piece of a secret that has only small letters is taken for a word, as `required` in `no-key-required` is.
const MIN_LETTERS_ONLY_CHARS: usize = 12;
const MASK: &str = "[redacted]";

/// Replaces the keys, the query of `base_url` and the values in that query, and every longer piece of them.
pub(crate) fn mask(text: &str, keys: &[&str], base_url: &Url) -> String {
    let text = match base_url.query().filter(|query| query.len() >= MIN_SECRET_CHARS) {
        Some(query) => text.replace(query, MASK),
        None => text.to_owned(),
    };
    // A value such as Azure's `api-version` is a setting, which an error may have to name.
    let pairs = base_url.query_pairs().filter(|(name, _)| !name.to_ascii_lowercase().ends_with("version"));
    let values = pairs.map(|(name, value)| if value.is_empty() { name } else { value });
    let secrets: Vec<_> =
        values.chain(keys.iter().map(|key| (*key).into())).map(|secret| unescape(&secret).0).collect();
    let pieces: HashSet<_> = secrets.iter().flat_map(|secret| secret.windows(MIN_SECRET_CHARS)).collect();

    let (characters, places) = unescape(&text);
    let mut runs: Vec<Range<usize>> = Vec::new();
    for (start, _) in characters.windows(MIN_SECRET_CHARS).enumerate().filter(|(_, it)| pieces.contains(it)) {
        match runs.last_mut() {
            Some(last) if start <= last.end => last.end = start + MIN_SECRET_CHARS,
            _ => runs.push(start..start + MIN_SECRET_CHARS),
        }
    }
    runs.retain(|run| {
        let found = &characters[run.clone()];
        let is_word = found.len() < MIN_LETTERS_ONLY_CHARS && found.iter().all(char::is_ascii_lowercase);
        !is_word || secrets.iter().any(|secret| secret.starts_with(found))
    });
    let mut masked = text;
    for run in runs.into_iter().rev() {
        masked.replace_range(places[run.start].start..places[run.end - 1].end, MASK);
    }
    masked
}

/// The characters of a text without the escapes of JSON and of URLs, and the bytes of the text that each came from.
/// Backslashes are dropped, however many layers of JSON have added.
fn unescape(text: &str) -> (Vec<char>, Vec<Range<usize>>) {
    let from_hex = |digits: Option<&str>| {
        let digits = digits.filter(|digits| digits.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
        char::from_u32(u32::from_str_radix(digits, 16).ok()?)
    };
    let (mut characters, mut places, mut at) = (Vec::new(), Vec::new(), 0);
    loop {
        let rest = text[at..].trim_start_matches('\\');
        let Some(first) = rest.chars().next() else { return (characters, places) };
        let start = text.len() - rest.len();
        let escaped = match first {
            'u' if start > at => from_hex(rest.get(1..5)).zip(Some(5)),
            '%' => from_hex(rest.get(1..3)).zip(Some(3)),
            _ => None,
        };
        let (character, length) = escaped.unwrap_or((first, first.len_utf8()));
        // A query writes a space as `+`.
        characters.push(if character == '+' { ' ' } else { character });
        places.push(at..start + length);
        at = start + length;
    }
}

#[cfg(test)]
mod tests {
    fn mask(text: &str, key: &str, query: &str) -> String {
        super::mask(text, &[key], &format!("https://example.com/v1?{query}").parse().unwrap())
    }

    #[test]
    fn what_is_no_secret_is_left_alone() {
        let text = "200000 tokens are required by version 2024-10-21 of ollama";
        for key in ["", "k", "ollama", "sk-no-key-required"] {
            assert_eq!(mask(text, key, "api-version=2024-10-21&v=2"), text);
        }
    }

    #[test]
    fn a_secret_is_masked_however_it_is_escaped_or_cut() {
        for form in [
            r#"Ab3/x+"9Zq=Lm7&TTw0"#,
            r#"Ab3\/x\u002B\"9Zq\u003dLm7\u0026TTw0"#,
            r#"Ab3\\/x+\\\"9Zq=Lm7\\u0026TTw0"#,
            "Ab3%2Fx%2B%229Zq%3DLm7%26TTw0",
            r#"Ab3/x+"9Z"#,
            "Zq=Lm7&TTw0",
        ] {
            let text = format!("é bad key {form}...");
            assert_eq!(mask(&text, r#"Ab3/x+"9Zq=Lm7&TTw0"#, ""), "é bad key [redacted]...");
            assert_eq!(mask(&text, "", "sig=Ab3%2Fx%2B%229Zq%3DLm7%26TTw0"), "é bad key [redacted]...");
        }
    }
}
