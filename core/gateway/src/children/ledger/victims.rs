//! Picks the children that have to go, to make room for a new one or because memory or disk space is running out.

use std::collections::HashMap;

use toolway_egress::{Evictable, Holding};

use super::{Demand, Entry, Ledger, Phase, holdings::Holdings};
use crate::base::SessionId;

/// A child that may be closed to make room for another, if its session is idle enough.
pub(crate) struct EvictionCandidate {
    pub(crate) holding: Holding,
    pub(crate) evictable: Evictable,
}

impl Ledger {
    /// The children that may be closed for the sake of `demand`, by their sessions.
    pub(in crate::children) fn evictable_for(&self, demand: &Demand) -> HashMap<SessionId, EvictionCandidate> {
        // Memory is counted in whole children of the usual size. Among users who have one each, the caller can then
        // pick the least recently used child, instead of one that happens to be a few pages larger.
        let holdings = Holdings::new(self, |entry| {
            let usual = self.expected(&entry.demand);
            (entry.usage.memory / usual).max(1) * usual
        });
        let (asking, wanted) = (holdings.of(demand), self.expected(demand) as usize);

        let candidate = |entry: &Entry| {
            let holding = holdings.of(&entry.demand);
            match holding.evictable_for(asking, entry.demand.tenant == demand.tenant, wanted) {
                Evictable::Nothing => None,
                evictable => Some((entry.session.clone()?, EvictionCandidate { holding, evictable })),
            }
        };
        self.live().filter_map(candidate).collect()
    }

    /// The child to kill, if the children have grown until memory is about to run out. It is an idle one if the
    /// rules of sharing allow that, and otherwise the one that has grown the most.
    pub(in crate::children) fn victim_for_memory(&self) -> Option<u64> {
        let used: u64 = self.live().map(|entry| entry.usage.memory).sum();
        // The memory of a child that has just been killed still shows as used.
        let is_relief_coming =
            self.entries.values().any(|entry| entry.phase >= Phase::Closing && entry.why_killed.is_some());
        let is_critical = self.free.is_some_and(|free| free.is_critical()) && !is_relief_coming;
        if !is_critical && self.max_memory.is_none_or(|max| used <= max) {
            return None;
        }

        // Whoever has outgrown what they were given is the cause. If nobody has, the memory has gone elsewhere.
        let cause =
            self.largest(Entry::growth, |_| true).or_else(|| self.largest(|entry| entry.usage.memory, |_| true))?;
        let growing = &self.get(cause)?.demand;
        let holdings = Holdings::new(self, |entry| entry.usage.memory);
        let may_go_instead = |entry: &Entry| {
            let is_same_tenant = entry.demand.tenant == growing.tenant;
            let evictable = holdings.of(&entry.demand).evictable_for(holdings.of(growing), is_same_tenant, 0);
            entry.is_idle() && evictable != Evictable::Nothing
        };
        self.largest(|entry| entry.usage.memory, may_go_instead).or(Some(cause))
    }

    /// The child to kill, if the folders together are above their maximum.
    pub(in crate::children) fn victim_for_disk(&self) -> Option<u64> {
        if self.disk_in_use() > self.max_disk? { self.largest(|entry| entry.disk, |_| true) } else { None }
    }

    /// Among the eligible children: the largest one of the largest holder.
    fn largest(&self, amount: impl Fn(&Entry) -> u64, is_eligible: impl Fn(&Entry) -> bool) -> Option<u64> {
        let holdings = Holdings::new(self, &amount);
        let holders =
            self.entries.iter().filter(|(_, entry)| entry.is_live() && amount(entry) > 0 && is_eligible(entry));
        let (serial, _) = holders.max_by_key(|(_, entry)| (holdings.of(&entry.demand), amount(entry)))?;
        Some(*serial)
    }
}
