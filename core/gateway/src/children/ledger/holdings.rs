//! Sums up what each tenant and user holds, for the node's rules of fair sharing.

use std::{collections::HashMap, sync::Arc};

use toolway_egress::Holding;

use super::{Demand, Entry, Ledger};
use crate::base::Name;

/// The sums of one resource over the live children.
#[derive(Default)]
pub(super) struct Holdings<'a> {
    tenants: HashMap<&'a Option<Name>, u64>,
    users: HashMap<(&'a Option<Name>, &'a Option<Arc<str>>), u64>,
}

impl<'a> Holdings<'a> {
    pub(super) fn new(ledger: &'a Ledger, amount: impl Fn(&Entry) -> u64) -> Self {
        let mut sums = Self::default();
        for entry in ledger.live() {
            let Demand { tenant, user, .. } = &entry.demand;
            *sums.tenants.entry(tenant).or_default() += amount(entry);
            *sums.users.entry((tenant, user)).or_default() += amount(entry);
        }
        sums
    }

    pub(super) fn of(&self, demand: &'a Demand) -> Holding {
        let or_zero = |sum: Option<&u64>| sum.map_or(0, |sum| *sum as usize);
        Holding {
            tenant: or_zero(self.tenants.get(&demand.tenant)),
            user: or_zero(self.users.get(&(&demand.tenant, &demand.user))),
        }
    }

    pub(super) fn total(&self) -> u64 {
        self.tenants.values().sum()
    }
}
