//! Reserves the node's memory for what is read from Postgres, before it is read.
//!
//! Work that has to wait for memory first gives back all that it has, and then asks for the whole amount at once. Two
//! pieces of work can therefore never wait for each other.

use std::time::Duration;

use tokio::time::timeout;
use toolway_egress::{Reservation, Share};
use toolway_mcp::RawJson;

use super::Limiter;
use crate::{
    base::{Code, Error, Lifecycle, Result},
    telemetry::NodeLimit,
};

/// How often stored bytes are in memory at once, at the most. A prompt is held as messages, as their repaired copy, as
/// a JSON tree and as text. A row is held by the driver, sealed, opened and as a response.
pub(crate) const COPIES: usize = 4;
/// What one parsed JSON value takes besides its text, with its key and its place in a map.
const BYTES_PER_VALUE: usize = 128;
/// How long a reader that cannot be refused waits for room, before it checks whether it still has to read.
pub(crate) const ROOM_PATIENCE: Duration = Duration::from_secs(30);

/// The bytes to count for JSON that is parsed and then used.
pub(crate) fn parsed_size(json: &RawJson) -> usize {
    COPIES * json.as_bytes().len() + BYTES_PER_VALUE * json.count()
}

/// How many of the first items fit into a page of `max_bytes`, and their total size. The first item always fits.
pub(crate) fn count_within(sizes: impl IntoIterator<Item = usize>, max_bytes: usize) -> (usize, usize) {
    let (mut count, mut total) = (0, 0);
    for bytes in sizes {
        if count > 0 && total + bytes > max_bytes {
            break;
        }
        count += 1;
        total += bytes;
    }
    (count, total)
}

/// The memory of one piece of work. Part of it is *kept* for what the work holds on to, and the rest is *spare*.
pub(crate) struct Room {
    reservation: Reservation,
    reserved: usize,
    kept: usize,
    /// The size that the room was unable to grow to.
    wanted: Option<usize>,
    is_refusable: bool,
}

impl Room {
    pub(crate) fn new(share: &Share) -> Self {
        Self { reservation: share.reserve(), reserved: 0, kept: 0, wanted: None, is_refusable: true }
    }

    /// Another, empty room of the same user, which grows even if that overdraws the budget.
    pub(crate) fn unrefusable(&self) -> Self {
        Self { is_refusable: false, ..Self::new(self.share()) }
    }

    pub(crate) fn share(&self) -> &Share {
        self.reservation.share()
    }

    /// The most that a room grows to: the part of the budget that one holder may use.
    pub(crate) fn limit(&self) -> usize {
        self.share().budget().limit() / 4 * 3
    }

    pub(crate) fn kept(&self) -> usize {
        self.kept
    }

    /// Whether the room has been unable to grow. Its work then has to stop, and either wait or be refused.
    pub(crate) fn is_lacking(&self) -> bool {
        self.wanted.is_some()
    }

    /// Makes sure that this many bytes are reserved besides the kept ones. If that is over the limit, the limit is
    /// reserved, so that whatever has been stored can be read.
    pub(crate) fn ensure_spare(&mut self, bytes: usize) -> Result<()> {
        let size = (self.kept + bytes).min(self.limit());
        let missing = size.saturating_sub(self.reserved);
        if !self.is_refusable {
            self.reservation.force(missing);
        } else if self.is_lacking() || (missing > 0 && self.reservation.add(missing).is_err()) {
            self.ask_for(bytes);
            return Err(no_room());
        }
        self.reserved += missing;
        Ok(())
    }

    pub(crate) fn keep(&mut self, bytes: usize) -> Result<()> {
        self.ensure_spare(bytes)?;
        self.kept += bytes;
        Ok(())
    }

    /// Counts bytes that are in memory already. If the budget has no room for them, the room is lacking afterwards.
    pub(crate) fn keep_anyway(&mut self, bytes: usize) {
        if self.keep(bytes).is_err() {
            self.kept += bytes;
            let missing = self.kept.saturating_sub(self.reserved);
            self.reservation.force(missing);
            self.reserved += missing;
        }
    }

    /// Makes the room lack this many bytes besides the kept ones, so that [`Room::wait`] waits for them.
    pub(crate) fn ask_for(&mut self, bytes: usize) {
        self.wanted = self.wanted.max(Some(self.kept + bytes));
    }

    /// Makes all that is reserved spare.
    pub(crate) fn keep_nothing(&mut self) {
        self.kept = 0;
    }

    /// Makes what is kept beyond this many bytes spare.
    pub(crate) fn keep_only(&mut self, bytes: usize) {
        self.kept = self.kept.min(bytes);
    }

    /// Gives back what is spare.
    pub(crate) fn trim(&mut self) {
        let spare = self.reserved.saturating_sub(self.kept);
        self.reservation.reduce(spare);
        self.reserved -= spare;
    }

    pub(crate) fn release(&mut self) {
        self.keep_nothing();
        self.trim();
    }

    /// Gives everything back, and waits until what was lacking can be reserved as spare. The work has to have dropped
    /// what it kept. It gets a quarter more, so that work which finds out its size bit by bit starts over only a few times.
    pub(crate) async fn wait(&mut self) {
        self.release();
        let wanted = self.wanted.unwrap_or(0);
        let size = (wanted + wanted / 4).min(self.limit());
        self.reservation = self.share().clone().take(size).await;
        self.reserved = size;
        self.wanted = None;
    }
}

fn no_room() -> Error {
    Error::new(Code::Overloaded, "this caller's share of the node's memory has no room for this request; try again")
}

impl Limiter {
    /// The error for a request whose room is lacking. It is counted in the metrics.
    pub(crate) fn refusal_by(&self, room: &Room) -> Option<Error> {
        room.is_lacking().then(|| {
            self.metrics.count_node_refusal(NodeLimit::Bytes);
            no_room()
        })
    }

    /// Waits for what a room lacks. It fails with `overloaded` after `patience`, or once the node is stopping.
    pub(crate) async fn wait_for_room(&self, room: &mut Room, patience: Duration, lifecycle: &Lifecycle) -> Result<()> {
        if !patience.is_zero() {
            let _ = timeout(patience, lifecycle.draining.run_until_cancelled(room.wait())).await;
        }
        self.refusal_by(room).map_or(Ok(()), Err)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use toolway_egress::Budget;

    use super::*;

    #[test]
    fn a_page_ends_before_the_item_that_would_overfill_it() {
        assert_eq!(count_within([4, 6, 1], 10), (2, 10));
        assert_eq!(count_within([11, 1], 10), (1, 11));
        assert_eq!(count_within([], 10), (0, 0));
    }

    #[test]
    fn trimming_gives_back_only_what_is_spare() {
        let budget = Budget::new(1000);
        let mut room = Room::new(&budget.share("tenant"));
        room.ensure_spare(300).unwrap();
        room.keep(100).unwrap();
        assert_eq!(budget.used(), 300);
        room.trim();
        assert_eq!(budget.used(), 100);
    }

    #[test]
    fn a_room_never_asks_for_more_than_one_holder_can_get() {
        let budget = Budget::new(1000);
        let mut room = Room::new(&budget.share("tenant"));
        room.ensure_spare(5000).unwrap();
        assert_eq!(budget.used(), 750);
    }

    #[test]
    fn what_is_in_memory_already_counts_even_without_room() {
        let budget = Budget::new(1000);
        let _other = budget.share("tenant").try_take(700).unwrap();
        let mut room = Room::new(&budget.share("tenant"));
        room.keep_anyway(200);
        assert_eq!((budget.used(), room.is_lacking()), (900, true));
    }

    #[tokio::test]
    async fn two_rooms_that_both_cannot_grow_get_their_turns() {
        let budget = Budget::new(1000);
        let [mut first, mut second] = [(); 2].map(|()| Room::new(&budget.share("tenant")));
        for room in [&mut first, &mut second] {
            room.keep(350).unwrap();
        }
        assert!(first.keep(200).is_err() && second.keep(200).is_err());

        let mut first_waits = Box::pin(first.wait());
        assert!(first_waits.as_mut().now_or_never().is_none());
        let mut second_waits = Box::pin(second.wait());
        assert!(second_waits.as_mut().now_or_never().is_none());
        first_waits.await;
        drop(first);
        second_waits.await;
        assert!(second.keep(550).is_ok());
    }
}
