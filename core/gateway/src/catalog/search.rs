//! Ranks tools by BM25 over their names, descriptions and parameters.

use bm25::{DefaultTokenizer, Document, SearchEngineBuilder};

use super::Tool;
use crate::{Error, Result};

const MAX_QUERY_BYTES: usize = 1024;
/// How much of a tool's text counts.
const MAX_TEXT_CHARS: usize = 2000;

/// The tools that match, the best first.
pub(crate) async fn rank(tools: Vec<Tool>, query: &str) -> Result<Vec<Tool>> {
    if query.len() > MAX_QUERY_BYTES {
        return Err(Error::invalid(format!("a search may have {MAX_QUERY_BYTES} bytes")));
    }
    if query.trim().is_empty() || tools.is_empty() {
        return Ok(tools);
    }
    let query = words(query);
    let ranking = tokio::task::spawn_blocking(move || {
        // The usual stop words include `now`, `all` and `up`, which are tools' names.
        let tokenizer = DefaultTokenizer::builder().stopwords(false).build();
        let documents = tools.iter().enumerate().map(|(place, tool)| Document::new(place, text(tool)));
        let engine = SearchEngineBuilder::<usize>::with_tokenizer_and_documents(tokenizer, documents).build();
        let mut hits = engine.search(&query, None);
        // Equal scores keep their order, so that pages fit together.
        hits.sort_by(|a, b| b.score.total_cmp(&a.score).then(a.document.id.cmp(&b.document.id)));
        hits.into_iter().map(|hit| tools[hit.document.id].clone()).collect()
    });
    ranking.await.map_err(Error::internal)
}

/// The name counts twice.
fn text(tool: &Tool) -> String {
    let field = |key| tool.definition.field::<String>(key).unwrap_or_default();
    let properties = tool.definition.get("inputSchema").and_then(|schema| schema.get("properties"));
    let parameters = properties.map(|it| it.members()).unwrap_or_default().into_iter().map(|(name, _)| name);
    let parts = [tool.name.clone(), tool.name.clone(), tool.server.clone(), field("title"), field("description")];
    words(&parts.into_iter().chain(parameters).collect::<Vec<_>>().join(" "))
}

/// Splits `read_file` and `readFile` into words. `GitHub` is also kept whole.
fn words(text: &str) -> String {
    let text: String = text.chars().take(MAX_TEXT_CHARS).collect();
    let mut words = String::new();
    for word in text.split(|character: char| !character.is_alphanumeric()) {
        let humps =
            word.char_indices().zip(word.chars().skip(1)).filter(|((_, a), b)| a.is_lowercase() && b.is_uppercase());
        let mut start = 0;
        for end in humps.map(|((at, last), _)| at + last.len_utf8()) {
            words.extend([&word[start..end], " "]);
            start = end;
        }
        words.extend([&word[start..], " ", if start > 0 { word } else { "" }, " "]);
    }
    words
}
