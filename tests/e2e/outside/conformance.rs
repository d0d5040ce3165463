//! The official conformance suite, with the running gateway as its client.

use toolway_tests::fixture::sibling;

use super::*;

/// The client scenarios that a revision requires, apart from those about OAuth.
fn scored_scenarios(revision: &str) -> Vec<String> {
    let file = installed(&format!("node/node_modules/@modelcontextprotocol/conformance/requirements/{revision}.yaml"));
    let requirements = std::fs::read_to_string(file).unwrap();
    let section = requirements.lines().skip_while(|line| *line != "client:").skip(1);
    let section = section.take_while(|line| !line.starts_with(char::is_alphabetic));
    section
        .filter_map(|line| line.trim().strip_prefix("- "))
        .filter(|name| !name.starts_with("auth/"))
        .map(str::to_owned)
        .collect()
}

async fn pass(revision: &str, expected_count: usize) {
    let (app, scenarios, folder) = (App::start().await, scored_scenarios(revision), tempfile::tempdir().unwrap());
    assert_eq!(scenarios.len(), expected_count);
    for scenario in scenarios {
        let mut suite = Command::new(node());
        suite.args([
            &npm_package("conformance"),
            "client",
            "--scenario",
            &scenario,
            "--spec-version",
            revision,
            "--command",
        ]);
        suite.arg(format!("{} drive", sibling("fixture").display())).current_dir(&folder);
        let output = suite.env("TOOLWAY_URL", &app.node.url).env("TOOLWAY_KEY", app.token()).output().await.unwrap();
        let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let tally = report.lines().find(|line| line.starts_with("Passed:")).unwrap_or_default();
        println!("{revision} {scenario}: {tally}");
        let is_clean = tally.ends_with(" 0 failed, 0 warnings") && !tally.starts_with("Passed: 0/");
        assert!(output.status.success() && is_clean, "{scenario}:\n{report}");
    }
}

#[tokio::test]
#[ignore = "needs the conformance suite; run tests/outside.sh"]
async fn revision_2025_11_25() {
    pass("2025-11-25", 4).await;
}

#[tokio::test]
#[ignore = "needs the conformance suite; run tests/outside.sh"]
async fn revision_2026_07_28() {
    pass(MODERN, 7).await;
}
