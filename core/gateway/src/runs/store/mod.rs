//! The SQL for the tables `runs` and `run_events`.
//!
//! The column `mark` holds the visibility tag of the caller that started the run. The column `wakes` counts the changes
//! to the run's calls and actions, so that a worker which parks the run can tell whether it has missed one.

mod events;
mod queue;
mod read;
mod write;

pub(crate) use self::queue::{CLAIM, RENEW_LEASES, wake};
pub(super) use self::{
    events::{NewEvent, append, count_events, entries, events_after},
    queue::{COUNT_UNDER_WAY, claimed, release, request_cancel, request_cancel_of_user, save_summary, wake_count},
    read::{RunHeader, chain, get, key_holder, list, predecessor, required_tag, status, stored_request, successor},
    write::{NewRow, delete, delete_expired, delete_tenant, delete_user, insert},
};
