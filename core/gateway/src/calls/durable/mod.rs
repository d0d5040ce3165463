//! Durable calls: the work queue in the table `calls`.
//!
//! A call's row is committed (`new_call`, `groups`) before the call is sent. Whoever sends it holds a lease on that row. A row
//! without a live lease is claimed by a worker (`takeover`), which checks it again (`waiting`) and sends it.
//!
//! Locks are always taken in this order: the call, its actions, its run.

mod answers;
mod groups;
mod new_call;
mod placement;
mod questions;
mod store;
mod takeover;
mod transitions;
mod waiting;

pub(super) use self::{
    groups::Groups,
    store::{
        CallRow, KeyHolder, delete_expired, delete_tenant, delete_user, free_key, get_within, history, key_holder,
        list, lock_own, prefer_ordered_scans, state, states,
    },
    takeover::TurnQueues,
};
pub(crate) use self::{
    new_call::NewDurableCall,
    placement::{AdmitCall, can_wait_for},
    store::{
        CLAIM, CallSize, CallState, RENEW_LEASES, amend, by_ids, bytes_of_runs, detach_from_run, error_of,
        fill_in_targets, lock, of_runs, sizes, unfinished_of_run,
    },
    transitions::Wakeups,
};
