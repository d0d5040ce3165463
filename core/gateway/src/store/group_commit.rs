//! Collects concurrent writes into groups, so that they share one transaction.
//!
//! A write that finds no group under way starts at once. The writes that arrive meanwhile form the next group. Only the
//! writes of one tenant and end user are grouped, so a group has the rows and the share of connections that each of its
//! members would have alone.

use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::timeout;

use crate::base::{Tasks, TenantId};

const MAX_GROUP_WRITES: usize = 256;
/// A larger write is a group of its own.
const MAX_GROUP_BYTES: usize = 1024 * 1024;
/// The next group does not wait longer than this for the one before it, which may be stuck behind a lock.
const MAX_WAIT: Duration = Duration::from_millis(10);

/// A tenant, and its end user if there is one.
type Owner = (TenantId, Option<Arc<str>>);

/// The writes that wait, each with its size. An owner is listed for as long as a task starts its groups.
type Queues<T> = Mutex<HashMap<Owner, VecDeque<(T, usize)>>>;

pub(crate) struct GroupCommit<T> {
    queues: Arc<Queues<T>>,
    tasks: Tasks,
}

impl<T: Send + 'static> GroupCommit<T> {
    pub(crate) fn new(tasks: Tasks) -> Self {
        Self { queues: Arc::default(), tasks }
    }

    /// Queues a write. `commit` stores a group, and has to be the same function for every write.
    pub(crate) fn add<F>(&self, owner: Owner, write: T, bytes: usize, commit: impl Fn(Vec<T>) -> F + Send + 'static)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let owner = match self.queues.lock().entry(owner) {
            Entry::Occupied(mut queue) => return queue.get_mut().push_back((write, bytes)),
            Entry::Vacant(place) => place.insert_entry([(write, bytes)].into()).key().clone(),
        };
        let (queues, tasks) = (self.queues.clone(), self.tasks.clone());
        self.tasks.spawn(async move {
            while let Some(group) = next_group(&queues, &owner) {
                let _ = timeout(MAX_WAIT, tasks.spawn(commit(group))).await;
            }
        });
    }
}

/// Takes the oldest writes. If there are none, it removes the owner's queue.
fn next_group<T>(queues: &Queues<T>, owner: &Owner) -> Option<Vec<T>> {
    let mut queues = queues.lock();
    let queue = queues.get_mut(owner)?;
    let Some((first, mut bytes)) = queue.pop_front() else {
        queues.remove(owner);
        return None;
    };

    let mut group = vec![first];
    while group.len() < MAX_GROUP_WRITES
        && let Some((write, size)) = queue.pop_front_if(|(_, size)| bytes + *size <= MAX_GROUP_BYTES)
    {
        bytes += size;
        group.push(write);
    }
    Some(group)
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, sleep};

    use super::*;

    /// Each write is its user, its size, and the millisecond at which it arrives. Returns when each group began, and its
    /// writes' places.
    async fn groups(writes: &[(&str, usize, u64)], commit_millis: u64) -> Vec<(u128, Vec<usize>)> {
        let (tasks, began) = (Tasks::default(), Instant::now());
        let commits = GroupCommit::new(tasks.clone());
        let seen = Arc::new(Mutex::new(Vec::new()));
        for (place, &(user, bytes, at)) in writes.iter().enumerate() {
            if began.elapsed() < Duration::from_millis(at) {
                tokio::time::sleep_until(began + Duration::from_millis(at)).await;
            }
            let seen = seen.clone();
            commits.add(("ten_1".into(), Some(user.into())), place, bytes, move |group| {
                seen.lock().push((began.elapsed().as_millis(), group));
                sleep(Duration::from_millis(commit_millis))
            });
        }
        tasks.ended().await;
        assert!(commits.queues.lock().is_empty());
        seen.lock().clone()
    }

    #[tokio::test(start_paused = true)]
    async fn a_lone_write_starts_at_once_and_those_behind_it_go_together() {
        let writes = [("ann", 1, 0), ("ann", 1, 1), ("ann", 1, 2), ("ann", 1, 100)];
        assert_eq!(groups(&writes, 5).await, [(0, vec![0]), (5, vec![1, 2]), (100, vec![3])]);
    }

    #[tokio::test(start_paused = true)]
    async fn another_users_write_neither_waits_nor_joins() {
        let writes = [("ann", 1, 0), ("ann", 1, 1), ("bob", 1, 1)];
        assert_eq!(groups(&writes, 5).await, [(0, vec![0]), (1, vec![2]), (5, vec![1])]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_stuck_group_does_not_hold_up_the_next() {
        assert_eq!(groups(&[("ann", 1, 0), ("ann", 1, 1)], 8000).await, [(0, vec![0]), (10, vec![1])]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_large_write_goes_alone() {
        let writes = [("ann", 1, 0), ("ann", 2 * MAX_GROUP_BYTES, 0), ("ann", 1, 0), ("ann", 1, 0)];
        assert_eq!(groups(&writes, 5).await, [(0, vec![0]), (5, vec![1]), (10, vec![2, 3])]);
    }
}
