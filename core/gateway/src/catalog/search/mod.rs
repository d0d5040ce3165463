//! Ranks tools by BM25F over their names, descriptions and parameters.
//!
//! What costs time is splitting and stemming a tool's text, so each tool's [`Terms`] are kept. The statistics over all
//! tools are not: each search takes them from the tools that its caller may see, so no other tool affects its ranking.

pub(crate) mod meta_tools;
mod terms;

use std::sync::Arc;

use sha2::{Digest, Sha256};

pub(super) use self::terms::Terms;
use self::terms::Words;
use super::{Catalogs, MIB, Tool};
use crate::base::{Cache, Error, Result};

const MAX_QUERY_BYTES: usize = 1024;
/// BM25's usual values: how soon repeats of a word stop counting, and how much a long text is held against its tool.
const SATURATION: f32 = 1.2;
const LENGTH_WEIGHT: f32 = 0.75;
/// What a word in a tool's name or title counts as. Those are weighed apart, so a long description does not dilute them.
/// No word of a description counts as much, however short that is.
const HEADING_WEIGHT: f32 = 1.0 / (1.0 - LENGTH_WEIGHT);

/// Tools' terms by a hash of the tool. So they outlast a list that is fetched again, and serve all sessions.
pub(super) struct Index(Cache<[u8; 32], Arc<Terms>>);

impl Index {
    pub(super) fn new() -> Self {
        Self(Cache::new(64 * MIB, |terms: &Arc<Terms>| terms.bytes()))
    }

    fn terms_of(&self, tool: &Tool) -> Arc<Terms> {
        let by_hash = || {
            let hash =
                Sha256::new().chain_update(&tool.alias).chain_update(tool.definition.as_bytes()).finalize().into();
            self.0.get_or_compute(hash, || Arc::new(Terms::of(tool)))
        };
        tool.known.as_ref().map_or_else(by_hash, |known| known.search_terms.get_or_init(by_hash).clone())
    }
}

impl Catalogs {
    /// Returns the tools that match the query, the best first. An empty query returns all tools in their order.
    pub(crate) async fn rank(self: &Arc<Self>, tools: Vec<Tool>, query: &str) -> Result<Vec<Tool>> {
        if query.len() > MAX_QUERY_BYTES {
            return Err(Error::invalid(format!("a search may have {MAX_QUERY_BYTES} bytes")));
        }
        if query.trim().is_empty() || tools.is_empty() {
            return Ok(tools);
        }

        let (catalogs, query) = (self.clone(), query.trim().to_owned());
        let ranking = tokio::task::spawn_blocking(move || {
            let terms: Vec<_> = tools.iter().map(|tool| catalogs.search_index.terms_of(tool)).collect();
            let mut scores = scores(&terms, &Words::of_text(&query));
            for (score, _) in scores.iter_mut().zip(&tools).filter(|(_, tool)| is_named(tool, &query)) {
                *score = f32::INFINITY;
            }

            // The sort is stable, so that tools with equal scores have the same order on every page.
            let mut order: Vec<_> = (0..tools.len()).filter(|index| scores[*index] > 0.0).collect();
            order.sort_by(|one, other| scores[*other].total_cmp(&scores[*one]));
            let mut tools: Vec<_> = tools.into_iter().map(Some).collect();
            order.into_iter().filter_map(|index| tools[index].take()).collect()
        });
        ranking.await.map_err(Error::internal)
    }
}

fn is_named(tool: &Tool, query: &str) -> bool {
    query == tool.name || query == tool.alias || query.split_once('.') == Some((&tool.server, &tool.name))
}

/// The score of each tool. It is zero for a tool that has none of the query's words.
fn scores(tools: &[Arc<Terms>], query: &Words) -> Vec<f32> {
    let average =
        |length: fn(&Terms) -> u32| tools.iter().map(|it| length(it) as f32).sum::<f32>() / tools.len() as f32;
    let (usual_heading, usual_body) = (average(|it| it.heading.length), average(|it| it.body.length));

    let mut scores = vec![0.0; tools.len()];
    for &term in &query.distinct {
        let frequency_in = |words: &Words, usual_length: f32| match words.count(term) {
            0 => 0.0,
            count => f32::from(count) / (1.0 - LENGTH_WEIGHT + LENGTH_WEIGHT * words.length as f32 / usual_length),
        };
        let frequency = |tool: &Arc<Terms>| {
            HEADING_WEIGHT * frequency_in(&tool.heading, usual_heading) + frequency_in(&tool.body, usual_body)
        };
        let frequencies: Vec<_> = tools.iter().map(frequency).collect();

        let with_term = frequencies.iter().filter(|frequency| **frequency > 0.0).count() as f32;
        let rarity = (1.0 + (tools.len() as f32 - with_term + 0.5) / (with_term + 0.5)).ln();
        for (score, frequency) in scores.iter_mut().zip(frequencies) {
            *score += rarity * frequency * (SATURATION + 1.0) / (frequency + SATURATION);
        }
    }
    scores
}

#[cfg(test)]
mod tests {
    use bm25::{DefaultTokenizer, Document, SearchEngineBuilder};

    use super::*;

    fn terms(heading: &str, body: &str) -> Arc<Terms> {
        Arc::new(Terms { heading: Words::of_text(heading), body: Words::of_text(body) })
    }

    #[test]
    fn a_long_description_does_not_hide_a_name_that_matches() {
        let tools =
            [terms("create_issue", &"Details. ".repeat(200)), terms("create_label", "Adds a label to an issue.")];
        let scores = scores(&tools, &Words::of_text("create issue"));
        assert!(scores[0] > scores[1], "{scores:?}");
    }

    #[test]
    fn without_headings_the_scores_are_those_of_an_independent_bm25() {
        let texts =
            ["list open issues", "create an issue in a repository", "delete repository", "issues issues issues list"];
        let ours = scores(&texts.map(|text| terms("", text)), &Words::of_text("listing issue"));

        let documents = texts.iter().enumerate().map(|(index, text)| Document::new(index, *text));
        let tokenizer = DefaultTokenizer::builder().stopwords(false).build();
        let engine = SearchEngineBuilder::<usize>::with_tokenizer_and_documents(tokenizer, documents).build();
        let hits = engine.search("listing issue", None);
        assert_eq!((hits.len(), ours[2]), (3, 0.0));
        for hit in hits {
            assert!((ours[hit.document.id] - hit.score).abs() < 1e-5, "{ours:?}");
        }
    }
}
