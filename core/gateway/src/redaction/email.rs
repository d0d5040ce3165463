//! Finds email addresses, by reading outwards from each `@`.

use std::ops::Range;

use memchr::memchr_iter;

/// None of these is a top-level domain, so `logo@2x.png` is no address. `ann@example.com.png` does hold one.
const IMAGE_EXTENSIONS: [&str; 7] = ["png", "jpg", "jpeg", "gif", "svg", "webp", "avif"];

pub(super) fn find<E>(text: &str, mut report: impl FnMut(Range<usize>) -> Result<(), E>) -> Result<(), E> {
    for at in memchr_iter(b'@', text.as_bytes()) {
        let before = &text[..at];
        let local = &before[before.trim_end_matches(|it| is_letter_or_digit(it) || "._%+'-".contains(it)).len()..];
        // A quote or the end of a sentence may come straight before an address.
        let local = local.trim_start_matches(['.', '\'']);
        if !local.is_empty()
            && let Some(domain) = domain_at_start_of(&text[at + 1..])
            && !domain.split_once('.').is_some_and(|(_, rest)| IMAGE_EXTENSIONS.contains(&rest))
        {
            report(at - local.len()..at + 1 + domain.len())?;
        }
    }
    Ok(())
}

/// Scripts without spaces between words, such as Chinese, do not count. The words around an address would be lost.
fn is_letter_or_digit(character: char) -> bool {
    character.is_alphanumeric() && matches!(character, ..'\u{e00}' | '\u{1e00}'..'\u{2000}')
}

/// The longest name with at least one dot whose last part begins with two letters. So `pkg@1.2.3` has none.
fn domain_at_start_of(text: &str) -> Option<&str> {
    let length = text.find(|it| !is_letter_or_digit(it) && it != '.' && it != '-').unwrap_or(text.len());
    let mut domain = text[..length].split("..").next()?;
    loop {
        domain = domain.trim_end_matches(['.', '-']);
        let (rest, last) = domain.rsplit_once('.').filter(|(rest, _)| !rest.is_empty())?;
        if last.chars().take_while(|it| it.is_alphabetic()).nth(1).is_some() {
            return Some(domain);
        }
        domain = rest;
    }
}
