//! Reads a run's stored events for its followers, a page at a time and within their share of the node's memory.
//! Followers of one user that are at the same event share a read.

use std::sync::Arc;

use tokio_util::task::AbortOnDropHandle;
use toolway_egress::Reservation;

use super::{RunEvent, RunStatus, Runs, StoredEvent, store};
use crate::{
    access::Caller,
    base::{Error, Result, RunId, TenantId},
    cluster::SharedReads,
    limits::{COPIES, ROOM_PATIENCE, Room, count_within},
    store::Tx,
};

const MAX_PAGE_EVENTS: usize = 100;
/// A longer event is a page of its own.
const MAX_PAGE_BYTES: usize = 256 * 1024;

/// The key has the tenant and the end user, who decide which rows a transaction sees.
pub(super) type PageReads = SharedReads<(TenantId, Option<Arc<str>>, RunId, i64), EventPage>;

pub(super) struct EventPage {
    /// The run's status, from before the events were read.
    pub(super) status: RunStatus,
    pub(super) events: Vec<Arc<StoredEvent>>,
    /// Whether more events may follow these in the journal.
    pub(super) has_more: bool,
    /// Counts the events for as long as any follower has the page.
    room: Room,
}

/// One follower's hold on a page.
pub(super) struct HeldPage {
    pub(super) page: Arc<EventPage>,
    /// Each response counts what it sends, so a follower that shares a page needs room for the events too.
    _own_room: Option<Reservation>,
}

impl Runs {
    /// The events after the one with the number `after`. It waits a while for room, and then fails with `overloaded`.
    pub(super) async fn read_page(self: &Arc<Self>, caller: Caller, run: &RunId, after: i64) -> Result<HeldPage> {
        let key = (caller.tenant.id.clone(), caller.user.clone(), run.clone(), after);
        let read = || self.clone().read_within_room(caller.clone(), run.clone(), after);
        let shared = self.page_reads.get(key, read()).await?;
        if let Ok(own_room) = caller.memory().try_take(shared.room.kept()) {
            return Ok(HeldPage { page: shared, _own_room: Some(own_room) });
        }

        drop(shared);
        let own = AbortOnDropHandle::new(tokio::spawn(read())).await.map_err(Error::internal)??;
        Ok(HeldPage { page: Arc::new(own), _own_room: None })
    }

    /// Run it as a task. A stream that nobody reads is not polled, and would keep its connection to Postgres.
    async fn read_within_room(self: Arc<Self>, caller: Caller, run: RunId, after: i64) -> Result<EventPage> {
        let mut room = Room::new(&caller.memory());
        loop {
            let mut tx = self.db.begin(&caller).await?;
            let status = store::status(&mut tx, &run, None).await?;
            let outcome = read_events(&mut tx, &run, after, &mut room).await;
            drop(tx);
            if room.is_lacking() {
                self.limiter.wait_for_room(&mut room, ROOM_PATIENCE, &self.lifecycle).await?;
                continue;
            }

            let (events, has_more) = outcome?;
            room.keep_nothing();
            room.keep_anyway(events.iter().map(StoredEvent::bytes).sum());
            room.trim();
            return Ok(EventPage { status, events: events.into_iter().map(Arc::new).collect(), has_more, room });
        }
    }
}

/// Also returns whether more events may follow.
async fn read_events(tx: &mut Tx, run: &RunId, after: i64, room: &mut Room) -> Result<(Vec<StoredEvent>, bool)> {
    let sizes = store::event_sizes(tx, run, after, MAX_PAGE_EVENTS).await?;
    let (count, bytes) = count_within(sizes.iter().copied(), MAX_PAGE_BYTES);
    if count == 0 {
        return Ok((Vec::new(), false));
    }
    room.ensure_spare(COPIES * bytes)?;
    let mut events = store::events_between(tx, run, after, after + count as i64).await?;

    match events.pop_if(|event| event.is_placeholder()) {
        None => Ok((events, count < sizes.len() || count == MAX_PAGE_EVENTS)),
        Some(_) if !events.is_empty() => Ok((events, true)),
        Some(last) => {
            let whole = store::get(tx, run, None, room).await?;
            Ok((vec![StoredEvent::new(last.number(), &RunEvent::ended(whole))], false))
        }
    }
}
