//! The words of one tool, as a search counts them.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::LazyLock,
};

use bm25::{DefaultTokenizer, Tokenizer};

use crate::catalog::Tool;

/// How much of a tool's text is searched.
const MAX_TEXT_CHARS: usize = 2000;

/// The usual stop words include `now`, `all` and `up`, which can be the names of tools.
static TOKENIZER: LazyLock<DefaultTokenizer> = LazyLock::new(|| DefaultTokenizer::builder().stopwords(false).build());

/// The hash of a word's stem.
pub(super) type Term = u64;

/// The words by which a tool is found.
pub(in crate::catalog) struct Terms {
    /// Those of its name and title.
    pub(super) heading: Words,
    /// Those of its server's name, its description and its parameters' names.
    pub(super) body: Words,
}

impl Terms {
    pub(super) fn of(tool: &Tool) -> Self {
        let field = |key| tool.definition.field::<String>(key).unwrap_or_default();
        let properties = tool.definition.get("inputSchema").and_then(|schema| schema.get("properties"));
        let parameters = properties.map(|it| it.members()).unwrap_or_default().into_iter().map(|(name, _)| name);
        let body: Vec<_> = [tool.server.clone(), field("description")].into_iter().chain(parameters).collect();
        Self {
            heading: Words::of_text(&format!("{} {}", tool.name, field("title"))),
            body: Words::of_text(&body.join(" ")),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        (self.heading.distinct.len() + self.body.distinct.len()) * (size_of::<Term>() + size_of::<u16>())
    }
}

pub(super) struct Words {
    /// Sorted, and without repeats.
    pub(super) distinct: Box<[Term]>,
    /// How often each of those occurs.
    counts: Box<[u16]>,
    /// The number of words, with repeats.
    pub(super) length: u32,
}

impl Words {
    pub(super) fn of_text(text: &str) -> Self {
        let hash = |stem: String| {
            let mut hasher = DefaultHasher::new();
            stem.hash(&mut hasher);
            hasher.finish()
        };
        let mut all: Vec<_> = TOKENIZER.tokenize(&split_words(text)).into_iter().map(hash).collect();
        all.sort_unstable();
        let (distinct, counts): (Vec<_>, Vec<_>) =
            all.chunk_by(Term::eq).map(|same| (same[0], same.len() as u16)).unzip();
        Self { distinct: distinct.into(), counts: counts.into(), length: all.len() as u32 }
    }

    pub(super) fn count(&self, term: Term) -> u16 {
        self.distinct.binary_search(&term).map_or(0, |index| self.counts[index])
    }
}

/// Splits names such as `read_file` and `readFile` into words. A word in camel case, such as `GitHub`, is also kept
/// whole.
fn split_words(text: &str) -> String {
    let text: String = text.chars().take(MAX_TEXT_CHARS).collect();
    let mut words = String::new();
    for word in text.split(|character: char| !character.is_alphanumeric()) {
        let mut start = 0;
        for ((index, character), next) in word.char_indices().zip(word.chars().skip(1)) {
            if character.is_lowercase() && next.is_uppercase() {
                let end = index + character.len_utf8();
                words.extend([&word[start..end], " "]);
                start = end;
            }
        }
        let whole_word = if start > 0 { word } else { "" };
        words.extend([&word[start..], " ", whole_word, " "]);
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_split_at_underscores_and_capitals() {
        let words = split_words("read_file GitHub");
        assert_eq!(words.split_whitespace().collect::<Vec<_>>(), ["read", "file", "Git", "Hub", "GitHub"]);
    }
}
