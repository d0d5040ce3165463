//! Picks the children that have to go: those of the tenant that holds the most, and in it of the user who does.

use std::{collections::HashMap, sync::Arc};

use super::{Demand, Entry, Ledger, Phase};
use crate::base::{Name, SessionId};

/// What a child's tenant holds, and what its user holds. Holdings are ordered by the tenant's part first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Holding {
    tenant: u64,
    user: u64,
}

/// A child that may be closed to make room for another.
pub(crate) struct Evictable {
    pub(crate) holding: Holding,
    /// Whether its holder has more than the asker will have with the new child.
    pub(crate) yields: bool,
}

/// The sums of one resource over the live children.
#[derive(Default)]
struct Sums<'a> {
    tenants: HashMap<&'a Option<Name>, u64>,
    users: HashMap<(&'a Option<Name>, &'a Option<Arc<str>>), u64>,
}

impl<'a> Sums<'a> {
    fn of(ledger: &'a Ledger, amount: impl Fn(&Entry) -> u64) -> Self {
        let mut sums = Self::default();
        for entry in ledger.live() {
            let Demand { tenant, user, .. } = &entry.demand;
            *sums.tenants.entry(tenant).or_default() += amount(entry);
            *sums.users.entry((tenant, user)).or_default() += amount(entry);
        }
        sums
    }

    fn holding_of(&self, demand: &'a Demand) -> Holding {
        Holding {
            tenant: self.tenants.get(&demand.tenant).copied().unwrap_or(0),
            user: self.users.get(&(&demand.tenant, &demand.user)).copied().unwrap_or(0),
        }
    }
}

impl Ledger {
    /// Nobody takes a child from a tenant, or in their own tenant from a user, who holds less than half as much.
    pub(in crate::children) fn evictable_for(&self, demand: &Demand) -> HashMap<SessionId, Evictable> {
        // Memory is counted in whole children of the usual size. Among users who have one each, the caller can then
        // pick the least recently used child, instead of one that happens to be a few pages larger.
        let sums = Sums::of(self, |entry| {
            let usual = self.expected(&entry.demand);
            (entry.usage.memory / usual).max(1) * usual
        });
        let own = sums.holding_of(demand);

        let if_evictable = |entry: &Entry| {
            let holding = sums.holding_of(&entry.demand);
            let is_neighbour = entry.demand.tenant == demand.tenant;
            let (theirs, ours) = if is_neighbour { (holding.user, own.user) } else { (holding.tenant, own.tenant) };
            let yields = theirs > ours + self.expected(demand);
            if theirs * 2 >= ours { Some((entry.session.clone()?, Evictable { holding, yields })) } else { None }
        };
        self.live().filter_map(if_evictable).collect()
    }

    /// The child to kill, if the children have grown until memory is about to run out.
    pub(in crate::children) fn victim_for_memory(&self) -> Option<u64> {
        let used: u64 = self.live().map(|entry| entry.usage.memory).sum();
        // The memory of a child that has just been killed still shows as used.
        let is_relief_coming =
            self.entries.values().any(|entry| entry.phase >= Phase::Closing && entry.why_killed.is_some());
        let is_critical = self.free.is_some_and(|free| free.is_critical()) && !is_relief_coming;
        if is_critical || self.max_memory.is_some_and(|max| used > max) {
            self.largest(|entry| entry.usage.memory)
        } else {
            None
        }
    }

    /// The child to kill, if the folders together are above their maximum.
    pub(in crate::children) fn victim_for_disk(&self) -> Option<u64> {
        if self.disk_in_use() > self.max_disk? { self.largest(|entry| entry.disk) } else { None }
    }

    fn largest(&self, amount: impl Fn(&Entry) -> u64) -> Option<u64> {
        let sums = Sums::of(self, &amount);
        let holders = self.entries.iter().filter(|(_, entry)| entry.is_live() && amount(entry) > 0);
        let (serial, _) = holders.max_by_key(|(_, entry)| (sums.holding_of(&entry.demand), amount(entry)))?;
        Some(*serial)
    }
}
