//! A database for each test, in one Postgres for the whole test process.

use std::sync::{
    LazyLock, Mutex,
    atomic::{AtomicU32, Ordering::SeqCst},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tokio::{
    process::Command,
    sync::{OnceCell, Semaphore, SemaphorePermit},
};

use super::{
    TAKES_SHORTCUTS,
    postgres::{Postgres, migrate},
    until,
};

static SHARED: LazyLock<Postgres> = LazyLock::new(|| {
    let shortcuts = if TAKES_SHORTCUTS { SHORTCUTS } else { "" };
    Postgres::start_with(&format!("max_connections = 400\n{shortcuts}"))
});

/// The shared Postgres need not survive a crash: the fault run, which crashes Postgres, has one of its own. Autovacuum
/// would keep visiting the hundreds of databases that finished tests leave behind.
const SHORTCUTS: &str = "
    fsync = off
    full_page_writes = off
    wal_level = minimal
    max_wal_senders = 0
    autovacuum = off";

/// The database that `CREATE DATABASE` copies by default.
const EMPTY_TEMPLATE: &str = "template1";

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

/// Limits how many tests use the shared Postgres at once, so that its connections suffice with any number of threads.
static PERMITS: Semaphore = Semaphore::const_new(24);

/// The `CREATE ROLE` options of a database's owner. From Postgres 16 on, only the creator of a role can grant it.
/// `toolway dev` has created Toolway's two roles, so the owner cannot grant them to itself.
const USUAL_OWNER: &str = "CREATEROLE IN ROLE toolway_tenant, toolway_system";

/// A test's database, owned by a user that is no superuser, as a managed Postgres gives one.
pub struct Database {
    name: String,
    /// A superuser's connection that [`Self::number`] reuses. Tests poll with it, and connecting costs far more CPU
    /// time than their queries do.
    idle_connection: Mutex<Option<PgConnection>>,
    _permit: SemaphorePermit<'static>,
}

impl Database {
    /// An empty database, for tests that run the migrations themselves.
    pub async fn create() -> Self {
        Self::for_owner_with(USUAL_OWNER).await
    }

    /// An empty database whose owner has these options of `CREATE ROLE`.
    pub async fn for_owner_with(options: &str) -> Self {
        Self::copy_of(EMPTY_TEMPLATE, options, 1).await
    }

    /// A migrated database.
    pub async fn migrated() -> Self {
        Self::copy_of_migrated_template(1).await
    }

    /// A migrated database, with the connections for a handful of nodes.
    pub async fn for_cluster() -> Self {
        Self::copy_of_migrated_template(2).await
    }

    /// The copy's tables and functions go to its own owner, as if that user had run the migrations.
    async fn copy_of_migrated_template(permits: u32) -> Self {
        static TEMPLATE: OnceCell<String> = OnceCell::const_new();
        let template = TEMPLATE.get_or_init(Self::create_migrated_template).await;

        let copy = Self::copy_of(template, USUAL_OWNER, permits).await;
        SHARED.execute(&copy.name, &format!("REASSIGN OWNED BY {template} TO {}", copy.name)).await;
        copy
    }

    /// Runs the migrations in a new database, and returns its name, which is also that of its tables' owner.
    async fn create_migrated_template() -> String {
        let name = Self::copy_of(EMPTY_TEMPLATE, USUAL_OWNER, 0).await.migrate().await.name;
        // `REASSIGN OWNED` in a copy would also hand over the template itself, if that user still owned it.
        SHARED.execute("postgres", &format!("ALTER DATABASE {name} OWNER TO toolway")).await;
        name
    }

    async fn copy_of(template: &str, owner_options: &str, permits: u32) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!("test{}", COUNT.fetch_add(1, SeqCst));
        let permit = PERMITS.acquire_many(permits).await.unwrap();

        let password = quick_verifier(&SHARED.password);
        let mut connection = PgConnection::connect(&SHARED.url_at(SHARED.port, "postgres")).await.unwrap();
        if name == "test0" {
            let quicken = format!("ALTER ROLE toolway PASSWORD '{password}'");
            sqlx::raw_sql(AssertSqlSafe(quicken)).execute(&mut connection).await.unwrap();
        }
        let role = format!("CREATE ROLE {name} LOGIN PASSWORD '{password}' {owner_options}");
        // Copying files takes about half the CPU time of the default strategy, which copies each page through the WAL.
        let database = format!("CREATE DATABASE {name} OWNER {name} TEMPLATE {template} STRATEGY FILE_COPY");
        for statement in [role, database] {
            sqlx::raw_sql(AssertSqlSafe(statement)).execute(&mut connection).await.unwrap();
        }
        Self { name, idle_connection: Mutex::default(), _permit: permit }
    }

    /// Runs `toolway migrate` as the owner.
    pub async fn migrate(self) -> Self {
        migrate(&self.url()).await;
        self
    }

    /// The name of the database, which is also that of its owner.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Makes the user `{name}_{suffix}`, who has no rights.
    pub async fn url_of_new_user(&self, suffix: &str) -> String {
        let user = format!("{}_{suffix}", self.name);
        let password = quick_verifier(&SHARED.password);
        SHARED.execute("postgres", &format!("CREATE ROLE {user} LOGIN PASSWORD '{password}'")).await;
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
        SHARED.url_as(&self.name, port, &self.name)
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
        let copy = Self::copy_of(EMPTY_TEMPLATE, USUAL_OWNER, 0).await;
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
        SHARED.url_as(&other.name, SHARED.port, &self.name)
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
