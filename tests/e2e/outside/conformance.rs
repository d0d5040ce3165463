//! The official conformance suite, with the running gateway as its client.

use toolway_tests::fixture::sibling;

use super::*;

/// The client scenarios that a revision requires.
fn scored_scenarios(revision: &str) -> Vec<String> {
    let file = installed(&format!("node/node_modules/@modelcontextprotocol/conformance/requirements/{revision}.yaml"));
    let requirements = std::fs::read_to_string(file).unwrap();
    let section = requirements.lines().skip_while(|line| *line != "client:").skip(1);
    let section = section.take_while(|line| !line.starts_with(char::is_alphabetic));
    section.filter_map(|line| line.trim().strip_prefix("- ")).map(str::to_owned).collect()
}

async fn pass(revision: &str, expected_count: usize) {
    // The suite expects this client id, and does not fetch it.
    let document = ("TOOLWAY_OAUTH_CLIENT_METADATA_URL", "https://conformance-test.local/client-metadata.json");
    let app = App::with(&[document, ("TOOLWAY_EGRESS_ALLOW", "127.0.0.1,::1")]).await;
    let (scenarios, folder, mut failures) = (scored_scenarios(revision), tempfile::tempdir().unwrap(), String::new());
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
        if !output.status.success() || !is_clean {
            failures += &format!("{scenario}:\n{report}\n");
        }
    }
    assert!(failures.is_empty(), "{failures}");
}

#[tokio::test]
#[ignore = "needs the conformance suite; run tests/outside.sh"]
async fn revision_2025_11_25() {
    pass("2025-11-25", 18).await;
}

#[tokio::test]
#[ignore = "needs the conformance suite; run tests/outside.sh"]
async fn revision_2026_07_28() {
    pass(MODERN, 32).await;
}
