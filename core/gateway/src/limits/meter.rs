//! One node's count for one limit of one tenant or user.
//!
//! For a rate, every node keeps a bucket that refills at the whole rate, and takes out what the others report. So
//! traffic under the limit passes however it is spread, and what nodes admit between two reports is paid back later.

use std::time::Duration;

use tokio::time::Instant;

/// How fast past traffic stops counting towards a node's share.
const SHARE_MEMORY: Duration = Duration::from_secs(10);

/// What a node knows of the others' counts.
#[derive(Clone, Copy)]
pub(super) enum View {
    /// There are no others.
    Alone,
    Reconciled,
    /// Redis is away, so each of this many nodes keeps to its share.
    Apart(usize),
}

pub(super) struct Meter {
    most: f64,
    /// The requests that may pass now. It is negative while the nodes together are ahead of the rate.
    balance: f64,
    pub(super) used_at: Instant,
    refilled_at: Instant,
    /// The calls in flight on this node.
    pub(super) held: u64,
    /// Whether Redis may say that there are some.
    pub(super) is_listed: bool,
    /// What has been admitted since the last report.
    unreported: u64,
    pub(super) last: Option<Reading>,
    /// What this node, and all nodes, have admitted of late.
    recent: (f64, f64),
}

/// What a node tells Redis.
#[derive(Clone, Copy)]
pub(super) struct Report {
    pub(super) admitted: u64,
    pub(super) held: u64,
}

/// How things stood at a report.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    pub(super) at: Instant,
    pub(super) held: u64,
    pub(super) held_elsewhere: u64,
    /// What all nodes have admitted, ever.
    total: u64,
    balance: f64,
}

impl Meter {
    pub(super) fn new(most: u64, now: Instant) -> Self {
        let (held, is_listed, unreported, last, recent) = Default::default();
        Self {
            most: most as f64,
            balance: most as f64,
            used_at: now,
            refilled_at: now,
            held,
            is_listed,
            unreported,
            last,
            recent,
        }
    }

    /// Notes a use, under a limit that may have been changed.
    pub(super) fn touch(&mut self, most: u64, now: Instant) {
        if self.most != most as f64 {
            (self.most, self.balance, self.last) = (most as f64, most as f64, None);
        }
        self.used_at = now;
    }

    /// This node's part of the limit. The parts add up to the whole, and a node that has had no traffic gets a little.
    pub(super) fn allowance(&self, view: View) -> f64 {
        let View::Apart(nodes) = view else { return self.most };
        let ((own, all), nodes) = (self.recent, nodes as f64);
        self.most * if all > 0.0 { 0.9 * own / all + 0.1 / nodes } else { 1.0 / nodes }
    }

    /// How long a request would have to wait.
    pub(super) fn wait(&mut self, view: View, now: Instant) -> Option<Duration> {
        let rate = self.allowance(view);
        self.balance = (self.balance + rate * (now - self.refilled_at).as_secs_f64()).min(rate.max(1.0));
        self.refilled_at = now;
        (self.balance < 1.0).then(|| Duration::from_secs_f64((1.0 - self.balance) / rate))
    }

    pub(super) fn admit_request(&mut self) {
        self.balance -= 1.0;
        self.unreported += 1;
    }

    pub(super) fn admit_call(&mut self) {
        self.held += 1;
        self.unreported += 1;
    }

    pub(super) fn report(&mut self) -> Report {
        self.is_listed |= self.held > 0;
        Report { admitted: std::mem::take(&mut self.unreported), held: self.held }
    }

    /// Forgets the last report, so that what is admitted without Redis is not charged a second time.
    pub(super) fn lose_touch(&mut self) {
        (self.unreported, self.last) = (0, None);
    }

    /// Takes in Redis's answer to `report`. A total that has shrunk means that Redis was flushed.
    pub(super) fn reconcile(&mut self, report: Report, total: u64, held_elsewhere: u64, now: Instant) {
        self.is_listed = report.held > 0;
        self.wait(View::Reconciled, now);
        let since_report = self.unreported as f64;
        if let Some(last) = self.last {
            let (all, elapsed) = (total.saturating_sub(last.total).max(report.admitted) as f64, now - last.at);
            let pooled = last.balance + self.most * elapsed.as_secs_f64() - all;
            self.balance = self.balance.min(pooled - since_report);
            let fade = (-elapsed.div_duration_f64(SHARE_MEMORY)).exp();
            self.recent = (self.recent.0 * fade + report.admitted as f64, self.recent.1 * fade + all);
        }
        let balance = self.balance + since_report;
        self.last = Some(Reading { at: now, held: report.held, held_elsewhere, total, balance });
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

        /// Gives what each node admits, when it is sent this many requests in a second.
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
                        meter.lose_touch();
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
        let admitted: u64 = cluster.run(60, &[1000; 3], View::Apart(3)).iter().sum();
        // Each node first pays back what the three together were ahead of the rate.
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
        cluster.run(5, &[1000, 1000], View::Apart(2));
        let admitted = cluster.run(10, &[1000, 1000], View::Apart(2));
        assert!((720..=730).contains(&admitted[0]) && (270..=280).contains(&admitted[1]), "{admitted:?}");
    }
}
