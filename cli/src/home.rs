//! Toolway's own folder on this machine.

use std::{
    env,
    fs::{DirBuilder, File},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

/// The folder within it that `dev` uses by default.
pub(crate) const DEV: &str = "dev";

pub(crate) fn path() -> Option<PathBuf> {
    from_variable("TOOLWAY_HOME").or_else(|| Some(env::home_dir()?.join(".toolway")))
}

pub(crate) fn from_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// Makes the folder that `file` belongs in, for its owner alone.
pub(crate) fn make_folder_of(file: &Path) -> io::Result<&Path> {
    let folder = file.parent().ok_or(io::ErrorKind::InvalidFilename)?;
    DirBuilder::new().recursive(true).mode(0o700).create(folder).map(|()| folder)
}

/// Replaces a file in one step, with one that only its owner can read.
pub(crate) fn write_private(path: &Path, content: &[u8]) -> io::Result<()> {
    let folder = make_folder_of(path)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(content)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(folder)?.sync_all()
}
