//! Shares a limited resource, such as memory or connections, among tenants and among each tenant's users.

mod eviction;
mod rule;
mod share;
#[cfg(test)]
mod tests;
mod waiters;

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

pub use self::{
    eviction::EvictionOffer,
    rule::{Evictable, Holding},
    share::{Reservation, Share},
};
use self::{
    eviction::Offers,
    share::{Accounts, TenantAccount},
    waiters::Waiters,
};

/// A limited amount of a resource. It is used through each tenant's [`Share`].
///
/// Nobody has a fixed part. A large holder may use what is idle, but the end of the budget is kept for small holders:
///
/// | While this much stays free | Who gets more |
/// |---|---|
/// | A quarter | Anyone |
/// | An eighth, and as much again as the user holds | That user, however large their tenant is |
/// | As much as the tenant and the user hold together | That user |
///
/// A holder that finds no room can be refused ([`Share::try_take`]), can wait ([`Share::take`]), or can have a larger
/// holder evicted ([`Share::take_or_evict`]). Waiters are served smallest holder first.
pub struct Budget {
    limit: usize,
    used: AtomicUsize,
    tenants: Accounts<TenantAccount>,
    waiters: Waiters,
    offers: Offers,
}

/// The error for a holder that finds no room in a [`Budget`].
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("{holder} holds {held} of this node's {limit}")]
#[non_exhaustive]
pub struct BudgetExceeded {
    /// Who holds too much.
    pub holder: Holder,
    /// How much that holder has.
    pub held: usize,
    /// The budget's limit.
    pub limit: usize,
}

/// Who is the cause of a refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Holder {
    /// The user who asked.
    #[error("this user")]
    User,
    /// The tenant that asked.
    #[error("this tenant")]
    Tenant,
    /// Everyone else. The tenant that asked holds nothing.
    #[error("other work")]
    Everyone,
}

impl Budget {
    /// A budget with this limit.
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit,
            used: AtomicUsize::new(0),
            tenants: Accounts::default(),
            waiters: Waiters::default(),
            offers: Offers::default(),
        })
    }

    /// A tenant's share, for its work that has no user. See [`Share::of_user`].
    pub fn share(self: &Arc<Self>, tenant: &str) -> Share {
        Share::new(self.tenants.get_or_insert_with(tenant, || TenantAccount::new(self.clone())))
    }

    /// The most that can be reserved at once.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// The total of all reservations.
    pub fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    /// How many are waiting in [`Share::take`].
    pub fn waiting(&self) -> usize {
        self.waiters.count()
    }

    /// The holders that would find no room for one more unit. A tenant in which not even a new user would is listed
    /// once, without a user. The empty string stands for a tenant's work that has no user.
    pub fn holders_without_room(&self) -> Vec<(String, Option<String>)> {
        let mut holders = Vec::new();
        for (name, account) in self.tenants.entries() {
            let has_room = |user| self.admits(self.used(), Holding { tenant: account.held(), user }, 1);
            if !has_room(0) {
                holders.push((name, None));
                continue;
            }
            let full_users = account.held_by_users().filter(|(_, held)| !has_room(*held));
            holders.extend(full_users.map(|(user, _)| (name.clone(), Some(user))));
        }
        holders
    }

    /// `used` and `holding` do not include `amount` yet.
    fn admits(&self, used: usize, holding: Holding, amount: usize) -> bool {
        self.limit.checked_sub(used.saturating_add(amount)).is_some_and(|free| free >= holding.headroom(self.limit))
    }
}
