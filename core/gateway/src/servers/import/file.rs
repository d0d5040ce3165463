//! Finds the servers in a config file, wherever its client keeps them.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::{
    entry::{Dialect, Entry},
    registry,
    syntax::{self, Node},
};
use crate::{Error, Name, Result, access};

const MAX_SERVERS: usize = 1000;
/// Counts a server once for each project that has it.
const MAX_SERVERS_IN_PROJECTS: usize = 10_000;
const LISTS: [&[&str]; 10] = [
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
/// An object with one of these is a server.
const TARGETS: [&str; 5] = ["url", "serverUrl", "httpUrl", "command", "transport"];

/// The servers of an MCP client's config file, in the file's order. A name that is written twice is there twice.
///
/// # Errors
/// The file is neither JSON nor TOML, is too large, or has no server.
pub fn entries(file: &str) -> Result<Vec<Entry>> {
    let root = syntax::parse(file)?;
    let mut entries = listed(&root);
    apply_gemini_lists(&root, &mut entries);
    add_projects(&root, &mut entries)?;
    if entries.is_empty() {
        entries = unlisted(&root)?;
    }
    if entries.len() > MAX_SERVERS {
        return Err(too_many());
    }
    if entries.is_empty() {
        return Err(Error::invalid(match root.text_at(&["mcpServers"]) {
            Some(other) => format!("this file keeps its servers in {other}; use that file"),
            None => "no server was found in the file. Servers are looked for under `mcpServers`, `servers`, `mcp`, \
                     `mcp_servers`, `context_servers`, `projects` and `remotes`"
                .into(),
        }));
    }
    apply_opencode_switches(&root, &mut entries);
    mark_conflicts(&mut entries);
    Ok(entries)
}

/// Of a name that is written twice, clients use the last. Of different names that become one here, the first keeps it.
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

/// opencode switches tools off beside its servers, as `"tools": {"wiki_delete": false, "crm*": false}`.
fn apply_opencode_switches(root: &Node, entries: &mut [Entry]) {
    let switches = root.at(&["tools"]).map(Node::members).unwrap_or_default();
    let off: Vec<_> = switches.iter().filter(|(_, it)| matches!(it, Node::Scalar(Value::Bool(false)))).collect();
    for entry in entries {
        let tool_of = |pattern: &str| {
            let rest = pattern.strip_prefix(&entry.source_name)?;
            rest.strip_prefix('_').or((rest == "*").then_some(rest)).map(Value::from)
        };
        let tools: Vec<_> = off.iter().filter_map(|(pattern, _)| tool_of(pattern)).collect();
        if let Some(members) = entry.value.as_object_mut().filter(|_| !tools.is_empty()) {
            members.entry("excludeTools").or_insert(tools.into());
        }
    }
}

fn too_many() -> Error {
    Error::invalid(format!("the file has more than {MAX_SERVERS} servers"))
}

/// Each run of other characters becomes a `-`. A name with nothing left is replaced by its hash.
pub(super) fn name_for(source: &str) -> String {
    if source.parse::<Name>().is_ok() {
        return source.to_owned();
    }
    let words: Vec<_> = source.split(|character| !Name::allows(character)).filter(|word| !word.is_empty()).collect();
    match words.join("-").trim_start_matches(['_', '-']) {
        "" => format!("server-{}", &access::hash(source)[..8]),
        name => name.chars().take(Name::MAX_LENGTH).collect(),
    }
}

/// Claude Code's hooks and status line have a `command` too.
fn is_server(node: &Node) -> bool {
    TARGETS.iter().any(|key| node.at(&[key]).is_some()) && node.text_at(&["type"]) != Some("command")
}

/// An object that may be a list of servers is one if any member is a server. Its other objects are then reported too.
fn servers_among(object: &Node) -> Vec<Entry> {
    if !object.members().iter().any(|(_, member)| is_server(member)) {
        return Vec::new();
    }
    let is_list = |name: &str, member: &Node| name == "servers" && !is_server(member);
    let servers = object.members().iter().filter(|(name, it)| matches!(it, Node::Object(_)) && !is_list(name, it));
    servers.map(|(name, server)| Entry::new(name, server.to_value())).collect()
}

fn listed(root: &Node) -> Vec<Entry> {
    let mut entries: Vec<_> = LISTS.iter().flat_map(|path| root.all_at(path)).flat_map(in_list).collect();
    // opencode 1 and Crush.
    entries.extend(root.all_at(&["mcp"]).into_iter().flat_map(servers_among));
    entries
}

fn in_list(list: &Node) -> Vec<Entry> {
    if let Node::Array(items) = list {
        return items.iter().filter_map(self_named).collect();
    }
    let mut entries = Vec::new();
    for (name, member) in list.members() {
        let is_comment = name.starts_with(['_', '/', '$', '#']) && !matches!(member, Node::Object(_));
        if name == "mcpServers" && !is_server(member) {
            // A whole snippet was pasted into the list.
            entries.extend(in_list(member));
        } else if !is_comment {
            entries.push(Entry::new(name, member.to_value()));
        }
    }
    entries
}

/// An object that holds its server's name.
fn self_named(node: &Node) -> Option<Entry> {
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
    // The `servers` of an OpenAPI description have only a `url`.
    let is_meant = name.is_some() || ["type", "command"].iter().any(|key| members.contains_key(*key));
    is_meant.then(|| Entry::new(name.unwrap_or_default(), members.into()))
}

fn unlisted(root: &Node) -> Result<Vec<Entry>> {
    if let Node::Array(_) = root {
        return Ok(in_list(root));
    }
    let is_one = TARGETS.iter().any(|key| root.at(&[key]).is_some_and(|target| !is_server(target)));
    if let Some(entry) = registry::entry(root.at(&["server"]).unwrap_or(root)).or_else(|| mcp2cli(root)) {
        Ok(vec![entry])
    } else if is_one && root.text_at(&["name"]).is_none() {
        Err(Error::invalid(r#"the server has no name; write it as {"NAME": {…}}"#))
    } else if is_one || root.at(&["server", "mcp_config"]).is_some() {
        Ok(self_named(root).into_iter().collect())
    } else if root.text_at(&["name"]).is_some() {
        // A `package.json` or the like, whose `repository` and `author` have a `url` too.
        Ok(Vec::new())
    } else {
        // A plugin's `.mcp.json`.
        Ok(servers_among(root))
    }
}

/// An mcp2cli file is about one server, and keeps its name and credential beside it.
fn mcp2cli(root: &Node) -> Option<Entry> {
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

fn apply_gemini_lists(root: &Node, entries: &mut [Entry]) {
    let allowed = names_at(root, &["mcp", "allowed"]).filter(|names| !names.is_empty());
    let excluded = names_at(root, &["mcp", "excluded"]).unwrap_or_default();
    for entry in entries {
        let is_allowed = allowed.as_ref().is_none_or(|allowed| allowed.contains(&entry.source_name));
        entry.is_disabled |= !is_allowed || excluded.contains(&entry.source_name);
    }
}

/// Claude Code keeps servers for each project. A server that several have counts once. A different server of the same
/// name gets its project's folder added to that name, and then a number if that is not enough.
fn add_projects(root: &Node, entries: &mut Vec<Entry>) -> Result<()> {
    let mut count = 0;
    for (path, project) in root.all_at(&["projects"]).into_iter().flat_map(Node::members) {
        let disabled = names_at(project, &["disabledMcpServers"]).unwrap_or_default();
        for mut entry in project.all_at(&["mcpServers"]).into_iter().flat_map(in_list) {
            count += 1;
            if entries.len() > MAX_SERVERS || count > MAX_SERVERS_IN_PROJECTS {
                return Err(too_many());
            }
            entry.is_disabled = disabled.contains(&entry.source_name);
            let is_same =
                |earlier: &&mut Entry| earlier.source_name == entry.source_name && earlier.value == entry.value;
            if let Some(same) = entries.iter_mut().find(is_same) {
                same.is_disabled &= entry.is_disabled;
                continue;
            }
            if entries.iter().any(|earlier| earlier.name == entry.name) {
                let folder = path.rsplit(['/', '\\']).find(|part| !part.is_empty()).unwrap_or_default();
                let stem = name_for(&format!("{}-{folder}", entry.name));
                let taken: HashSet<_> = entries.iter().map(|earlier| &earlier.name).collect();
                let numbered = (2..).map(|number| format!("{stem:.0$}-{number}", Name::MAX_LENGTH - 5));
                let mut names = [stem.clone()].into_iter().chain(numbered);
                entry.name = names.find(|name| !taken.contains(name)).unwrap_or_default();
            }
            entries.push(entry);
        }
    }
    Ok(())
}
