//! One real Postgres for the whole test process, and a database for each test.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::PathBuf,
    process::{Child, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
};

use base64::{Engine, engine::general_purpose::STANDARD};
use hmac::{Hmac, KeyInit, Mac};
use serde_json::Value;
use sha2::{Digest, Sha256};
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tokio::{
    process::Command,
    sync::{Semaphore, SemaphorePermit},
};

use super::node::{program, without_settings};

/// `toolway dev` brings the Postgres. The shell stops it and removes its folder once this process has gone, however
/// that happens, since its stdin then closes.
const KEEPER: &str = r#"trap '' INT; "$0" dev --listen 127.0.0.1:0 --data-dir "$1" </dev/null & exec >/dev/null 2>&1
read -r _; kill $!; wait; rm -rf "$1""#;

struct Cluster {
    port: u16,
    password: String,
    pg_dump: PathBuf,
    _keeper: Child,
}

static CLUSTER: LazyLock<Cluster> = LazyLock::new(|| {
    let folder = tempfile::Builder::new().prefix("toolway-tests-").tempdir().unwrap().keep();
    let mut keeper = without_settings("sh".as_ref());
    let keeper = keeper.args(["-c", KEEPER]).arg(program()).arg(&folder).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut keeper = keeper.spawn().unwrap();
    let mut lines = BufReader::new(keeper.stdout.take().unwrap()).lines();
    assert!(
        lines.any(|line| line.unwrap().contains("Ctrl-C")),
        "`toolway dev` could not start a Postgres for the tests"
    );
    let secrets: Value = serde_json::from_slice(&fs::read(folder.join("secrets.json")).unwrap()).unwrap();
    let pid_file = fs::read_to_string(folder.join("postgres/data/postmaster.pid")).unwrap();
    let port = pid_file.lines().nth(3).unwrap().parse().unwrap();
    let command_line = fs::read_to_string(folder.join("postgres/data/postmaster.opts")).unwrap();
    let pg_dump = PathBuf::from(command_line.split(" \"").next().unwrap()).with_file_name("pg_dump");
    Cluster { port, password: secrets["postgres_password"].as_str().unwrap().to_owned(), pg_dump, _keeper: keeper }
});

/// A password as Postgres stores it (RFC 5803), but with one round of hashing. In a debug build the usual 4,096, for each
/// connection, are a good part of a test's work.
fn quick_verifier(password: &str) -> String {
    let sign = |key: &[u8], text: &[u8]| {
        Hmac::<Sha256>::new_from_slice(key).unwrap().chain_update(text).finalize().into_bytes()
    };
    let salted = sign(password.as_bytes(), b"salt\0\0\0\x01");
    let keys =
        [Sha256::digest(sign(&salted, b"Client Key")), sign(&salted, b"Server Key")].map(|key| STANDARD.encode(key));
    format!("SCRAM-SHA-256$1:{}${}", STANDARD.encode("salt"), keys.join(":"))
}

/// Postgres takes 100 connections, however many cores run the tests.
static TURNS: Semaphore = Semaphore::const_new(6);

/// An empty database, owned by a user that is no superuser, as a managed Postgres gives one.
pub struct Database {
    name: String,
    _turn: SemaphorePermit<'static>,
}

impl Database {
    pub async fn create() -> Self {
        Self::taking(1).await
    }

    async fn taking(turns: u32) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let database = Self {
            name: format!("test{}", COUNT.fetch_add(1, SeqCst)),
            _turn: TURNS.acquire_many(turns).await.unwrap(),
        };
        let (name, password) = (&database.name, quick_verifier(&CLUSTER.password));
        let mut connection = PgConnection::connect(&url("toolway", CLUSTER.port, "postgres")).await.unwrap();
        if name == "test0" {
            let quicken = format!("ALTER ROLE toolway PASSWORD '{password}'");
            sqlx::raw_sql(AssertSqlSafe(quicken)).execute(&mut connection).await.unwrap();
        }
        // From Postgres 16 on, only a role's maker can grant it, and `dev` has made these.
        let role =
            format!("CREATE ROLE {name} LOGIN CREATEROLE PASSWORD '{password}' IN ROLE toolway_tenant, toolway_system");
        for statement in [role, format!("CREATE DATABASE {name} OWNER {name}")] {
            sqlx::raw_sql(AssertSqlSafe(statement)).execute(&mut connection).await.unwrap();
        }
        database
    }

    pub async fn migrated() -> Self {
        Self::create().await.migrate().await
    }

    /// With the connections for a handful of nodes.
    pub async fn for_cluster() -> Self {
        Self::taking(2).await.migrate().await
    }

    async fn migrate(self) -> Self {
        let output = super::toolway().arg("migrate").env("DATABASE_URL", self.url()).output().await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        self
    }

    pub fn address(&self) -> std::net::SocketAddr {
        ([127, 0, 0, 1], CLUSTER.port).into()
    }

    pub fn url(&self) -> String {
        self.url_at(CLUSTER.port)
    }

    /// The same database by way of a relay.
    pub fn url_at(&self, port: u16) -> String {
        url(&self.name, port, &self.name)
    }

    pub fn superuser_url(&self) -> String {
        url("toolway", CLUSTER.port, &self.name)
    }

    /// A connection that row-level security does not bind.
    pub async fn superuser(&self) -> PgConnection {
        PgConnection::connect(&self.superuser_url()).await.unwrap()
    }

    /// What the `pg_dump` beside the running Postgres gives.
    pub async fn dump(&self) -> String {
        let output = Command::new(&CLUSTER.pg_dump).arg(self.superuser_url()).output().await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// A new database with a backup of this one in it, made as docs/operations.md says.
    pub async fn restored(&self) -> Self {
        let copy = Self::taking(0).await;
        let file = tempfile::NamedTempFile::new().unwrap();
        let (mut dump, mut restore) =
            (Command::new(&CLUSTER.pg_dump), Command::new(CLUSTER.pg_dump.with_file_name("pg_restore")));
        dump.args(["--format=custom", &self.superuser_url(), "--file"]).arg(file.path());
        restore.args(["--dbname", &copy.superuser_url()]).arg(file.path());
        for mut command in [dump, restore] {
            let output = command.output().await.unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
        copy
    }

    /// This database as the owner of `other`, to whom a restore has given the tables.
    pub fn url_as_owner_of(&self, other: &Self) -> String {
        url(&other.name, CLUSTER.port, &self.name)
    }

    pub async fn execute(&self, statements: &'static str) {
        sqlx::raw_sql(statements).execute(&mut self.superuser().await).await.unwrap();
    }

    pub async fn number(&self, query: &'static str) -> i64 {
        sqlx::query_scalar(query).fetch_one(&mut self.superuser().await).await.unwrap()
    }
}

fn url(user: &str, port: u16, database: &str) -> String {
    format!("postgres://{user}:{}@127.0.0.1:{port}/{database}?sslmode=disable", CLUSTER.password)
}
