//! The file that keeps one login, and the lock under which it changes.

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

/// Its holder may be waiting for a browser.
const LOCK_PATIENCE: Duration = browser::PATIENCE.saturating_mul(2);
const LOCK_POLL: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub(crate) struct Tokens(PathBuf);

/// Released when it is dropped, or when its process ends.
pub(super) struct Lock {
    _file: File,
}

impl Tokens {
    pub(crate) fn at(file: PathBuf) -> Self {
        Self(file)
    }

    /// For a config file that is not installed. No installed command's name begins with `_`.
    pub(crate) fn of_file(name: &str, url: &Url) -> Result<Self> {
        let hash = URL_SAFE_NO_PAD.encode(&Sha256::digest(format!("{url} {name}"))[..15]);
        Ok(Self(installed::folder(installed::TOKENS)?.join(format!("_{hash}.json"))))
    }

    /// A login that cannot be read, or that is for another server, is none: signing in replaces it.
    pub(crate) fn read(&self, server: &Url) -> Option<Grant> {
        serde_json::from_slice(&fs::read(&self.0).ok()?).ok().filter(|grant: &Grant| grant.is_for(server))
    }

    pub(super) fn write(&self, grant: &Grant, _: &Lock) -> Result {
        home::write_private(&self.0, RawJson::of(grant).as_bytes()).map_err(Exit::Other.at(&self.0))
    }

    pub(crate) fn files(&self) -> [PathBuf; 2] {
        [self.0.clone(), self.0.with_extension("lock")]
    }

    /// A refresh token may be good only once, and two commands at once need only one browser.
    pub(super) async fn lock(&self) -> Result<Lock> {
        let ([_, path], since) = (self.files(), Instant::now());
        let file = home::make_folder_of(&path).and_then(|_| File::create(&path)).map_err(Exit::Other.at(&path))?;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Lock { _file: file }),
                Err(TryLockError::WouldBlock) if since.elapsed() < LOCK_PATIENCE => sleep(LOCK_POLL).await,
                Err(TryLockError::WouldBlock) => {
                    return Err(Exit::Other.because("another command has been signing in for 10 minutes"));
                }
                Err(TryLockError::Error(error)) => return Err(Exit::Other.at(&path)(error)),
            }
        }
    }
}
