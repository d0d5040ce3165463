//! Lists of patterns for tools and models.
//!
//! - A list is stored and shown exactly as it was written, and is parsed once.
//! - Every spelling that Toolway shows for a tool names that tool.
//! - Where a pattern can be read in more than one way, the doubt never lets more through: see [`Purpose`].

mod rules;
mod spellings;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use self::{
    rules::{Effect, Rule},
    spellings::{Reading, Scope, Target, glob},
};

const MAX_PATTERNS: usize = 1000;
const MAX_PATTERN_BYTES: usize = 256;
/// One item can hold several patterns, between commas.
const MAX_RULES: usize = 10_000;
/// Ollama and OpenRouter serve the same model with and without these.
const MODEL_SUFFIXES: [&str; 4] = [":latest", ":nitro", ":floor", ":online"];

/// Names in which `*` is a wildcard and a leading `!` excepts: `["*", "!get_*"]`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "Vec<String>")]
#[schema(value_type = Vec<String>)]
pub struct Patterns(Arc<List>);

/// Patterns of the form `server.tool`, split at the first dot, or a tool's alias. `*` is a wildcard and a leading `!`
/// excepts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "Vec<String>")]
pub struct ToolPatterns(Patterns);

/// What a match leads to. It decides how a doubtful pattern is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Purpose {
    /// A match permits something, as in `allowed_tools`. A pattern counts only for what it surely names, and an
    /// exception for all that it may name.
    Allow,
    /// A match holds something back, as in `require_approval`. A pattern counts for all that it may name, and an
    /// exception only for what it surely names.
    Restrict,
}

#[derive(Debug, Default, PartialEq, Eq, Serialize)]
#[serde(transparent)]
struct List {
    written: Vec<String>,
    #[serde(skip)]
    rules: Vec<Rule>,
}

impl List {
    fn parse(written: Vec<String>, scope: Scope) -> Result<Self, String> {
        if written.len() > MAX_PATTERNS || written.iter().any(|it| it.is_empty() || it.len() > MAX_PATTERN_BYTES) {
            return Err(format!("there may be {MAX_PATTERNS} patterns, of 1 to {MAX_PATTERN_BYTES} bytes each"));
        }
        if !written.is_empty() && written.iter().all(|pattern| pattern.starts_with('!')) {
            return Err("exceptions alone match nothing; put \"*\" before them".into());
        }
        let rules = written.iter().enumerate().flat_map(|(item, text)| rules::parse(item, text, scope));
        let rules: Vec<_> = rules.take(MAX_RULES + 1).collect();
        if rules.len() > MAX_RULES {
            return Err(format!("a list may hold {MAX_RULES} patterns, counting those between commas"));
        }
        Ok(Self { written, rules })
    }

    /// Whether a pattern applies and no exception does. Each test is told whether doubtful readings count.
    fn decide(
        &self,
        purpose: Purpose,
        includes: impl Fn(&Rule, bool) -> bool,
        excepts: impl Fn(&Rule, bool) -> bool,
    ) -> bool {
        let with_effect = |effect| self.rules.iter().filter(move |rule| rule.effect_for(purpose) == effect);
        with_effect(Effect::Include).any(|rule| includes(rule, purpose == Purpose::Restrict))
            && !with_effect(Effect::Except).any(|rule| excepts(rule, purpose == Purpose::Allow))
    }

    fn matches_tool(&self, purpose: Purpose, server: &str, tool: &str) -> bool {
        let target = Target::new(server, tool);
        let names = |rule: &Rule, with_doubtful| rule.readings(with_doubtful).any(|it| it.names(&target));
        self.decide(purpose, names, names)
    }

    /// The items, as they were written, that hold a pattern for which `is_used` accepts no reading.
    fn unmatched(&self, purpose: Purpose, is_used: impl Fn(&Reading) -> bool) -> Vec<String> {
        let is_matched = |rule: &Rule| {
            let restricts = (rule.effect_for(purpose) == Effect::Include) == (purpose == Purpose::Restrict);
            rule.readings(restricts).any(&is_used)
        };
        // An item's first rule is its literal text. Any others are the patterns that it was split or trimmed into.
        let is_unmatched = |rules: &&[Rule]| match rules {
            [literal] => !is_matched(literal),
            [literal, parts @ ..] => !is_matched(literal) && !parts.iter().all(is_matched),
            [] => false,
        };
        let items = self.rules.chunk_by(|a, b| a.item == b.item);
        items.filter(is_unmatched).map(|rules| self.written[rules[0].item].clone()).collect()
    }
}

impl TryFrom<Vec<String>> for Patterns {
    type Error = String;

    fn try_from(patterns: Vec<String>) -> Result<Self, String> {
        Ok(Self(Arc::new(List::parse(patterns, Scope::OneServer)?)))
    }
}

impl TryFrom<Vec<String>> for ToolPatterns {
    type Error = String;

    fn try_from(patterns: Vec<String>) -> Result<Self, String> {
        let list = List::parse(patterns, Scope::AllServers)?;
        for rules in list.rules.chunk_by(|a, b| a.item == b.item) {
            let word = list.written[rules[0].item].trim_start_matches('!');
            if word != "*" && !word.contains('.') && rules.iter().all(|rule| rule.readings(false).next().is_none()) {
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

    /// Whether this list of models allows `provider/model`. An exception also holds for the other spellings under
    /// which providers serve the same model.
    pub(crate) fn matches(&self, model: &str) -> bool {
        let excepts = |rule: &Rule, _| glob(&rule.text, model) || glob(&plain_model(&rule.text), &plain_model(model));
        self.0.decide(Purpose::Allow, |rule, _| glob(&rule.text, model), excepts)
    }

    /// For a list in the settings of `server` that holds tools back.
    pub(crate) fn matches_tool(&self, server: &str, tool: &str) -> bool {
        self.0.matches_tool(Purpose::Restrict, server, tool)
    }

    /// The patterns in the settings of `server` that name none of its `tools`.
    pub(crate) fn unmatched(&self, server: &str, tools: &[&str]) -> Vec<String> {
        let targets: Vec<_> = tools.iter().map(|tool| Target::new(server, tool)).collect();
        self.0.unmatched(Purpose::Restrict, |reading| targets.iter().any(|target| reading.names(target)))
    }
}

/// A model's name without what providers ignore: case, blanks, Gemini's `models/`, and [`MODEL_SUFFIXES`].
fn plain_model(name: &str) -> String {
    let mut name = name.replace(|it: char| it.is_whitespace() || rules::is_invisible(it), "").to_lowercase();
    while let Some(rest) = MODEL_SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix)) {
        name.truncate(rest.len());
    }
    name.replacen("/models/", "/", 1)
}

impl ToolPatterns {
    pub(super) fn all_of(server: &crate::Name) -> Self {
        Self::try_from(vec![format!("{server}.*")]).unwrap_or_default()
    }

    fn list(&self) -> &List {
        &self.0.0
    }

    /// Whether this list of allowed tools has the tool.
    pub(crate) fn matches(&self, server: &str, tool: &str) -> bool {
        self.list().matches_tool(Purpose::Allow, server, tool)
    }

    /// Whether this list of tools to hold back has the tool.
    pub(crate) fn restricts(&self, server: &str, tool: &str) -> bool {
        self.list().matches_tool(Purpose::Restrict, server, tool)
    }

    /// Whether this list of allowed tools may have some tool of `server`.
    pub(crate) fn touches(&self, server: &str) -> bool {
        let concerns = |rule: &Rule, with_doubtful| rule.readings(with_doubtful).any(|it| it.concerns(server));
        self.list().decide(Purpose::Allow, concerns, |rule, with_doubtful| rule.spans(server, with_doubtful))
    }

    /// Whether `server.*` is among the allowed tools, in effect.
    pub(crate) fn spans(&self, server: &str) -> bool {
        let spans = |rule: &Rule, with_doubtful| rule.spans(server, with_doubtful);
        self.list().decide(Purpose::Allow, spans, spans)
    }

    /// The patterns in this list of allowed tools that name none of `tools`, each a server and a name. The tools of the
    /// `unlisted` servers are not known, so a pattern that is meant for one of those servers is not reported.
    pub(crate) fn unmatched(&self, tools: &[(&str, &str)], unlisted: &[&str]) -> Vec<String> {
        self.unmatched_for(Purpose::Allow, tools, |reading| unlisted.iter().any(|it| reading.is_meant_for(it)))
    }

    /// As [`ToolPatterns::unmatched`], but a pattern whose wildcard takes in an `unlisted` server is not reported either.
    /// That suits a key's list, which is written for more servers than one request uses.
    pub(super) fn surely_unmatched(&self, tools: &[(&str, &str)], unlisted: &[&str]) -> Vec<String> {
        self.unmatched_for(Purpose::Allow, tools, |reading| unlisted.iter().any(|it| reading.concerns(it)))
    }

    /// As [`ToolPatterns::unmatched`], for a list of tools to hold back.
    pub(crate) fn unmatched_restrictions(&self, tools: &[(&str, &str)], unlisted: &[&str]) -> Vec<String> {
        self.unmatched_for(Purpose::Restrict, tools, |reading| unlisted.iter().any(|it| reading.is_meant_for(it)))
    }

    fn unmatched_for(
        &self,
        purpose: Purpose,
        tools: &[(&str, &str)],
        is_for_unlisted: impl Fn(&Reading) -> bool,
    ) -> Vec<String> {
        let targets: Vec<_> = tools.iter().map(|(server, tool)| Target::new(server, tool)).collect();
        self.list().unmatched(purpose, |reading| {
            targets.iter().any(|target| reading.names(target)) || is_for_unlisted(reading)
        })
    }
}

#[cfg(test)]
mod tests;
