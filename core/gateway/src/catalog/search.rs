//! Ranks tools by BM25 over their names, descriptions and parameters.

use bm25::{DefaultTokenizer, Document, SearchEngineBuilder};

use super::Tool;
use crate::base::{Error, Result};

const MAX_QUERY_BYTES: usize = 1024;
/// How much of a tool's text is searched.
const MAX_TEXT_CHARS: usize = 2000;

/// Returns the tools that match the query, the best first. An empty query returns all tools in their order.
pub(crate) async fn rank(tools: Vec<Tool>, query: &str) -> Result<Vec<Tool>> {
    if query.len() > MAX_QUERY_BYTES {
        return Err(Error::invalid(format!("a search may have {MAX_QUERY_BYTES} bytes")));
    }
    if query.trim().is_empty() || tools.is_empty() {
        return Ok(tools);
    }

    let query = split_words(query);
    let ranking = tokio::task::spawn_blocking(move || {
        // The usual stop words include `now`, `all` and `up`, which can be the names of tools.
        let tokenizer = DefaultTokenizer::builder().stopwords(false).build();
        let documents = tools.iter().enumerate().map(|(index, tool)| Document::new(index, searched_text(tool)));
        let engine = SearchEngineBuilder::<usize>::with_tokenizer_and_documents(tokenizer, documents).build();
        let mut hits = engine.search(&query, None);
        // Tools with equal scores keep their order, so that the order is the same for every page.
        hits.sort_by(|a, b| b.score.total_cmp(&a.score).then(a.document.id.cmp(&b.document.id)));
        hits.into_iter().map(|hit| tools[hit.document.id].clone()).collect()
    });
    ranking.await.map_err(Error::internal)
}

/// The words by which a tool is found. Its name is in there twice, to weigh more.
fn searched_text(tool: &Tool) -> String {
    let field = |key| tool.definition.field::<String>(key).unwrap_or_default();
    let properties = tool.definition.get("inputSchema").and_then(|schema| schema.get("properties"));
    let parameters = properties.map(|it| it.members()).unwrap_or_default().into_iter().map(|(name, _)| name);
    let parts = [tool.name.clone(), tool.name.clone(), tool.server.clone(), field("title"), field("description")];
    split_words(&parts.into_iter().chain(parameters).collect::<Vec<_>>().join(" "))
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
