//! One `toolway bridge` process.

use std::{ffi::OsStr, ops::Deref, process::ExitStatus};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;
use tokio::process::Child;

use super::{Api, toolway, until};

pub struct Bridge {
    child: Child,
    log: NamedTempFile,
    api: Api,
    pub url: String,
}

impl Deref for Bridge {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

impl Bridge {
    pub async fn start(flags: &[&str], command: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        let log = NamedTempFile::new().unwrap();
        let mut bridge = toolway();
        bridge.args(["bridge", "--listen", "127.0.0.1:0"]).args(flags).arg("--").args(command);
        let child = bridge.stderr(log.reopen().unwrap()).spawn().unwrap();
        let mut bridge = Self { child, log, api: Api::new(""), url: String::new() };
        until("the bridge listens", async || bridge.log().contains("/sse")).await;
        bridge.url = bridge.log().split(' ').find_map(|word| word.strip_suffix("/mcp")).unwrap().to_owned();
        bridge.api = Api::new(&bridge.url);
        bridge
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    pub async fn stop(&mut self) -> ExitStatus {
        kill_process(Pid::from_raw(self.child.id().unwrap().cast_signed()).unwrap(), Signal::TERM).unwrap();
        self.child.wait().await.unwrap()
    }
}
