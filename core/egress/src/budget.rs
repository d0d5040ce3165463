//! Limits on how much of a resource, such as memory, may be in use at once.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// A limited amount of a resource, such as bytes of memory. Each user of the resource holds a [`Reservation`] on it.
#[derive(Debug)]
pub struct Budget {
    limit: usize,
    used: AtomicUsize,
    /// The larger budget that this one is a share of. What is reserved here also counts there.
    parent: Option<Arc<Self>>,
}

/// The error for a reservation that exceeds a [`Budget`].
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("{} is full, at {limit}", if *.is_share { "this tenant's share of the node" } else { "this node" })]
#[non_exhaustive]
pub struct BudgetExceeded {
    /// The limit of the budget that was exceeded.
    pub limit: usize,
    /// Whether that budget is a share of a larger one, as a tenant's is of the node's.
    pub is_share: bool,
}

impl Budget {
    /// A budget with this limit.
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0), parent: None })
    }

    /// A share of this budget with half its limit. Reservations on the share count against both.
    pub fn half(self: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self { limit: self.limit.div_ceil(2), used: AtomicUsize::new(0), parent: Some(self.clone()) })
    }

    /// The total of all reservations on this budget and on its shares.
    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// Starts an empty reservation on this budget. [`Reservation::add`] makes it grow.
    pub fn reserve(self: &Arc<Self>) -> Reservation {
        Reservation { budget: self.clone(), amount: AtomicUsize::new(0) }
    }

    fn self_and_ancestors(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |budget| budget.parent.as_deref())
    }
}

/// A guard for an amount that is taken from a [`Budget`]. Dropping it gives the amount back.
#[derive(Debug)]
pub struct Reservation {
    budget: Arc<Budget>,
    amount: AtomicUsize,
}

impl Reservation {
    /// Adds to the reservation.
    ///
    /// # Errors
    /// The budget, or one that it is a share of, is now over its limit. The amount is counted all the same, because the
    /// caller may be using it already.
    pub fn add(&self, amount: usize) -> Result<(), BudgetExceeded> {
        self.amount.fetch_add(amount, Relaxed);

        let mut outcome = Ok(());
        for budget in self.budget.self_and_ancestors() {
            let used = budget.used.fetch_add(amount, Relaxed) + amount;
            if used > budget.limit && outcome.is_ok() {
                outcome = Err(BudgetExceeded { limit: budget.limit, is_share: budget.parent.is_some() });
            }
        }
        outcome
    }

    /// An empty reservation on the same budget.
    pub(crate) fn sibling(&self) -> Self {
        self.budget.reserve()
    }

    /// Gives the whole amount back to the budget. The reservation can grow again afterwards.
    pub fn release(&self) {
        let amount = self.amount.swap(0, Relaxed);
        if amount == 0 {
            return;
        }
        for budget in self.budget.self_and_ancestors() {
            budget.used.fetch_sub(amount, Relaxed);
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.release();
    }
}

#[cfg(test)]
mod tests {
    use super::Budget;

    #[test]
    fn a_share_is_full_at_half_and_the_whole_when_its_shares_are() {
        let whole = Budget::new(10);
        let [first, second, third] = [(); 3].map(|()| whole.half().reserve());
        assert!(first.add(5).is_ok() && second.add(4).is_ok());
        assert_eq!(first.add(1).unwrap_err().to_string(), "this tenant's share of the node is full, at 5");
        assert_eq!(third.add(1).unwrap_err().to_string(), "this node is full, at 10");
        drop(first);
        assert_eq!(whole.used(), 5);
    }
}
