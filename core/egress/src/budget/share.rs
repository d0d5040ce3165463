//! What a tenant and its users hold of a budget, and the reservations that make it up.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use super::{Budget, BudgetExceeded, Evictable, Holder, Holding};
use crate::WeakMap;

/// Accounts by name. An account lives for as long as a [`Share`] or a [`Reservation`] refers to it.
pub(super) type Accounts<T> = WeakMap<String, T>;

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

    pub(super) fn held_by_users(&self) -> impl Iterator<Item = (String, usize)> {
        let users = self.users.entries().into_iter().map(|(name, held)| (name, held.load(SeqCst)));
        users.chain([(String::new(), self.held_without_user.load(SeqCst))])
    }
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

    /// What may be taken from this holder so that `asking` finds room for one more unit.
    pub fn evictable_for(&self, asking: &Self) -> Evictable {
        self.holding().evictable_for(asking.holding(), Arc::ptr_eq(&self.tenant, &asking.tenant), 1)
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

    /// Makes the reservation grow or shrink to this amount.
    ///
    /// # Errors
    /// It would have to grow, and there is no room for this holder. It stays as it is then.
    pub fn resize(&self, amount: usize) -> Result<(), BudgetExceeded> {
        let held = self.amount.load(SeqCst);
        if amount > held {
            return self.add(amount - held);
        }
        self.reduce(held - amount);
        Ok(())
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
