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

    let in_credential = credentials.into_iter().find(|(_, text)| has_brackets(text) || has_your(&text.to_uppercase()));
    // `your-shop.example.com` may be a real host, so only capitals count in these.
    let in_url = server.url.as_ref().filter(|url| has_brackets(url) || has_your(url)).map(|_| "its URL".to_owned());
    let in_args = server.args.iter().flatten().find(|arg| has_your(arg)).map(|_| "`args`".to_owned());
    match in_credential.map(|(place, _)| place).or(in_url).or(in_args) {
        Some(place) => Err(Error::invalid(format!("{place} still has a blank from an example; put the real value in"))),
        None => Ok(()),
    }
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
