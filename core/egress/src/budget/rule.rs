//! The two rules of fair sharing: who finds room, and who makes room for whom.
//!
//! A [`Budget`](super::Budget) applies them to what it counts. They also apply to a resource that is measured instead,
//! such as the memory of child processes.

/// How much a tenant and one of its users hold. The larger tenant sorts later, and within a tenant the larger user. The
/// holder that sorts last is the first to lose something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[expect(clippy::exhaustive_structs, reason = "sharing has exactly these two levels")]
pub struct Holding {
    /// What the whole tenant holds.
    pub tenant: usize,
    /// What the user holds.
    pub user: usize,
}

/// What may be taken from a holder so that another finds room. Work in progress never may.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(clippy::exhaustive_enums, reason = "whoever evicts has to handle every case")]
pub enum Evictable {
    /// The holder has less than half as much as the one who asks.
    Nothing,
    /// What the holder has but is not using.
    Idle,
    /// Also what it uses only to listen. A listener asks again at once, so this needs a holder that has more than the
    /// one who asks will have. Otherwise the two would evict each other in turn.
    IdleOrListening,
}

impl Holding {
    /// How much of a resource with this `limit` has to stay free after this holder has taken more. It is the least of
    /// the three rows in the table at [`Budget`](super::Budget).
    pub fn headroom(self, limit: usize) -> usize {
        let for_anyone = limit.div_ceil(4);
        let for_a_small_user = limit.div_ceil(8) + self.user;
        let for_a_small_tenant = self.tenant + self.user;
        for_anyone.min(for_a_small_user).min(for_a_small_tenant)
    }

    /// What may be taken from this holder for `asking`, who wants `amount` more. Two tenants are compared as wholes,
    /// and two users of the same tenant by their own parts.
    pub fn evictable_for(self, asking: Self, is_same_tenant: bool, amount: usize) -> Evictable {
        let (held, held_by_asking) =
            if is_same_tenant { (self.user, asking.user) } else { (self.tenant, asking.tenant) };
        if held > held_by_asking + amount {
            Evictable::IdleOrListening
        } else if 2 * held >= held_by_asking {
            Evictable::Idle
        } else {
            Evictable::Nothing
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headroom_grows_with_the_holder_up_to_a_quarter() {
        let headroom = |tenant, user| Holding { tenant, user }.headroom(800);
        assert_eq!([headroom(0, 0), headroom(30, 10), headroom(600, 10), headroom(600, 600)], [0, 40, 110, 200]);
    }

    #[test]
    fn the_larger_a_tenant_is_the_more_can_be_taken_from_it() {
        let asking = Holding { tenant: 10, user: 0 };
        let evictable = [4, 5, 11, 12].map(|tenant| Holding { tenant, user: 1 }.evictable_for(asking, false, 1));
        assert_eq!(evictable, [Evictable::Nothing, Evictable::Idle, Evictable::Idle, Evictable::IdleOrListening]);
    }

    #[test]
    fn within_a_tenant_only_the_users_parts_are_compared() {
        let [small, large] = [1, 9].map(|user| Holding { tenant: 10, user });
        assert_eq!(small.evictable_for(large, true, 1), Evictable::Nothing);
        assert_eq!(large.evictable_for(small, true, 1), Evictable::IdleOrListening);
    }
}
