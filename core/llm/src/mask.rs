//! Masks a provider's secrets in an error's text, even if the provider has escaped or truncated them.

use std::{collections::HashSet, ops::Range};

use url::Url;

/// Shorter values are not treated as secrets. People give a local model a key such as `x`, and masking that would
/// garble the text.
pub(crate) const MIN_SECRET_CHARS: usize = 8;
/// A match that is shorter than this and has only lower-case letters is taken for an ordinary word, such as `required`
/// in the key `no-key-required`. It is masked only if a secret starts with it.
const MIN_LETTERS_ONLY_CHARS: usize = 12;
const MASK: &str = "[redacted]";

/// Masks the keys, the query of `base_url` and each value in that query. Any piece of a key or value is masked too, if
/// it has at least [`MIN_SECRET_CHARS`] characters.
pub(crate) fn mask(text: &str, keys: &[&str], base_url: &Url) -> String {
    let text = match base_url.query().filter(|query| query.len() >= MIN_SECRET_CHARS) {
        Some(query) => text.replace(query, MASK),
        None => text.to_owned(),
    };

    // A value such as Azure's `api-version` is a setting and not a secret, and an error may have to name it.
    let pairs = base_url.query_pairs().filter(|(name, _)| !name.to_ascii_lowercase().ends_with("version"));
    let values = pairs.map(|(name, value)| if value.is_empty() { name } else { value });
    let secrets: Vec<_> =
        values.chain(keys.iter().map(|key| (*key).into())).map(|secret| unescape(&secret).0).collect();
    let pieces: HashSet<_> = secrets.iter().flat_map(|secret| secret.windows(MIN_SECRET_CHARS)).collect();

    // Find the runs of characters that are covered by pieces of secrets.
    let (characters, byte_ranges) = unescape(&text);
    let mut runs: Vec<Range<usize>> = Vec::new();
    for (start, _) in characters.windows(MIN_SECRET_CHARS).enumerate().filter(|(_, window)| pieces.contains(window)) {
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
        masked.replace_range(byte_ranges[run.start].start..byte_ranges[run.end - 1].end, MASK);
    }
    masked
}

/// Decodes the JSON and URL escapes in a text. Returns its characters, and for each the range of bytes that it came
/// from. All backslashes are dropped, however many layers of JSON have added them.
fn unescape(text: &str) -> (Vec<char>, Vec<Range<usize>>) {
    let from_hex = |digits: Option<&str>| {
        let digits = digits.filter(|digits| digits.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
        char::from_u32(u32::from_str_radix(digits, 16).ok()?)
    };

    let mut characters = Vec::new();
    let mut byte_ranges = Vec::new();
    let mut at = 0;
    loop {
        let rest = text[at..].trim_start_matches('\\');
        let Some(first) = rest.chars().next() else { return (characters, byte_ranges) };
        let start = text.len() - rest.len();
        let escaped = match first {
            'u' if start > at => from_hex(rest.get(1..5)).map(|character| (character, 5)),
            '%' => from_hex(rest.get(1..3)).map(|character| (character, 3)),
            _ => None,
        };
        let (character, length) = escaped.unwrap_or((first, first.len_utf8()));

        // A query writes a space as `+`.
        characters.push(if character == '+' { ' ' } else { character });
        byte_ranges.push(at..start + length);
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
