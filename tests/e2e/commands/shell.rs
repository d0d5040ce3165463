//! A user's shell, with a home folder of its own and `toolway` on its path.

use std::{
    env, fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::PathBuf,
    process::Stdio,
    sync::Arc,
};

use tempfile::TempDir;
use tokio::{process::Command, time::timeout};

use crate::support::*;

#[derive(Clone)]
pub struct Shell {
    home: Arc<TempDir>,
    variables: Vec<(String, String)>,
}

impl Shell {
    pub fn new() -> Self {
        let shell = Self { home: Arc::new(tempfile::tempdir().unwrap()), variables: Vec::new() };
        let own = shell.home.path().to_str().unwrap();
        symlink(toolway().as_std().get_program(), shell.path("toolway")).unwrap();
        let path = format!("{own}:{own}/.toolway/bin:{}", env::var("PATH").unwrap());
        let shell = shell.with("HOME", own).with("PATH", &path).with("TZ", "UTC");
        shell.with("SSL_CERT_FILE", UNUSED_CA).with_browser("user=alice")
    }

    /// A shell that is set up to use the app's node, with the tenant's key.
    pub fn at(app: &App) -> Self {
        Self::new().with("TOOLWAY_URL", &app.node.url).with("TOOLWAY_KEY", app.token())
    }

    /// A shell in which the server is installed as the command `s`, with no gateway between them.
    pub async fn straight_to(server: &Fixture) -> Self {
        let shell = Self::new();
        shell.run(&format!("toolway install s --url {}", server.url())).await.ok();
        shell
    }

    /// A shell with the same home folder, and one more environment variable.
    pub fn with(&self, name: &str, value: &str) -> Self {
        let mut shell = self.clone();
        shell.variables.push((name.into(), value.into()));
        shell
    }

    /// The scripted authorization server takes its user from a cookie. By way of `env`, curl is started in the
    /// background like a graphical browser, and not as a text browser that takes over the terminal.
    pub fn with_browser(&self, cookie: &str) -> Self {
        self.with("BROWSER", &format!("env curl --silent --location --cookie {cookie}"))
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.home.path().join(file)
    }

    pub fn write(&self, file: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(file).parent().unwrap()).unwrap();
        fs::write(self.path(file), content).unwrap();
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap()
    }

    pub fn mode(&self, file: &str) -> u32 {
        fs::metadata(self.path(file)).unwrap().permissions().mode() & 0o777
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new("bash");
        command.args(["-c", line]).current_dir(self.home.path()).env_clear().envs(self.variables.clone());
        command.stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    /// Runs a command line without a terminal.
    pub async fn run(&self, line: &str) -> Outcome {
        let output = timeout(PATIENCE, self.command(line).output()).await.expect(line).unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        Outcome { line: line.into(), code: output.status.code(), stdout, stderr }
    }
}

#[derive(Debug)]
pub struct Outcome {
    line: String,
    code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Checks the exit code, and that stderr has `mentioning`.
    #[track_caller]
    pub fn ended(&self, code: i32, mentioning: &str) -> &Self {
        assert!(
            self.code == Some(code) && self.stderr.contains(mentioning),
            "not {code} and {mentioning:?}: {self:#?}"
        );
        self
    }

    #[track_caller]
    pub fn ok(&self) -> &str {
        &self.ended(0, "").stdout
    }

    /// Checks that stdout contains each of these texts.
    #[track_caller]
    pub fn shows(&self, parts: &[&str]) {
        for part in parts {
            assert!(self.ok().contains(part), "`{}` does not show {part:?}:\n{}", self.line, self.stdout);
        }
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(self.ok()).unwrap()
    }

    /// The text of a tool's result.
    #[track_caller]
    pub fn said(&self) -> String {
        text(&self.json()["content"][0]["text"]).to_owned()
    }

    /// The arguments that the scripted server has given back, character for character.
    #[track_caller]
    pub fn echoed(&self) -> &str {
        let arguments = self.ok().strip_prefix(r#"{"content":[],"structuredContent":"#);
        arguments.and_then(|it| it.strip_suffix("}\n")).expect(&self.stdout)
    }

    /// A table's lines, with one space between cells.
    pub fn rows(&self) -> Vec<String> {
        self.stdout.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
    }
}
