//! The data folder of `toolway dev`, and the secrets that it keeps there.

use std::{
    fs::{self, DirBuilder, File},
    io::ErrorKind,
    net::SocketAddr,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use base64::{Engine, engine::general_purpose::STANDARD};
use rand::distr::{Alphanumeric, SampleString};
use serde::{Deserialize, Serialize};
use url::Url;

use crate::home;

const SECRETS_FILE: &str = "secrets.json";
const LOCK_FILE: &str = "lock";
const URL_FILE: &str = "url";

#[derive(Serialize, Deserialize)]
pub(super) struct Secrets {
    pub(super) admin_token: String,
    pub(super) master_key: String,
    pub(super) postgres_password: String,
    /// The API key of the tenant `default`. It is empty until that key has been created.
    pub(super) key: String,
}

/// The data folder, locked so that no other `toolway dev` can use it.
pub(super) struct DataFolder {
    pub(super) path: PathBuf,
    pub(super) secrets: Secrets,
    _lock: File,
}

impl DataFolder {
    pub(super) fn open(path: &Path) -> Result<Self> {
        Self::try_open(path).with_context(|| format!("cannot use the data folder {}", path.display()))
    }

    fn try_open(path: &Path) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let lock = File::create(path.join(LOCK_FILE))?;
        lock.try_lock().map_err(|_| anyhow!("another `toolway dev` is using it; stop that one, or give --data-dir"))?;
        // Clear the previous run's URL, so that client commands do not use it before this gateway is up.
        fs::write(path.join(URL_FILE), "")?;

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

    pub(super) fn save(&self) -> Result<()> {
        Ok(home::write_private(&self.path.join(SECRETS_FILE), &serde_json::to_vec_pretty(&self.secrets)?)?)
    }

    /// Writes the gateway's URL into the folder, where client commands look for it.
    pub(super) fn publish_url(&self, address: SocketAddr) -> Result<()> {
        Ok(home::write_private(&self.path.join(URL_FILE), format!("http://{address}").as_bytes())?)
    }
}

/// The URL and credentials of a `toolway dev` that is running.
pub(crate) struct Running {
    pub(crate) url: Url,
    pub(crate) key: String,
    pub(crate) admin_token: String,
}

impl Running {
    /// Returns `None` unless a `toolway dev` holds the folder's lock and has published its URL.
    pub(crate) fn in_folder(path: &Path) -> Option<Self> {
        // Once `dev` has ended, another program may have its port, and must not be sent these secrets.
        let is_locked = File::open(path.join(LOCK_FILE)).ok()?.try_lock_shared().is_err();
        if !is_locked {
            return None;
        }

        let url = fs::read_to_string(path.join(URL_FILE)).ok()?.parse().ok()?;
        let Secrets { key, admin_token, .. } = serde_json::from_slice(&fs::read(path.join(SECRETS_FILE)).ok()?).ok()?;
        Some(Self { url, key, admin_token })
    }
}

impl Secrets {
    fn generate() -> Self {
        let random_token = || Alphanumeric.sample_string(&mut rand::rng(), 32);
        let master_key = STANDARD.encode(rand::random::<[u8; 32]>());
        Self { admin_token: random_token(), master_key, postgres_password: random_token(), key: String::new() }
    }
}
