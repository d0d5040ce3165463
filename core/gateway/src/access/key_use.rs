//! Records when each key was last used. A request only sets a flag, and a background loop writes the times.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use chrono::{DateTime, Utc};
use parking_lot::Mutex;

use super::{Access, keys::KnownKey, store};
use crate::base::Result;

/// The keys that have been used since the last write, each with the time of its first such use.
#[derive(Default)]
pub(super) struct KeyUses(Mutex<Vec<(Arc<KnownKey>, DateTime<Utc>)>>);

impl KeyUses {
    pub(super) fn note(&self, key: &Arc<KnownKey>) {
        if !key.is_use_noted.load(Relaxed) && !key.is_use_noted.swap(true, Relaxed) {
            self.0.lock().push((key.clone(), Utc::now()));
        }
    }
}

impl Access {
    /// Uses that cannot be written are dropped. The next use of such a key is noted again.
    pub(crate) async fn write_key_uses(&self) -> Result<()> {
        let uses = std::mem::take(&mut *self.key_uses.0.lock());
        if uses.is_empty() {
            return Ok(());
        }

        uses.iter().for_each(|(key, _)| key.is_use_noted.store(false, Relaxed));
        store::set_last_uses(&self.db, &uses).await
    }
}
