//! The layers that `docs/architecture.md` describes hold in the source.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

/// The part of `toolway-gateway` that owns each table.
const OWNERS: [(&str, &[&str]); 12] = [
    ("cluster", &["nodes", "changes"]),
    ("records", &["audit", "usage", "webhooks", "deliveries"]),
    ("actions", &["actions"]),
    ("tenants", &["tenants", "definitions", "pins"]),
    ("limits", &["limit_notices"]),
    ("access", &["keys", "old_secrets", "token_cutoffs"]),
    ("descriptions", &["descriptions"]),
    ("credentials", &["credentials", "signing_keys", "logins", "oauth_clients", "revocations"]),
    ("sessions", &["placements"]),
    ("catalog", &["seen_tools"]),
    ("calls", &["calls", "result_parts", "call_log"]),
    ("runs", &["runs", "run_events"]),
];

/// Any part may join these two, which say who a row belongs to and which nodes are alive.
const READ_BY_ALL: [&str; 2] = ["tenants", "nodes"];
/// The other joins across parts. An action shows its call's arguments and is as visible as its run, a login waits for a
/// credential, and a call's `history` spans the runs of its conversation.
const JOINS: [(&str, &str); 4] =
    [("actions", "calls"), ("actions", "runs"), ("actions", "credentials"), ("calls", "runs")];

fn source_of(member: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(member).join("src")
}

/// The Rust files of a module: its own file, or all files in its folder.
fn files_of(module: &Path) -> Vec<PathBuf> {
    let own_file = module.with_extension("rs");
    let mut files = if own_file.is_file() { vec![own_file] } else { Vec::new() };
    let children: BTreeSet<_> =
        fs::read_dir(module).into_iter().flatten().map(|entry| entry.unwrap().path().with_extension("")).collect();
    files.extend(children.iter().flat_map(|child| files_of(child)));
    files
}

/// The first name of each path that follows `prefix`, also inside one pair of braces.
fn names_after<'a>(text: &'a str, prefix: &str) -> Vec<&'a str> {
    let name_at = |rest: &'a str| rest.trim_start().split(|it: char| !it.is_alphanumeric() && it != '_').next();
    let mut names = Vec::new();
    for rest in text.split(prefix).skip(1) {
        let Some(group) = rest.strip_prefix('{') else {
            names.extend(name_at(rest));
            continue;
        };
        names.extend(name_at(group));
        let mut depth = 0;
        for (at, character) in group.char_indices() {
            match character {
                '{' => depth += 1,
                '}' if depth == 0 => break,
                '}' => depth -= 1,
                ',' if depth == 0 => names.extend(name_at(&group[at + 1..])),
                _ => {}
            }
        }
    }
    names.retain(|name| !name.is_empty());
    names
}

/// Checks that each module uses only itself and the modules of earlier layers.
fn assert_layered(source: &Path, layers: &[Vec<&str>]) {
    let lib = fs::read_to_string(source.join("lib.rs")).unwrap();
    let modules: BTreeSet<_> = layers.iter().flatten().copied().collect();
    assert_eq!(modules, declared_modules(&lib).into_iter().collect(), "every module has a layer");

    let mut imports = 0;
    for (height, layer) in layers.iter().enumerate() {
        for module in layer {
            for file in files_of(&source.join(module)) {
                let text = fs::read_to_string(&file).unwrap();
                let depth =
                    file.strip_prefix(source).unwrap().components().count() - usize::from(file.ends_with("mod.rs"));
                let mut used = names_after(&text, "crate::");
                used.extend(names_after(&text, &"super::".repeat(depth)).into_iter().filter(|it| modules.contains(it)));
                for name in used {
                    let is_below = layers[..height].iter().flatten().any(|lower| *lower == name);
                    assert!(is_below || name == *module, "{} uses `{name}`, which is not below it", file.display());
                    imports += 1;
                }
            }
        }
    }
    assert!(imports > modules.len(), "only {imports} imports were found");
}

fn declared_modules(lib: &str) -> Vec<&str> {
    lib.lines().filter_map(|line| line.trim_start_matches("pub ").strip_prefix("mod ")?.strip_suffix(';')).collect()
}

#[test]
fn imports_are_found_inside_braces() {
    let text = "use crate::{\n a::{x, y},\n b,\n};\n crate::c::d(); crate::E";
    assert_eq!(names_after(text, "crate::"), ["a", "b", "c", "E"]);
}

#[test]
fn each_part_of_the_gateway_uses_only_the_parts_that_are_declared_before_it() {
    let source = source_of("core/gateway");
    let lib = fs::read_to_string(source.join("lib.rs")).unwrap();
    let layers: Vec<_> = declared_modules(&lib).into_iter().map(|part| vec![part]).collect();
    assert_layered(&source, &layers);
}

#[test]
fn each_module_of_the_api_uses_only_the_rows_below_it_in_its_table() {
    let source = source_of("api");
    let lib = fs::read_to_string(source.join("lib.rs")).unwrap();
    let rows = lib.lines().filter_map(|line| line.strip_prefix("//! |")?.split('|').nth(1));
    let mut layers: Vec<Vec<_>> = rows.map(|modules| modules.split('`').skip(1).step_by(2).collect()).collect();
    layers.reverse();
    assert_layered(&source, &layers);
}

#[test]
fn only_its_owner_writes_to_a_table_and_sql_stays_in_store_modules() {
    let source = source_of("core/gateway");
    let lib = fs::read_to_string(source.join("lib.rs")).unwrap();
    let mut seen = BTreeSet::new();
    for part in declared_modules(&lib) {
        for file in files_of(&source.join(part)) {
            let text = fs::read_to_string(&file).unwrap();
            let words: Vec<_> =
                text.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|it| !it.is_empty()).collect();
            for window in words.windows(3) {
                let [before, keyword @ ("FROM" | "JOIN" | "INTO" | "UPDATE"), table] = *window else { continue };
                let Some((owner, _)) = OWNERS.iter().find(|(_, tables)| tables.contains(&table)) else { continue };
                seen.insert(table.to_owned());

                let is_read = matches!(keyword, "FROM" | "JOIN") && before != "DELETE";
                let may_read = READ_BY_ALL.contains(&table) || JOINS.contains(&(part, table));
                assert!(part == *owner || (is_read && may_read), "{} uses {table}, which is {owner}'s", file.display());
                let place = file.strip_prefix(&source).unwrap().with_extension("");
                assert!(place.iter().any(|name| name == "store"), "{} has SQL", file.display());
            }
        }
    }
    assert_eq!(seen.len(), OWNERS.iter().map(|(_, tables)| tables.len()).sum::<usize>(), "{seen:?}");
}
