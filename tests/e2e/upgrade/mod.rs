//! What a release has stored, and the routes that it has described, work in every later version.
//!
//! Each folder in `releases` has a release's database, what that release said about it, and its OpenAPI description.
//! `RECORD_RELEASE=1 cargo test --workspace upgrade::` adds the folder of this version, if it has none.

mod description;
mod open;
mod record;

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::support::*;

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("e2e/upgrade/releases")
}

fn releases() -> Vec<PathBuf> {
    let releases: Vec<_> = fs::read_dir(folder()).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!releases.is_empty());
    releases
}

fn read_json(path: PathBuf) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

#[tokio::test]
async fn every_releases_database_opens_whole_and_its_waiting_work_goes_on() {
    let own = folder().join(env!("CARGO_PKG_VERSION"));
    if std::env::var_os("RECORD_RELEASE").is_some() && !own.exists() {
        record::record(&own).await;
    }
    for release in releases() {
        open::open(&release).await;
    }
}

/// A row that a node of 0.1.0 writes at each heartbeat.
const OLD_HEARTBEAT: &str = "INSERT INTO nodes VALUES ('node_old', NULL, true, true, false, clock_timestamp() + '10 s')
    ON CONFLICT (id) DO UPDATE SET alive_until = excluded.alive_until";

#[tokio::test]
async fn a_running_node_of_the_first_release_stops_the_migration_and_cannot_come_back_after_it() {
    let release = folder().join("0.1.0");
    let database = open::restore(&release, &read_json(release.join("facts.json"))["seconds"]).await;
    let mut old_node = database.superuser().await;
    let beat = async {
        loop {
            sqlx::raw_sql(OLD_HEARTBEAT).execute(&mut old_node).await.unwrap();
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    };
    let refused = tokio::select! {
        output = toolway().arg("migrate").env("DATABASE_URL", database.url()).output() => output.unwrap(),
        never = beat => never,
    };
    let message = String::from_utf8_lossy(&refused.stderr);
    assert!(!refused.status.success() && message.contains("Stop every API node and worker"), "{message}");
    assert_eq!(database.number("SELECT count(*) FROM _sqlx_migrations").await, 9);

    let database = database.migrate().await;
    let restart = sqlx::raw_sql(OLD_HEARTBEAT).execute(&mut database.superuser().await).await;
    assert!(restart.unwrap_err().to_string().contains("Toolway 0.1.0 cannot run on this database"));
}
