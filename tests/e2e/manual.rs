//! The manual, against the program and against itself. `outside::manual` runs its commands.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use crate::support::*;

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// The texts that stand between these marks.
fn between<'a>(text: &'a str, before: &'a str, after: char) -> impl Iterator<Item = &'a str> {
    text.split(before).skip(1).filter_map(move |rest| Some(rest.split_once(after)?.0))
}

#[tokio::test]
async fn the_table_of_settings_has_every_setting_of_serve_with_its_default() {
    let help = String::from_utf8(toolway().args(["serve", "--help"]).output().await.unwrap().stdout).unwrap();
    let page = fs::read_to_string(root().join("docs/operations.md")).unwrap();
    let table = page.split("## Settings").nth(1).unwrap().split("\n## ").next().unwrap();
    let name = |text: &str| text.split(|it: char| !it.is_ascii_uppercase() && it != '_').next().unwrap().to_owned();
    let known: BTreeSet<_> = help.split("[env: ").skip(1).map(name).collect();
    assert_eq!(between(table, "\n| `", '`').map(name).collect::<BTreeSet<_>>(), known);

    let mut compared = 0;
    for entry in help.split("[env: ").skip(1) {
        let own = entry.split("\n      --").next().unwrap();
        let Some(default) = between(own, "[default: ", ']').next() else { continue };
        let row = table.lines().find(|row| row.starts_with(&format!("| `{}`", name(entry)))).unwrap();
        let written = row.split('|').nth(2).unwrap().trim().replace([',', '`'], "");
        let in_bytes = written.strip_suffix(" MiB").map(|size| (size.parse::<u64>().unwrap() << 20).to_string());
        assert_eq!(in_bytes.unwrap_or(written), default, "{row}");
        compared += 1;
    }
    assert!(compared > 5, "{help}");
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let folders = ["", "docs", "docs/guides"].map(|folder| fs::read_dir(root().join(folder)).unwrap());
    let pages = folders.into_iter().flatten().map(|entry| entry.unwrap().path());
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase();
        words.replace(' ', "-").replace(|it: char| !it.is_alphanumeric() && !"-_".contains(it), "")
    };
    let mut broken = Vec::new();
    let mut links_checked = 0;
    for page in pages.filter(|path| path.extension().is_some_and(|it| it == "md")) {
        for link in between(&fs::read_to_string(&page).unwrap(), "](", ')').filter(|link| !link.contains("://")) {
            links_checked += 1;
            let (file, part) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading = |text: String| text.lines().any(|line| line.starts_with('#') && anchor(line) == part);
            if !target.exists() || !(part.is_empty() || fs::read_to_string(target).is_ok_and(has_heading)) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(links_checked > 0);
    assert_eq!(broken, [""; 0]);
}
