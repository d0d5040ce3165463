//! Patterns for tools and models.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

const MAX_PATTERNS: usize = 1000;
const MAX_PATTERN_BYTES: usize = 256;

/// Names in which `*` is a wildcard and a leading `!` excepts: `["*", "!get_*"]`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "Vec<String>")]
pub struct Patterns(Vec<String>);

/// Patterns of the form `server.tool`, split at the first dot. `*` is a wildcard and a leading `!` excepts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "Vec<String>")]
pub struct ToolPatterns(Patterns);

impl TryFrom<Vec<String>> for Patterns {
    type Error = String;

    fn try_from(patterns: Vec<String>) -> Result<Self, String> {
        if patterns.len() > MAX_PATTERNS || patterns.iter().any(|it| it.is_empty() || it.len() > MAX_PATTERN_BYTES) {
            return Err(format!("there may be {MAX_PATTERNS} patterns, of 1 to {MAX_PATTERN_BYTES} bytes each"));
        }
        if !patterns.is_empty() && patterns.iter().all(|pattern| pattern.starts_with('!')) {
            return Err("exceptions alone match nothing; put \"*\" before them".into());
        }
        Ok(Self(patterns))
    }
}

impl TryFrom<Vec<String>> for ToolPatterns {
    type Error = String;

    fn try_from(patterns: Vec<String>) -> Result<Self, String> {
        let patterns = Patterns::try_from(patterns)?;
        let mut bare = patterns.0.iter().map(|pattern| pattern.trim_start_matches('!'));
        if let Some(word) = bare.find(|pattern| *pattern != "*" && !pattern.contains('.')) {
            return Err(format!(
                "`{word}` is not `server.tool`; write `{word}.*` for a server or `*.{word}` for a tool"
            ));
        }
        Ok(Self(patterns))
    }
}

impl Patterns {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn matches(&self, name: &str) -> bool {
        self.decide(|pattern| glob(pattern, name), |exception| glob(exception, name))
    }

    /// For a list in the settings of `server`.
    pub(crate) fn matches_tool(&self, _server: &str, tool: &str) -> bool {
        self.matches(tool)
    }

    fn decide(&self, includes: impl Fn(&str) -> bool, excludes: impl Fn(&str) -> bool) -> bool {
        self.0.iter().any(|pattern| !pattern.starts_with('!') && includes(pattern))
            && !self.0.iter().filter_map(|pattern| pattern.strip_prefix('!')).any(excludes)
    }
}

impl ToolPatterns {
    pub(super) fn all_of(server: &crate::Name) -> Self {
        Self(Patterns(vec![format!("{server}.*")]))
    }

    pub(crate) fn matches(&self, server: &str, tool: &str) -> bool {
        let hits = |pattern: &str| tool_part(pattern, server).is_some_and(|part| glob(part, tool));
        self.0.decide(hits, hits)
    }

    /// Whether some tool of `server` may match.
    pub(crate) fn touches(&self, server: &str) -> bool {
        self.0.decide(|pattern| tool_part(pattern, server).is_some(), |pattern| tool_part(pattern, server) == Some("*"))
    }

    /// Whether `server.*` is among the patterns, in effect.
    pub(crate) fn spans(&self, server: &str) -> bool {
        let is_whole = |pattern: &str| tool_part(pattern, server) == Some("*");
        self.0.decide(is_whole, is_whole)
    }
}

/// What a pattern says about the tools of `server`, if it is about that server.
fn tool_part<'a>(pattern: &'a str, server: &str) -> Option<&'a str> {
    let (servers, tools) = pattern.split_once('.').unwrap_or((pattern, "*"));
    glob(servers, server).then_some(tools)
}

fn glob(pattern: &str, name: &str) -> bool {
    let Some((prefix, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, suffix) = rest.rsplit_once('*').unwrap_or(("", rest));
    let Some(between) = name.strip_prefix(prefix).and_then(|rest| rest.strip_suffix(suffix)) else { return false };
    middle.split('*').try_fold(between, |rest, piece| Some(rest.split_once(piece)?.1)).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tools(patterns: &[&str]) -> Result<ToolPatterns, String> {
        patterns.iter().map(ToString::to_string).collect::<Vec<_>>().try_into()
    }

    #[test]
    fn wildcards_match_any_run_of_characters() {
        assert!(glob("a*b*c", "abc") && glob("a*b*c", "a-b-b-c") && glob("*", ""));
        assert!(!glob("a*a", "a") && !glob("a*b*c", "a-c") && !glob("a", "ab"));
    }

    #[test]
    fn the_first_dot_splits_and_exceptions_win() {
        let patterns = tools(&["!files.write*", "files.*", "git.log.*", "*.ping", "!vault.*"]).unwrap();
        assert!(patterns.matches("files", "read") && patterns.matches("git", "log.short"));
        assert!(!patterns.matches("files", "write_file") && !patterns.matches("vault", "ping"));
        assert!(patterns.touches("other") && !patterns.touches("vault"));
        assert!(patterns.spans("files") && !patterns.spans("git"));
    }

    #[test]
    fn patterns_that_would_silently_match_nothing_are_refused() {
        assert!(tools(&["time"]).unwrap_err().contains("`time.*`"));
        assert!(tools(&["!a.b"]).unwrap_err().contains("exceptions alone"));
    }
}
