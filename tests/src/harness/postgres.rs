//! A real Postgres.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::SocketAddr,
    os::unix::fs::{MetadataExt, PermissionsExt, chown},
    path::{Path, PathBuf},
    process::{Child, Stdio},
};

use rustix::{
    fs::statvfs,
    process::{Pid, Signal, kill_process},
};
use serde_json::Value;
use sqlx::{AssertSqlSafe, Connection, PgConnection};

use super::{
    TAKES_SHORTCUTS,
    node::{program, toolway, without_settings},
    until,
};

/// A shell script that runs `toolway dev`, which starts the Postgres. When the test process ends, in whatever way, the
/// script's stdin closes, and it stops `dev` and removes the folder. A line on stdin stops `dev` but keeps the folder.
const KEEPER: &str = r#"trap '' INT; "$0" dev --listen 127.0.0.1:0 --data-dir "$1" </dev/null & exec >/dev/null 2>&1
read -r stays; kill $!; wait; [ -n "$stays" ] || rm -rf "$1""#;

/// Where a Postgres keeps its files. Each test's database is about 400 of them, which cost less to make in memory.
pub(super) fn scratch_folder() -> PathBuf {
    const MEMORY: &str = "/dev/shm";
    const NEEDED_BYTES: u64 = 4 << 30;
    let has_room = statvfs(MEMORY).is_ok_and(|space| space.f_bavail * space.f_frsize >= NEEDED_BYTES);
    if TAKES_SHORTCUTS && has_room { MEMORY.into() } else { std::env::temp_dir() }
}

pub struct Postgres {
    pub(super) port: u16,
    pub(super) password: String,
    pub(super) pg_dump: PathBuf,
    pid: Pid,
    folder: PathBuf,
    keeper: Child,
}

impl Postgres {
    pub fn start() -> Self {
        Self::start_in(&tempfile::Builder::new().prefix("toolway-tests-").tempdir_in(scratch_folder()).unwrap().keep())
    }

    /// Starts a Postgres with these lines added to its `postgresql.conf`. Some settings only take effect at a restart.
    pub(super) fn start_with(settings: &str) -> Self {
        let mut postgres = Self::start();
        postgres.append_settings(settings);
        postgres.stop(false);
        postgres.start_again();
        postgres
    }

    pub(super) fn data_folder(&self) -> PathBuf {
        self.folder.join("postgres/data")
    }

    fn append_settings(&self, settings: &str) {
        let path = self.data_folder().join("postgresql.conf");
        writeln!(fs::File::options().append(true).open(path).unwrap(), "{settings}").unwrap();
    }

    fn start_in(folder: &Path) -> Self {
        let mut keeper = without_settings("sh".as_ref());
        // Only the Postgres of `dev` is used. Its gateway would log errors when tests stop or reconfigure that
        // Postgres.
        keeper.env("TOOLWAY_LOG", "off");
        let keeper =
            keeper.args(["-c", KEEPER]).arg(program()).arg(folder).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut keeper = keeper.spawn().unwrap();
        let mut lines = BufReader::new(keeper.stdout.take().unwrap()).lines();
        let has_started = lines.any(|line| line.unwrap().contains("Ctrl-C"));
        assert!(has_started, "`toolway dev` could not start a Postgres for the tests");
        let read = |file| fs::read_to_string(folder.join(file)).unwrap();
        if let Ok(expected) = std::env::var("TOOLWAY_TEST_POSTGRES_VERSION") {
            // A server opens only the data of its own major version.
            assert_eq!(read("postgres/data/PG_VERSION").trim(), expected, "the tests have another Postgres");
        }
        let secrets: Value = serde_json::from_str(&read("secrets.json")).unwrap();
        let pid_file = read("postgres/data/postmaster.pid");
        let command_line = read("postgres/data/postmaster.opts");
        let line = |place| pid_file.lines().nth(place).unwrap();
        Self {
            port: line(3).parse().unwrap(),
            password: secrets["postgres_password"].as_str().unwrap().to_owned(),
            pg_dump: PathBuf::from(command_line.split(" \"").next().unwrap()).with_file_name("pg_dump"),
            pid: Pid::from_raw(line(0).parse().unwrap()).unwrap(),
            folder: folder.to_owned(),
            keeper,
        }
    }

    /// Stops Postgres and keeps its data. QUIT is Postgres's immediate shutdown, and INT its fast one.
    pub fn stop(&mut self, crashes: bool) {
        kill_process(self.pid, if crashes { Signal::QUIT } else { Signal::INT }).unwrap();
        writeln!(self.keeper.stdin.as_ref().unwrap(), "stay").unwrap();
    }

    /// Starts Postgres again on the same data after [`Self::stop`]. It gets another port.
    pub fn start_again(&mut self) {
        self.keeper.wait().unwrap();
        *self = Self::start_in(&self.folder);
    }

    pub fn address(&self) -> SocketAddr {
        ([127, 0, 0, 1], self.port).into()
    }

    /// A superuser's URL. The port may be a relay's.
    pub fn url_at(&self, port: u16, database: &str) -> String {
        self.url_as("toolway", port, database)
    }

    pub(super) fn url_as(&self, user: &str, port: u16, database: &str) -> String {
        format!("postgres://{user}:{}@127.0.0.1:{port}/{database}?sslmode=disable", self.password)
    }

    /// The path of a program that was installed with this Postgres, such as `psql`.
    pub fn program(&self, name: &str) -> PathBuf {
        self.pg_dump.with_file_name(name)
    }

    pub async fn execute(&self, database: &str, statements: &str) {
        let mut connection = PgConnection::connect(&self.url_at(self.port, database)).await.unwrap();
        sqlx::raw_sql(AssertSqlSafe(statements)).execute(&mut connection).await.unwrap();
    }

    /// Puts files into its data folder, adds settings, and waits until new connections get them.
    pub async fn reconfigure(&self, files: &[(&str, String)], settings: &str) {
        let data = self.data_folder();
        let owner = fs::metadata(&data).unwrap();
        for (name, content) in files {
            fs::write(data.join(name), content).unwrap();
            fs::set_permissions(data.join(name), PermissionsExt::from_mode(0o600)).unwrap();
            chown(data.join(name), Some(owner.uid()), Some(owner.gid())).unwrap();
        }
        let marker = rand::random::<u32>().to_string();
        self.append_settings(&format!("{settings}\ntests.marker = {marker}"));
        kill_process(self.pid, Signal::HUP).unwrap();
        until("Postgres has reloaded its configuration", async || {
            let mut connection = PgConnection::connect(&self.url_at(self.port, "template1")).await.unwrap();
            let loaded = sqlx::query_scalar::<_, Option<String>>("SELECT current_setting('tests.marker', true)");
            loaded.fetch_one(&mut connection).await.unwrap().as_ref() == Some(&marker)
        })
        .await;
    }

    /// Creates a user with these options of `CREATE ROLE`, and a database of the same name that the user owns. Returns
    /// the user's URL.
    pub async fn create_with_owner(&self, name: &str, options: &str) -> String {
        let role = format!(r#"CREATE ROLE "{name}" LOGIN PASSWORD '{}' {options}"#, self.password);
        self.execute("postgres", &role).await;
        self.execute("postgres", &format!(r#"CREATE DATABASE "{name}" OWNER "{name}""#)).await;
        self.url_as(name, self.port, name)
    }

    pub async fn create_migrated(&self, database: &str) {
        self.execute("postgres", &format!("CREATE DATABASE {database}")).await;
        migrate(&self.url_at(self.port, database)).await;
    }
}

pub(super) async fn migrate(url: &str) {
    let output = toolway().arg("migrate").env("DATABASE_URL", url).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
