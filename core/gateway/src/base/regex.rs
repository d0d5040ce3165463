//! Regular expressions that tenants write. Their size is limited, and with it the time that a search takes.

use regex_automata::meta;
use regex_syntax::hir::{Hir, HirKind};

use super::{Error, Result};

const MAX_SOURCE_BYTES: usize = 1024;
const MAX_AUTOMATON_BYTES: usize = 2 << 20;
const MAX_WEIGHT: usize = 1000;
/// Each thread that searches keeps a cache of up to this size.
const CACHE_BYTES: usize = 256 << 10;

#[derive(Debug)]
pub(crate) struct Regex {
    pub(crate) engine: meta::Regex,
    /// The most steps that one search takes for each byte of text.
    pub(crate) weight: usize,
    pub(crate) matches_empty_text: bool,
}

impl Regex {
    pub(crate) fn new(source: &str) -> Result<Self> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(Error::invalid(format!("a regular expression may have {MAX_SOURCE_BYTES} bytes")));
        }

        let hir = regex_syntax::parse(source).map_err(syntax_error)?;
        let too_large = || Error::invalid("the regular expression is too large; use smaller counts in `{}`");
        let weight = weight(&hir).max(1);
        if weight > MAX_WEIGHT {
            return Err(too_large());
        }

        let config = meta::Config::new().nfa_size_limit(Some(MAX_AUTOMATON_BYTES)).hybrid_cache_capacity(CACHE_BYTES);
        let engine = meta::Builder::new().configure(config).build_from_hir(&hir).map_err(|_| too_large())?;
        Ok(Self { engine, weight, matches_empty_text: hir.properties().minimum_len() == Some(0) })
    }

    pub(crate) fn bytes(&self) -> usize {
        self.engine.memory_usage()
    }
}

fn syntax_error(error: regex_syntax::Error) -> Error {
    let (column, cause) = match &error {
        regex_syntax::Error::Parse(error) => (error.span().start.column, error.kind().to_string()),
        regex_syntax::Error::Translate(error) => (error.span().start.column, error.kind().to_string()),
        other => (1, other.to_string()),
    };
    Error::invalid(format!("the regular expression is not valid at its column {column}: {cause}"))
}

/// How many characters the expression has once its counted repetitions are written out.
fn weight(hir: &Hir) -> usize {
    match hir.kind() {
        HirKind::Empty | HirKind::Look(_) | HirKind::Class(_) => 1,
        HirKind::Literal(literal) => literal.0.len(),
        HirKind::Capture(group) => weight(&group.sub),
        HirKind::Repetition(repeated) => {
            weight(&repeated.sub).saturating_mul(repeated.max.unwrap_or(repeated.min).max(1) as usize)
        }
        HirKind::Concat(parts) | HirKind::Alternation(parts) => parts.iter().map(weight).fold(0, usize::saturating_add),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_syntax_error_has_its_column() {
        assert!(Regex::new("ab(?=c)").unwrap_err().detail.contains("column 3: look-around"));
    }

    #[test]
    fn nested_repetitions_count_in_full() {
        assert_eq!(Regex::new("ACME-[0-9]{8}").unwrap().weight, 13);
        assert!(Regex::new("(a{100}){100}").unwrap_err().detail.contains("too large"));
    }
}
