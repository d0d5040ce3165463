//! Packs calls that are alike into one row, and takes such a row apart again.
//!
//! Most of what a row costs Postgres is the row itself and its three index entries. So under load, successful calls that
//! differ only in their ids and times share a row. It is the row of the newest, with the others in `earlier_calls`. Every
//! filter, retention and erasure then apply to all of them alike.
//!
//! The calls of a row were all made within one [`SLOT`], so whoever looks for a call reads no further than its end.

use ahash::HashMap;
use chrono::{DateTime, DurationRound, TimeDelta, Utc};

use super::batch::LoggedCall;
use crate::{
    base::{CallId, Result, json},
    calls::Call,
};

/// A day is a whole number of slots, so a row's calls all belong to the same partition.
const SLOT: TimeDelta = TimeDelta::milliseconds(250);
/// A page of a list reads at most this many times the calls that it shows.
const MAX_CALLS_PER_ROW: usize = 64;
/// A tenant with fewer calls in a batch costs little, and gets a row for each.
const MIN_CALLS_TO_PACK: usize = 32;

/// An item of `earlier_calls`: the call's id, its request's and its trace's, and when it ended, in microseconds.
type EarlierCall<Text> = (Text, Option<Text>, Option<Text>, i64);

pub(super) struct PackedRow<'a> {
    pub(super) call: LoggedCall<'a>,
    pub(super) call_count: i16,
    pub(super) earlier_calls: Option<String>,
}

/// The end of the slot that has this time.
pub(super) fn slot_end(time: DateTime<Utc>) -> DateTime<Utc> {
    time.duration_trunc(SLOT).map_or(time, |start| start + SLOT)
}

/// The rows for one batch, without the calls that `is_erased` names.
///
/// A batch gives the same rows each time, so writing it twice adds nothing. An erasure in between takes only a user's
/// oldest calls, and so leaves each row's id as it was or takes the whole row.
pub(super) fn pack<'a>(calls: Vec<LoggedCall<'a>>, is_erased: impl Fn(&LoggedCall) -> bool) -> Vec<PackedRow<'a>> {
    let is_busy = calls.len() >= MIN_CALLS_TO_PACK;
    let mut rows = Vec::new();
    let mut open_packs = HashMap::<_, Vec<_>>::default();
    for call in calls {
        if !(is_busy && call.may_be_packed) {
            rows.extend(row_of(vec![call], &is_erased));
            continue;
        }
        let slot = call.created_at.timestamp_millis() / SLOT.num_milliseconds();
        // Usage counts a row's calls on the day on which its own call ended.
        let times = (slot, call.finished_at.date_naive());
        let names = [call.user, call.server, call.tool, call.source_server, call.source_tool, call.rules, call.key_id];
        let pack = open_packs.entry((times, names)).or_default();
        pack.push(call);
        if pack.len() == MAX_CALLS_PER_ROW {
            rows.extend(row_of(std::mem::take(pack), &is_erased));
        }
    }
    rows.extend(open_packs.into_values().filter_map(|pack| row_of(pack, &is_erased)));
    rows
}

fn row_of<'a>(mut calls: Vec<LoggedCall<'a>>, is_erased: impl Fn(&LoggedCall) -> bool) -> Option<PackedRow<'a>> {
    calls.retain(|call| !is_erased(call));
    let call_count = calls.len() as i16;
    let newest = (0..calls.len()).max_by_key(|place| calls[*place].id)?;
    let call = calls.swap_remove(newest);

    let if_any = |text: &'a str| (!text.is_empty()).then_some(text);
    let item = |call: &LoggedCall<'a>| -> EarlierCall<&str> {
        (call.id, if_any(call.request_id), if_any(call.trace_id), call.finished_at.timestamp_micros())
    };
    let earlier_calls = (!calls.is_empty()).then(|| json::to_text(&calls.iter().map(item).collect::<Vec<_>>()));
    Some(PackedRow { call, call_count, earlier_calls })
}

/// All calls of a row: its own, and those in its `earlier_calls`.
pub(super) fn unpack(call: Call, earlier_calls: Option<&str>) -> Result<Vec<Call>> {
    let earlier: Vec<EarlierCall<String>> = json::from_stored(earlier_calls.unwrap_or("[]").as_bytes(), "call")?;
    let earlier = earlier.into_iter().map(|(id, request_id, trace_id, finished_at)| {
        let id = CallId::from(id.as_str());
        let created_at = id.time().unwrap_or(call.created_at);
        let finished_at = DateTime::from_timestamp_micros(finished_at);
        Call { id, request_id, trace_id, created_at, finished_at, ..call.clone() }
    });
    let mut calls: Vec<_> = earlier.collect();
    calls.push(call);
    Ok(calls)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{base::TenantId, calls::CallStatus};

    /// The ids and counts of the rows for calls that were made a millisecond apart.
    fn rows(count: i64, edit: fn(i64, &mut LoggedCall), erased_until: i64) -> Vec<(i64, i16)> {
        let tenant = TenantId::from("ten_1");
        let ids: Vec<_> = (0..count).map(|number| format!("{number:04}")).collect();
        let calls = (0..).zip(&ids).map(|(number, id)| {
            let time = DateTime::from_timestamp_millis(number).unwrap();
            let mut call = LoggedCall {
                tenant: &tenant,
                id,
                user: "",
                server: "crm",
                tool: "find",
                source_server: "",
                source_tool: "",
                rules: "",
                request_id: "",
                key_id: "",
                trace_id: "",
                status: CallStatus::Succeeded,
                created_at: time,
                finished_at: time,
                payloads: None,
                may_be_packed: true,
            };
            edit(number, &mut call);
            call
        });
        let rows = pack(calls.collect(), |call| call.created_at.timestamp_millis() < erased_until);
        let mut rows: Vec<_> = rows.iter().map(|row| (row.call.id.parse().unwrap(), row.call_count)).collect();
        rows.sort_unstable();
        rows
    }

    #[test]
    fn a_few_calls_get_a_row_each() {
        assert_eq!(rows(3, |_, _| {}, 0), [(0, 1), (1, 1), (2, 1)]);
    }

    #[test]
    fn a_row_ends_when_it_is_full_and_with_its_slot() {
        assert_eq!(rows(260, |_, _| {}, 0), [(63, 64), (127, 64), (191, 64), (249, 58), (259, 10)]);
    }

    #[test]
    fn a_call_that_differs_in_anything_else_gets_another_row() {
        let edit: fn(i64, &mut LoggedCall) = |number, call| match number {
            0 => call.user = "x",
            1 => call.server = "x",
            2 => call.tool = "x",
            3 => call.source_server = "x",
            4 => call.source_tool = "x",
            5 => call.rules = "x",
            6 => call.key_id = "x",
            7 => call.finished_at += TimeDelta::days(1),
            8 => call.may_be_packed = false,
            _ => {}
        };
        assert_eq!(rows(40, edit, 0), (0..9).map(|number| (number, 1)).chain([(39, 31)]).collect::<Vec<_>>());
    }

    #[test]
    fn an_erasure_changes_no_rows_id() {
        assert_eq!(rows(200, |_, _| {}, 100), [(127, 28), (191, 64), (199, 8)]);
    }
}
