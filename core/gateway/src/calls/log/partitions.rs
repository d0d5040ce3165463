//! Adds the call log's partitions ahead of time, and applies retention.
//!
//! A partition is dropped once all of its calls have expired. Tenants can have different retentions, so a tenant that
//! keeps its calls for longer can hold a partition back. The other tenants' calls in it are then deleted row by row.
//!
//! Nothing depends on this running on time: a call that no partition covers goes to the default partition.

use std::ops::Range;

use chrono::{Days, NaiveDate};

use super::store;
use crate::{
    base::{Result, TenantId},
    store::{Db, Pace},
};

/// The longest retention is spread over about this many partitions. Every list of calls has to plan for each of them.
const PARTITIONS_PER_RETENTION: u64 = 30;
/// How long expired calls are left for their partition to be dropped. A daily partition needs 24 hours.
const GRACE_HOURS: i32 = 25;

/// `retentions` has each tenant's `retention_days`.
pub(in crate::calls) async fn maintain_partitions(
    db: &Db,
    retentions: &[(TenantId, i32)],
    pace: &mut Pace,
) -> Result<()> {
    let mut tx = db.begin_system().await?;
    let today = store::today(&mut tx).await?;
    let ends = store::partition_ends(&mut tx).await?;
    drop(tx);

    let longest_retention = retentions.iter().map(|(_, days)| days.unsigned_abs().into()).max().unwrap_or(1);
    if let Some(days) = next_partition(today, ends.last().copied(), longest_retention)
        && store::add_partition(db, days.start, days.end).await?
    {
        tracing::info!(from = %days.start, until = %days.end, "added a partition to the call log");
    }

    for end in ends.into_iter().take_while(|end| *end <= today) {
        let keepers = tenants_that_keep(retentions, end, today);
        if store::any_call_before(&mut db.begin_long(None).await?, &keepers, end).await? {
            break;
        }
        if store::drop_partition(db, end).await? {
            tracing::info!(until = %end, "dropped a partition of the call log");
        }
    }

    store::delete_expired(db, retentions, GRACE_HOURS, pace).await
}

/// The days that a new partition should cover, unless tomorrow is covered already.
///
/// It never covers today. If no partition does, today's calls are in the default partition, and Postgres would refuse.
fn next_partition(today: NaiveDate, last_end: Option<NaiveDate>, longest_retention: u64) -> Option<Range<NaiveDate>> {
    let tomorrow = today + Days::new(1);
    if last_end.is_some_and(|end| end > tomorrow) {
        return None;
    }
    Some(tomorrow..tomorrow + Days::new(longest_retention.div_ceil(PARTITIONS_PER_RETENTION).max(1)))
}

/// The tenants for which some of the time before `end` is still within their retention.
fn tenants_that_keep(retentions: &[(TenantId, i32)], end: NaiveDate, today: NaiveDate) -> Vec<&TenantId> {
    let age = (today - end).num_days();
    retentions.iter().filter(|(_, days)| i64::from(*days) > age).map(|(tenant, _)| tenant).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn march(day: u32) -> NaiveDate {
        NaiveDate::from_ymd_opt(2027, 3, day).unwrap()
    }

    #[test]
    fn tomorrow_gets_a_partition_of_one_day() {
        assert_eq!(next_partition(march(10), Some(march(11)), 30), Some(march(11)..march(12)));
    }

    #[test]
    fn nothing_is_added_while_tomorrow_is_covered() {
        assert_eq!(next_partition(march(10), Some(march(12)), 30), None);
    }

    #[test]
    fn days_that_were_missed_stay_in_the_default_partition() {
        assert_eq!(next_partition(march(10), Some(march(3)), 30), Some(march(11)..march(12)));
        assert_eq!(next_partition(march(10), None, 30), Some(march(11)..march(12)));
    }

    #[test]
    fn a_longer_retention_gets_wider_partitions() {
        assert_eq!(next_partition(march(10), Some(march(11)), 365), Some(march(11)..march(24)));
    }

    #[test]
    fn a_tenant_keeps_a_partition_until_its_last_moment_has_expired() {
        let retentions = [("two days".into(), 2), ("three days".into(), 3)];
        let keepers = |today| tenants_that_keep(&retentions, march(10), march(today)).len();
        assert_eq!([11, 12, 13].map(keepers), [2, 1, 0]);
    }
}
