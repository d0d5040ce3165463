//! One node's count for one limit of one tenant or user.
//!
//! For a rate, every node has a token bucket that refills at the full rate, and subtracts what the other nodes report.
//! So traffic under the limit passes however it is spread over the nodes. If the nodes together admit too much between
//! two reports, their buckets go negative, and they admit less afterwards.

use std::time::Duration;

use tokio::time::Instant;

/// The time constant with which past traffic stops counting towards a node's share of a limit.
const SHARE_DECAY: Duration = Duration::from_secs(10);

/// What a node knows of the other nodes' counts.
#[derive(Clone, Copy)]
pub(super) enum View {
    /// There are no other nodes.
    Alone,
    /// The nodes exchange their counts through Redis.
    Reconciled,
    /// Redis is unavailable, so each of this many nodes keeps to its share of the limit.
    Partitioned { nodes: usize },
}

pub(super) struct Meter {
    /// The limit's value.
    max: f64,
    /// How many requests may pass now. It is negative while the nodes together are ahead of the rate.
    balance: f64,
    pub(super) used_at: Instant,
    refilled_at: Instant,
    /// The calls in flight on this node.
    pub(super) in_flight: u64,
    /// Whether Redis may still list calls in flight for this node.
    pub(super) is_listed: bool,
    /// How many requests or calls have been admitted since the last report.
    unreported: u64,
    pub(super) last_reading: Option<Reading>,
    /// How many this node has admitted recently, as a sum that decays.
    recent_here: f64,
    /// The same for all nodes together.
    recent_everywhere: f64,
}

/// What a node tells Redis.
#[derive(Clone, Copy)]
pub(super) struct Report {
    /// Since the previous report.
    pub(super) admitted: u64,
    pub(super) in_flight: u64,
}

/// The state of a meter when Redis answered a report.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    pub(super) at: Instant,
    pub(super) in_flight: u64,
    pub(super) in_flight_elsewhere: u64,
    /// The running total of what all nodes have admitted.
    total: u64,
    /// The balance, without what was admitted after the report had been made.
    balance: f64,
}

impl Meter {
    pub(super) fn new(max: u64, now: Instant) -> Self {
        Self {
            max: max as f64,
            balance: max as f64,
            used_at: now,
            refilled_at: now,
            in_flight: 0,
            is_listed: false,
            unreported: 0,
            last_reading: None,
            recent_here: 0.0,
            recent_everywhere: 0.0,
        }
    }

    /// Marks the meter as used. If the limit's value has been changed, it starts again with a full bucket.
    pub(super) fn touch(&mut self, max: u64, now: Instant) {
        if self.max != max as f64 {
            self.max = max as f64;
            self.balance = max as f64;
            self.last_reading = None;
        }
        self.used_at = now;
    }

    /// How much of the limit this node may use, which is all of it unless Redis is unavailable.
    ///
    /// Without Redis, nine tenths are divided by recent traffic and one tenth evenly. So the shares add up to the
    /// limit, and a node that has had no traffic still gets a little.
    pub(super) fn allowance(&self, view: View) -> f64 {
        let View::Partitioned { nodes } = view else { return self.max };
        let nodes = nodes as f64;
        let share = if self.recent_everywhere > 0.0 {
            0.9 * self.recent_here / self.recent_everywhere + 0.1 / nodes
        } else {
            1.0 / nodes
        };
        self.max * share
    }

    /// How long a request would have to wait, or `None` if it may pass now.
    pub(super) fn wait(&mut self, view: View, now: Instant) -> Option<Duration> {
        let rate = self.allowance(view);
        self.refill(rate, now);
        (self.balance < 1.0).then(|| Duration::from_secs_f64((1.0 - self.balance) / rate))
    }

    fn refill(&mut self, rate: f64, now: Instant) {
        let earned = rate * (now - self.refilled_at).as_secs_f64();
        self.balance = (self.balance + earned).min(rate.max(1.0));
        self.refilled_at = now;
    }

    pub(super) fn admit_request(&mut self) {
        self.balance -= 1.0;
        self.unreported += 1;
    }

    pub(super) fn admit_call(&mut self) {
        self.in_flight += 1;
        self.unreported += 1;
    }

    pub(super) fn report(&mut self) -> Report {
        self.is_listed |= self.in_flight > 0;
        Report { admitted: std::mem::take(&mut self.unreported), in_flight: self.in_flight }
    }

    /// Called while counts are not being exchanged, so that what is admitted meanwhile is not charged again later.
    pub(super) fn forget_reports(&mut self) {
        self.unreported = 0;
        self.last_reading = None;
    }

    /// Applies Redis's answer to `report`.
    pub(super) fn reconcile(&mut self, report: Report, total: u64, in_flight_elsewhere: u64, now: Instant) {
        self.is_listed = report.in_flight > 0;
        self.refill(self.max, now);

        let since_report = self.unreported as f64;
        if let Some(last) = self.last_reading {
            // The total shrinks if Redis has been flushed. Then only this node's own count is known.
            let admitted_everywhere = total.saturating_sub(last.total).max(report.admitted) as f64;
            let elapsed = now - last.at;
            let pooled = last.balance + self.max * elapsed.as_secs_f64() - admitted_everywhere;
            self.balance = self.balance.min(pooled - since_report);

            let decay = (-elapsed.div_duration_f64(SHARE_DECAY)).exp();
            self.recent_here = self.recent_here * decay + report.admitted as f64;
            self.recent_everywhere = self.recent_everywhere * decay + admitted_everywhere;
        }

        let balance = self.balance + since_report;
        self.last_reading = Some(Reading { at: now, in_flight: report.in_flight, in_flight_elsewhere, total, balance });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RATE: u64 = 100;

    /// Nodes that report every 100 ms while `view` is `Reconciled`.
    struct Cluster {
        meters: Vec<Meter>,
        total: u64,
        now: Instant,
    }

    impl Cluster {
        fn new(nodes: usize) -> Self {
            let now = Instant::now();
            Self { meters: (0..nodes).map(|_| Meter::new(RATE, now)).collect(), total: 0, now }
        }

        /// Sends each node its number of requests per second, and returns how many each has admitted.
        fn run(&mut self, seconds: u64, sent: &[u64], view: View) -> Vec<u64> {
            let mut admitted = vec![0; sent.len()];
            for millisecond in 0..seconds * 1000 {
                self.now += Duration::from_millis(1);
                for (node, meter) in self.meters.iter_mut().enumerate() {
                    let due = (millisecond + 1) * sent[node] / 1000 - millisecond * sent[node] / 1000;
                    for _ in 0..due {
                        if meter.wait(view, self.now).is_none() {
                            meter.admit_request();
                            admitted[node] += 1;
                        }
                    }
                    if !matches!(view, View::Reconciled) {
                        meter.forget_reports();
                    } else if millisecond % 100 == 7 * node as u64 {
                        let report = meter.report();
                        self.total += report.admitted;
                        meter.reconcile(report, self.total, 0, self.now);
                    }
                }
            }
            admitted
        }
    }

    #[test]
    fn traffic_under_the_limit_passes_however_it_is_spread_or_moves() {
        let mut cluster = Cluster::new(3);
        assert_eq!(cluster.run(20, &[99, 0, 0], View::Reconciled), [1980, 0, 0]);
        assert_eq!(cluster.run(20, &[0, 9, 90], View::Reconciled), [0, 180, 1800]);
    }

    #[test]
    fn a_flood_gets_the_rate_and_one_burst_for_each_node_at_most() {
        for nodes in [1, 2, 4, 10] {
            let admitted: u64 = Cluster::new(nodes).run(60, &vec![1000; nodes], View::Reconciled).iter().sum();
            assert!((60 * RATE..=(60 + nodes as u64) * RATE).contains(&admitted), "{nodes} nodes admit {admitted}");
        }
    }

    #[test]
    fn three_flooded_nodes_admit_one_rate_between_them_after_redis_has_gone() {
        let mut cluster = Cluster::new(3);
        cluster.run(10, &[1000; 3], View::Reconciled);
        let admitted: u64 = cluster.run(60, &[1000; 3], View::Partitioned { nodes: 3 }).iter().sum();
        // Each node first has to make up for what the three together had admitted above the rate.
        assert!((58 * RATE..=61 * RATE).contains(&admitted), "{admitted}");
    }

    #[test]
    fn a_flush_forgives_one_report_at_most() {
        let mut cluster = Cluster::new(2);
        cluster.run(10, &[1000, 1000], View::Reconciled);
        cluster.total = 0;
        let admitted: u64 = cluster.run(10, &[1000, 1000], View::Reconciled).iter().sum();
        assert!((970..=1030).contains(&admitted), "{admitted}");
    }

    #[test]
    fn without_redis_each_node_keeps_its_last_share() {
        let mut cluster = Cluster::new(2);
        cluster.run(30, &[60, 20], View::Reconciled);
        cluster.run(5, &[1000, 1000], View::Partitioned { nodes: 2 });
        let admitted = cluster.run(10, &[1000, 1000], View::Partitioned { nodes: 2 });
        assert!((720..=730).contains(&admitted[0]) && (270..=280).contains(&admitted[1]), "{admitted:?}");
    }
}
