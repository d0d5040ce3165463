//! The data folder of `toolway dev`, and the secrets that it keeps there.

use std::{
    fs::{self, DirBuilder, File},
    io::{ErrorKind, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use base64::{Engine, engine::general_purpose::STANDARD};
use rand::distr::{Alphanumeric, SampleString};
use serde::{Deserialize, Serialize};

const SECRETS_FILE: &str = "secrets.json";

#[derive(Serialize, Deserialize)]
pub(super) struct Secrets {
    pub(super) admin_token: String,
    pub(super) master_key: String,
    pub(super) postgres_password: String,
    /// The key of the tenant `default`, or empty before it is made.
    pub(super) key: String,
}

/// A folder that no other `dev` is using.
pub(super) struct Folder {
    pub(super) path: PathBuf,
    pub(super) secrets: Secrets,
    _lock: File,
}

impl Folder {
    pub(super) fn open(path: &Path) -> Result<Self> {
        Self::try_open(path).with_context(|| format!("cannot use the data folder {}", path.display()))
    }

    fn try_open(path: &Path) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let lock = File::create(path.join("lock"))?;
        lock.try_lock().map_err(|_| anyhow!("another `toolway dev` is using it; stop that one, or give --data-dir"))?;
        let (secrets, is_new) = match fs::read(path.join(SECRETS_FILE)) {
            Err(error) if error.kind() == ErrorKind::NotFound => (Secrets::generate(), true),
            read => (serde_json::from_slice(&read.context(SECRETS_FILE)?).context(SECRETS_FILE)?, false),
        };
        let folder = Self { path: path.canonicalize()?, secrets, _lock: lock };
        if is_new {
            folder.save()?;
        }
        Ok(folder)
    }

    /// Replaces the file in one step, with one that only its owner can read.
    pub(super) fn save(&self) -> Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(&self.path)?;
        file.write_all(&serde_json::to_vec_pretty(&self.secrets)?)?;
        file.as_file().sync_all()?;
        file.persist(self.path.join(SECRETS_FILE))?;
        Ok(File::open(&self.path)?.sync_all()?)
    }
}

impl Secrets {
    fn generate() -> Self {
        let word = || Alphanumeric.sample_string(&mut rand::rng(), 32);
        let master_key = STANDARD.encode(rand::random::<[u8; 32]>());
        Self { admin_token: word(), master_key, postgres_password: word(), key: String::new() }
    }
}
