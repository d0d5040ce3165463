//! A database for each test, in one Postgres for the whole test process.

use std::sync::{
    LazyLock, Mutex,
    atomic::{AtomicU32, Ordering::SeqCst},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};
use sqlx::{AssertSqlSafe, Connection, PgConnection, PgPool, postgres::PgPoolOptions};
use tokio::{
    process::Command,
    runtime::Runtime,
    sync::{OnceCell, SemaphorePermit},
    task::JoinHandle,
};

use super::{
    PATIENCE, TAKES_SHORTCUTS, pacing,
    postgres::{Postgres, migrate},
    until,
};

static SHARED: LazyLock<Postgres> = LazyLock::new(|| {
    let shortcuts = if TAKES_SHORTCUTS { SHORTCUTS } else { "" };
    Postgres::start_with(&format!("max_connections = 400\n{shortcuts}"))
});

/// The shared Postgres need not survive a crash: the fault run, which crashes Postgres, has one of its own. No database
/// lives long enough to need autovacuum.
const SHORTCUTS: &str = "
    fsync = off
    full_page_writes = off
    wal_level = minimal
    max_wal_senders = 0
    autovacuum = off";

/// The database that `CREATE DATABASE` copies by default.
const EMPTY_TEMPLATE: &str = "template1";

/// A password as Postgres stores it (RFC 5803), but with one round of hashing. In a debug build the usual 4,096, for
/// each connection, are a good part of a test's work.
fn quick_verifier(password: &str) -> String {
    let sign = |key: &[u8], text: &[u8]| {
        Hmac::<Sha256>::new_from_slice(key).unwrap().chain_update(text).finalize().into_bytes()
    };
    let salted = sign(password.as_bytes(), b"salt\0\0\0\x01");
    let keys =
        [Sha256::digest(sign(&salted, b"Client Key")), sign(&salted, b"Server Key")].map(|key| STANDARD.encode(key));
    format!("SCRAM-SHA-256$1:{}${}", STANDARD.encode("salt"), keys.join(":"))
}

/// The `CREATE ROLE` options of a database's owner. From Postgres 16 on, only the creator of a role can grant it.
/// `toolway dev` has created Toolway's two roles, so the owner cannot grant them to itself.
const USUAL_OWNER: &str = "CREATEROLE IN ROLE toolway_tenant, toolway_system";

/// Runs a statement as the superuser, in the background. Connecting costs Postgres more than most statements do, so all
/// tests share these connections. They have a runtime of their own, because each test's runtime ends with its test.
fn administer(statement: String) -> JoinHandle<()> {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
    static POOL: LazyLock<PgPool> = LazyLock::new(|| {
        let options = PgPoolOptions::new().max_connections(4).acquire_timeout(PATIENCE);
        options.connect_lazy(&SHARED.url_at(SHARED.port, "postgres")).unwrap()
    });
    RUNTIME.spawn(async move {
        sqlx::raw_sql(AssertSqlSafe(statement)).execute(&*POOL).await.unwrap();
    })
}

fn new_name() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    format!("test{}", COUNT.fetch_add(1, SeqCst))
}

/// A test's database, owned by a user that is no superuser, as a managed Postgres gives one.
pub struct Database {
    name: String,
    owner: String,
    /// A superuser's connection that [`Self::number`] reuses. Tests poll with it, and connecting costs far more CPU
    /// time than their queries do.
    idle_connection: Mutex<Option<PgConnection>>,
    _permit: SemaphorePermit<'static>,
}

impl Drop for Database {
    fn drop(&mut self) {
        administer(format!("DROP DATABASE {} WITH (FORCE)", self.name));
    }
}

impl Database {
    /// An empty database with an owner of its own, for tests that run the migrations themselves.
    pub async fn create() -> Self {
        Self::for_owner_with(USUAL_OWNER).await
    }

    /// An empty database whose owner has these options of `CREATE ROLE`.
    pub async fn for_owner_with(options: &str) -> Self {
        Self::empty(options, 1).await
    }

    /// A migrated database. All of these have the same owner, so a test that changes that role needs [`Self::create`].
    pub async fn migrated() -> Self {
        Self::copy_of_migrated_template(1).await
    }

    /// A migrated database, with the connections for a handful of nodes.
    pub async fn for_cluster() -> Self {
        Self::copy_of_migrated_template(2).await
    }

    async fn copy_of_migrated_template(permits: u32) -> Self {
        static TEMPLATE: OnceCell<Database> = OnceCell::const_new();
        let template = TEMPLATE.get_or_init(async || Self::empty(USUAL_OWNER, 0).await.migrate().await).await;
        Self::copy_of(&template.name, new_name(), template.owner.clone(), permits).await
    }

    async fn empty(owner_options: &str, permits: u32) -> Self {
        let name = new_name();
        let password = quick_verifier(&SHARED.password);
        if name == "test0" {
            administer(format!("ALTER ROLE toolway PASSWORD '{password}'")).await.unwrap();
        }
        administer(format!("CREATE ROLE {name} LOGIN PASSWORD '{password}' {owner_options}")).await.unwrap();
        Self::copy_of(EMPTY_TEMPLATE, name.clone(), name, permits).await
    }

    async fn copy_of(template: &str, name: String, owner: String, permits: u32) -> Self {
        let permit = pacing::admit(permits).await;
        // Copying files takes about half the CPU time of the default strategy, which copies each page through the WAL.
        let create = format!("CREATE DATABASE {name} OWNER {owner} TEMPLATE {template} STRATEGY FILE_COPY");
        administer(create).await.unwrap();
        Self { name, owner, idle_connection: Mutex::default(), _permit: permit }
    }

    /// Runs `toolway migrate` as the owner.
    pub async fn migrate(self) -> Self {
        migrate(&self.url()).await;
        self
    }

    /// The name of the database. If it started empty, that is also the name of its owner.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Makes the user `{name}_{suffix}`, who has no rights.
    pub async fn url_of_new_user(&self, suffix: &str) -> String {
        let user = format!("{}_{suffix}", self.name);
        let password = quick_verifier(&SHARED.password);
        administer(format!("CREATE ROLE {user} LOGIN PASSWORD '{password}'")).await.unwrap();
        SHARED.url_as(&user, SHARED.port, &self.name)
    }

    pub fn address(&self) -> std::net::SocketAddr {
        SHARED.address()
    }

    pub fn url(&self) -> String {
        self.url_at(SHARED.port)
    }

    /// The owner's URL with another port, such as a relay's.
    pub fn url_at(&self, port: u16) -> String {
        SHARED.url_as(&self.owner, port, &self.name)
    }

    pub fn superuser_url(&self) -> String {
        SHARED.url_at(SHARED.port, &self.name)
    }

    /// A connection that row-level security does not bind.
    pub async fn superuser(&self) -> PgConnection {
        PgConnection::connect(&self.superuser_url()).await.unwrap()
    }

    /// Dumps the database as SQL, with the `pg_dump` that belongs to the running Postgres.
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

    /// Like [`Self::restored`], with more flags for `pg_restore`.
    pub async fn restored_with(&self, flags: &[&str]) -> Self {
        let copy = Self::empty(USUAL_OWNER, 0).await;
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut dump = Command::new(&SHARED.pg_dump);
        let mut restore = Command::new(SHARED.pg_dump.with_file_name("pg_restore"));
        dump.args(["--format=custom", &self.superuser_url(), "--file"]).arg(file.path());
        restore.args(flags).args(["--dbname", &copy.superuser_url()]).arg(file.path());
        for mut command in [dump, restore] {
            let output = command.output().await.unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
        copy
    }

    /// The URL of this database for the owner of `other`, who owns the tables after a restore from `other`.
    pub fn url_as_owner_of(&self, other: &Self) -> String {
        SHARED.url_as(&other.owner, SHARED.port, &self.name)
    }

    pub async fn execute(&self, statements: &'static str) {
        sqlx::raw_sql(statements).execute(&mut self.superuser().await).await.unwrap();
    }

    /// Runs a query on Postgres's statistics. It first waits for all other connections to close, since a connection may
    /// not publish its counts before that.
    pub async fn statistic(&self, query: &'static str) -> i64 {
        let idle = self.idle_connection.lock().unwrap().take();
        drop(idle);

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

    /// Runs a query that returns one `bigint`, as a superuser.
    pub async fn number(&self, query: &'static str) -> i64 {
        let idle = self.idle_connection.lock().unwrap().take();
        let mut connection = match idle {
            Some(connection) => connection,
            None => self.superuser().await,
        };
        let number = sqlx::query_scalar(query).fetch_one(&mut connection).await.unwrap();
        *self.idle_connection.lock().unwrap() = Some(connection);
        number
    }
}
