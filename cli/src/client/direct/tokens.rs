//! The file that stores the tokens of one login, and the lock that guards changes to it.

use std::{
    fs::{self, File, TryLockError},
    path::PathBuf,
    time::Duration,
};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use sha2::{Digest, Sha256};
use tokio::time::{Instant, sleep};
use toolway_mcp::{RawJson, oauth::Grant};
use url::Url;

use crate::{
    client::{
        browser,
        error::{Exit, Result},
        installed,
    },
    home,
};

/// The timeout is long because the command that holds the lock may be waiting for the user to sign in.
const LOCK_TIMEOUT: Duration = browser::LOGIN_TIMEOUT.saturating_mul(2);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub(crate) struct TokenFile(PathBuf);

/// A lock guard. The lock is released when the guard is dropped or the process exits.
pub(super) struct Lock {
    _file: File,
}

impl TokenFile {
    pub(crate) fn at(file: PathBuf) -> Self {
        Self(file)
    }

    /// Returns the token file for a config file that is not installed. Its name starts with `_`, so it cannot clash
    /// with that of an installed command.
    pub(crate) fn for_config_file(name: &str, url: &Url) -> Result<Self> {
        let hash = URL_SAFE_NO_PAD.encode(&Sha256::digest(format!("{url} {name}"))[..15]);
        Ok(Self(installed::folder(installed::TOKENS)?.join(format!("_{hash}.json"))))
    }

    /// Reads the stored login. Returns `None` if it is unreadable or is for another server; signing in then replaces
    /// it.
    pub(crate) fn read(&self, server: &Url) -> Option<Grant> {
        serde_json::from_slice(&fs::read(&self.0).ok()?).ok().filter(|grant: &Grant| grant.is_for(server))
    }

    pub(super) fn write(&self, grant: &Grant, _: &Lock) -> Result {
        home::write_private(&self.0, RawJson::of(grant).as_bytes()).map_err(Exit::Other.at(&self.0))
    }

    /// Returns the paths of the token file and of its lock file.
    pub(crate) fn files(&self) -> [PathBuf; 2] {
        [self.0.clone(), self.0.with_extension("lock")]
    }

    /// Takes the lock, which is held while refreshing or signing in. A refresh token may be valid only once, and two
    /// commands that run at the same time should open only one browser.
    pub(super) async fn lock(&self) -> Result<Lock> {
        let [_, path] = self.files();
        let started = Instant::now();
        let file = home::create_parent_dir(&path).and_then(|_| File::create(&path)).map_err(Exit::Other.at(&path))?;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Lock { _file: file }),
                Err(TryLockError::WouldBlock) if started.elapsed() < LOCK_TIMEOUT => sleep(LOCK_POLL_INTERVAL).await,
                Err(TryLockError::WouldBlock) => {
                    return Err(Exit::Other.because("another command has been signing in for 10 minutes"));
                }
                Err(TryLockError::Error(error)) => return Err(Exit::Other.at(&path)(error)),
            }
        }
    }
}
