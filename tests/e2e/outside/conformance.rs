//! The official conformance suite, with the running gateway as its client and as its server.

use toolway_tests::fixture::{showcase, sibling};

use super::*;

/// The scenarios that a revision requires of a `client` or a `server`.
fn scored_scenarios(revision: &str, role: &str) -> Vec<String> {
    let file = installed(&format!("node/node_modules/@modelcontextprotocol/conformance/requirements/{revision}.yaml"));
    let requirements = std::fs::read_to_string(file).unwrap();
    let section = requirements.lines().skip_while(|line| line.strip_suffix(':') != Some(role)).skip(1);
    let section = section.take_while(|line| !line.starts_with(char::is_alphabetic));
    section.filter_map(|line| line.trim().strip_prefix("- ")).map(str::to_owned).collect()
}

async fn pass(revision: &str, expected_count: usize) {
    // The suite expects this client id, and does not fetch it.
    let document = ("TOOLWAY_OAUTH_CLIENT_METADATA_URL", "https://conformance-test.local/client-metadata.json");
    let app = App::with(&[document, ("TOOLWAY_EGRESS_ALLOW", "127.0.0.1,::1")]).await;
    let scenarios = scored_scenarios(revision, "client");
    let folder = tempfile::tempdir().unwrap();
    let mut failures = String::new();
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

/// Runs the server scenarios through `/mcp/s`. The balancer adds the key, and gives each request to the next node.
async fn serve(revision: &str, expected_count: usize, upstream_revision: &str) {
    let fleet = Fleet::start(2, 1, &[]).await;
    let upstream = showcase::serve().await;
    let settings = json!({"url": upstream.url("/mcp"), "protocol_version": upstream_revision,
        "client_features": ["elicitation", "sampling", "roots"]});
    fleet.set("PUT", "/v1/servers/s", settings).await;
    let front = balance(vec![fleet.on(0), fleet.on(1)]).await;
    let folder = tempfile::tempdir().unwrap();
    let mut suite = Command::new(node());
    suite.args([&npm_package("conformance"), "server", "--requirements", revision, "--url", &front.url("/mcp/s")]);
    let output = suite.current_dir(&folder).args(["--output-dir", "."]).output().await.unwrap();
    let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();

    let scenarios = scored_scenarios(revision, "server");
    let mut faults = Vec::new();
    assert_eq!(scenarios.len(), expected_count);
    let results: Vec<_> = std::fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    for scenario in scenarios {
        let is_its = |path: &&PathBuf| path_of(path).contains(&format!("/server-{scenario}-20"));
        let file = results.iter().find(is_its).unwrap_or_else(|| panic!("{scenario} has not run: {report}"));
        let checks: Vec<Value> = serde_json::from_slice(&std::fs::read(file.join("checks.json")).unwrap()).unwrap();
        assert!(checks.iter().any(|check| check["status"] != "INFO"), "{scenario} has checked nothing");
        faults.extend(checks.into_iter().filter(|check| !matches!(text(&check["status"]), "SUCCESS" | "INFO")));
    }
    assert!(faults.is_empty(), "{:#}", Value::from(faults));
    assert!(output.status.success(), "{report}");
}

#[tokio::test]
#[ignore = "needs the conformance suite; run tests/outside.sh"]
async fn serving_2025_11_25_from_a_server_of_either_era() {
    serve(LEGACY, 30, LEGACY).await;
    serve(LEGACY, 30, MODERN).await;
}

#[tokio::test]
#[ignore = "needs the conformance suite; run tests/outside.sh"]
async fn serving_2026_07_28() {
    serve(MODERN, 37, MODERN).await;
}
