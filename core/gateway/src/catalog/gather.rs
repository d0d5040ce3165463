//! Asks several servers for a list at the same time.
//!
//! A caller may have more servers than sessions, so only some are asked at once. While others wait, a server that does
//! not answer goes to the back of the queue, and in later lists it starts there. So servers that hang cannot keep the
//! others from being listed. A server that finds no room for its session is asked again when another's turn has ended.

use std::{
    collections::{HashSet, VecDeque},
    pin::Pin,
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::time::{sleep, timeout};

use super::{Catalog, Catalogs, ServerError, ToolList};
use crate::{
    access::Permit,
    base::{Code, Error, ExpiringMap, Expiry, Page, Paging, Result},
};

/// How long a server keeps its place while another waits for one.
const TURN: Duration = Duration::from_secs(1);

/// For each server revision, how many turns in a row it has let pass.
pub(super) struct MissedTurns(ExpiringMap<i64, u32>);

/// The items of the servers that have answered, and the errors of the others.
pub(crate) struct Gathered<T> {
    pub(crate) items: Vec<T>,
    pub(crate) errors: Vec<ServerError>,
}

impl<T> Gathered<T> {
    pub(super) fn into_page<U>(self, paging: &Paging, convert: fn(T) -> U) -> Result<Catalog<U>> {
        let Page { data, next_cursor } = paging.slice(self.items.into_iter().map(convert))?;
        Ok(Catalog { data, next_cursor, errors: self.errors })
    }
}

impl Gathered<ToolList> {
    /// Adds the errors of the toolsets' sources, each server's once, and drops the toolsets whose sources all failed.
    pub(crate) fn without_failed_toolsets(mut self) -> Self {
        self.errors.extend(self.items.iter_mut().flat_map(|list| std::mem::take(&mut list.errors)));
        let mut seen = HashSet::new();
        self.errors.retain(|error| seen.insert(error.server.clone()));
        self.items.retain(|list| !list.has_failed);
        self
    }
}

impl Catalogs {
    /// Runs `list` for each permit's server. A server that misses the deadline goes on being listed in its session, and
    /// so is in a later list.
    pub(crate) async fn gather<T, F>(
        &self,
        permits: Vec<Permit>,
        deadline: Duration,
        list: impl Fn(Permit) -> F,
    ) -> Gathered<T>
    where
        F: Future<Output = Result<Vec<T>>>,
    {
        let has_user = permits.first().is_some_and(|permit| permit.caller().user.is_some());
        let revisions: Vec<_> = permits.iter().map(|permit| permit.server().session_revision).collect();
        let at_once = self.sessions.max_at_once(has_user);
        let lists =
            self.missed_turns.ask_in_turns(&revisions, at_once, deadline, |place| list(permits[place].clone())).await;

        let mut gathered = Gathered { items: Vec::new(), errors: Vec::new() };
        for (permit, listed) in permits.iter().zip(lists) {
            let server = &permit.server().name;
            match listed.unwrap_or_else(|| Err(too_slow(server, deadline))) {
                Ok(items) => gathered.items.extend(items),
                Err(error) => gathered.errors.push(ServerError::new(server, &error)),
            }
        }
        gathered
    }
}

impl MissedTurns {
    pub(super) fn new() -> Self {
        Self(ExpiringMap::new(100_000, Expiry::AfterUse(Duration::from_secs(3600))))
    }

    /// Returns each server's answer, or `None` if it has missed the deadline. `ask` gets a place in `revisions`.
    async fn ask_in_turns<T, F: Future<Output = Result<T>>>(
        &self,
        revisions: &[i64],
        at_once: usize,
        deadline: Duration,
        ask: impl Fn(usize) -> F,
    ) -> Vec<Option<Result<T>>> {
        let missed = |place: &usize| self.0.get(&revisions[*place]).unwrap_or(0);
        let mut order: Vec<_> = (0..revisions.len()).collect();
        order.sort_by_cached_key(missed);
        let mut waiting = VecDeque::from(order);
        let mut without_room = VecDeque::new();
        let mut answers: Vec<_> = revisions.iter().map(|_| None).collect();

        // Resolves when the server answers or its turn is over, and then hands the unfinished request back.
        let take_turn = |place: usize, mut request: Pin<Box<F>>| async move {
            tokio::select! {
                biased;
                answer = &mut request => (place, Ok(answer)),
                () = sleep(TURN) => (place, Err(request)),
            }
        };
        let ask_all = async {
            let mut turns = FuturesUnordered::new();
            loop {
                while turns.len() < at_once
                    && let Some(place) = waiting.pop_front()
                {
                    turns.push(take_turn(place, Box::pin(ask(place))));
                }
                let Some((place, turn)) = turns.next().await else { return };
                match turn {
                    Ok(Err(error))
                        if matches!(error.code, Code::Overloaded | Code::RateLimited) && !turns.is_empty() =>
                    {
                        answers[place] = Some(Err(error));
                        without_room.push_back(place);
                        continue;
                    }
                    Ok(answer) => {
                        self.0.remove(&revisions[place]);
                        answers[place] = Some(answer);
                    }
                    Err(request) if waiting.is_empty() && without_room.is_empty() => {
                        turns.push(take_turn(place, request))
                    }
                    Err(_) => {
                        self.0.insert(revisions[place], missed(&place).saturating_add(1));
                        waiting.push_back(place);
                    }
                }
                if let Some(next) = without_room.pop_front() {
                    waiting.push_front(next);
                }
            }
        };
        let _ = timeout(deadline, ask_all).await;
        answers
    }
}

pub(super) fn too_slow(server: &str, deadline: Duration) -> Error {
    Error::new(Code::Timeout, format!("server `{server}`: it did not answer within {deadline:?}"))
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::sync::Semaphore;

    use super::*;

    const DEADLINE: Duration = Duration::from_secs(5);

    /// Lists these many servers, which take as long as `time_of` says, and returns how many have answered.
    async fn answers(missed: &MissedTurns, servers: i64, time_of: fn(usize) -> Duration) -> usize {
        let revisions: Vec<_> = (0..servers).collect();
        let ask = |place| sleep(time_of(place)).map(Ok);
        missed.ask_in_turns(&revisions, 64, DEADLINE, ask).await.into_iter().flatten().count()
    }

    #[tokio::test(start_paused = true)]
    async fn a_server_without_room_gets_the_session_of_one_that_hangs() {
        let sessions = &Semaphore::new(4);
        let ask = |place| async move {
            let _session = sessions.try_acquire().map_err(|_| Error::new(Code::Overloaded, "no room"))?;
            sleep(if place < 6 { Duration::from_secs(60) } else { Duration::from_millis(10) }).await;
            Ok(())
        };
        let revisions: Vec<_> = (0..20).collect();
        let answers = MissedTurns::new().ask_in_turns(&revisions, 64, DEADLINE, ask).await;
        assert!(answers[6..].iter().all(|answer| matches!(answer, Some(Ok(())))));
    }

    #[tokio::test(start_paused = true)]
    async fn a_server_that_never_has_room_keeps_that_error() {
        let ask = |_| async { Err::<(), _>(Error::new(Code::Overloaded, "no room")) };
        let answers = MissedTurns::new().ask_in_turns(&[1, 2, 3], 64, DEADLINE, ask).await;
        let codes: Vec<_> = answers.into_iter().map(|answer| answer.unwrap().unwrap_err().code).collect();
        assert_eq!(codes, [Code::Overloaded; 3]);
    }

    #[tokio::test(start_paused = true)]
    async fn servers_that_hang_do_not_keep_the_others_out_of_the_third_list() {
        let hanging_first = |place| if place < 500 { Duration::from_secs(60) } else { Duration::from_millis(100) };
        let missed = MissedTurns::new();
        answers(&missed, 1000, hanging_first).await;
        answers(&missed, 1000, hanging_first).await;
        assert_eq!(answers(&missed, 1000, hanging_first).await, 500);
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_server_has_until_the_deadline_if_no_other_waits() {
        assert_eq!(answers(&MissedTurns::new(), 64, |_| Duration::from_secs(4)).await, 64);
    }
}
