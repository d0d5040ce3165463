//! Caps the number of listeners on this node. One tenant may have half of them.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::base::{Code, Counts, Error, Result, TenantId};

const MAX_LISTENERS: usize = 8192;
const MAX_PER_TENANT: usize = MAX_LISTENERS / 2;

#[derive(Clone, Default)]
pub(super) struct ListenerSlots(Arc<Mutex<Counts<TenantId>>>);

/// Counts as one of its tenant's listeners until it is dropped.
pub(super) struct ListenerSlot {
    slots: ListenerSlots,
    tenant: TenantId,
}

impl ListenerSlots {
    pub(super) fn acquire(&self, tenant: &TenantId) -> Result<ListenerSlot> {
        let full = |what: &str, max: usize| Error::new(Code::Overloaded, format!("{what} is full, at {max} listeners"));

        let mut counts = self.0.lock();
        if counts.of(tenant) >= MAX_PER_TENANT {
            return Err(full("this tenant's share of the node", MAX_PER_TENANT));
        }
        if counts.iter().map(|(_, count)| count).sum::<usize>() >= MAX_LISTENERS {
            return Err(full("this node", MAX_LISTENERS));
        }
        counts.add(tenant.clone());
        Ok(ListenerSlot { slots: self.clone(), tenant: tenant.clone() })
    }
}

impl Drop for ListenerSlot {
    fn drop(&mut self) {
        self.slots.0.lock().remove(self.tenant.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_gets_half_of_the_slots_and_gives_them_back() {
        let slots = ListenerSlots::default();
        let take_all = |tenant: &str| std::iter::from_fn(|| slots.acquire(&tenant.into()).ok()).collect::<Vec<_>>();
        let taken = ["a", "b", "c"].map(take_all);
        assert_eq!(taken.each_ref().map(Vec::len), [4096, 4096, 0]);
        drop(taken);
        assert_eq!(slots.0.lock().iter().count(), 0);
    }
}
