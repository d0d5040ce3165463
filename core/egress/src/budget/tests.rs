use std::{iter, pin::pin};

use futures_util::FutureExt;

use super::*;

fn take_all(share: &Share) -> Vec<Reservation> {
    iter::from_fn(|| share.try_take(1).ok()).collect()
}

#[test]
fn one_holder_may_use_three_quarters() {
    assert_eq!(take_all(&Budget::new(1000).share("acme")).len(), 750);
}

#[test]
fn a_tenants_many_users_may_use_seven_eighths() {
    let acme = Budget::new(1000).share("acme");
    let taken: Vec<_> = (0..1000).filter_map(|user| acme.of_user(&user.to_string()).try_take(1).ok()).collect();
    assert_eq!(taken.len(), 875);
}

#[test]
fn a_quiet_user_finds_room_beside_five_greedy_ones() {
    let acme = Budget::new(1000).share("acme");
    let _greedy = ["a", "b", "c", "d", "e"].map(|user| take_all(&acme.of_user(user)));
    assert!(acme.of_user("quiet").try_take(1).is_ok());
    assert!(acme.try_take(1).is_ok());
}

#[test]
fn a_quiet_tenant_finds_room_beside_ten_greedy_ones() {
    let budget = Budget::new(1000);
    let _greedy: Vec<_> = (0..10).map(|tenant| take_all(&budget.share(&tenant.to_string()))).collect();
    assert!(budget.share("quiet").try_take(1).is_ok());
}

#[test]
fn a_greedy_user_of_a_small_tenant_leaves_room_for_its_other_users() {
    let budget = Budget::new(1000);
    let large = budget.share("large");
    let _many_users: Vec<_> = (0..1000).map(|user| large.of_user(&user.to_string()).try_take(1)).collect();
    let small = budget.share("small");
    let _greedy = take_all(&small.of_user("greedy"));
    assert!(small.of_user("quiet").try_take(1).is_ok());
}

#[test]
fn a_budget_of_one_can_be_used() {
    assert_eq!(take_all(&Budget::new(1).share("acme")).len(), 1);
}

#[test]
fn a_refusal_names_the_holder_that_has_too_much() {
    let budget = Budget::new(8);
    let refusal = |share: &Share, amount| share.ensure_room(amount).unwrap_err().to_string();
    let ann = budget.share("acme").of_user("ann");
    let held = take_all(&ann);
    assert_eq!(refusal(&ann, 1), "this user holds 6 of this node's 8");
    assert_eq!(refusal(&budget.share("acme"), 2), "this tenant holds 6 of this node's 8");
    assert_eq!(refusal(&budget.share("globex"), 3), "other work holds 6 of this node's 8");

    drop(held);
    assert_eq!((budget.used(), ann.holding()), (0, Holding { tenant: 0, user: 0 }));
}

#[test]
fn a_forced_amount_counts_against_later_ones() {
    let acme = Budget::new(10).share("acme");
    let overdrawn = acme.reserve();
    overdrawn.force(11);
    assert!(acme.ensure_room(0).is_err());
}

#[test]
fn a_tenant_without_room_is_listed_once() {
    let budget = Budget::new(80);
    let large = budget.share("large");
    let _many_users: Vec<_> = (0..80).map(|user| large.of_user(&user.to_string()).try_take(1)).collect();
    let _small = budget.share("small").try_take(1).unwrap();
    assert_eq!(budget.holders_without_room(), [("large".into(), None)]);
}

#[test]
fn a_user_without_room_is_listed_without_the_rest_of_the_tenant() {
    let budget = Budget::new(80);
    let _held = take_all(&budget.share("acme").of_user("ann"));
    assert_eq!(budget.holders_without_room(), [("acme".into(), Some("ann".into()))]);
}

#[test]
fn the_smallest_holder_is_served_first() {
    let budget = Budget::new(4);
    let [large, small] = ["large", "small"].map(|tenant| budget.share(tenant));
    let mut held = take_all(&large);
    let _last = budget.share("third").try_take(1).unwrap();

    let mut earlier = pin!(large.take(1));
    let mut later = pin!(small.take(1));
    assert!(earlier.as_mut().now_or_never().is_none() && later.as_mut().now_or_never().is_none());
    held.pop();
    assert!(earlier.now_or_never().is_none());
    assert!(later.now_or_never().is_some());
}

#[test]
fn equal_holders_are_served_in_the_order_in_which_they_came() {
    let budget = Budget::new(1);
    let shares = ["a", "b", "c"].map(|tenant| budget.share(tenant));
    let mut held = budget.share("first").try_take(1).unwrap();
    let mut waiting = shares.each_ref().map(|share| Box::pin(share.take(1)));
    assert!(waiting.iter_mut().all(|waiter| waiter.now_or_never().is_none()));

    for waiter in waiting {
        drop(held);
        held = waiter.now_or_never().expect("it is this waiter's turn");
    }
}

#[test]
fn a_waiter_that_leaves_after_it_was_served_passes_its_turn_on() {
    let budget = Budget::new(1);
    let acme = budget.share("acme");
    let held = acme.try_take(1).unwrap();
    let [mut leaves, mut stays] = [(); 2].map(|()| Box::pin(acme.take(1)));
    assert!(leaves.as_mut().now_or_never().is_none() && stays.as_mut().now_or_never().is_none());

    drop(held);
    drop(leaves);
    assert!(stays.now_or_never().is_some());
    assert_eq!(budget.used(), 0);
}

/// Opens streams until one is refused, and closes those of `streams` that are evicted meanwhile.
fn open_streams(share: &Share, streams: &mut Vec<(Reservation, futures_util::future::BoxFuture<'static, ()>)>) {
    while let Ok(reservation) = share.take_or_evict() {
        streams.push((reservation, share.offer_for_eviction().evicted().boxed()));
        streams.retain_mut(|(_, evicted)| evicted.now_or_never().is_none());
    }
}

#[test]
fn greedy_holders_of_streams_end_with_equal_parts() {
    let budget = Budget::new(1000);
    let shares = [budget.share("acme").of_user("ann"), budget.share("acme").of_user("bob"), budget.share("globex")];
    let mut streams = Vec::new();
    for share in &shares {
        open_streams(share, &mut streams);
    }

    let [ann, bob, globex] = shares.map(|share| share.holding());
    assert!(ann.user.abs_diff(bob.user) <= 1, "{ann:?} {bob:?}");
    assert!(ann.tenant.abs_diff(globex.tenant) <= 1, "{ann:?} {globex:?}");
}

#[test]
fn any_number_of_greedy_holders_of_streams_leave_room() {
    let budget = Budget::new(200);
    let mut streams = Vec::new();
    for tenant in 0..50 {
        open_streams(&budget.share(&tenant.to_string()), &mut streams);
    }
    assert!(budget.share("quiet").take_or_evict().is_ok());
}
