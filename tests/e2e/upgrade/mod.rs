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
