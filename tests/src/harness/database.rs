//! A database for each test, in one Postgres for the whole test process.

use std::sync::{
    LazyLock,
    atomic::{AtomicU32, Ordering::SeqCst},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tokio::{
    process::Command,
    sync::{Semaphore, SemaphorePermit},
};

use super::{
    postgres::{Postgres, migrate},
    until,
};

static SHARED: LazyLock<Postgres> = LazyLock::new(Postgres::start);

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

/// From Postgres 16 on, only a role's maker can grant it, and `dev` has made these.
const USUAL_OWNER: &str = "CREATEROLE IN ROLE toolway_tenant, toolway_system";

/// An empty database, owned by a user that is no superuser, as a managed Postgres gives one.
pub struct Database {
    name: String,
    _turn: SemaphorePermit<'static>,
}

impl Database {
    pub async fn create() -> Self {
        Self::for_owner_with(USUAL_OWNER).await
    }

    /// `options` are those of `CREATE ROLE`.
    pub async fn for_owner_with(options: &str) -> Self {
        Self::taking(1, options).await
    }

    async fn taking(turns: u32, owner_options: &str) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let database = Self {
            name: format!("test{}", COUNT.fetch_add(1, SeqCst)),
            _turn: TURNS.acquire_many(turns).await.unwrap(),
        };
        let (name, password) = (&database.name, quick_verifier(&SHARED.password));
        let mut connection = PgConnection::connect(&SHARED.url_at(SHARED.port, "postgres")).await.unwrap();
        if name == "test0" {
            let quicken = format!("ALTER ROLE toolway PASSWORD '{password}'");
            sqlx::raw_sql(AssertSqlSafe(quicken)).execute(&mut connection).await.unwrap();
        }
        let role = format!("CREATE ROLE {name} LOGIN PASSWORD '{password}' {owner_options}");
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
        Self::taking(2, USUAL_OWNER).await.migrate().await
    }

    pub async fn migrate(self) -> Self {
        migrate(&self.url()).await;
        self
    }

    /// Also the name of its owner.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Makes the user `{name}_{suffix}`, who has no rights.
    pub async fn url_of_new_user(&self, suffix: &str) -> String {
        let (user, password) = (format!("{}_{suffix}", self.name), quick_verifier(&SHARED.password));
        SHARED.execute("postgres", &format!("CREATE ROLE {user} LOGIN PASSWORD '{password}'")).await;
        SHARED.url_as(&user, SHARED.port, &self.name)
    }

    pub fn address(&self) -> std::net::SocketAddr {
        SHARED.address()
    }

    pub fn url(&self) -> String {
        self.url_at(SHARED.port)
    }

    /// The same database by way of a relay.
    pub fn url_at(&self, port: u16) -> String {
        SHARED.url_as(&self.name, port, &self.name)
    }

    pub fn superuser_url(&self) -> String {
        SHARED.url_at(SHARED.port, &self.name)
    }

    /// A connection that row-level security does not bind.
    pub async fn superuser(&self) -> PgConnection {
        PgConnection::connect(&self.superuser_url()).await.unwrap()
    }

    /// What the `pg_dump` beside the running Postgres gives.
    pub async fn dump(&self) -> String {
        self.dump_with(&[]).await
    }

    pub async fn dump_with(&self, flags: &[&str]) -> String {
        let output = Command::new(&SHARED.pg_dump).args(flags).arg(self.superuser_url()).output().await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// A new database with a backup of this one in it, made as docs/operations.md says.
    pub async fn restored(&self) -> Self {
        self.restored_with(&[]).await
    }

    /// The same, with more flags for `pg_restore`.
    pub async fn restored_with(&self, flags: &[&str]) -> Self {
        let copy = Self::taking(0, USUAL_OWNER).await;
        let file = tempfile::NamedTempFile::new().unwrap();
        let (mut dump, mut restore) =
            (Command::new(&SHARED.pg_dump), Command::new(SHARED.pg_dump.with_file_name("pg_restore")));
        dump.args(["--format=custom", &self.superuser_url(), "--file"]).arg(file.path());
        restore.args(flags).args(["--dbname", &copy.superuser_url()]).arg(file.path());
        for mut command in [dump, restore] {
            let output = command.output().await.unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
        copy
    }

    /// This database as the owner of `other`, to whom a restore has given the tables.
    pub fn url_as_owner_of(&self, other: &Self) -> String {
        SHARED.url_as(&other.name, SHARED.port, &self.name)
    }

    pub async fn execute(&self, statements: &'static str) {
        sqlx::raw_sql(statements).execute(&mut self.superuser().await).await.unwrap();
    }

    /// The result of a query on Postgres's statistics. A connection publishes its counts when it closes, at the latest.
    pub async fn statistic(&self, query: &'static str) -> i64 {
        let open = "SELECT count(*) FROM pg_stat_activity
            WHERE datname = current_database() AND backend_type = 'client backend'";
        until("all connections have closed", async || self.number(open).await == 1).await;
        self.number(query).await
    }

    /// How many connections wait for an advisory lock.
    pub async fn waiting_for_locks(&self) -> i64 {
        let waiting =
            "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'";
        self.number(waiting).await
    }

    pub async fn number(&self, query: &'static str) -> i64 {
        sqlx::query_scalar(query).fetch_one(&mut self.superuser().await).await.unwrap()
    }
}
