//! Checks whether a schema's `pattern` is portable. Providers compile patterns with the regex engine of their own
//! language: Python, Go or JavaScript.

use regex_syntax::ast::parse::Parser;

/// Whether all of those engines accept the pattern, and give it the same meaning.
pub(super) fn is_portable(pattern: &str) -> bool {
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        let is_common_syntax = match character {
            '\\' => characters.next().is_some_and(|next| next.is_ascii_punctuation() || "dDwWsSbBnrt".contains(next)),
            // Lookarounds, flags and named groups are not portable.
            '(' => !characters.as_str().starts_with('?') || characters.as_str().starts_with("?:"),
            // Nor are possessive and repeated quantifiers.
            '*' | '+' | '?' | '}' => !characters.as_str().starts_with(['*', '+', '{']),
            // Nor are POSIX classes such as `[:alpha:]`.
            '[' => !characters.as_str().starts_with(':'),
            _ => true,
        };
        if !is_common_syntax {
            return false;
        }
    }
    Parser::new().parse(pattern).is_ok()
}
