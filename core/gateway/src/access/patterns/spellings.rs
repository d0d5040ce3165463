//! The ways in which one pattern can name a tool: by its own name, as `server.tool`, or by its alias.
//!
//! A pattern is taken apart into what it says about the server and what it says about the tool. It is never matched
//! against a whole plain alias, where a wildcard could reach from one name into the other.

use std::cell::OnceCell;

use crate::catalog::alias;

/// A server's name may itself hold `__`. A pattern is split at this many of them.
const MAX_ALIAS_SPLITS: usize = 3;
/// A pattern with more words than this is not taken for a list of patterns.
const MAX_WORDS: usize = 32;

/// Whose tools a list is about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scope {
    /// The list is in one server's settings, so a tool's own name is enough.
    OneServer,
    AllServers,
}

/// One way to read a pattern.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Reading {
    /// Globs, all of which must match the server's name.
    servers: Vec<String>,
    tool: ToolGlob,
    /// False where the pattern's author may well have meant something else.
    pub(super) is_sure: bool,
}

#[derive(Debug, PartialEq, Eq)]
enum ToolGlob {
    OwnName(String),
    /// In lower case, for the tool's name in lower case.
    AnyCase(String),
    HashedAlias(String),
}

/// A tool that patterns are matched against.
pub(super) struct Target<'a> {
    server: &'a str,
    tool: &'a str,
    /// Computed for the first pattern that needs it. `None` if the tool's alias has the plain form.
    hashed_alias: OnceCell<Option<String>>,
    lowercase: OnceCell<String>,
}

impl<'a> Target<'a> {
    pub(super) fn new(server: &'a str, tool: &'a str) -> Self {
        Self { server, tool, hashed_alias: OnceCell::new(), lowercase: OnceCell::new() }
    }

    fn hashed_alias(&self) -> Option<&str> {
        let compute = || (!alias::is_plain(self.server, self.tool)).then(|| alias::alias(self.server, self.tool));
        self.hashed_alias.get_or_init(compute).as_deref()
    }
}

pub(super) fn read(pattern: &str, scope: Scope) -> Vec<Reading> {
    let lowercase = pattern.to_lowercase();
    let guesses = guesses(&lowercase, scope).into_iter().flat_map(|guess| read_as_written(&guess, scope));
    let doubtful = guesses.map(|reading| match reading.tool {
        ToolGlob::OwnName(name) => Reading { tool: ToolGlob::AnyCase(name), is_sure: false, ..reading },
        _ => Reading { is_sure: false, ..reading },
    });
    read_as_written(pattern, scope).into_iter().chain(doubtful).collect()
}

/// The pattern, and what its author may have meant by it: `mcp__git__write` and `git/write` are how other programs name
/// a tool, and `git.read git.write` and `git.{read,write}` are two patterns each.
fn guesses(pattern: &str, scope: Scope) -> Vec<String> {
    let is_pattern = |word: &&str| *word != "*" && (scope == Scope::OneServer || word.contains(['.', '_']));
    let words: Vec<_> = pattern.split_whitespace().collect();
    let is_list = (2..=MAX_WORDS).contains(&words.len()) && words.iter().all(is_pattern);
    let mut guesses = Vec::new();
    if let Some((before, rest)) = pattern.split_once('{')
        && let Some((choices, after)) = rest.split_once('}')
    {
        guesses.extend(choices.split(',').take(MAX_WORDS).map(|choice| [before, choice.trim(), after].concat()));
    }
    for text in words.into_iter().filter(|_| is_list).chain([pattern]) {
        guesses.push(text.to_owned());
        guesses.extend(text.strip_prefix("mcp__").filter(|alias| alias.contains("__")).map(str::to_owned));
        guesses.extend(text.split_once(['/', ':']).map(|(server, tool)| format!("{server}.{tool}")));
    }
    guesses
}

fn read_as_written(pattern: &str, scope: Scope) -> Vec<Reading> {
    let mut readings = Vec::new();
    let mut add = |servers: &[&str], tool, is_sure| {
        readings.push(Reading { servers: servers.iter().map(ToString::to_string).collect(), tool, is_sure });
    };
    let own_name = |text: &str| ToolGlob::OwnName(text.to_owned());
    let qualified = pattern.split_once('.');
    if scope == Scope::OneServer || qualified.is_none() {
        add(&[], own_name(pattern), scope == Scope::OneServer || pattern == "*");
    }
    for (is_first, server, tool) in alias_splits(pattern) {
        // No alias has a dot. `a__b.c` surely names a tool of the server `a__b`, and not one of `a`.
        add(&[server], own_name(tool), is_first && qualified.is_none());
    }
    let Some((server, tool)) = qualified else {
        hashed_alias(pattern).into_iter().for_each(|(glob, is_sure)| add(&[], glob, is_sure));
        return readings;
    };
    add(&[server], own_name(tool), true);
    // The part after the dot may name the server once more, as in `*.crm__delete`.
    for (is_first, named, tool) in alias_splits(tool) {
        let is_literal = !named.contains('*');
        if is_literal || tool != "*" {
            add(&[server, named], own_name(tool), is_first && is_literal);
        }
    }
    if let Some((named, tool)) = tool.split_once('.').filter(|(named, _)| !named.contains('*')) {
        add(&[server, named], own_name(tool), false);
    }
    hashed_alias(tool).into_iter().for_each(|(glob, is_sure)| add(&[server], glob, is_sure));
    readings
}

/// The server and the tool on either side of each `__`, and whether it is the first, at which a plain alias splits.
fn alias_splits(pattern: &str) -> impl Iterator<Item = (bool, &str, &str)> {
    let places = (1..pattern.len()).filter(|at| pattern.as_bytes()[*at..].starts_with(b"__"));
    places.take(MAX_ALIAS_SPLITS).enumerate().map(|(index, at)| (index == 0, &pattern[..at], &pattern[at + 2..]))
}

/// The pattern as a glob for hashed aliases, if it could be one, and whether that is sure. Only a whole alias is sure:
/// without its hash, the alias of one server's tool can begin like that of another's.
fn hashed_alias(pattern: &str) -> Option<(ToolGlob, bool)> {
    let (has_hash, start) = (alias::ends_in_hash(pattern), pattern.split_once('*').map(|(start, _)| start));
    let could_be = has_hash || start.is_some_and(|start| start.trim_end_matches('_').contains('_'));
    (could_be && !pattern.contains("__")).then(|| (ToolGlob::HashedAlias(pattern.to_owned()), start.is_none()))
}

impl Reading {
    pub(super) fn names(&self, target: &Target) -> bool {
        self.concerns(target.server)
            && match &self.tool {
                ToolGlob::OwnName(pattern) => glob(pattern, target.tool),
                ToolGlob::AnyCase(pattern) => {
                    glob(pattern, target.lowercase.get_or_init(|| target.tool.to_lowercase()))
                }
                ToolGlob::HashedAlias(pattern) => target.hashed_alias().is_some_and(|alias| glob(pattern, alias)),
            }
    }

    /// Whether it may name some tool of `server`.
    pub(super) fn concerns(&self, server: &str) -> bool {
        self.servers.iter().all(|pattern| glob(pattern, server))
            && match &self.tool {
                ToolGlob::OwnName(_) | ToolGlob::AnyCase(_) => true,
                ToolGlob::HashedAlias(pattern) => pattern.starts_with('*') || alias::may_be_of(server, pattern),
            }
    }

    /// Whether it names every tool of `server`.
    pub(super) fn spans(&self, server: &str) -> bool {
        matches!(&self.tool, ToolGlob::OwnName(pattern) | ToolGlob::AnyCase(pattern) if pattern == "*")
            && self.concerns(server)
    }

    /// Whether it names `server` without a wildcard, or all of its tools.
    pub(super) fn is_meant_for(&self, server: &str) -> bool {
        let is_named = self.servers.iter().any(|it| it == server) || matches!(self.tool, ToolGlob::HashedAlias(_));
        self.spans(server) || (is_named && self.concerns(server))
    }
}

pub(super) fn glob(pattern: &str, name: &str) -> bool {
    let Some((prefix, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, suffix) = rest.rsplit_once('*').unwrap_or(("", rest));
    let Some(between) = name.strip_prefix(prefix).and_then(|rest| rest.strip_suffix(suffix)) else { return false };
    middle.split('*').try_fold(between, |rest, piece| Some(rest.split_once(piece)?.1)).is_some()
}
