//! How much of something may be in use at once.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// An amount, such as bytes of memory, that [`Claim`]s share.
#[derive(Debug)]
pub struct Budget {
    most: usize,
    used: AtomicUsize,
    /// The budget that this one is a share of.
    whole: Option<Arc<Self>>,
}

/// A [`Budget`] has no room.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("{} is full, at {most}", if *.is_share { "this tenant's share of the node" } else { "this node" })]
#[non_exhaustive]
pub struct Full {
    /// The size of the budget.
    pub most: usize,
    /// Whether it is a share of another.
    pub is_share: bool,
}

impl Budget {
    /// A budget of this size.
    pub fn new(most: usize) -> Arc<Self> {
        Arc::new(Self { most, used: AtomicUsize::new(0), whole: None })
    }

    /// A budget that may use up to half of this one.
    pub fn half(self: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self { most: self.most.div_ceil(2), used: AtomicUsize::new(0), whole: Some(self.clone()) })
    }

    /// How much is claimed.
    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// A claim that has nothing yet.
    pub fn claim(self: &Arc<Self>) -> Claim {
        Claim { budget: self.clone(), amount: AtomicUsize::new(0) }
    }

    fn with_wholes(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |budget| budget.whole.as_deref())
    }
}

/// A part of a [`Budget`], until it is dropped.
#[derive(Debug)]
pub struct Claim {
    budget: Arc<Budget>,
    amount: AtomicUsize,
}

impl Claim {
    /// Claims more.
    ///
    /// # Errors
    /// The budget is overdrawn. The amount counts all the same, since it may be in use already.
    pub fn add(&self, amount: usize) -> Result<(), Full> {
        self.amount.fetch_add(amount, Relaxed);
        let mut outcome = Ok(());
        for Budget { most, used, whole } in self.budget.with_wholes() {
            if used.fetch_add(amount, Relaxed) + amount > *most {
                outcome = outcome.and(Err(Full { most: *most, is_share: whole.is_some() }));
            }
        }
        outcome
    }

    /// An empty claim on the same budget.
    pub(crate) fn another(&self) -> Self {
        self.budget.claim()
    }

    /// Gives back all that it has.
    pub fn release(&self) {
        if let amount @ 1.. = self.amount.swap(0, Relaxed) {
            self.budget.with_wholes().for_each(|budget| _ = budget.used.fetch_sub(amount, Relaxed));
        }
    }
}

impl Drop for Claim {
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
        let [first, second, third] = [(); 3].map(|()| whole.half().claim());
        assert!(first.add(5).is_ok() && second.add(4).is_ok());
        assert_eq!(first.add(1).unwrap_err().to_string(), "this tenant's share of the node is full, at 5");
        assert_eq!(third.add(1).unwrap_err().to_string(), "this node is full, at 10");
        drop(first);
        assert_eq!(whole.used(), 5);
    }
}
