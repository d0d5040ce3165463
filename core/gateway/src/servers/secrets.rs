//! Keeps a server's secrets out of answers and errors, and away from any other destination.

use serde_json::Value;
use url::Url;

use super::{Server, settings::Secrets};
use crate::{Result, document};

/// A shorter value, such as `true`, is more likely a setting, and hiding it would garble the text around it.
const MIN_SCRUBBED_LENGTH: usize = 6;
/// How far into a secret a cut is looked for.
const MAX_CUT_LENGTH: usize = 2048;
const REDACTED: &str = "[redacted]";

impl Server {
    fn parsed_url(&self) -> Option<Url> {
        self.url.as_deref()?.parse().ok()
    }

    fn query(&self) -> Option<&str> {
        self.url.as_deref()?.split_once('?').map(|(_, query)| query)
    }

    fn has_destination_of(&self, other: &Self) -> bool {
        let origin = |server: &Self| server.parsed_url().map(|url| url.origin());
        origin(self) == origin(other) && self.template == other.template && self.command == other.command
    }

    /// Each secret, under the name that `secrets` shows.
    fn named_secrets(&self) -> Vec<(String, &str)> {
        fn members<'a>(field: &'a str, of: Option<&'a Secrets>) -> impl Iterator<Item = (String, &'a str)> {
            of.into_iter().flatten().map(move |(name, value)| (format!("{field}.{name}"), value.expose()))
        }
        let auth = self.auth.as_ref();
        let query = self.query().map(|query| ("url.query".to_owned(), query));
        let token = auth.and_then(|auth| auth.token.as_ref()).map(|token| ("auth.token".to_owned(), token.expose()));
        (query.into_iter().chain(token))
            .chain(members("auth.headers", auth.and_then(|auth| auth.headers.as_ref())))
            .chain(members("variables", self.variables.as_ref()))
            .chain(members("env", self.env.as_ref()))
            .collect()
    }

    pub(super) fn redacted(&self) -> Self {
        let mut shown = Self { env: None, variables: None, ..self.clone() };
        shown.secrets = self.named_secrets().into_iter().map(|(name, _)| name).collect();
        if let Some(url) = &mut shown.url {
            url.truncate(url.find('?').unwrap_or(url.len()));
        }
        if let Some(auth) = &mut shown.auth {
            (auth.token, auth.headers) = (None, None);
        }
        shown
    }

    /// Takes the secrets that this leaves out from `old`, if both point to the same place.
    pub(super) fn inheriting(mut self, old: &Self) -> Self {
        if !self.has_destination_of(old) {
            return self;
        }
        self.inherit_query(old);
        self.env = self.env.or_else(|| old.env.clone());
        self.variables = self.variables.or_else(|| old.variables.clone());
        if let (Some(auth), Some(old)) = (&mut self.auth, &old.auth)
            && auth.kind == old.kind
        {
            auth.token = auth.token.take().or_else(|| old.token.clone());
            auth.headers = auth.headers.take().or_else(|| old.headers.clone());
        }
        self
    }

    fn inherit_query(&mut self, old: &Self) {
        if let Some(mut url) = self.parsed_url().filter(|url| url.query().is_none()) {
            url.set_query(old.query());
            self.url = Some(url.into());
        }
    }

    /// Applies a merge patch. One that points the server elsewhere keeps only the secrets that it brings.
    pub(super) fn patched(&self, patch: &Value) -> Result<Self> {
        let bare = document::patched(&self.redacted(), patch)?;
        if !bare.has_destination_of(self) {
            return Ok(bare);
        }
        let mut base = self.clone();
        if bare.auth.as_ref().map(|auth| auth.kind) != self.auth.as_ref().map(|auth| auth.kind) {
            base.auth = None;
        }
        let mut merged = document::patched(&base, patch)?;
        merged.inherit_query(self);
        Ok(merged)
    }

    /// Takes this server's secrets out of text that it wrote, since servers quote what they refuse.
    pub(crate) fn scrub(&self, text: &str) -> String {
        let query =
            self.parsed_url().map(|url| url.query_pairs().map(|(_, value)| value.into_owned()).collect::<Vec<_>>());
        let wholes =
            self.named_secrets().into_iter().map(|(_, value)| value).chain(query.iter().flatten().map(|it| &**it));
        // The last word of `Bearer abc` is the secret itself.
        let pieces = wholes.flat_map(|whole| [whole.trim(), whole.trim().rsplit(' ').next().unwrap_or_default()]);
        pieces.filter(|piece| piece.len() >= MIN_SCRUBBED_LENGTH).fold(text.to_owned(), |text, piece| {
            let in_json = Value::from(piece).to_string();
            let text = text.replace(&in_json[1..in_json.len() - 1], REDACTED).replace(piece, REDACTED);
            // An excerpt may have been cut in the middle of it, at either end.
            let cuts = piece
                .char_indices()
                .take(MAX_CUT_LENGTH)
                .map(|(at, _)| piece.split_at(at))
                .filter(|_| text.contains('…'));
            let (heads, tails): (Vec<_>, Vec<_>) = cuts.unzip();
            let parts =
                heads.iter().rev().map(|head| format!("{head}…")).chain(tails.iter().map(|tail| format!("…{tail}")));
            parts
                .filter(|part| part.len() >= MIN_SCRUBBED_LENGTH)
                .fold(text.clone(), |text, part| text.replace(&part, REDACTED))
        })
    }
}
