//! Masks the credentials that Toolway has given to a server wherever they appear in that server's output.
//!
//! - [`classify`] decides which of a server's settings are credentials. A path or a region is not one, and is not
//!   masked.
//! - [`needle`] finds one credential in a text, however it has been escaped or encoded.
//! - A result without a credential in it is passed on byte for byte.

mod classify;
mod json;
mod needle;
pub(crate) mod path_keys;
mod wrapped;

use std::{collections::VecDeque, sync::Arc};

use parking_lot::RwLock;
use toolway_mcp::RawJson;

use self::needle::Needle;
pub(crate) use self::{
    classify::{Certainty, Findings, is_secret_name, looks_like_a_key},
    json::string_length,
};

/// How many access tokens are remembered. A request that is still in flight can carry a token that has since been
/// replaced.
const MAX_TOKENS: usize = 4;
pub(crate) const REDACTED: &str = "[redacted]";

/// Remembers the secrets that have been sent to one server, and masks them in its output. Clones share their state.
#[derive(Clone, Default)]
pub struct Scrubber(Arc<RwLock<KnownSecrets>>);

#[derive(Default)]
struct KnownSecrets {
    /// Secrets from the server's settings, longest first, since a shorter one may be part of a longer one.
    settings: Vec<(Needle, Certainty)>,
    /// Access tokens, newest first.
    tokens: VecDeque<Needle>,
}

impl KnownSecrets {
    /// The needles of all tokens, and of the settings whose certainty is at least `least`.
    fn needles(&self, least: Certainty) -> impl Iterator<Item = &Needle> + Clone {
        let settings = self.settings.iter().filter(move |(_, certainty)| *certainty >= least);
        self.tokens.iter().chain(settings.map(|(needle, _)| needle))
    }
}

impl Scrubber {
    /// Adds the secrets that were found in a server's settings.
    pub(crate) fn remember(&self, findings: Findings) {
        let settings = &mut self.0.write().settings;
        for (secret, certainty) in findings.0 {
            match settings.iter_mut().find(|(needle, _)| needle.secret() == secret) {
                Some((_, known)) => *known = certainty.max(*known),
                None => settings.extend(Needle::new(secret).map(|needle| (needle, certainty))),
            }
        }
        settings.sort_by_key(|(needle, _)| std::cmp::Reverse(needle.secret().len()));
    }

    /// Learns the credentials in a server's URL, such as the value of `?api_key=`.
    pub fn learn_from_url(&self, url: &str) {
        let mut findings = Findings::default();
        findings.read_url(url);
        self.remember(findings);
    }

    /// Learns the credential in a header, if it holds one.
    pub fn learn_from_header(&self, name: &str, value: &str) {
        let mut findings = Findings::default();
        findings.read_setting(name, value, Certainty::Sure);
        self.remember(findings);
    }

    /// Learns a bearer token. The latest four are kept.
    pub fn learn(&self, access_token: &str) {
        let Some(needle) = Needle::new(access_token.to_owned()) else { return };
        let tokens = &mut self.0.write().tokens;
        tokens.retain(|known| known.secret() != access_token);
        tokens.push_front(needle);
        tokens.truncate(MAX_TOKENS);
    }

    /// Masks a result. A result is data, so only values that are surely credentials are masked.
    #[must_use]
    pub fn mask_result(&self, result: RawJson) -> RawJson {
        json::mask(result, self.0.read().needles(Certainty::Sure))
    }

    /// Masks a JSON-RPC error, including the values that may or may not be secrets.
    pub(crate) fn mask_error(&self, error: RawJson) -> RawJson {
        json::mask(error, self.0.read().needles(Certainty::Possible))
    }

    /// Masks an error message or a child's stderr, including the values that may or may not be secrets. Such a text may
    /// be an excerpt, so a secret that has been cut at a `…` is masked too.
    #[must_use]
    pub fn scrub(&self, text: &str) -> String {
        let known = self.0.read();
        let needles = known.needles(Certainty::Possible);

        let mut masked = text.as_bytes().to_vec();
        for needle in needles.clone() {
            masked = needle.mask(&masked).unwrap_or(masked);
        }

        let masked = String::from_utf8_lossy(&masked).into_owned();
        needles.fold(masked, |text, needle| needle.mask_truncated(text))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn with_token(token: &str, result: &'static str) -> String {
        let scrubber = Scrubber::default();
        scrubber.learn_from_header("token", token);
        scrubber.mask_result(RawJson::parse(result).unwrap()).to_string()
    }

    #[test]
    fn only_the_string_with_the_credential_changes() {
        let result = r#"{ "a": "\u00e9", "n": 1e400, "b": "got Bearer abc123xyz.", "abc123xyz": ["\ud83d"] }"#;
        let expected = r#"{ "a": "\u00e9", "n": 1e400, "b": "got Bearer [redacted].", "[redacted]": ["\ud83d"] }"#;
        assert_eq!(with_token("abc123xyz", result), expected);
    }

    #[test]
    fn a_credential_is_found_under_any_escapes() {
        for result in [
            r#""a/b\"cé+d1""#,
            r#""a\/b\u0022c\u00E9\u002bd1""#,
            r#""\u0061\u002f\u0062\u0022\u0063\u00e9\u002b\u0064\u0031""#,
            r#""a\\/b\\\"c\\u00e9+d1""#,
            r#""a%2Fb%22c%C3%A9%2bd1""#,
            r#""a%2Fb%2522c%25C3%25A9%25252Bd1""#,
        ] {
            assert_eq!(with_token("a/b\"cé+d1", result), r#""[redacted]""#, "{result}");
        }
        for (token, result) in [("50%off now1", r#""50%2525off%2Bnow1""#), ("ab%25cd%", r#""ab%2525cd%25""#)] {
            assert_eq!(with_token(token, result), r#""[redacted]""#, "{result}");
        }
    }

    #[test]
    fn text_that_only_looks_like_it_across_an_escape_stays() {
        assert_eq!(with_token("token123", r#""\token123""#), r#""\token123""#);
    }

    #[test]
    fn a_string_that_is_no_unicode_is_masked_too() {
        assert_eq!(with_token("abc123xyz", r#""\ud83d abc123xyz""#), "\"\u{fffd}\u{fffd}\u{fffd} [redacted]\"");
    }

    #[test]
    fn a_numeric_credential_is_masked_as_a_number_too() {
        assert_eq!(with_token("12345678", r#"[12345678, 123456789]"#), r#"["[redacted]", 123456789]"#);
    }

    #[test]
    fn base64_stays_base64() {
        use base64::{Engine, engine::general_purpose::STANDARD};
        let scrubber = Scrubber::default();
        scrubber.learn("abc123xyz+/1");
        for before in ["", "k", "k=", "key"] {
            let blob = |secret| RawJson::of(&json!({"blob": STANDARD.encode(format!("{before}{secret}\n"))}));
            for spelling in ["abc123xyz+/1", "abc123xyz%2B%2F1", r"abc123xyz+\/1"] {
                assert_eq!(scrubber.mask_result(blob(spelling)), blob(REDACTED));
            }
        }
    }

    #[test]
    fn a_credential_is_found_whichever_of_its_letters_is_escaped() {
        const TOKEN: &str = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
        let scrubber = Scrubber::default();
        scrubber.learn(TOKEN);
        for letter in TOKEN.chars() {
            let escaped = TOKEN.replace(letter, &format!(r"\u{:04x}", u32::from(letter)));
            let result = RawJson::parse(format!(r#""{escaped}""#)).unwrap();
            assert_eq!(scrubber.mask_result(result), RawJson::of(REDACTED), "{letter}");
        }
    }

    #[test]
    fn a_credential_is_found_in_base64_wherever_its_lines_break() {
        use base64::{Engine, engine::general_purpose::STANDARD};
        const TOKEN: &str = "a1b2c3d4e5f6g7h8i9j0k1l2";
        let scrubber = Scrubber::default();
        scrubber.learn(TOKEN);
        for (width, line_break) in [(76, "\n"), (76, "\r\n"), (64, "\n"), (60, "\n")] {
            let wrapped = |plain: &str| {
                let encoded = STANDARD.encode(plain);
                let lines: Vec<_> = encoded.as_bytes().chunks(width).map(String::from_utf8_lossy).collect();
                RawJson::of(&format!("-----{line_break}{}{line_break}-----", lines.join(line_break)))
            };
            for before in (0..130).map(|length| "x".repeat(length)) {
                let masked: String = scrubber.mask_result(wrapped(&format!("{before}{TOKEN}."))).read().unwrap();
                let decoded = STANDARD.decode(masked.replace(['-', '\r', '\n'], "")).unwrap();
                assert_eq!(String::from_utf8(decoded).unwrap(), format!("{before}{REDACTED}."), "{width}");
                assert_eq!(scrubber.mask_result(wrapped(&before)), wrapped(&before));
            }
        }
    }

    #[test]
    fn a_value_that_is_too_short_to_be_a_secret_stays() {
        assert_eq!(with_token("k", r#""200000 tokens""#), r#""200000 tokens""#);
    }
}
