//! Refuses a server whose entry still holds a blank: text that setup instructions leave for the reader to replace, such
//! as `YOUR_API_KEY` or `<token>`.

use crate::{
    base::{Error, Result},
    masking::is_secret_name,
    settings::Server,
};

/// Fails if the server's credentials, URL or arguments hold a blank, or if a credential only refers to a secret that is
/// kept elsewhere.
pub(super) fn refuse(server: &Server) -> Result<()> {
    let credentials = credentials(server);
    if let Some((place, _)) = credentials.iter().find(|(_, text)| is_external_reference(text)) {
        return Err(Error::invalid(format!(
            "{place} names a secret that only its own client can fetch; put the value in"
        )));
    }

    let blank_in =
        |place: &str| Err(Error::invalid(format!("{place} still has a blank from an example; put the real value in")));
    if let Some((place, _)) = credentials.iter().find(|(_, text)| is_blank(text)) {
        return blank_in(place);
    }
    // `your-shop.example.com` may be a real host, so in a URL or an argument only an upper-case `YOUR` counts.
    if server.url.as_ref().is_some_and(|url| has_bracketed_words(url) || has_word_your(url)) {
        return blank_in("its URL");
    }
    if server.args.iter().flatten().any(|arg| has_word_your(arg)) {
        return blank_in("`args`");
    }
    Ok(())
}

/// Each credential of the server, after the words with which an error message refers to it.
fn credentials(server: &Server) -> Vec<(String, &str)> {
    let mut credentials = Vec::new();
    if let Some(auth) = &server.auth {
        credentials.extend(auth.token.as_ref().map(|token| ("its token".to_owned(), token.expose())));
        credentials.extend(auth.client_id.as_deref().map(|id| ("its client's id".to_owned(), id)));
        credentials.extend(auth.client_secret.as_ref().map(|it| ("its client's secret".to_owned(), it.expose())));
    }

    let headers = server.auth.as_ref().and_then(|auth| auth.headers.as_ref());
    for (name, value) in headers.into_iter().chain(&server.env).flatten() {
        if is_secret_name(name) {
            credentials.push((format!("`{name}`"), value.expose()));
        }
    }
    credentials
}

fn is_blank(credential: &str) -> bool {
    let value = credential.rsplit(' ').next().unwrap_or(credential);
    let words: Vec<_> = value.split(['_', '-']).collect();
    let has_instruction = words.len() > 1 && words.iter().any(|it| ["HERE", "REPLACE", "PASTE", "INSERT"].contains(it));
    let is_crossed_out =
        matches!(words[..], [_, .., last] if last.len() > 3 && last.trim_matches(['x', 'X']).is_empty());
    let is_elided = ["...", "…", "***"].iter().any(|mark| value.ends_with(mark));
    let is_generic_name = ["API_KEY", "API_TOKEN", "xxx", "XXX"].contains(&value);
    has_instruction
        || is_crossed_out
        || is_generic_name
        || is_elided
        || has_bracketed_words(credential)
        || has_word_your(&credential.to_uppercase())
}

/// Whether the value refers to a secret instead of being one: a 1Password address, a command, a template, or a variable
/// whose brace is never closed.
fn is_external_reference(credential: &str) -> bool {
    let is_enclosed = |open, close| credential.split_once(open).is_some_and(|(_, rest)| rest.contains(close));
    let is_command = credential.contains(' ') && (credential.starts_with('!') || is_enclosed("`", "`"));
    let is_unclosed = credential.contains("${") && !is_enclosed("${", "}");
    credential.contains("op://") || is_command || is_enclosed("{{", "}}") || is_unclosed
}

/// Whether the text has something like `<api key>` or `{api_key}`. A `${VARIABLE}` does not count, since it may be
/// expanded later.
fn has_bracketed_words(text: &str) -> bool {
    text.match_indices(['<', '{']).any(|(at, open)| {
        let rest = &text[at + 1..];
        let after = rest.trim_start_matches(|it: char| it.is_ascii_alphabetic() || "_- ".contains(it));
        let is_closed = after.starts_with(if open == "<" { '>' } else { '}' });
        is_closed && rest.len() - after.len() > 2 && !text[..at].ends_with('$')
    })
}

/// Whether the text has `YOUR` as a word that another follows, as in `YOUR_API_KEY`.
fn has_word_your(text: &str) -> bool {
    text.match_indices("YOUR").any(|(at, word)| {
        let starts_word = !text[..at].ends_with(|last: char| last.is_ascii_alphanumeric() || last == '{');
        starts_word && text[at + word.len()..].starts_with(['_', '-', ' '])
    })
}
