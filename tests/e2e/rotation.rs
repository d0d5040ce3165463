//! Changing the master key.

use sqlx::Connection;

use crate::{
    credentials::{mirror, whoami},
    support::*,
};

const NEW_KEY: &str = "ICEiIyQlJicoKSorLC0uLzAxMjM0NTY3ODk6Ozw9Pj8=";
pub(crate) const BOTH: [(&str, &str); 2] =
    [("TOOLWAY_MASTER_KEY", NEW_KEY), ("TOOLWAY_PREVIOUS_MASTER_KEY", MASTER_KEY)];

pub(crate) fn command(name: &str, database: &Database, keys: &[(&str, &str)]) -> tokio::process::Command {
    let mut command = toolway();
    command.arg(name).env("DATABASE_URL", database.url()).envs(keys.iter().copied());
    command
        .env("TOOLWAY_ADMIN_TOKEN", ADMIN_TOKEN)
        .envs(["TOOLWAY_LISTEN", "TOOLWAY_INTERNAL_LISTEN"].map(|it| (it, "127.0.0.1:0")));
    command
}

async fn refusal(name: &str, database: &Database, keys: &[(&str, &str)]) -> String {
    let output = command(name, database, keys).output().await.unwrap();
    assert!(!output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

#[tokio::test]
async fn a_rotation_can_be_killed_and_run_again_while_the_service_runs() {
    let mut app = App::start().await;
    let server = mirror().await;
    app.add_server("s", json!({"url": server.url(), "auth": {"type": "bearer", "per_user": true}})).await;
    let alice = app.new_token(json!({"user": "alice"})).await;
    alice.put("/v1/servers/s/credential", json!({"token": "alices"})).await.expect(201);
    for tenant in 0..300 {
        app.node.operator().put(&format!("/v1/tenants/t{tenant}"), "").await.expect(201);
    }
    let database = &app.database;
    assert!(refusal("rotate-key", database, &BOTH).await.contains("a running node does not have the new key"));
    app.node.end(Signal::TERM).await;
    let mut node = Node::start(&database.url(), &BOTH).await;

    // A lock on the last tenant stops the rotation in its second batch.
    let mut connection = database.superuser().await;
    let mut lock = connection.begin().await.unwrap();
    sqlx::query("SELECT FROM tenants WHERE name = 't299' FOR UPDATE").execute(&mut *lock).await.unwrap();
    let mut rotation = command("rotate-key", database, &BOTH).spawn().unwrap();
    let moved = "SELECT count(*) FROM tenants WHERE master_key_id = (SELECT master_key_id FROM tenants WHERE tenant_id = 'shared')";
    until("one batch is moved", async || database.number(moved).await == 201).await;
    rotation.kill().await.unwrap();
    lock.rollback().await.unwrap();
    assert_eq!(whoami(&alice.at(&node.url)).await, "alices");
    node.tenant("meanwhile").await.add_server("demo", json!({"builtin": "demo"})).await;
    for only in [MASTER_KEY, NEW_KEY] {
        assert!(
            refusal("serve", database, &[("TOOLWAY_MASTER_KEY", only)])
                .await
                .contains("rotation of TOOLWAY_MASTER_KEY")
        );
    }

    for expected in ["Tenants moved: 101.", "Tenants moved: 0."] {
        let output = command("rotate-key", database, &BOTH).output().await.unwrap();
        assert!(output.status.success() && output.stdout.starts_with(expected.as_bytes()), "{output:?}");
    }
    node.end(Signal::TERM).await;
    let node = Node::start(&database.url(), &BOTH[..1]).await;
    assert_eq!(whoami(&alice.at(&node.url)).await, "alices");
    node.operator().with("Toolway-Tenant", "meanwhile").call("demo.now", "").await.ok();
    assert_eq!(node.operator().column("/v1/audit?action=master_key.rotated", "actor").await, ["operator"]);
}

#[tokio::test]
async fn a_wrong_master_key_is_refused_at_the_start_by_name() {
    let app = App::start().await;
    for name in ["serve", "rotate-key"] {
        let message = refusal(name, &app.database, &BOTH[..1]).await;
        assert!(message.contains("TOOLWAY_MASTER_KEY is not the key") && !message.contains(NEW_KEY), "{message}");
    }
}

#[tokio::test]
async fn nodes_reach_each_other_at_every_step_of_a_rotation() {
    let mut fleet = Fleet::start(1, 0, &[]).await;
    let _server = fleet.fixture("s", json!({}), json!({})).await;
    let url = fleet.database.url();
    let start =
        async |role, keys: &[(&str, &str)]| Node::start(&url, &[&[("TOOLWAY_ROLE", role)], keys].concat()).await;
    let _worker = start("worker", &BOTH).await;
    fleet.cluster.await_metric("toolway_workers", 1.0).await;
    // Only the worker has the session, so each count comes from it.
    assert_eq!(fleet.call("s.count", "").await.said(), "1");

    let with_both = start("api", &BOTH).await;
    fleet.cluster.apis[0].end(Signal::TERM).await;
    assert_eq!(fleet.at(&with_both.url).call("s.count", "").await.said(), "2");
    let output = command("rotate-key", &fleet.database, &BOTH).output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(fleet.at(&with_both.url).call("s.count", "").await.said(), "3");

    let with_new = start("api", &BOTH[..1]).await;
    assert_eq!(fleet.at(&with_new.url).call("s.count", "").await.said(), "4");
}
