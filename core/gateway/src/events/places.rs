//! How many listeners a node has, and how many of them each tenant.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{Code, Error, Result, counts::Counts, tenants::TenantId};

const MAX_LISTENERS: usize = 8192;

#[derive(Clone, Default)]
pub(crate) struct Listeners(Arc<Mutex<Counts<TenantId>>>);

/// It is given back when it is dropped.
pub(super) struct Place(Listeners, TenantId);

impl Listeners {
    pub(super) fn take_place(&self, tenant: &TenantId) -> Result<Place> {
        let mut counts = self.0.lock();
        let (holder, most) = match counts.of(tenant) {
            own if own >= MAX_LISTENERS / 2 => ("this tenant's share of the node", MAX_LISTENERS / 2),
            _ if counts.iter().map(|(_, count)| count).sum::<usize>() >= MAX_LISTENERS => ("this node", MAX_LISTENERS),
            _ => {
                counts.add(tenant.clone());
                return Ok(Place(self.clone(), tenant.clone()));
            }
        };
        Err(Error::new(Code::Overloaded, format!("{holder} is full, at {most} listeners")))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.0.lock().remove(self.1.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_gets_half_of_the_places_and_gives_them_back() {
        let listeners = Listeners::default();
        let take_all = |tenant: &str| {
            let tenant = serde_json::from_value(tenant.into()).unwrap();
            std::iter::from_fn(|| listeners.take_place(&tenant).ok()).collect::<Vec<_>>()
        };
        let taken = ["a", "b", "c"].map(take_all);
        assert_eq!(taken.each_ref().map(Vec::len), [4096, 4096, 0]);
        drop(taken);
        assert_eq!(listeners.0.lock().iter().count(), 0);
    }
}
