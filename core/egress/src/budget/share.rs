//! What a tenant and its users hold of a budget, and the reservations that make it up.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use parking_lot::Mutex;

use super::{Budget, BudgetExceeded, Holder};

/// Accounts by name. An account lives for as long as a [`Share`] or a [`Reservation`] refers to it.
pub(super) struct Accounts<T>(Mutex<HashMap<Box<str>, Weak<T>>>);

impl<T> Default for Accounts<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Accounts<T> {
    pub(super) fn get_or_insert_with(&self, name: &str, open: impl FnOnce() -> T) -> Arc<T> {
        let mut accounts = self.0.lock();
        if let Some(account) = accounts.get(name).and_then(Weak::upgrade) {
            return account;
        }
        // Dead entries are swept out when the map is full. The spare room keeps the next sweep far enough away.
        if accounts.len() == accounts.capacity() {
            accounts.retain(|_, account| account.strong_count() > 0);
            let alive = accounts.len();
            accounts.reserve(alive);
        }
        let account = Arc::new(open());
        accounts.insert(name.into(), Arc::downgrade(&account));
        account
    }

    pub(super) fn all(&self) -> Vec<(Box<str>, Arc<T>)> {
        self.0.lock().iter().filter_map(|(name, account)| Some((name.clone(), account.upgrade()?))).collect()
    }
}

pub(super) struct TenantAccount {
    budget: Arc<Budget>,
    /// What all of the tenant's work holds.
    held: AtomicUsize,
    /// The part of it that has no user. It is treated as one more user.
    held_without_user: AtomicUsize,
    users: Accounts<AtomicUsize>,
}

impl TenantAccount {
    pub(super) fn new(budget: Arc<Budget>) -> Self {
        Self { budget, held: AtomicUsize::new(0), held_without_user: AtomicUsize::new(0), users: Accounts::default() }
    }

    pub(super) fn held(&self) -> usize {
        self.held.load(SeqCst)
    }

    pub(super) fn held_by_users(&self) -> impl Iterator<Item = (Box<str>, usize)> {
        let users = self.users.all().into_iter().map(|(name, held)| (name, held.load(SeqCst)));
        users.chain([(Box::default(), self.held_without_user.load(SeqCst))])
    }
}

/// How much a tenant and one of its users hold. The larger tenant sorts later, and within a tenant the larger user.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Holding {
    /// What the whole tenant holds.
    pub tenant: usize,
    /// What the user holds.
    pub user: usize,
}

/// The use of a [`Budget`] by one user of one tenant. Reservations count towards both.
#[derive(Clone)]
pub struct Share {
    tenant: Arc<TenantAccount>,
    user: Option<Arc<AtomicUsize>>,
}

impl Share {
    pub(super) fn new(tenant: Arc<TenantAccount>) -> Self {
        Self { tenant, user: None }
    }

    /// The share of a user of the same tenant. The empty string stands for the work that has no user.
    #[must_use]
    pub fn of_user(&self, user: &str) -> Self {
        let account = (!user.is_empty()).then(|| self.tenant.users.get_or_insert_with(user, AtomicUsize::default));
        Self { tenant: self.tenant.clone(), user: account }
    }

    /// The budget that this is a share of.
    pub fn budget(&self) -> &Budget {
        &self.tenant.budget
    }

    /// What the tenant and the user hold now.
    pub fn holding(&self) -> Holding {
        Holding { tenant: self.tenant.held(), user: self.held_by_user().load(SeqCst) }
    }

    /// Starts an empty reservation. [`Reservation::add`] makes it grow.
    pub fn reserve(&self) -> Reservation {
        Reservation { share: self.clone(), amount: AtomicUsize::new(0) }
    }

    /// Reserves an amount at once.
    ///
    /// # Errors
    /// There is no room for this holder.
    pub fn try_take(&self, amount: usize) -> Result<Reservation, BudgetExceeded> {
        let reservation = self.reserve();
        reservation.add(amount)?;
        Ok(reservation)
    }

    /// Checks that an amount could be reserved now, and reserves nothing.
    ///
    /// # Errors
    /// There is no room for this holder.
    pub fn ensure_room(&self, amount: usize) -> Result<(), BudgetExceeded> {
        let budget = self.budget();
        if budget.admits(budget.used(), self.holding(), amount) { Ok(()) } else { Err(self.refusal()) }
    }

    /// Whether it is fair to take something away from this holder so that `other` finds room: it is in a larger tenant,
    /// or is a larger user of the same one. It has to be larger by more than one, or the two would evict each other in
    /// turn.
    pub fn yields_to(&self, other: &Self) -> bool {
        let (own, others) = (self.holding(), other.holding());
        if Arc::ptr_eq(&self.tenant, &other.tenant) {
            own.user > others.user + 1
        } else {
            own.tenant > others.tenant + 1
        }
    }

    /// A number that only the shares of this user have, for as long as one of them exists.
    pub(super) fn account_id(&self) -> usize {
        std::ptr::from_ref(self.held_by_user()).addr()
    }

    fn held_by_user(&self) -> &AtomicUsize {
        self.user.as_deref().unwrap_or(&self.tenant.held_without_user)
    }

    fn refusal(&self) -> BudgetExceeded {
        let budget = self.budget();
        let holding = self.holding();
        let (holder, held) = if self.user.is_some() && 2 * holding.user > holding.tenant {
            (Holder::User, holding.user)
        } else if holding.tenant > 0 {
            (Holder::Tenant, holding.tenant)
        } else {
            (Holder::Everyone, budget.used())
        };
        BudgetExceeded { holder, held, limit: budget.limit }
    }
}

/// A guard for an amount that is taken from a [`Share`]. Dropping it gives the amount back.
pub struct Reservation {
    share: Share,
    amount: AtomicUsize,
}

impl Reservation {
    /// The share that this is taken from.
    pub fn share(&self) -> &Share {
        &self.share
    }

    /// Adds to the reservation.
    ///
    /// # Errors
    /// There is no room for this holder. Nothing is added then.
    pub fn add(&self, amount: usize) -> Result<(), BudgetExceeded> {
        let budget = self.share.budget();
        self.add_if(amount, |used| budget.admits(used, self.share.holding(), amount))
    }

    /// Adds an amount that is already in use, and so cannot be refused. The budget may be overdrawn afterwards.
    pub fn force(&self, amount: usize) {
        let _ = self.add_if(amount, |_| true);
    }

    /// Adds to the reservation if `has_room` accepts the budget's total before the addition.
    fn add_if(&self, amount: usize, has_room: impl Fn(usize) -> bool) -> Result<(), BudgetExceeded> {
        let share = &self.share;
        let added = share.budget().used.fetch_update(SeqCst, SeqCst, |used| has_room(used).then(|| used + amount));
        added.map_err(|_| share.refusal())?;

        share.tenant.held.fetch_add(amount, SeqCst);
        share.held_by_user().fetch_add(amount, SeqCst);
        self.amount.fetch_add(amount, SeqCst);
        Ok(())
    }

    /// Moves the whole amount to a new reservation.
    pub(super) fn split_off(&self) -> Self {
        Self { share: self.share.clone(), amount: AtomicUsize::new(self.amount.swap(0, SeqCst)) }
    }

    /// Gives the whole amount back to the budget. The reservation can grow again afterwards.
    pub fn release(&self) {
        self.reduce(usize::MAX);
    }

    /// Gives up to this much back to the budget.
    pub fn reduce(&self, amount: usize) {
        let (Ok(before) | Err(before)) =
            self.amount.fetch_update(SeqCst, SeqCst, |held| Some(held.saturating_sub(amount)));
        let amount = amount.min(before);
        if amount == 0 {
            return;
        }
        let budget = self.share.budget();
        self.share.held_by_user().fetch_sub(amount, SeqCst);
        self.share.tenant.held.fetch_sub(amount, SeqCst);
        budget.used.fetch_sub(amount, SeqCst);
        budget.waiters.serve();
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.release();
    }
}
