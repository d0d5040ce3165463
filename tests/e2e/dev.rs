//! `toolway dev`.

use std::{path::Path, process::Stdio};

use rustix::process::{Pid, kill_process};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

use crate::support::*;

struct Dev {
    child: Child,
    welcome: String,
}

fn dev_in(folder: &Path) -> Command {
    let mut command = toolway();
    command.args(["dev", "--listen", "127.0.0.1:0", "--data-dir"]).arg(folder);
    command
}

impl Dev {
    async fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap());
        let mut welcome = String::new();
        while !welcome.contains("Ctrl-C") {
            assert_ne!(output.read_line(&mut welcome).await.unwrap(), 0, "dev ended");
        }
        Self { child, welcome }
    }

    fn after(&self, label: &str) -> &str {
        self.welcome.split_once(label).unwrap().1.split_whitespace().next().unwrap().trim_end_matches(',')
    }

    fn api(&self, label: &str) -> Api {
        Api::new(self.after("running at")).with_token(self.after(label))
    }

    async fn end(mut self, signal: Signal) -> std::process::ExitStatus {
        kill_process(Pid::from_raw(self.child.id().unwrap().cast_signed()).unwrap(), signal).unwrap();
        self.child.wait().await.unwrap()
    }
}

fn postgres_pid(folder: &Path) -> u64 {
    std::fs::read_to_string(folder.join("postgres/data/postmaster.pid"))
        .unwrap()
        .lines()
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

#[tokio::test]
async fn prints_lines_that_work_keeps_its_data_through_a_kill_and_leaves_no_process() {
    // Only its owner can enter this folder, which matters when that is root.
    let home = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&home, std::os::unix::fs::PermissionsExt::from_mode(0o700)).unwrap();
    let folder = home.path().join("with space");
    let dev = Dev::start(&mut dev_in(&folder)).await;
    let mut printed = String::new();
    for line in dev.welcome.lines().filter(|line| line.trim_start().starts_with("curl")) {
        let output = Command::new("sh").args(["-c", &format!("{line} --fail --noproxy '*'")]).output().await.unwrap();
        assert!(output.status.success(), "{line}");
        printed += &String::from_utf8(output.stdout).unwrap();
    }
    assert!(
        ["demo__calculate", r#""text":"42""#, "runs inside Toolway"].iter().all(|it| printed.contains(it)),
        "{printed}"
    );
    dev.api("Operator token").add_server("child", stdio::command(json!({}))).await;
    let second = dev_in(&folder).output().await.unwrap();
    assert!(String::from_utf8_lossy(&second.stderr).contains("another `toolway dev` is using it"));

    let key = dev.after("Tenant key").to_owned();
    dev.end(Signal::KILL).await;
    let dev = Dev::start(&mut dev_in(&folder)).await;
    assert_eq!(dev.after("Tenant key"), key);
    let child = dev.api("Tenant key").call("child.inspect", "").await.ok()["pid"].as_u64().unwrap();

    let postgres = postgres_pid(&folder);
    assert!(dev.end(Signal::INT).await.success());
    assert!(!is_running(postgres) && !is_running(child));
}

#[tokio::test]
async fn uses_an_outside_database_and_honours_the_settings() {
    let database = Database::create().await;
    let folder = tempfile::tempdir().unwrap();
    let settings =
        [("DATABASE_URL", &*database.url()), ("TOOLWAY_ADMIN_TOKEN", ADMIN_TOKEN), ("TOOLWAY_ALLOW_COMMANDS", "false")];
    let dev = Dev::start(dev_in(folder.path()).envs(settings)).await;
    assert_eq!(dev.after("Operator token"), ADMIN_TOKEN);
    assert!(dev.api("Tenant key").call("demo.now", "").await.said().ends_with('Z'));
    dev.api("Operator token").put("/v1/servers/c", json!({"command": "true"})).await.problem(
        403,
        "forbidden",
        "commands are off",
    );
    assert!(!folder.path().join("postgres").exists());
}

#[tokio::test]
async fn names_the_install_command_where_there_is_no_postgres() {
    let folder = tempfile::tempdir().unwrap();
    let output = dev_in(folder.path()).env("TOOLWAY_POSTGRES_BIN", folder.path()).output().await.unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && message.contains("apt install postgresql"), "{message}");
}
