//! Sorts media types by how their content is written.

use mime::Mime;

/// The kinds are in the order in which a request's body prefers them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum MediaKind {
    Json,
    /// `*/*` or `application/*`.
    Any,
    Form,
    Multipart,
    Text,
    Binary,
}

const TEXT_SUBTYPES: [&str; 9] = ["xml", "yaml", "x-yaml", "javascript", "graphql", "sql", "x-ndjson", "jsonl", "jwt"];

impl MediaKind {
    pub(crate) fn of(media_type: &Mime) -> Self {
        let syntax = media_type.suffix().unwrap_or(media_type.subtype());
        match (media_type.type_().as_str(), syntax.as_str()) {
            (_, "json") => Self::Json,
            ("*" | "application", "*") => Self::Any,
            ("application", "x-www-form-urlencoded") => Self::Form,
            ("multipart", "form-data") => Self::Multipart,
            ("text", _) => Self::Text,
            (_, syntax) if TEXT_SUBTYPES.contains(&syntax) => Self::Text,
            _ => Self::Binary,
        }
    }
}

/// The first type of a list such as `image/png, image/jpeg`.
pub(crate) fn parse(text: &str) -> Option<Mime> {
    let first = text.split(',').next()?.trim();
    // The parser allows no space before a semicolon.
    let parts: Vec<_> = first.split(';').map(str::trim).filter(|part| !part.is_empty()).collect();
    parts.join("; ").parse().ok().filter(|_| first.len() <= 200 && first.is_ascii())
}

pub(crate) fn is_range(media_type: &Mime) -> bool {
    media_type.subtype().as_str().contains('*')
}
