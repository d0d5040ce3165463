use std::time::Duration;

use toolway_egress::Evictable;

use super::*;

const MIB: u64 = 1 << 20;

fn demand(tenant: &str, user: &str) -> Demand {
    Demand { tenant: Some(tenant.parse().unwrap()), user: Some(user.into()), program: "server".into() }
}

/// A ledger in a container of 4 GiB, of which the gateway uses 200 MiB.
struct Worker(Ledger);

impl Worker {
    fn new() -> Self {
        let mut worker = Self(Ledger::new(None, None));
        worker.measure(None);
        worker
    }

    /// Measures all children. One of them may have changed to this many MiB.
    fn measure(&mut self, change: Option<(u64, u64)>) {
        let measure = |(serial, entry): (&u64, &Entry)| {
            let memory = match change {
                Some((changed, mib)) if changed == *serial => mib * MIB,
                _ if entry.phase == Phase::Ended => 0,
                _ => entry.usage.memory,
            };
            Measurement { serial: *serial, phase: entry.phase, usage: Usage { memory, ..Usage::default() } }
        };
        let measurements: Vec<_> = self.0.entries.iter().map(measure).collect();
        let used: u64 = measurements.iter().map(|it| it.usage.memory).sum();
        self.0.record_memory(&measurements, Some(FreeMemory { total: 4096 * MIB, free: 3896 * MIB - used }));
    }

    fn ask(&mut self, tenant: &str, user: &str) -> (u64, Availability) {
        let serial = self.0.next_serial();
        let session = Some(format!("{tenant}/{user}/{serial}").as_str().into());
        self.0.insert(serial, Entry::new(demand(tenant, user), session, Totals::UNLIMITED, Vec::new(), Phase::Waiting));
        (serial, self.0.try_admit(serial))
    }

    /// Starts a child of 200 MiB, if there is room.
    fn start(&mut self, tenant: &str, user: &str) -> Option<u64> {
        let (serial, room) = self.ask(tenant, user);
        if room != Availability::Enough {
            self.0.release(serial);
            return None;
        }
        self.0.advance(serial, Phase::Started);
        self.measure(Some((serial, 200)));
        Some(serial)
    }

    fn fill(&mut self, tenant: &str) -> usize {
        (0..100).map_while(|user| self.start(tenant, &user.to_string())).count()
    }

    fn first_to_evict(&self, tenant: &str, user: &str) -> Option<SessionId> {
        Some(self.0.evictable_for(&demand(tenant, user)).into_iter().max_by_key(|(_, child)| child.holding)?.0)
    }
}

#[test]
fn a_burst_is_admitted_only_as_far_as_its_children_will_fit() {
    let mut worker = Worker::new();
    worker.start("acme", "first");
    let rooms: Vec<_> = (0..50).map(|user| worker.ask("acme", &user.to_string()).1).collect();
    assert_eq!(rooms.iter().filter(|room| **room == Availability::Enough).count(), 11);
    assert_eq!(rooms[49], Availability::Short);
}

#[test]
fn a_burst_of_a_new_program_waits_for_its_first_measurement() {
    let mut worker = Worker::new();
    let asked: Vec<_> = (0..50).map(|user| worker.ask("acme", &user.to_string())).collect();
    assert_eq!(asked[49].1, Availability::Unknown);
    worker.0.advance(asked[0].0, Phase::Started);
    worker.measure(Some((asked[0].0, 10)));
    assert_eq!(worker.0.try_admit(asked[49].0), Availability::Enough);
}

#[test]
fn a_small_tenant_finds_room_where_a_large_one_is_refused() {
    let mut worker = Worker::new();
    assert_eq!(worker.fill("greedy"), 15);
    assert!(worker.start("quiet", "ann").is_some());
}

#[test]
fn the_largest_user_of_the_largest_tenant_is_evicted_first() {
    let mut worker = Worker::new();
    for (tenant, user) in [("quiet", "ann"), ("quiet", "ann"), ("big", "bob"), ("big", "eve"), ("big", "eve")] {
        worker.start(tenant, user).unwrap();
    }
    assert!(worker.first_to_evict("new", "joe").unwrap().starts_with("big/eve/"));
}

#[test]
fn a_holder_yields_only_while_it_has_more_than_the_asker_will() {
    let mut worker = Worker::new();
    for user in ["eve", "eve", "ann"] {
        worker.start("acme", user).unwrap();
    }
    let evictable = worker.0.evictable_for(&demand("acme", "new"));
    assert_eq!(evictable.len(), 3);
    assert!(evictable.iter().all(|(session, child)| (child.evictable == Evictable::IdleOrListening) == session.starts_with("acme/eve/")));
}

#[test]
fn a_large_tenant_cannot_evict_a_small_one() {
    let mut worker = Worker::new();
    worker.start("quiet", "ann");
    worker.fill("greedy");
    let evictable = worker.0.evictable_for(&demand("greedy", "new"));
    assert_eq!(evictable.len(), 14);
    assert!(evictable.keys().all(|session| session.starts_with("greedy/")));
}

#[test]
fn the_memory_of_an_evicted_child_goes_to_the_one_that_evicted_it() {
    let mut worker = Worker::new();
    worker.fill("acme");
    let (waiting, room) = worker.ask("acme", "ann");
    assert_eq!(room, Availability::Short);
    worker.0.note_eviction(waiting, &"acme/0/1".into());
    assert_eq!(worker.0.try_admit(waiting), Availability::Soon);

    worker.0.advance(1, Phase::Ended);
    worker.measure(None);
    assert_eq!(worker.ask("acme", "later").1, Availability::Short);
    assert_eq!(worker.0.try_admit(waiting), Availability::Enough);
}

#[tokio::test(start_paused = true)]
async fn promised_memory_is_not_promised_again_until_the_promise_lapses() {
    let mut worker = Worker::new();
    worker.start("acme", "first");
    let promised =
        (0..50).filter(|user| worker.0.promise(&demand("acme", &user.to_string())) == Availability::Enough).count();
    assert_eq!(promised, 12);
    tokio::time::advance(Duration::from_secs(3)).await;
    assert_eq!(worker.0.promise(&demand("acme", "late")), Availability::Enough);
}

#[test]
fn when_memory_runs_out_one_child_is_killed_at_a_time() {
    let mut worker = Worker::new();
    worker.start("quiet", "ann");
    let growing = worker.start("greedy", "bob").unwrap();
    worker.measure(Some((growing, 3500)));
    assert_eq!(worker.0.victim_for_memory(), None);
    worker.measure(Some((growing, 3650)));
    assert_eq!(worker.0.victim_for_memory(), Some(growing));
    worker.0.condemn(growing, "memory");
    assert_eq!(worker.0.victim_for_memory(), None);
}

#[test]
fn a_small_container_still_runs_one_child() {
    let mut worker = Worker::new();
    worker.0.record_memory(&[], Some(FreeMemory { total: 128 * MIB, free: 40 * MIB }));
    assert_eq!(worker.ask("acme", "ann").1, Availability::Enough);
}

#[test]
fn a_child_that_grows_is_killed_before_the_busy_ones_of_a_larger_tenant() {
    let mut worker = Worker::new();
    let growing = worker.start("small", "ann").unwrap();
    worker.fill("large");
    worker.measure(Some((growing, 1050)));
    assert_eq!(worker.0.victim_for_memory(), Some(growing));
}

#[test]
fn only_a_large_holders_idle_child_goes_in_place_of_one_that_grows() {
    let mut worker = Worker::new();
    let [growing, of_tiny, of_large] = ["small", "tiny", "large"].map(|tenant| worker.start(tenant, "ann").unwrap());
    worker.fill("large");
    worker.measure(Some((growing, 1050)));

    for (idle, victim) in [(of_tiny, growing), (of_large, of_large)] {
        worker.0.entries.get_mut(&idle).unwrap().in_flight = Some(Arc::default());
        assert_eq!(worker.0.victim_for_memory(), Some(victim));
    }
}

#[test]
fn one_new_program_at_a_time_may_try_with_less_than_the_first_guess() {
    let mut worker = Worker::new();
    worker.fill("large");
    worker.start("other", "ann").unwrap();
    let new_program = Demand { program: "new".into(), ..demand("small", "bob") };
    let serial = worker.0.next_serial();
    worker.0.record_memory(&[], Some(FreeMemory { total: 4096 * MIB, free: 600 * MIB }));
    worker.0.insert(serial, Entry::new(new_program.clone(), None, Totals::UNLIMITED, Vec::new(), Phase::Waiting));

    assert_eq!(worker.0.try_admit(serial), Availability::Short);
    assert_eq!(worker.0.trial_size(&demand("small", "bob")), None);
    assert!(worker.0.admit_on_trial(serial));
    assert_eq!(worker.0.trial_size(&new_program), None);
}

#[test]
fn no_child_is_closed_unless_that_can_make_enough_room() {
    let mut worker = Worker::new();
    worker.fill("acme");
    worker.0.record_memory(&[], Some(FreeMemory { total: 4096 * MIB, free: 420 * MIB }));
    let sessions = ["acme/0/1", "acme/1/2"].map(SessionId::from);
    let is_worth = |count| worker.0.is_worth_closing(&sessions.iter().take(count).collect(), &demand("new", "ann"));
    assert_eq!([is_worth(1), is_worth(2)], [false, true]);
}
