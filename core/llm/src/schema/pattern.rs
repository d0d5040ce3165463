//! Providers compile a schema's patterns with the regular expressions of their own language: Python, Go or JavaScript.

use regex_syntax::ast::parse::Parser;

/// Whether all of those read the pattern, and in the same way.
pub(super) fn is_portable(pattern: &str) -> bool {
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        let is_shared = match character {
            '\\' => characters.next().is_some_and(|next| next.is_ascii_punctuation() || "dDwWsSbBnrt".contains(next)),
            // Lookarounds, flags and named groups.
            '(' => !characters.as_str().starts_with('?') || characters.as_str().starts_with("?:"),
            // Possessive and repeated quantifiers.
            '*' | '+' | '?' | '}' => !characters.as_str().starts_with(['*', '+', '{']),
            // Classes such as `[:alpha:]`.
            '[' => !characters.as_str().starts_with(':'),
            _ => true,
        };
        if !is_shared {
            return false;
        }
    }
    Parser::new().parse(pattern).is_ok()
}
