//! Runs a private Postgres for `toolway dev`. It listens on loopback, needs a password, and stops when `dev` does.

use std::{
    fs::{self, File},
    io,
    net::TcpListener,
    os::{fd::AsRawFd, unix::fs::chown},
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::{
    io::{FdFlags, fcntl_setfd},
    process::{Pid, Signal, geteuid, kill_process, test_kill_process},
};
use tokio::{
    process::{Child, Command},
    time::{sleep, timeout},
};

use super::folder::DataFolder;

/// The id of the user `nobody`. Postgres refuses to run as root, so root runs it as that user.
const NOBODY: u32 = 65_534;
const START_TIMEOUT: Duration = Duration::from_secs(120);
const STOP_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(super) struct Postgres {
    child: Child,
    home: PathBuf,
    url: String,
}

/// The major version of Postgres that created the folder's database, if there is a database.
pub(super) fn data_version(folder: &DataFolder) -> Option<u32> {
    fs::read_to_string(folder.path.join("postgres/data/PG_VERSION")).ok()?.trim().parse().ok()
}

/// Builds the commands that run Postgres's programs on the files in `home`.
struct Launcher<'a> {
    bin: &'a Path,
    /// The folder of Postgres's files, as a path that the user who runs Postgres can open.
    home: PathBuf,
    /// The user and group to run Postgres as, if not the current ones.
    user: Option<u32>,
    /// Keeps open the descriptor that `home` may refer to.
    _open_home: File,
}

impl<'a> Launcher<'a> {
    fn new(bin: &'a Path, home: &Path) -> io::Result<Self> {
        fs::create_dir_all(home)?;
        let open_home = File::open(home)?;
        let user = geteuid().is_root().then_some(NOBODY);

        let mut home = home.to_owned();
        if user.is_some() {
            chown(&home, user, user)?;
            // `nobody` may not traverse root's folders, but can reach this one through a descriptor that it inherits.
            fcntl_setfd(&open_home, FdFlags::empty())?;
            home = format!("/proc/self/fd/{}", open_home.as_raw_fd()).into();
        }
        Ok(Self { bin, home, user, _open_home: open_home })
    }

    /// A command that runs `program` on the subfolder `data`. It gets its own process group, so that Ctrl-C does not
    /// stop Postgres before the gateway has stopped.
    fn command(&self, program: &str, data: &str) -> Command {
        let mut command = Command::new(self.bin.join(program));
        command.arg("-D").arg(self.home.join(data)).current_dir("/").stdin(Stdio::null()).process_group(0);
        // Clear the environment, since Postgres reads many `PG*` variables. On macOS it fails without a locale.
        command.env_clear().env("LC_ALL", "C").envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }

        #[cfg(target_os = "linux")]
        #[expect(unsafe_code, reason = "only the child can ask for a signal at its parent's death")]
        // SAFETY: the closure makes one system call. The signal is sent when the spawning thread ends, and that is the
        // main thread.
        unsafe {
            command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::INT))?));
        }
        command
    }

    /// Creates the database in `data.new` and then renames it, so that an interrupted `initdb` never leaves a partial
    /// `data`.
    async fn initialize(&self, password: &str) -> Result<()> {
        let _ = fs::remove_dir_all(self.home.join("data.new"));
        let password_file = tempfile::NamedTempFile::new_in(&self.home)?;
        fs::write(&password_file, password)?;
        chown(&password_file, self.user, self.user)?;

        let mut initdb = self.command("initdb", "data.new");
        initdb.args(["--username=toolway", "--auth=scram-sha-256", "--encoding=UTF8", "--no-locale", "--pwfile"]);
        let output = initdb.arg(password_file.path()).output().await.context("cannot run initdb")?;
        ensure!(output.status.success(), "initdb failed: {}", String::from_utf8_lossy(&output.stderr));

        Ok(fs::rename(self.home.join("data.new"), self.home.join("data"))?)
    }
}

/// The lines of `postmaster.pid`. The first is the process id, and the eighth is the server's state.
fn pid_file(home: &Path) -> Vec<String> {
    let text = fs::read_to_string(home.join("data/postmaster.pid")).unwrap_or_default();
    text.lines().map(|line| line.trim().to_owned()).collect()
}

/// Stops a Postgres that is left from an earlier run. After `dev` is killed with `kill -9`, its Postgres may still be
/// shutting down, or, on a system without a parent-death signal, still be running.
async fn stop_leftover(launcher: &Launcher<'_>) {
    let pid = pid_file(&launcher.home).first().and_then(|pid| Pid::from_raw(pid.parse().ok()?));
    let Some(pid) = pid.filter(|pid| test_kill_process(*pid).is_ok()) else { return };

    if cfg!(target_os = "linux") {
        // Another process may have this id by now. Postgres is recognised by its working directory, which is its data
        // folder.
        let data = launcher.home.join("data").canonicalize().ok();
        let is_running = || fs::read_link(format!("/proc/{}/cwd", pid.as_raw_nonzero())).ok() == data;
        let since = Instant::now();
        while is_running() && since.elapsed() < STOP_TIMEOUT {
            let _ = kill_process(pid, Signal::INT);
            sleep(POLL_INTERVAL).await;
        }
    } else {
        let _ = launcher.command("pg_ctl", "data").args(["stop", "--mode=fast"]).output().await;
    }
}

impl Postgres {
    pub(super) async fn start(bin: &Path, folder: &DataFolder) -> Result<Self> {
        let home = folder.path.join("postgres");
        let password = &folder.secrets.postgres_password;
        let launcher = Launcher::new(bin, &home).with_context(|| format!("cannot prepare {}", home.display()))?;
        if data_version(folder).is_none() {
            launcher.initialize(password).await?;
        }
        stop_leftover(&launcher).await;

        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let log = File::create(home.join("log"))?;
        let mut postgres = launcher.command("postgres", "data");
        postgres.args(["-h", "127.0.0.1", "-k", "", "-p", &port.to_string()]).stdout(log.try_clone()?).stderr(log);
        let child = postgres.spawn().context("cannot run postgres")?;
        Ok(Self {
            child,
            home,
            url: format!("postgres://toolway:{password}@127.0.0.1:{port}/postgres?sslmode=disable"),
        })
    }

    /// Waits until Postgres accepts connections, and returns its URL.
    pub(super) async fn ready(&mut self) -> Result<String> {
        let since = Instant::now();
        let pid = self.child.id().unwrap_or_default().to_string();
        loop {
            let lines = pid_file(&self.home);
            if lines.first() == Some(&pid) && lines.get(7).is_some_and(|state| state == "ready") {
                return Ok(self.url.clone());
            }
            if self.child.try_wait()?.is_some() || since.elapsed() > START_TIMEOUT {
                bail!("Postgres did not start:\n{}", fs::read_to_string(self.home.join("log"))?.trim_end());
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Asks for a fast shutdown with `SIGINT`, and for an immediate one with `SIGQUIT` if that takes too long.
    pub(super) async fn stop(mut self) {
        for signal in [Signal::INT, Signal::QUIT] {
            let Some(pid) = self.child.id().and_then(|id| Pid::from_raw(id.cast_signed())) else { return };
            let _ = kill_process(pid, signal);
            let _ = timeout(STOP_TIMEOUT, self.child.wait()).await;
        }
    }
}
