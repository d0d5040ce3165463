//! Another build of Toolway, on a database of its own.

use std::{env, path::PathBuf};

use tokio::process::Command;
use toolway_tests::harness::{Database, Node};

pub(crate) struct OtherBuild {
    pub(crate) node: Node,
    _database: Database,
}

impl OtherBuild {
    /// Release 0.1.0, which `tests/bench.sh` builds.
    pub(crate) async fn released(settings: &[(&str, &str)]) -> Self {
        Self::start("TOOLWAY_RELEASED_BIN", settings).await
    }

    /// Starts the program that this environment variable names.
    pub(crate) async fn start(variable: &str, settings: &[(&str, &str)]) -> Self {
        let program = PathBuf::from(env::var_os(variable).unwrap_or_else(|| panic!("set {variable}")));
        let database = Database::create().await;
        let migrated =
            Command::new(&program).arg("migrate").env("DATABASE_URL", database.url()).output().await.unwrap();
        assert!(migrated.status.success(), "{} could not migrate its database: {migrated:?}", program.display());
        Self { node: Node::start_program(&program, &database.url(), settings).await, _database: database }
    }
}
