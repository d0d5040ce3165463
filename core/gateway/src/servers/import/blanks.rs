//! Finds the blanks that instructions leave for their reader, such as `YOUR_API_KEY` and `<token>`.

use crate::{
    Error, Result,
    servers::{Server, scrubber::names_a_secret},
};

pub(super) fn refuse(server: &Server) -> Result<()> {
    let auth = server.auth.as_ref();
    let mut credentials = Vec::new();
    credentials.extend(auth.and_then(|it| it.token.as_ref()).map(|token| ("its token".to_owned(), token.expose())));
    credentials.extend(auth.and_then(|it| it.client_id.as_deref()).map(|id| ("its client's id".to_owned(), id)));
    credentials.extend(
        auth.and_then(|it| it.client_secret.as_ref()).map(|it| ("its client's secret".to_owned(), it.expose())),
    );
    let named = auth.and_then(|auth| auth.headers.as_ref()).into_iter().chain(&server.env).flatten();
    credentials
        .extend(named.filter(|(name, _)| names_a_secret(name)).map(|(name, it)| (format!("`{name}`"), it.expose())));

    if let Some((place, _)) = credentials.iter().find(|(_, text)| is_reference(text)) {
        return Err(Error::invalid(format!(
            "{place} names a secret that only its own client can fetch; put the value in"
        )));
    }
    let in_credential = credentials.into_iter().find(|(_, text)| is_blank(text));
    // `your-shop.example.com` may be a real host, so only capitals count in these.
    let in_url = server.url.as_ref().filter(|url| has_brackets(url) || has_your(url)).map(|_| "its URL".to_owned());
    let in_args = server.args.iter().flatten().find(|arg| has_your(arg)).map(|_| "`args`".to_owned());
    match in_credential.map(|(place, _)| place).or(in_url).or(in_args) {
        Some(place) => Err(Error::invalid(format!("{place} still has a blank from an example; put the real value in"))),
        None => Ok(()),
    }
}

fn is_blank(credential: &str) -> bool {
    let value = credential.rsplit(' ').next().unwrap_or(credential);
    let words: Vec<_> = value.split(['_', '-']).collect();
    let has_order = words.len() > 1 && words.iter().any(|it| ["HERE", "REPLACE", "PASTE", "INSERT"].contains(it));
    let is_crossed_out =
        matches!(words[..], [_, .., last] if last.len() > 3 && last.trim_matches(['x', 'X']).is_empty());
    let is_elided = ["...", "…", "***"].iter().any(|mark| value.ends_with(mark));
    let is_stand_in = ["API_KEY", "API_TOKEN", "xxx", "XXX"].contains(&value);
    has_order
        || is_crossed_out
        || is_stand_in
        || is_elided
        || has_brackets(credential)
        || has_your(&credential.to_uppercase())
}

/// A password manager's address, a command, a template, or a variable whose brace is never closed.
fn is_reference(credential: &str) -> bool {
    let is_enclosed = |open, close| credential.split_once(open).is_some_and(|(_, rest)| rest.contains(close));
    let is_command = credential.contains(' ') && (credential.starts_with('!') || is_enclosed("`", "`"));
    let is_unclosed = credential.contains("${") && !is_enclosed("${", "}");
    credential.contains("op://") || is_command || is_enclosed("{{", "}}") || is_unclosed
}

/// `<api key>` or `{api_key}`, but not a variable that is to be filled later.
fn has_brackets(text: &str) -> bool {
    text.match_indices(['<', '{']).any(|(at, open)| {
        let rest = &text[at + 1..];
        let after = rest.trim_start_matches(|it: char| it.is_ascii_alphabetic() || "_- ".contains(it));
        let is_closed = after.starts_with(if open == "<" { '>' } else { '}' });
        is_closed && rest.len() - after.len() > 2 && !text[..at].ends_with('$')
    })
}

fn has_your(text: &str) -> bool {
    text.match_indices("YOUR").any(|(at, word)| {
        let starts_word = !text[..at].ends_with(|last: char| last.is_ascii_alphanumeric() || last == '{');
        starts_word && text[at + word.len()..].starts_with(['_', '-', ' '])
    })
}
