//! The SQL for the tables `calls` and `result_parts`.

mod finish;
mod history;
mod queue;
mod read;
mod retention;
mod sizes;
mod state;
mod write;

pub(super) use self::{
    finish::{Ending, ensure_ended, finish},
    queue::{arguments_length, hand_over, release_unsent, request_cancel, unfinished},
    write::{NewRow, insert, set_status},
};
pub(in crate::calls) use self::{
    history::history,
    queue::lock_own,
    read::{CallRow, KeyHolder, get_within, key_holder, list, prefer_ordered_scans},
    retention::{delete_expired, delete_tenant, delete_user},
    state::{state, states},
    write::free_key,
};
pub(crate) use self::{
    queue::{CLAIM, RENEW_LEASES, lock},
    read::{by_ids, error_of, of_runs, unfinished_of_run},
    retention::detach_from_run,
    sizes::{CallSize, bytes_of_runs, sizes},
    state::CallState,
    write::{amend, fill_in_targets},
};
