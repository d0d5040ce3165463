//! Makes room for a small holder by ending something that the largest holder can do without.

use std::collections::{BTreeMap, HashMap};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{BudgetExceeded, Evictable, Reservation, Share};

/// The reservations that may be evicted, by their users' accounts.
#[derive(Default)]
pub(super) struct Offers(Mutex<Registry>);

#[derive(Default)]
struct Registry {
    by_account: HashMap<usize, Entries>,
    next_id: u64,
}

struct Entries {
    share: Share,
    /// The newest is last.
    tokens: BTreeMap<u64, CancellationToken>,
}

impl Registry {
    fn remove(&mut self, account: usize, id: u64) -> Option<CancellationToken> {
        let entries = self.by_account.get_mut(&account)?;
        let token = entries.tokens.remove(&id);
        if entries.tokens.is_empty() {
            self.by_account.remove(&account);
        }
        token
    }

    /// Removes the newest entry of the largest holder, if that holder has to yield to `asking`.
    fn remove_victim(&mut self, asking: &Share) -> Option<CancellationToken> {
        let is_larger = |share: &Share| share.evictable_for(asking) == Evictable::IdleOrListening;
        let larger = self.by_account.iter().filter(|(_, entries)| is_larger(&entries.share));
        let (&account, entries) = larger.max_by_key(|(_, entries)| entries.share.holding())?;
        let (&newest, _) = entries.tokens.last_key_value()?;
        self.remove(account, newest)
    }
}

/// Offers one unit of a [`Share`] for eviction, until it is dropped.
pub struct EvictionOffer {
    share: Share,
    id: u64,
    evicted: CancellationToken,
}

impl EvictionOffer {
    /// Resolves when a smaller holder has been given this unit. The work that holds it should then end.
    pub async fn evicted(self) {
        self.evicted.cancelled().await;
    }
}

impl Drop for EvictionOffer {
    fn drop(&mut self) {
        self.share.budget().offers.0.lock().remove(self.share.account_id(), self.id);
    }
}

impl Share {
    /// Says that work which holds one unit of this share may be ended for a smaller holder's sake. It is meant for work
    /// that lasts indefinitely and can be resumed, such as an event stream.
    pub fn offer_for_eviction(&self) -> EvictionOffer {
        let evicted = CancellationToken::new();
        let mut registry = self.budget().offers.0.lock();
        let id = registry.next_id;
        registry.next_id += 1;

        let new_entries = || Entries { share: self.clone(), tokens: BTreeMap::new() };
        registry.by_account.entry(self.account_id()).or_insert_with(new_entries).tokens.insert(id, evicted.clone());
        EvictionOffer { share: self.clone(), id, evicted }
    }

    /// Reserves one unit. If there is no room for this holder, a larger one is evicted. Its work takes a moment to end,
    /// so until then the budget may be exceeded by that unit.
    ///
    /// # Errors
    /// There is no room, and no larger holder has offered anything for eviction.
    pub fn take_or_evict(&self) -> Result<Reservation, BudgetExceeded> {
        let reservation = self.reserve();
        let Err(refusal) = reservation.add(1) else { return Ok(reservation) };

        let victim = self.budget().offers.0.lock().remove_victim(self);
        victim.ok_or(refusal)?.cancel();
        reservation.force(1);
        Ok(reservation)
    }
}
