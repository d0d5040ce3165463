//! Lists of wildcard patterns that select tools or models.
//!
//! - A list is stored and shown exactly as it was written, and is parsed once.
//! - A pattern can name a tool in every form that Toolway shows: as `server.tool`, or by its alias.
//! - An ambiguous pattern is read in the way that permits less. See [`Purpose`].
//!
//! Each item of a list is split into patterns ([`item`]), and each pattern has one or more interpretations
//! ([`interpretation`]).

mod interpretation;
mod item;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub(crate) use self::interpretation::glob;
use self::{
    interpretation::{Candidate, Interpretation, ListScope},
    item::{Effect, Leniency, Pattern},
};

const MAX_ITEMS: usize = 1000;
const MAX_ITEM_BYTES: usize = 256;
/// The limit on a list's patterns after its items are split, since one item can hold several between commas.
const MAX_PATTERNS: usize = 10_000;
/// Ollama and OpenRouter serve the same model with and without these suffixes.
const MODEL_SUFFIXES: [&str; 4] = [":latest", ":nitro", ":floor", ":online"];

/// A list of name patterns. `*` matches any run of characters, and a pattern that starts with `!` is an exception:
/// `["*", "!get_*"]` matches every name that does not start with `get_`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "Vec<String>")]
#[schema(value_type = Vec<String>)]
pub struct Patterns(Arc<List>);

/// A list of tool patterns. Each is either `server.tool`, which is split at its first dot, or a tool's alias. `*`
/// matches any run of characters, and a pattern that starts with `!` is an exception.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "Vec<String>")]
pub struct ToolPatterns(Patterns);

/// What a list is used for, which decides how its ambiguous patterns are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Purpose {
    /// A match permits something, as in `allowed_tools`. A pattern matches only what it certainly names, and an
    /// exception matches everything that it may name.
    Allow,
    /// A match restricts something, as in `require_approval`. A pattern matches everything that it may name, and an
    /// exception matches only what it certainly names.
    Restrict,
}

impl Purpose {
    /// Which interpretations count for a pattern with this effect. Guesses count only where they permit less.
    fn leniency(self, effect: Effect) -> Leniency {
        match (self, effect) {
            (Self::Allow, Effect::Include) | (Self::Restrict, Effect::Except) => Leniency::CertainOnly,
            _ => Leniency::WithGuesses,
        }
    }
}

#[derive(Debug, Default, PartialEq, Eq, Serialize)]
#[serde(transparent)]
struct List {
    /// The items as the user wrote them.
    written: Vec<String>,
    /// The patterns that the items hold, in the items' order.
    #[serde(skip)]
    patterns: Vec<Pattern>,
}

impl List {
    fn parse(written: Vec<String>, scope: ListScope) -> Result<Self, String> {
        if written.len() > MAX_ITEMS || written.iter().any(|it| it.is_empty() || it.len() > MAX_ITEM_BYTES) {
            return Err(format!("there may be {MAX_ITEMS} patterns, of 1 to {MAX_ITEM_BYTES} bytes each"));
        }
        if !written.is_empty() && written.iter().all(|pattern| pattern.starts_with('!')) {
            return Err("exceptions alone match nothing; put \"*\" before them".into());
        }

        let patterns = written.iter().enumerate().flat_map(|(item, text)| item::parse(item, text, scope));
        let patterns: Vec<_> = patterns.take(MAX_PATTERNS + 1).collect();
        if patterns.len() > MAX_PATTERNS {
            return Err(format!("a list may hold {MAX_PATTERNS} patterns, counting those between commas"));
        }
        Ok(Self { written, patterns })
    }

    /// Whether `includes` accepts some pattern, and `excepts` accepts no exception. Each of the two is told which
    /// interpretations count.
    fn evaluate(
        &self,
        purpose: Purpose,
        includes: impl Fn(&Pattern, Leniency) -> bool,
        excepts: impl Fn(&Pattern, Leniency) -> bool,
    ) -> bool {
        let with_effect = |effect| self.patterns.iter().filter(move |pattern| pattern.effect_for(purpose) == effect);
        with_effect(Effect::Include).any(|pattern| includes(pattern, purpose.leniency(Effect::Include)))
            && !with_effect(Effect::Except).any(|pattern| excepts(pattern, purpose.leniency(Effect::Except)))
    }

    fn matches_tool(&self, purpose: Purpose, server: &str, tool: &str) -> bool {
        self.matches_any(purpose, &[Candidate::new(server, tool)])
    }

    /// `names` are the names of one tool.
    fn matches_any(&self, purpose: Purpose, names: &[Candidate]) -> bool {
        let matches = |pattern: &Pattern, leniency| {
            pattern.interpretations(leniency).any(|it| names.iter().any(|name| it.matches(name)))
        };
        self.evaluate(purpose, matches, matches)
    }

    fn may_match_tool_of(&self, purpose: Purpose, server: &str) -> bool {
        let may_match =
            |pattern: &Pattern, leniency| pattern.interpretations(leniency).any(|it| it.may_match_tool_of(server));
        self.evaluate(purpose, may_match, |pattern, leniency| pattern.matches_all_tools_of(server, leniency))
    }

    fn matches_server(&self, purpose: Purpose, server: &str) -> bool {
        let matches_all = |pattern: &Pattern, leniency| pattern.matches_all_tools_of(server, leniency);
        self.evaluate(purpose, matches_all, matches_all)
    }

    /// The items, as they were written, with a pattern that matches nothing. `is_used` tells whether an interpretation
    /// matches something.
    fn unmatched(&self, purpose: Purpose, is_used: impl Fn(&Interpretation) -> bool) -> Vec<String> {
        let is_matched =
            |pattern: &Pattern| pattern.interpretations(purpose.leniency(pattern.effect_for(purpose))).any(&is_used);
        // An item's first pattern is its literal text. Any others come from splitting or trimming that text.
        let is_unmatched = |patterns: &&[Pattern]| match patterns {
            [literal] => !is_matched(literal),
            [literal, parts @ ..] => !is_matched(literal) && !parts.iter().all(is_matched),
            [] => false,
        };
        let items = self.patterns.chunk_by(|a, b| a.item == b.item);
        items.filter(is_unmatched).map(|patterns| self.written[patterns[0].item].clone()).collect()
    }
}

impl TryFrom<Vec<String>> for Patterns {
    type Error = String;

    fn try_from(patterns: Vec<String>) -> Result<Self, String> {
        Ok(Self(Arc::new(List::parse(patterns, ListScope::OneServer)?)))
    }
}

impl TryFrom<Vec<String>> for ToolPatterns {
    type Error = String;

    fn try_from(patterns: Vec<String>) -> Result<Self, String> {
        let list = List::parse(patterns, ListScope::AllServers)?;
        for patterns in list.patterns.chunk_by(|a, b| a.item == b.item) {
            let word = list.written[patterns[0].item].trim_start_matches('!');
            let is_only_guessed =
                patterns.iter().all(|pattern| pattern.interpretations(Leniency::CertainOnly).next().is_none());
            if word != "*" && !word.contains('.') && is_only_guessed {
                return Err(format!(
                    "`{word}` is neither `server.tool` nor an alias such as `server__tool`; write `{word}.*` for a \
                     server, or put a tool's server and a dot before its name"
                ));
            }
        }
        Ok(Self(Patterns(Arc::new(list))))
    }
}

impl Patterns {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.written.is_empty()
    }

    /// Whether this list of models allows `provider/model`. An exception also covers the other names under which
    /// providers serve the same model.
    pub(crate) fn matches(&self, model: &str) -> bool {
        let excepts = |pattern: &Pattern, _| {
            glob(&pattern.text, model) || glob(&normalize_model(&pattern.text), &normalize_model(model))
        };
        self.0.evaluate(Purpose::Allow, |pattern, _| glob(&pattern.text, model), excepts)
    }

    /// Whether the tool matches this list, which is in the settings of `server`. Ambiguous patterns are read as
    /// restrictions.
    pub(crate) fn matches_tool(&self, server: &str, tool: &str) -> bool {
        self.0.matches_tool(Purpose::Restrict, server, tool)
    }

    /// Like [`Patterns::matches_tool`], for a tool that has several servers and names. A pattern or an exception may
    /// use any of them.
    pub(crate) fn matches_any_name<'a>(&self, names: impl Iterator<Item = (&'a str, &'a str)>) -> bool {
        if self.is_empty() {
            return false;
        }
        let candidates: Vec<_> = names.map(|(server, tool)| Candidate::new(server, tool)).collect();
        self.0.matches_any(Purpose::Restrict, &candidates)
    }

    /// Whether this list of tenants gives something to the tenant with this name.
    pub(crate) fn allows_tenant(&self, tenant: &str) -> bool {
        self.0.matches_tool(Purpose::Allow, "", tenant)
    }

    /// Whether this list of tenants restricts the tenant with this name.
    pub(crate) fn restricts_tenant(&self, tenant: &str) -> bool {
        self.0.matches_tool(Purpose::Restrict, "", tenant)
    }

    /// The patterns of this list, which is in a server's settings, that match none of these servers and tools.
    pub(crate) fn unmatched(&self, tools: &[(&str, &str)]) -> Vec<String> {
        let candidates: Vec<_> = tools.iter().map(|(server, tool)| Candidate::new(server, tool)).collect();
        self.0.unmatched(Purpose::Restrict, |interpretation| {
            candidates.iter().any(|candidate| interpretation.matches(candidate))
        })
    }
}

/// A model's name without the parts that providers ignore: case, white space, Gemini's `models/`, and
/// [`MODEL_SUFFIXES`].
fn normalize_model(name: &str) -> String {
    let mut name = name.replace(|it: char| it.is_whitespace() || item::is_invisible(it), "").to_lowercase();
    while let Some(rest) = MODEL_SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix)) {
        name.truncate(rest.len());
    }
    name.replacen("/models/", "/", 1)
}

impl ToolPatterns {
    /// The list `["{server}.*"]`.
    pub(crate) fn all_of(server: &crate::base::Name) -> Self {
        Self::try_from(vec![format!("{server}.*")]).unwrap_or_default()
    }

    fn list(&self) -> &List {
        &self.0.0
    }

    /// Whether the tool matches, when this is a list of allowed tools.
    pub(crate) fn matches(&self, server: &str, tool: &str) -> bool {
        self.list().matches_tool(Purpose::Allow, server, tool)
    }

    /// Whether the tool matches, when this is a list of restricted tools, such as those that need approval.
    pub(crate) fn restricts(&self, server: &str, tool: &str) -> bool {
        self.list().matches_tool(Purpose::Restrict, server, tool)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether an exception in this list of allowed tools matches the tool.
    pub(crate) fn excepts(&self, server: &str, tool: &str) -> bool {
        let candidate = Candidate::new(server, tool);
        self.interpretations(Effect::Except).any(|it| it.matches(&candidate))
    }

    /// Whether an exception in this list of allowed tools may match some tool of `server`.
    pub(crate) fn may_except_tool_of(&self, server: &str) -> bool {
        self.interpretations(Effect::Except).any(|it| it.may_match_tool_of(server))
    }

    /// Whether this list of allowed tools selects `server` by its name, and not only with `*`.
    pub(crate) fn names(&self, server: &str) -> bool {
        self.interpretations(Effect::Include).any(|it| it.names(server))
    }

    /// How the patterns with this effect are read, when this is a list of allowed tools.
    fn interpretations(&self, effect: Effect) -> impl Iterator<Item = &Interpretation> {
        let patterns = self.list().patterns.iter().filter(move |it| it.effect_for(Purpose::Allow) == effect);
        patterns.flat_map(move |pattern| pattern.interpretations(Purpose::Allow.leniency(effect)))
    }

    /// Whether this list of allowed tools may allow at least one tool of `server`.
    pub(crate) fn may_allow_tool_of(&self, server: &str) -> bool {
        self.list().may_match_tool_of(Purpose::Allow, server)
    }

    /// Whether this list of restricted tools may restrict at least one tool of `server`.
    pub(crate) fn may_restrict_tool_of(&self, server: &str) -> bool {
        self.list().may_match_tool_of(Purpose::Restrict, server)
    }

    /// Whether this list of allowed tools has `server.*` or a wider pattern, and no exception for the whole server.
    pub(crate) fn allows_server(&self, server: &str) -> bool {
        self.list().matches_server(Purpose::Allow, server)
    }

    /// Like [`ToolPatterns::allows_server`], for a list of restricted tools.
    pub(crate) fn restricts_server(&self, server: &str) -> bool {
        self.list().matches_server(Purpose::Restrict, server)
    }

    /// The patterns in this list of allowed tools that match none of `tools`, which are pairs of a server and a tool.
    /// The tools of the `unlisted` servers are not known, so a pattern that is meant for one of those servers is not
    /// reported.
    pub(crate) fn unmatched(&self, tools: &[(&str, &str)], unlisted: &[&str]) -> Vec<String> {
        self.unmatched_for(Purpose::Allow, tools, |interpretation| {
            unlisted.iter().any(|it| interpretation.is_meant_for(it))
        })
    }

    /// Like [`ToolPatterns::unmatched`], but a pattern whose wildcard covers an `unlisted` server is not reported
    /// either. That suits an API key's list, which is written for more servers than one request uses.
    pub(crate) fn unmatched_on_any_server(&self, tools: &[(&str, &str)], unlisted: &[&str]) -> Vec<String> {
        self.unmatched_for(Purpose::Allow, tools, |interpretation| {
            unlisted.iter().any(|it| interpretation.may_match_tool_of(it))
        })
    }

    /// Like [`ToolPatterns::unmatched`], for a list of restricted tools.
    pub(crate) fn unmatched_restrictions(&self, tools: &[(&str, &str)], unlisted: &[&str]) -> Vec<String> {
        self.unmatched_for(Purpose::Restrict, tools, |interpretation| {
            unlisted.iter().any(|it| interpretation.is_meant_for(it))
        })
    }

    /// Like [`ToolPatterns::unmatched_on_any_server`], for a list of restricted tools.
    pub(crate) fn unmatched_restrictions_on_any_server(
        &self,
        tools: &[(&str, &str)],
        unlisted: &[&str],
    ) -> Vec<String> {
        self.unmatched_for(Purpose::Restrict, tools, |interpretation| {
            unlisted.iter().any(|it| interpretation.may_match_tool_of(it))
        })
    }

    fn unmatched_for(
        &self,
        purpose: Purpose,
        tools: &[(&str, &str)],
        is_for_unlisted: impl Fn(&Interpretation) -> bool,
    ) -> Vec<String> {
        let candidates: Vec<_> = tools.iter().map(|(server, tool)| Candidate::new(server, tool)).collect();
        self.list().unmatched(purpose, |interpretation| {
            candidates.iter().any(|candidate| interpretation.matches(candidate)) || is_for_unlisted(interpretation)
        })
    }
}

#[cfg(test)]
mod tests;
