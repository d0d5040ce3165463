//! Interprets one pattern, which can name a tool by its own name, as `server.tool`, or by its alias.
//!
//! An alias is either plain, as `server__tool`, or ends in a hash. A pattern is split into globs for the server and a
//! glob for the tool. It is never matched against a whole plain alias, where a wildcard could reach from the server's
//! name into the tool's.

use std::cell::OnceCell;

use crate::base::alias;

/// A server's name may itself contain `__`, so a pattern is split at each `__` in turn, up to this many.
const MAX_ALIAS_SPLITS: usize = 3;
/// A pattern with more words than this is not taken for a list of patterns.
const MAX_WORDS: usize = 32;

/// Whether a list is about the tools of one server or of all servers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ListScope {
    /// The list is in one server's settings, so a tool's own name is enough.
    OneServer,
    AllServers,
}

/// One possible meaning of a pattern.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Interpretation {
    /// Globs, all of which must match the server's name.
    servers: Vec<String>,
    tool: ToolGlob,
    /// False for a guess, where the pattern's author may well have meant something else.
    pub(super) is_certain: bool,
}

/// A glob for a tool, and which form of the tool's name it is matched against.
#[derive(Debug, PartialEq, Eq)]
enum ToolGlob {
    /// Matched against the name that the tool has at its server.
    OwnName(String),
    /// A lower-case glob, matched against the tool's name in lower case.
    AnyCase(String),
    /// Matched against the tool's alias, if that ends in a hash.
    HashedAlias(String),
}

/// A tool that patterns are matched against.
pub(super) struct Candidate<'a> {
    server: &'a str,
    tool: &'a str,
    /// Computed for the first pattern that needs it.
    alias: OnceCell<Alias>,
    lowercase: OnceCell<String>,
}

enum Alias {
    Plain,
    Hashed(String),
}

impl<'a> Candidate<'a> {
    pub(super) fn new(server: &'a str, tool: &'a str) -> Self {
        Self { server, tool, alias: OnceCell::new(), lowercase: OnceCell::new() }
    }

    fn hashed_alias(&self) -> Option<&str> {
        let alias = self.alias.get_or_init(|| {
            if alias::is_plain(self.server, self.tool) {
                Alias::Plain
            } else {
                Alias::Hashed(alias::alias(self.server, self.tool))
            }
        });
        match alias {
            Alias::Plain => None,
            Alias::Hashed(alias) => Some(alias),
        }
    }
}

/// All interpretations of a pattern: those of its exact text, and then guesses, which ignore case.
pub(super) fn interpret(pattern: &str, scope: ListScope) -> Vec<Interpretation> {
    let lowercase = pattern.to_lowercase();
    let guesses = guesses(&lowercase, scope).into_iter().flat_map(|guess| interpret_as_written(&guess, scope));
    let guessed = guesses.map(|interpretation| match interpretation.tool {
        ToolGlob::OwnName(name) => {
            Interpretation { tool: ToolGlob::AnyCase(name), is_certain: false, ..interpretation }
        }
        _ => Interpretation { is_certain: false, ..interpretation },
    });
    interpret_as_written(pattern, scope).into_iter().chain(guessed).collect()
}

/// The pattern, and the patterns that its author may have meant by it. `mcp__git__write` and `git/write` are how other
/// programs name a tool, and `git.read git.write` and `git.{read,write}` are two patterns each.
fn guesses(pattern: &str, scope: ListScope) -> Vec<String> {
    let is_pattern = |word: &&str| *word != "*" && (scope == ListScope::OneServer || word.contains(['.', '_']));
    let words: Vec<_> = pattern.split_whitespace().collect();
    let is_list = (2..=MAX_WORDS).contains(&words.len()) && words.iter().all(is_pattern);

    let mut guesses = Vec::new();
    if let Some((before, rest)) = pattern.split_once('{')
        && let Some((choices, after)) = rest.split_once('}')
    {
        guesses.extend(choices.split(',').take(MAX_WORDS).map(|choice| [before, choice.trim(), after].concat()));
    }

    let mut texts = if is_list { words } else { Vec::new() };
    texts.push(pattern);
    for text in texts {
        guesses.push(text.to_owned());
        guesses.extend(text.strip_prefix("mcp__").filter(|alias| alias.contains("__")).map(str::to_owned));
        guesses.extend(text.split_once(['/', ':']).map(|(server, tool)| format!("{server}.{tool}")));
    }
    guesses
}

fn interpret_as_written(pattern: &str, scope: ListScope) -> Vec<Interpretation> {
    let own_name = |text: &str| ToolGlob::OwnName(text.to_owned());
    let qualified = pattern.split_once('.');
    let mut interpretations = Vec::new();

    // As a tool's own name. Outside a server's settings that is only a guess, unless the pattern is `*`.
    if scope == ListScope::OneServer || qualified.is_none() {
        let is_certain = scope == ListScope::OneServer || pattern == "*";
        interpretations.push(Interpretation { servers: Vec::new(), tool: own_name(pattern), is_certain });
    }

    // As a plain alias, which splits at its first `__` and never has a dot. So `a__b.c` certainly names a tool of the
    // server `a__b`, and only perhaps one of `a`.
    for (index, (server, tool)) in alias_splits(pattern).enumerate() {
        let is_certain = index == 0 && qualified.is_none();
        interpretations.push(Interpretation { servers: vec![server.into()], tool: own_name(tool), is_certain });
    }

    let Some((server, tool)) = qualified else {
        interpretations.extend(as_hashed_alias(pattern, Vec::new()));
        return interpretations;
    };

    // As `server.tool`.
    interpretations.push(Interpretation { servers: vec![server.into()], tool: own_name(tool), is_certain: true });

    // The part after the dot may name the server once more, as in `*.crm__delete` or `*.crm.delete`.
    for (index, (named, tool)) in alias_splits(tool).enumerate() {
        let is_literal = !named.contains('*');
        if is_literal || tool != "*" {
            let is_certain = index == 0 && is_literal;
            interpretations.push(Interpretation {
                servers: vec![server.into(), named.into()],
                tool: own_name(tool),
                is_certain,
            });
        }
    }
    if let Some((named, tool)) = tool.split_once('.')
        && !named.contains('*')
    {
        interpretations.push(Interpretation {
            servers: vec![server.into(), named.into()],
            tool: own_name(tool),
            is_certain: false,
        });
    }
    interpretations.extend(as_hashed_alias(tool, vec![server.into()]));
    interpretations
}

/// The server and the tool on either side of each `__`, from left to right.
fn alias_splits(pattern: &str) -> impl Iterator<Item = (&str, &str)> {
    let offsets = (1..pattern.len()).filter(|at| pattern.as_bytes()[*at..].starts_with(b"__"));
    offsets.take(MAX_ALIAS_SPLITS).map(|at| (&pattern[..at], &pattern[at + 2..]))
}

/// Interprets the pattern as a glob for hashed aliases, if it could be one. Only a whole alias is certain: without its
/// hash, the alias of one server's tool can start like that of another server's.
fn as_hashed_alias(pattern: &str, servers: Vec<String>) -> Option<Interpretation> {
    let before_wildcard = pattern.split_once('*').map(|(start, _)| start);
    let starts_like_one = before_wildcard.is_some_and(|start| start.trim_end_matches('_').contains('_'));
    if pattern.contains("__") || !(alias::ends_in_hash(pattern) || starts_like_one) {
        return None;
    }
    Some(Interpretation {
        servers,
        tool: ToolGlob::HashedAlias(pattern.to_owned()),
        is_certain: before_wildcard.is_none(),
    })
}

impl Interpretation {
    pub(super) fn matches(&self, candidate: &Candidate) -> bool {
        self.may_match_tool_of(candidate.server)
            && match &self.tool {
                ToolGlob::OwnName(pattern) => glob(pattern, candidate.tool),
                ToolGlob::AnyCase(pattern) => {
                    glob(pattern, candidate.lowercase.get_or_init(|| candidate.tool.to_lowercase()))
                }
                ToolGlob::HashedAlias(pattern) => candidate.hashed_alias().is_some_and(|alias| glob(pattern, alias)),
            }
    }

    pub(super) fn may_match_tool_of(&self, server: &str) -> bool {
        self.servers.iter().all(|pattern| glob(pattern, server))
            && match &self.tool {
                ToolGlob::OwnName(_) | ToolGlob::AnyCase(_) => true,
                ToolGlob::HashedAlias(pattern) => pattern.starts_with('*') || alias::may_be_of(server, pattern),
            }
    }

    pub(super) fn matches_all_tools_of(&self, server: &str) -> bool {
        matches!(&self.tool, ToolGlob::OwnName(pattern) | ToolGlob::AnyCase(pattern) if pattern == "*")
            && self.may_match_tool_of(server)
    }

    /// Whether this selects `server` by its name, and not with a `*` that stands for every server.
    pub(super) fn names(&self, server: &str) -> bool {
        let has_name = self.servers.iter().any(|it| it != "*") || matches!(self.tool, ToolGlob::HashedAlias(_));
        has_name && self.may_match_tool_of(server)
    }

    /// Whether this is clearly meant for `server`: it names that server without a wildcard, or matches all of its
    /// tools.
    pub(super) fn is_meant_for(&self, server: &str) -> bool {
        let is_named = self.servers.iter().any(|it| it == server) || matches!(self.tool, ToolGlob::HashedAlias(_));
        self.matches_all_tools_of(server) || (is_named && self.may_match_tool_of(server))
    }
}

/// Whether `name` matches `pattern`, in which `*` stands for any run of characters.
pub(crate) fn glob(pattern: &str, name: &str) -> bool {
    let Some((prefix, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, suffix) = rest.rsplit_once('*').unwrap_or(("", rest));
    let Some(between) = name.strip_prefix(prefix).and_then(|rest| rest.strip_suffix(suffix)) else { return false };
    middle.split('*').try_fold(between, |rest, piece| Some(rest.split_once(piece)?.1)).is_some()
}
