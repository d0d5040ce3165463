//! Takes secrets out of text that a server wrote, since servers quote what they refuse.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;
use serde_json::Value;

use super::Server;

/// A shorter value, such as `true`, is more likely a setting, and hiding it would garble the text around it.
const MIN_LENGTH: usize = 6;
/// How far into a secret a cut is looked for.
const MAX_CUT_LENGTH: usize = 2048;
/// A request that is still in flight can carry a token that has been replaced.
const MAX_TOKENS: usize = 4;
const REDACTED: &str = "[redacted]";

/// The secrets that have gone to one server. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct Scrubber(Arc<Mutex<Known>>);

#[derive(Default)]
struct Known {
    settings: Vec<String>,
    tokens: VecDeque<String>,
}

impl Scrubber {
    pub(crate) fn learn_from(&self, server: &Server) {
        let settings = &mut self.0.lock().settings;
        let new: Vec<_> = server.secret_values().into_iter().filter(|secret| !settings.contains(secret)).collect();
        settings.extend(new);
    }

    pub(crate) fn learn(&self, access_token: &str) {
        let tokens = &mut self.0.lock().tokens;
        tokens.push_front(access_token.to_owned());
        tokens.truncate(MAX_TOKENS);
    }

    pub(crate) fn scrub(&self, text: &str) -> String {
        let known = self.0.lock();
        let wholes = known.settings.iter().chain(&known.tokens).map(|whole| whole.trim());
        // The last word of `Bearer abc` is the secret itself.
        let pieces = wholes.flat_map(|whole| [whole, whole.rsplit(' ').next().unwrap_or_default()]);
        pieces.filter(|piece| piece.len() >= MIN_LENGTH).fold(text.to_owned(), |text, piece| without(piece, &text))
    }
}

fn without(secret: &str, text: &str) -> String {
    let in_json = Value::from(secret).to_string();
    let text = text.replace(&in_json[1..in_json.len() - 1], REDACTED).replace(secret, REDACTED);
    if !text.contains('…') {
        return text;
    }
    // An excerpt may have been cut in the middle of it, at either end.
    let (heads, tails): (Vec<_>, Vec<_>) =
        secret.char_indices().take(MAX_CUT_LENGTH).map(|(at, _)| secret.split_at(at)).unzip();
    let parts = heads.iter().rev().map(|head| format!("{head}…")).chain(tails.iter().map(|tail| format!("…{tail}")));
    parts.filter(|part| part.len() >= MIN_LENGTH).fold(text, |text, part| text.replace(&part, REDACTED))
}
