//! The holders that wait for room in a budget.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Reservation, Share};

#[derive(Default)]
pub(super) struct Waiters {
    /// For each user's account, its waiters by their tickets.
    queues: Mutex<HashMap<usize, BTreeMap<u64, Arc<Waiter>>>>,
    /// Whether `queues` has any, so that a release usually takes no lock.
    has_any: AtomicBool,
    next_ticket: AtomicU64,
}

struct Waiter {
    /// Empty until the waiter is served.
    reservation: Reservation,
    amount: usize,
    served: Notify,
}

impl Waiters {
    /// Gives room to as many waiters as fit: the smallest holder first, and among equals the one that came first.
    pub(super) fn serve(&self) {
        if !self.has_any.load(SeqCst) {
            return;
        }
        let mut queues = self.queues.lock();
        loop {
            let firsts = queues.values().filter_map(BTreeMap::first_key_value);
            let fitting = firsts.filter(|(_, waiter)| waiter.reservation.share().ensure_room(waiter.amount).is_ok());
            let smallest = fitting.min_by_key(|(ticket, waiter)| (waiter.reservation.share().holding(), **ticket));
            let Some((&ticket, waiter)) = smallest else { return };

            // A holder that did not wait may have taken the room since the check.
            if waiter.reservation.add(waiter.amount).is_ok() {
                waiter.served.notify_one();
                let account = waiter.reservation.share().account_id();
                self.remove(&mut queues, account, ticket);
            }
        }
    }

    pub(super) fn count(&self) -> usize {
        self.queues.lock().values().map(BTreeMap::len).sum()
    }

    fn remove(&self, queues: &mut HashMap<usize, BTreeMap<u64, Arc<Waiter>>>, account: usize, ticket: u64) {
        let Some(queue) = queues.get_mut(&account) else { return };
        queue.remove(&ticket);
        if queue.is_empty() {
            queues.remove(&account);
            self.has_any.store(!queues.is_empty(), SeqCst);
        }
    }
}

/// A waiter's place in its queue. Dropping it leaves the queue.
///
/// It keeps the waiter alive until then, so a waiter's reservation is never released while the queues are locked.
struct Place {
    waiter: Arc<Waiter>,
    ticket: u64,
}

impl Drop for Place {
    fn drop(&mut self) {
        let share = self.waiter.reservation.share();
        let waiters = &share.budget().waiters;
        waiters.remove(&mut waiters.queues.lock(), share.account_id(), self.ticket);
        // The next in this queue may want less.
        waiters.serve();
    }
}

impl Share {
    /// Reserves an amount, and waits until there is room for this holder. It is safe to cancel.
    ///
    /// It waits for ever if the amount is more than the budget's limit, so the caller sets a deadline or checks that.
    pub async fn take(&self, amount: usize) -> Reservation {
        if let Ok(reservation) = self.try_take(amount) {
            return reservation;
        }

        let waiters = &self.budget().waiters;
        let waiter = Arc::new(Waiter { reservation: self.reserve(), amount, served: Notify::new() });
        let place = Place { waiter, ticket: waiters.next_ticket.fetch_add(1, SeqCst) };
        {
            let mut queues = waiters.queues.lock();
            queues.entry(self.account_id()).or_default().insert(place.ticket, place.waiter.clone());
            waiters.has_any.store(true, SeqCst);
        }
        // Room may have been freed just before this waiter joined.
        waiters.serve();

        place.waiter.served.notified().await;
        place.waiter.reservation.split_off()
    }
}
