//! The node's folder, which holds its children's scratch folders and its installs, and is removed however the node ends.
//!
//! Several nodes can share a temporary folder. Each locks its own folder while it lives, and the folder's name has the
//! number that is in its children's marks. So a folder that can be locked names the processes of a dead node.
//!
//! The watchdog is a shell and not a fork or a second run of this program. So it holds none of the gateway's memory,
//! survives a kill by the program's name, and also works in a program that embeds the gateway.

use std::{
    env,
    fs::{self, DirBuilder, File},
    io,
    os::unix::{
        fs::{DirBuilderExt, MetadataExt},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use parking_lot::Mutex;
use rustix::{
    fs::{Mode, OFlags},
    process::geteuid,
};

use crate::sandbox::Mark;

const PREFIX: &str = "toolway-node-";
const REMOVE_SCRIPT: &str = include_str!("remove.sh");
const WATCHDOG_SCRIPT: &str = concat!(include_str!("watchdog.sh"), include_str!("remove.sh"));

pub(super) struct NodeFolder {
    number: u64,
    path: PathBuf,
    state: Mutex<State>,
}

/// The folder and the watchdog exist only once a child has needed them.
#[derive(Default)]
struct State {
    lock: Option<File>,
    watchdog: Option<Child>,
    has_warned: bool,
    is_closed: bool,
}

impl NodeFolder {
    pub(super) fn new() -> Self {
        let number = rand::random_range(Mark::NODES);
        let path = env::temp_dir().join(format!("{PREFIX}{number}"));
        Self { number, path: std::path::absolute(&path).unwrap_or(path), state: Mutex::default() }
    }

    pub(super) fn mark_of(&self, serial: u64) -> Mark {
        Mark::new(self.number, serial)
    }

    pub(super) fn path_of(&self, kind: &str, serial: u64) -> PathBuf {
        self.path.join(format!("{kind}-{serial}"))
    }

    /// Creates a folder inside the node's, unless it exists. It blocks.
    pub(super) fn create(&self, path: &Path) -> io::Result<()> {
        let mut state = self.state.lock();
        if state.is_closed {
            return Err(io::Error::other("the node is stopping"));
        }
        // A cleaner of old files may have removed the folder. Another node that starts can do so before it is locked.
        while !state.lock.as_ref().is_some_and(|lock| is_open_at(lock, &self.path)) {
            state.lock = self.create_and_lock()?;
        }
        self.ensure_watchdog(&mut state);

        match DirBuilder::new().mode(0o700).create(path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            outcome => outcome,
        }
    }

    /// Returns `None` if the new folder is gone already.
    fn create_and_lock(&self) -> io::Result<Option<File>> {
        DirBuilder::new().mode(0o700).create(&self.path)?;
        let folder = match open_own_folder(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        folder.lock()?;
        Ok(Some(folder))
    }

    fn ensure_watchdog(&self, state: &mut State) {
        if state.watchdog.as_mut().is_some_and(|watchdog| matches!(watchdog.try_wait(), Ok(None))) {
            return;
        }
        let mut command = shell(WATCHDOG_SCRIPT, &self.path);
        match command.arg(self.number.to_string()).stdin(Stdio::piped()).spawn() {
            Ok(watchdog) => state.watchdog = Some(watchdog),
            Err(error) if !state.has_warned => {
                state.has_warned = true;
                tracing::warn!(%error, "cannot start /bin/sh; if this node is killed, its children stay until a restart");
            }
            Err(_) => {}
        }
    }

    /// Kills the processes of all children, and removes the folder. It blocks.
    pub(super) fn close(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        if state.lock.is_some() {
            Mark::kill_where(|mark| mark.node() == self.number);
            remove(&self.path);
        }
        if let Some(mut watchdog) = state.watchdog.take() {
            let _ = watchdog.kill();
            let _ = watchdog.wait();
        }
    }
}

/// Kills the processes and removes the folders of this user's dead nodes, whose watchdogs died with them. It blocks.
pub(super) fn remove_abandoned() {
    for entry in fs::read_dir(env::temp_dir()).into_iter().flatten().flatten() {
        let number = entry.file_name().to_str().and_then(|name| name.strip_prefix(PREFIX)?.parse::<u64>().ok());
        let Some(number) = number else { continue };
        let Ok(path) = std::path::absolute(entry.path()) else { continue };
        if let Ok(folder) = open_own_folder(&path)
            && folder.try_lock().is_ok()
            && is_open_at(&folder, &path)
        {
            Mark::kill_where(|mark| mark.node() == number);
            remove(&path);
            tracing::info!(folder = %path.display(), "removed the processes and files that a dead node had left");
        }
    }
}

/// Removes a folder with all that is in it. It blocks.
pub(super) fn remove(path: &Path) {
    // Most scratch folders stay empty.
    if fs::remove_dir(path).err().is_none_or(|error| error.kind() == io::ErrorKind::NotFound) {
        return;
    }
    let is_removed = match shell(REMOVE_SCRIPT, path).status() {
        Ok(status) if status.success() => true,
        Ok(status) if status.code() == Some(1) => false,
        // There is no shell or no `rm`.
        _ => fs::remove_dir_all(path).is_ok(),
    };
    if !is_removed {
        tracing::warn!(folder = %path.display(), "cannot remove a child's folder");
    }
}

/// Takes the right to write from all files in a folder. It blocks.
pub(super) fn make_read_only(path: &Path) -> io::Result<()> {
    let status = shell(r#"chmod -R a-w -- "$1""#, path).status()?;
    if status.success() { Ok(()) } else { Err(io::Error::other(format!("`chmod` ended ({status})"))) }
}

/// A script with `path` as its `$1`. It has a process group of its own, so a signal to the node's group spares it.
fn shell(script: &str, path: &Path) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", script, "sh"]).arg(path).current_dir("/").process_group(0);
    command.env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path)));
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

/// Anyone can put a link or a folder into a shared temporary folder, so this accepts only a folder of this user's.
fn open_own_folder(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let folder = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    if folder.metadata()?.uid() != geteuid().as_raw() {
        return Err(io::Error::other(format!("{} belongs to another user", path.display())));
    }
    Ok(folder)
}

fn is_open_at(folder: &File, path: &Path) -> bool {
    let (Ok(open), Ok(named)) = (folder.metadata(), fs::symlink_metadata(path)) else { return false };
    (open.dev(), open.ino()) == (named.dev(), named.ino())
}
