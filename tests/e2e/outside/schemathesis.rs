//! Schemathesis, which makes requests from the OpenAPI description and judges the answers by it.

use super::*;
use crate::operations::{Peers, furnish, operations};

#[tokio::test]
#[ignore = "needs the schemathesis package; run tests/outside.sh"]
async fn no_generated_request_gets_a_500_or_an_answer_outside_the_description() {
    let app = App::with(&[("TOOLWAY_ALLOW_COMMANDS", "false")]).await;
    let peers = Peers::start().await;
    let fill = furnish(&app, &peers).await;
    let description = app.get("/openapi.json").await.ok();
    let paths: Value = operations(&description).map(|(_, route, _)| (route, fill(route))).collect();
    python("generate_requests.py", &[&app.node.url, ADMIN_TOKEN, &peers.receiver.url(), &paths.to_string()]).await;
    assert_eq!(app.node.log_lines().into_iter().find(|line| line["level"] == "ERROR"), None);
}
