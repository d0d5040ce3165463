//! Reads a durable call within its reader's share of the node's memory. The waiters of one call and one user share their
//! reads.

use std::{sync::Arc, time::Duration};

use tokio_util::task::AbortOnDropHandle;

use super::{
    Call, Calls,
    durable::{self, CallState},
};
use crate::{
    access::Caller,
    base::{CallId, Error, Result, TenantId},
    cluster::SharedReads,
    limits::Room,
    store::Tx,
};

/// A call is held once as it was read, and once as the response that it becomes.
const COPIES: usize = 2;

/// The key has the tenant and the end user, who decide which rows a transaction sees, and whether a read waits for room.
pub(super) type RowReads = SharedReads<(TenantId, Option<Arc<str>>, CallId, Duration), RowRead>;

/// One read of a call's row. Both fields are `None` if there is no row.
pub(super) struct RowRead {
    pub(super) call: Option<Call>,
    /// It was read before the call, so any change that the call lacks makes a poll differ from it.
    pub(super) state: Option<CallState>,
    room: Room,
}

impl Calls {
    /// If there is no room for the call, it waits up to `patience`, and then fails with `overloaded`.
    pub(super) async fn read_row(
        self: &Arc<Self>,
        caller: &Caller,
        id: &CallId,
        patience: Duration,
    ) -> Result<Arc<RowRead>> {
        let key = (caller.tenant.id.clone(), caller.user.clone(), id.clone(), patience);
        let read = || self.clone().read_within_room(caller.clone(), id.clone(), patience);
        let shared = self.row_reads.get(key, read()).await?;
        // Each waiter makes a response of its own from the call.
        if caller.memory().ensure_room(shared.room.kept() / COPIES).is_ok() {
            return Ok(shared);
        }

        drop(shared);
        AbortOnDropHandle::new(tokio::spawn(read())).await.map_err(Error::internal)?.map(Arc::new)
    }

    /// Run it as a task. A stream that nobody reads is not polled, and would keep its connection to Postgres.
    async fn read_within_room(self: Arc<Self>, caller: Caller, id: CallId, patience: Duration) -> Result<RowRead> {
        let mut room = Room::new(&caller.memory());
        loop {
            let outcome = read(&mut self.db.begin(&caller).await?, &id, &mut room).await;
            if !room.is_lacking() {
                return outcome.map(|(call, state)| RowRead { call, state, room });
            }
            self.limiter.wait_for_room(&mut room, patience, &self.lifecycle).await?;
        }
    }
}

async fn read(tx: &mut Tx, id: &CallId, room: &mut Room) -> Result<(Option<Call>, Option<CallState>)> {
    loop {
        let state = durable::state(tx, id).await?;
        let Some(size) = durable::sizes(tx, std::slice::from_ref(id)).await?.pop() else { return Ok((None, None)) };
        room.keep_nothing();
        room.keep(COPIES * size.bytes as usize)?;

        // The limit keeps out a long result that has been stored since the size was read.
        let call = durable::get_within(tx, id, size.bytes.try_into().unwrap_or(i32::MAX)).await?;
        if call.as_ref().is_none_or(|call| call.status == size.status) {
            return Ok((call, state));
        }
    }
}
