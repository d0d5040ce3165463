//! Toolway's home directory on this machine: `TOOLWAY_HOME`, or else `~/.toolway`.

use std::{
    env,
    fs::{DirBuilder, File},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

/// The subdirectory in which `toolway dev` keeps its data by default.
pub(crate) const DEV: &str = "dev";

pub(crate) fn path() -> Option<PathBuf> {
    from_variable("TOOLWAY_HOME").or_else(|| Some(env::home_dir()?.join(".toolway")))
}

/// Reads a path from an environment variable. An empty one counts as unset.
pub(crate) fn from_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// Creates the parent directory of `file`, accessible only to its owner, and returns it.
pub(crate) fn create_parent_dir(file: &Path) -> io::Result<&Path> {
    let folder = file.parent().ok_or(io::ErrorKind::InvalidFilename)?;
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    Ok(folder)
}

/// Atomically replaces a file with one that only its owner can read.
pub(crate) fn write_private(path: &Path, content: &[u8]) -> io::Result<()> {
    let folder = create_parent_dir(path)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(content)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(folder)?.sync_all()
}
