//! The SQL for the table `usage`.

use chrono::NaiveDate;

use crate::{
    base::{Page, Paging, Result, TenantId, Usd},
    records::usage::{CallCount, Usage, UsageFilter, UsageTotal},
    store::{Db, EmptyAsNone, Tx, row},
};

/// The most rows that one transaction folds.
const FOLD_BATCH: i64 = 20_000;
/// A provider can report any number of tokens. This cap on one row keeps the sums from overflowing.
const MAX_TOKENS_PER_ROW: u64 = 1 << 40;

row! {
    /// What models have used in this calendar month, in UTC.
    pub(crate) struct MonthsUsage {
        pub(crate) tokens: i64,
        pub(crate) cost_nano_usd: i64,
    }
}

row! {
    struct TotalRow {
        day: Option<NaiveDate>,
        tenant: EmptyAsNone,
        end_user: EmptyAsNone,
        server: EmptyAsNone,
        model: EmptyAsNone,
        calls: i64,
        failed_calls: i64,
        input_tokens: i64,
        output_tokens: i64,
        cached_input_tokens: i64,
        estimated_tokens: i64,
        cache_write_tokens: i64,
        cost_nano_usd: Option<i64>,
    }
}

impl From<TotalRow> for UsageTotal {
    fn from(row: TotalRow) -> Self {
        let is_free = row.input_tokens == 0 && row.output_tokens == 0;
        let cost = row.cost_nano_usd.or(is_free.then_some(0));
        Self {
            day: row.day,
            tenant: row.tenant.into_string(),
            user: row.end_user.into_string(),
            server: row.server.into_string(),
            model: row.model.into_string(),
            calls: row.calls,
            failed_calls: row.failed_calls,
            input_tokens: row.input_tokens,
            output_tokens: row.output_tokens,
            total_tokens: row.input_tokens.saturating_add(row.output_tokens),
            cached_input_tokens: row.cached_input_tokens,
            cache_read_tokens: row.cached_input_tokens,
            cache_write_tokens: row.cache_write_tokens,
            cost_usd: cost.map(|nanos| Usd::from_nanos(nanos.unsigned_abs())),
            estimated_tokens: row.estimated_tokens,
        }
    }
}

/// Lists the totals of the usage that the transaction can see, the latest day first.
pub(crate) async fn list(tx: &mut Tx, filter: &UsageFilter, paging: &Paging) -> Result<Page<UsageTotal>> {
    let dimensions = filter.dimensions()?;
    let start = paging.position()?;
    let rows: Vec<TotalRow> = sqlx::query_as(
        "SELECT CASE WHEN 'day' = ANY($1) THEN day END AS day,
                CASE WHEN 'tenant' = ANY($1) THEN name ELSE '' END AS tenant,
                CASE WHEN 'user' = ANY($1) THEN end_user ELSE '' END AS end_user,
                CASE WHEN 'server' = ANY($1) THEN server ELSE '' END AS server,
                CASE WHEN 'model' = ANY($1) THEN model ELSE '' END AS model,
                sum(calls)::bigint AS calls, sum(failed_calls)::bigint AS failed_calls,
                sum(input_tokens)::bigint AS input_tokens, sum(output_tokens)::bigint AS output_tokens,
                sum(cached_input_tokens)::bigint AS cached_input_tokens,
                sum(estimated_tokens)::bigint AS estimated_tokens,
                sum(cache_write_tokens)::bigint AS cache_write_tokens,
                CASE WHEN count(cost_nano_usd) > 0 THEN least(sum(cost_nano_usd), 1e18)::bigint END AS cost_nano_usd
         FROM usage JOIN tenants USING (tenant_id)
         WHERE ($2::text IS NULL OR end_user = $2) AND ($3::text IS NULL OR server = $3)
           AND ($4::text IS NULL OR model = $4) AND ($5::date IS NULL OR day >= $5) AND ($6::date IS NULL OR day < $6)
           AND ($7::text IS NULL OR name = $7)
         GROUP BY 1, 2, 3, 4, 5 ORDER BY 1 DESC, 2, 3, 4, 5 OFFSET $8 LIMIT $9",
    )
    .persistent(false)
    .bind(dimensions)
    .bind(&filter.user)
    .bind(&filter.server)
    .bind(&filter.model)
    .bind(filter.since)
    .bind(filter.until)
    .bind(&filter.tenant)
    .bind(start as i64)
    .bind(paging.fetch()?)
    .fetch_all(&mut **tx)
    .await?;

    // The cursor is a position. If there is a next page, it begins with the one extra row that was fetched.
    let fetched = rows.len();
    paging.page(rows.into_iter().map(UsageTotal::from), |_| (start + fetched - 1).to_string())
}

/// This month's usage of one end user, or of all those that the transaction can see.
pub(crate) async fn of_month(tx: &mut Tx, user: Option<&str>) -> Result<MonthsUsage> {
    let query = sqlx::query_as(
        "SELECT least(coalesce(sum(input_tokens + output_tokens), 0), 9e18)::bigint AS tokens,
                least(coalesce(sum(cost_nano_usd), 0), 1e18)::bigint AS cost_nano_usd
         FROM usage WHERE model <> '' AND day >= date_trunc('month', now() AT TIME ZONE 'UTC')::date
           AND ($1::text IS NULL OR end_user = $1)",
    );
    Ok(query.persistent(false).bind(user).fetch_one(&mut **tx).await?)
}

/// Counts the tokens of a model's turn. `user` is the empty string if there is no end user.
pub(crate) async fn add_tokens(tx: &mut Tx, tenant: &TenantId, user: &str, model: &str, usage: Usage) -> Result<()> {
    let capped = |tokens: u64| tokens.min(MAX_TOKENS_PER_ROW).cast_signed();
    sqlx::query(
        "INSERT INTO usage (tenant_id, end_user, model, input_tokens, output_tokens, cached_input_tokens,
                            estimated_tokens, cache_write_tokens, cost_nano_usd)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)",
    )
    .bind(tenant)
    .bind(user)
    .bind(model)
    .bind(capped(usage.input_tokens))
    .bind(capped(usage.output_tokens))
    .bind(capped(usage.cached_input_tokens))
    .bind(capped(usage.estimated_tokens))
    .bind(capped(usage.cache_write_tokens))
    .bind(usage.cost_usd.map(|cost| cost.nanos().cast_signed()))
    .execute(&mut **tx)
    .await?;
    Ok(())
}

/// Counts calls that have ended.
pub(crate) async fn add_calls(tx: &mut Tx, counts: &[CallCount]) -> Result<()> {
    if counts.is_empty() {
        return Ok(());
    }
    sqlx::query(
        "INSERT INTO usage (tenant_id, day, end_user, server, calls, failed_calls)
         SELECT * FROM unnest($1::text[], $2::date[], $3::text[], $4::text[], $5::bigint[], $6::bigint[])",
    )
    .bind(counts.iter().map(|count| count.tenant.as_str()).collect::<Vec<_>>())
    .bind(counts.iter().map(|count| count.day).collect::<Vec<_>>())
    .bind(counts.iter().map(|count| count.user.as_str()).collect::<Vec<_>>())
    .bind(counts.iter().map(|count| count.server.as_str()).collect::<Vec<_>>())
    .bind(counts.iter().map(|count| count.calls).collect::<Vec<_>>())
    .bind(counts.iter().map(|count| count.failed_calls).collect::<Vec<_>>())
    .execute(&mut **tx)
    .await?;
    Ok(())
}

/// Adds the appended rows to their days' totals, and deletes them. It does nothing while another node is folding.
pub(crate) async fn fold(db: &Db) -> Result<()> {
    const TRY_LOCK: &str = "SELECT pg_try_advisory_xact_lock(hashtextextended('usage', 0))";
    const FOLD: &str = "
        WITH taken AS (
            DELETE FROM usage WHERE ctid = ANY(ARRAY(SELECT ctid FROM usage WHERE NOT is_total LIMIT $1)) RETURNING *)
        INSERT INTO usage AS old
        SELECT tenant_id, day, end_user, server, model, sum(calls), sum(failed_calls), sum(input_tokens),
               sum(output_tokens), sum(cached_input_tokens), true, sum(estimated_tokens), sum(cache_write_tokens),
               sum(cost_nano_usd)
        FROM taken GROUP BY 1, 2, 3, 4, 5
        ON CONFLICT (tenant_id, day, end_user, server, model) WHERE is_total DO UPDATE
        SET calls = old.calls + excluded.calls, failed_calls = old.failed_calls + excluded.failed_calls,
            input_tokens = old.input_tokens + excluded.input_tokens,
            output_tokens = old.output_tokens + excluded.output_tokens,
            cached_input_tokens = old.cached_input_tokens + excluded.cached_input_tokens,
            estimated_tokens = old.estimated_tokens + excluded.estimated_tokens,
            cache_write_tokens = old.cache_write_tokens + excluded.cache_write_tokens,
            cost_nano_usd = coalesce(old.cost_nano_usd + excluded.cost_nano_usd, old.cost_nano_usd,
                                     excluded.cost_nano_usd)";
    const HAS_FULL_BATCH: &str = "SELECT EXISTS (SELECT FROM usage WHERE NOT is_total OFFSET $1)";

    loop {
        let mut tx = db.begin_long(None).await?;
        let has_lock: bool = sqlx::query_scalar(TRY_LOCK).fetch_one(&mut *tx).await?;
        if !has_lock {
            return Ok(());
        }
        sqlx::query(FOLD).bind(FOLD_BATCH).execute(&mut *tx).await?;

        // Under load there are always a few new rows. Less than a batch can wait for the next time.
        let is_behind: bool = sqlx::query_scalar(HAS_FULL_BATCH).bind(FOLD_BATCH).fetch_one(&mut *tx).await?;
        tx.commit().await?;
        if !is_behind {
            return Ok(());
        }
    }
}

/// Replaces an end user's id with `(erased)`. The rows stay, so that the tenant's totals do not change.
pub(crate) async fn anonymize_user(db: &Db, tenant: &TenantId, user: &str) -> Result<()> {
    const UPDATE: &str =
        "UPDATE usage SET end_user = '(erased)', is_total = false WHERE end_user = $1 AND $1 <> '(erased)'";
    db.in_batches(Some(tenant), || sqlx::query(UPDATE).persistent(false).bind(user)).await
}

pub(crate) async fn delete_tenant(db: &Db, tenant: &TenantId) -> Result<()> {
    const DELETE: &str =
        "DELETE FROM usage WHERE ctid = ANY(ARRAY(SELECT ctid FROM usage WHERE tenant_id = $1 LIMIT 10000))";
    db.in_batches(None, || sqlx::query(DELETE).persistent(false).bind(tenant)).await
}

/// Deletes the totals that are older than both 400 days and their tenant's `retention_days`.
pub(crate) async fn prune(db: &Db) -> Result<()> {
    const DELETE: &str = "
        DELETE FROM usage WHERE ctid = ANY(ARRAY(
            SELECT usage.ctid FROM usage JOIN tenants USING (tenant_id)
            WHERE is_total AND day < current_date - 400 AND day < current_date - retention_days LIMIT 10000))";
    db.in_batches(None, || sqlx::query(DELETE)).await
}
