//! The SQL for the tables `runs` and `run_events`.
//!
//! The column `mark` holds the visibility tag of the caller that started the run. The column `wakes` counts the changes
//! to the run's calls and actions, so that a worker which parks the run can tell whether it has missed one.

mod conversations;
mod events;
mod queue;
mod read;
mod request;
mod state;
mod transcripts;
mod write;

pub(super) use self::{
    conversations::{conversations, has_hidden_run, has_unfinished_run, latest_run, latest_runs, share_conversation},
    events::{
        NewEvent, append, count_events, event_sizes, events_between, for_each_entry, has_discarded_turn, save_step,
        start_entry, start_entry_bytes, turn_texts,
    },
    queue::{COUNT_UNDER_WAY, claimed, release, request_cancel, request_cancel_of_user, summary, wake_count},
    read::{
        RunHeader, get, key_digests, key_holder, list, predecessor, read, required_tag, size, status, successor,
        without_payloads,
    },
    request::request,
    state::states,
    transcripts::{ChainLink, chain, chain_bytes, for_each_transcript, save_transcript},
    write::{NewRow, delete, delete_expired, delete_tenant, delete_user, insert},
};
pub(crate) use self::{
    queue::{CLAIM, RENEW_LEASES, wake},
    state::RunState,
};
