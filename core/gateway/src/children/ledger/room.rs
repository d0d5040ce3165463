//! Decides whether there is memory for another child.

use std::{collections::HashSet, time::Duration};

use tokio::time::Instant;

use super::{Demand, Entry, Ledger, Phase, holdings::Holdings};
use crate::base::SessionId;

/// What a program is expected to take until one of its children has started. It is about what `npx` takes.
const FIRST_GUESS: u64 = 256 << 20;
const MIN_ESTIMATE: u64 = 4 << 20;
const MIN_TRIAL_SIZE: u64 = 16 << 20;
/// How long a promise counts if its child is never asked for.
const PROMISE_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Availability {
    Enough,
    /// There will be enough once the children that are closing have ended.
    Soon,
    /// There is enough if the children that are starting take less than was guessed.
    Unknown,
    /// A child has to be closed.
    Short,
}

impl Ledger {
    pub(in crate::children) fn try_admit(&mut self, serial: u64) -> Availability {
        let Some(own) = self.get(serial) else { return Availability::Short };
        // Memory that an eviction frees goes to the children that have evicted, in the order of their arrival.
        let ahead = self.entries.iter().filter(|(other, entry)| {
            entry.phase == Phase::Waiting && entry.has_evicted && (**other < serial || !own.has_evicted)
        });
        let room = self.room_for(&own.demand, ahead.map(|(_, entry)| self.expected(&entry.demand)).sum());
        if room == Availability::Enough {
            self.admit(serial, self.expected(&own.demand));
        }
        room
    }

    pub(in crate::children) fn admit_on_trial(&mut self, serial: u64) -> bool {
        let Some(size) = self.get(serial).and_then(|entry| self.trial_size(&entry.demand)) else { return false };
        self.admit(serial, size);
        true
    }

    fn admit(&mut self, serial: u64, granted: u64) {
        self.advance(serial, Phase::Starting);
        if let Some(entry) = self.entries.get_mut(&serial) {
            entry.granted = granted;
        }
    }

    /// The memory to admit a child with, if its program has never started here and the first guess does not fit. It is half
    /// of what its holder could get. Only one such child starts at a time.
    ///
    /// Without this, a small holder could never start a new program, because the first guess can be more than all that is
    /// kept for small holders.
    pub(in crate::children) fn trial_size(&self, demand: &Demand) -> Option<u64> {
        if self.is_known(demand) || self.live().any(|entry| entry.is_starting() && !self.is_known(&entry.demand)) {
            return None;
        }
        let spare = self.spare()?;
        let size = u64::try_from(spare - self.headroom(demand, spare)).ok()? / 2;
        (size >= MIN_TRIAL_SIZE).then_some(size)
    }

    /// Whether closing these sessions' children could free enough for `demand`. It ignores the asker's headroom, which
    /// shrinks if those children are the asker's own.
    pub(in crate::children) fn is_worth_closing(&self, sessions: &HashSet<&SessionId>, demand: &Demand) -> bool {
        let is_among = |entry: &Entry| entry.session.as_ref().is_some_and(|session| sessions.contains(session));
        let freed: u64 = self.live().filter(|entry| is_among(entry)).map(|entry| entry.usage.memory).sum();
        let fits = |spare: i64| self.expected(demand).cast_signed() <= spare + (freed + self.closing()).cast_signed();
        self.live().all(is_among) || self.spare().is_none_or(fits)
    }

    pub(in crate::children) fn promise(&mut self, demand: &Demand) -> Availability {
        let now = Instant::now();
        self.promises.retain(|(_, until)| *until > now);
        let waiting = self.entries.values().filter(|entry| entry.phase == Phase::Waiting).map(|entry| &entry.demand);
        let ahead = self.promises.iter().map(|(demand, _)| demand).chain(waiting);
        let (known, guessed): (Vec<_>, Vec<_>) = ahead.partition(|other| self.is_known(other));
        let sum = |demands: &[&Demand]| demands.iter().map(|demand| self.expected(demand)).sum::<u64>();

        match self.room_for(demand, sum(&known) + sum(&guessed)) {
            Availability::Enough => {
                self.promises.push((demand.clone(), now + PROMISE_TIME));
                Availability::Enough
            }
            Availability::Short if self.room_for(demand, sum(&known)) != Availability::Short => Availability::Unknown,
            room => room,
        }
    }

    pub(in crate::children) fn note_eviction(&mut self, serial: u64, evicted: &SessionId) {
        for (number, entry) in &mut self.entries {
            entry.has_evicted |= *number == serial;
            if entry.is_live() && entry.session.as_ref() == Some(evicted) {
                entry.phase = Phase::Closing;
            }
        }
    }

    /// `ahead` is the memory of the children that come first, and have not been admitted yet.
    fn room_for(&self, demand: &Demand, ahead: u64) -> Availability {
        let Some(spare) = self.spare() else { return Availability::Enough };
        // An estimate must not keep a node from running any child at all.
        let is_alone = ahead == 0 && self.entries.values().all(|entry| entry.phase == Phase::Waiting);
        if is_alone && !self.free.is_some_and(|free| free.is_critical()) {
            return Availability::Enough;
        }

        let missing = (self.expected(demand) + ahead).cast_signed() + self.headroom(demand, spare) - spare;
        let freed = self.closing();
        let guessed: u64 =
            self.live().filter(|entry| !self.is_known(&entry.demand)).map(|entry| self.reserved_for(entry)).sum();
        let is_own_guess_pending = !self.is_known(demand)
            && self.live().any(|entry| entry.is_starting() && entry.demand.program == demand.program);

        if missing <= 0 {
            Availability::Enough
        } else if missing <= freed.cast_signed() {
            Availability::Soon
        } else if missing <= (freed + guessed).cast_signed() || is_own_guess_pending {
            Availability::Unknown
        } else {
            Availability::Short
        }
    }

    /// What the holder of `demand` has to leave free. The resource that is shared is what the children hold, and what
    /// they could still get.
    fn headroom(&self, demand: &Demand, spare: i64) -> i64 {
        let holdings = Holdings::new(self, |entry| entry.usage.memory + self.reserved_for(entry));
        let limit = (holdings.total() + self.closing()).saturating_add_signed(spare);
        signed(holdings.of(demand).headroom(limit as usize) as u64)
    }

    /// The memory of the children that are on their way out.
    fn closing(&self) -> u64 {
        self.entries.values().filter(|entry| entry.phase >= Phase::Closing).map(|entry| entry.usage.memory).sum()
    }

    /// The memory that is neither used nor reserved. `None` if this system does not say, and no maximum is set.
    pub(super) fn spare(&self) -> Option<i64> {
        let used: u64 = self.entries.values().map(|entry| entry.usage.memory).sum();
        let under_max = self.max_memory.map(|max| signed(max) - signed(used));
        let unused = self.free.map(|free| free.spare()).into_iter().chain(under_max).min()?;
        Some(unused - signed(self.entries.values().map(|entry| self.reserved_for(entry)).sum()))
    }

    /// What a child that is still starting is expected to take beyond what it has.
    fn reserved_for(&self, entry: &Entry) -> u64 {
        if entry.is_starting() { self.expected(&entry.demand).saturating_sub(entry.usage.memory) } else { 0 }
    }

    fn is_known(&self, demand: &Demand) -> bool {
        self.estimates.contains_key(&demand.program)
    }

    /// No estimate is above half of the node's memory, so that one odd child cannot make room for the next by closing
    /// all others.
    pub(super) fn expected(&self, demand: &Demand) -> u64 {
        let capacity = self.free.map(|free| free.total).into_iter().chain(self.max_memory).min().unwrap_or(u64::MAX);
        let estimate = self.estimates.get(&demand.program).copied().unwrap_or(FIRST_GUESS.min(capacity / 4));
        estimate.min(capacity / 2).max(MIN_ESTIMATE)
    }
}

fn signed(bytes: u64) -> i64 {
    i64::try_from(bytes).unwrap_or(i64::MAX / 2)
}
