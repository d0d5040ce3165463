//! Finds the server entries in a config file, wherever the file's client keeps them.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::{
    entry::{Dialect, Entry},
    registry,
    syntax::{self, Node, SyntaxError},
};
use crate::base::{Error, Name, Result, sha256_hex};

const MAX_SERVERS: usize = 1000;
/// The limit on the entries in Claude Code's `projects`, where a server counts once for each project that has it.
const MAX_SERVERS_IN_PROJECTS: usize = 10_000;
/// The paths at which clients keep their list of servers.
const SERVER_LIST_PATHS: [&[&str]; 10] = [
    // Claude, Cursor, Cline, Windsurf, Gemini CLI and most others.
    &["mcpServers"],
    // VS Code's `mcp.json`, and a registry's list.
    &["servers"],
    // VS Code's settings, workspaces and dev containers; opencode 2.
    &["mcp", "servers"],
    &["mcp.servers"],
    &["settings", "mcp", "servers"],
    &["customizations", "vscode", "mcp", "servers"],
    &["customizations", "vscode", "settings", "mcp", "servers"],
    // Zed, Codex and Amp.
    &["context_servers"],
    &["mcp_servers"],
    &["amp.mcpServers"],
];
/// An object with one of these keys is taken for a server.
const TARGET_KEYS: [&str; 5] = ["url", "serverUrl", "httpUrl", "command", "transport"];

/// An MCP client's config file that has been parsed.
pub struct ConfigFile {
    root: Node,
}

impl ConfigFile {
    /// Parses JSON with comments, or TOML.
    ///
    /// # Errors
    /// The text is neither JSON nor TOML, or is too large.
    pub fn parse(text: &str) -> Result<Self, SyntaxError> {
        Ok(Self { root: syntax::parse(text)? })
    }

    /// The file's servers, in the file's order. A name that is written twice gives two entries.
    ///
    /// # Errors
    /// The file has no server, or too many.
    pub fn entries(&self) -> Result<Vec<Entry>> {
        let root = &self.root;
        let mut entries = listed_entries(root);
        apply_gemini_lists(root, &mut entries);
        add_projects(root, &mut entries)?;
        if entries.is_empty() {
            entries = unlisted_entries(root)?;
        }

        if entries.len() > MAX_SERVERS {
            return Err(too_many_servers());
        }
        if entries.is_empty() {
            return Err(no_servers(root));
        }

        apply_opencode_switches(root, &mut entries);
        mark_conflicts(&mut entries);
        Ok(entries)
    }
}

/// Parses a config file and returns its servers.
///
/// # Errors
/// Those of [`ConfigFile::parse`] and [`ConfigFile::entries`].
pub fn entries(file: &str) -> Result<Vec<Entry>> {
    ConfigFile::parse(file)?.entries()
}

fn no_servers(root: &Node) -> Error {
    Error::invalid(match root.text_at(&["mcpServers"]) {
        Some(other) => format!("this file keeps its servers in {other}; use that file"),
        None => "no server was found in the file. Servers are looked for under `mcpServers`, `servers`, `mcp`, \
                 `mcp_servers`, `context_servers`, `projects` and `remotes`"
            .into(),
    })
}

/// Marks the entries that lose their name to another. If a name is written twice, the last entry wins, as it does in
/// clients. If different names convert to the same Toolway name, the first entry wins.
fn mark_conflicts(entries: &mut [Entry]) {
    let mut later = HashSet::new();
    for entry in entries.iter_mut().rev() {
        if !later.insert((entry.source_name.clone(), entry.name.clone())) {
            entry.conflict = Some("the file has this name twice, and the later server counts; rename one".into());
        }
    }

    let mut sources = HashMap::new();
    for entry in entries.iter_mut().filter(|entry| entry.conflict.is_none()) {
        let earlier = sources.entry(entry.name.clone()).or_insert_with(|| entry.source_name.clone());
        if *earlier != entry.source_name {
            entry.conflict = Some(format!("`{earlier}` has this name; rename one"));
        }
    }
}

/// Applies opencode's top-level `tools`, which disables tools by their server's name: `"tools": {"wiki_delete": false,
/// "crm*": false}`.
fn apply_opencode_switches(root: &Node, entries: &mut [Entry]) {
    let switches = root.at(&["tools"]).map(Node::members).unwrap_or_default();
    let off: Vec<_> = switches.iter().filter(|(_, it)| matches!(it, Node::Scalar(Value::Bool(false)))).collect();
    for entry in entries {
        let tool_of = |pattern: &str| {
            let rest = pattern.strip_prefix(&entry.source_name)?;
            if rest == "*" { Some(Value::from(rest)) } else { rest.strip_prefix('_').map(Value::from) }
        };
        let tools: Vec<_> = off.iter().filter_map(|(pattern, _)| tool_of(pattern)).collect();
        if !tools.is_empty()
            && let Some(members) = entry.value.as_object_mut()
        {
            members.entry("excludeTools").or_insert(tools.into());
        }
    }
}

fn too_many_servers() -> Error {
    Error::invalid(format!("the file has more than {MAX_SERVERS} servers"))
}

/// Converts a name from a file to a valid Toolway name. Each run of invalid characters becomes a `-`. If nothing is
/// left, the name is made from a hash of the original.
pub(super) fn to_server_name(source: &str) -> String {
    if source.parse::<Name>().is_ok() {
        return source.to_owned();
    }
    let words: Vec<_> = source.split(|character| !Name::allows(character)).filter(|word| !word.is_empty()).collect();
    match words.join("-").trim_start_matches(['_', '-']) {
        "" => format!("server-{}", &sha256_hex(source)[..8]),
        name => name.chars().take(Name::MAX_LENGTH).collect(),
    }
}

/// Whether an object describes a server. Claude Code's hooks and status line also have a `command`, but their `type` is
/// `command`.
fn is_server(node: &Node) -> bool {
    TARGET_KEYS.iter().any(|key| node.at(&[key]).is_some()) && node.text_at(&["type"]) != Some("command")
}

/// The entries of an object that may or may not be a map of servers. If any member is a server, every member that is an
/// object becomes an entry, so that a malformed one is reported.
fn servers_among(object: &Node) -> Vec<Entry> {
    if !object.members().iter().any(|(_, member)| is_server(member)) {
        return Vec::new();
    }
    let is_list = |name: &str, member: &Node| name == "servers" && !is_server(member);
    let servers = object.members().iter().filter(|(name, it)| matches!(it, Node::Object(_)) && !is_list(name, it));
    servers.map(|(name, server)| Entry::new(name, server.to_value())).collect()
}

/// The entries under the keys where clients keep a list of servers.
fn listed_entries(root: &Node) -> Vec<Entry> {
    let mut entries: Vec<_> =
        SERVER_LIST_PATHS.iter().flat_map(|path| root.all_at(path)).flat_map(entries_in_list).collect();
    // opencode 1 and Crush keep their servers directly under `mcp`.
    entries.extend(root.all_at(&["mcp"]).into_iter().flat_map(servers_among));
    entries
}

/// The entries of one list, which is an array or a map from names to servers.
fn entries_in_list(list: &Node) -> Vec<Entry> {
    if let Node::Array(items) = list {
        return items.iter().filter_map(self_named_entry).collect();
    }
    let mut entries = Vec::new();
    for (name, member) in list.members() {
        let is_comment = name.starts_with(['_', '/', '$', '#']) && !matches!(member, Node::Object(_));
        if name == "mcpServers" && !is_server(member) {
            // A whole snippet, with its own `mcpServers`, was pasted into the list.
            entries.extend(entries_in_list(member));
        } else if !is_comment {
            entries.push(Entry::new(name, member.to_value()));
        }
    }
    entries
}

/// The entry for an object that holds its own `name`, instead of being stored under it.
fn self_named_entry(node: &Node) -> Option<Entry> {
    if let Some(entry) = registry::entry(node.at(&["server"]).unwrap_or(node)) {
        return Some(entry);
    }
    let name = node.text_at(&["name"]);
    // The manifest of a desktop extension.
    if let Some(server) = node.at(&["server", "mcp_config"]) {
        return Some(Entry::new(name?, server.to_value()));
    }

    let mut members = node.to_value().as_object_mut().map(std::mem::take)?;
    members.shift_remove("name");
    // The `servers` of an OpenAPI description have only a `url`, and are not MCP servers.
    let is_mcp_server = name.is_some() || ["type", "command"].iter().any(|key| members.contains_key(*key));
    is_mcp_server.then(|| Entry::new(name.unwrap_or_default(), members.into()))
}

/// The entries of a file that has none of the known lists: a bare array, a single server, or a bare map of servers.
fn unlisted_entries(root: &Node) -> Result<Vec<Entry>> {
    if let Node::Array(_) = root {
        return Ok(entries_in_list(root));
    }

    let is_single_server = TARGET_KEYS.iter().any(|key| root.at(&[key]).is_some_and(|target| !is_server(target)));
    if let Some(entry) = registry::entry(root.at(&["server"]).unwrap_or(root)).or_else(|| mcp2cli_entry(root)) {
        Ok(vec![entry])
    } else if is_single_server && root.text_at(&["name"]).is_none() {
        Err(Error::invalid(r#"the server has no name; write it as {"NAME": {…}}"#))
    } else if is_single_server || root.at(&["server", "mcp_config"]).is_some() {
        Ok(self_named_entry(root).into_iter().collect())
    } else if root.text_at(&["name"]).is_some() {
        // This is a `package.json` or the like. Its `repository` and `author` have a `url`, but are not servers.
        Ok(Vec::new())
    } else {
        // A bare map of servers, such as a plugin's `.mcp.json`.
        Ok(servers_among(root))
    }
}

/// The entry of an mcp2cli file, which describes one server and keeps `name` and `auth` beside `server`.
fn mcp2cli_entry(root: &Node) -> Option<Entry> {
    let server = root.at(&["server"]).filter(|server| is_server(server))?;
    if root.members().iter().filter(|(_, member)| is_server(member)).count() > 1 {
        return None;
    }
    let mut members = server.to_value().as_object_mut().map(std::mem::take)?;
    members.extend(root.at(&["auth"]).map(|auth| ("auth".to_owned(), auth.to_value())));
    let name = root.text_at(&["name"]).unwrap_or("server");
    Some(Entry { dialect: Dialect::Mcp2cli, ..Entry::new(name, members.into()) })
}

fn names_at(object: &Node, path: &[&str]) -> Option<HashSet<String>> {
    serde_json::from_value(object.at(path)?.to_value()).ok()
}

/// Disables the servers that Gemini CLI's `mcp.allowed` and `mcp.excluded` rule out.
fn apply_gemini_lists(root: &Node, entries: &mut [Entry]) {
    let allowed = names_at(root, &["mcp", "allowed"]).filter(|names| !names.is_empty());
    let excluded = names_at(root, &["mcp", "excluded"]).unwrap_or_default();
    for entry in entries {
        let is_allowed = allowed.as_ref().is_none_or(|allowed| allowed.contains(&entry.source_name));
        entry.is_disabled |= !is_allowed || excluded.contains(&entry.source_name);
    }
}

/// Adds the servers that Claude Code keeps for each project. A server that is the same in several projects is added
/// once.
fn add_projects(root: &Node, entries: &mut Vec<Entry>) -> Result<()> {
    let mut count = 0;
    for (path, project) in root.all_at(&["projects"]).into_iter().flat_map(Node::members) {
        let disabled = names_at(project, &["disabledMcpServers"]).unwrap_or_default();
        for mut entry in project.all_at(&["mcpServers"]).into_iter().flat_map(entries_in_list) {
            count += 1;
            if entries.len() > MAX_SERVERS || count > MAX_SERVERS_IN_PROJECTS {
                return Err(too_many_servers());
            }

            entry.is_disabled = disabled.contains(&entry.source_name);
            let is_same =
                |earlier: &&mut Entry| earlier.source_name == entry.source_name && earlier.value == entry.value;
            if let Some(same) = entries.iter_mut().find(is_same) {
                same.is_disabled &= entry.is_disabled;
                continue;
            }

            if entries.iter().any(|earlier| earlier.name == entry.name) {
                entry.name = name_in_project(&entry.name, path, entries);
            }
            entries.push(entry);
        }
    }
    Ok(())
}

/// A name for a project's server whose own name is taken. The project's folder is appended, and then a number if that
/// name is taken too.
fn name_in_project(name: &str, project_path: &str, earlier: &[Entry]) -> String {
    let folder = project_path.rsplit(['/', '\\']).find(|part| !part.is_empty()).unwrap_or_default();
    let stem = to_server_name(&format!("{name}-{folder}"));
    let taken: HashSet<_> = earlier.iter().map(|entry| &entry.name).collect();

    let mut candidate = stem.clone();
    let mut number = 1;
    while taken.contains(&candidate) {
        number += 1;
        // The stem is cut to leave room for the `-` and four digits.
        candidate = format!("{stem:.0$}-{number}", Name::MAX_LENGTH - 5);
    }
    candidate
}
