//! Calls and tokens, by day, server, user and model.
//!
//! Tokens and durable calls are counted in the commit that records them. Other calls are counted with their log.

use chrono::NaiveDate;
use serde::{Deserialize, Serialize};
use sqlx::{Row, postgres::PgRow};
use utoipa::{IntoParams, ToSchema};

use crate::{
    Error, Gateway, Page, Paging, Result,
    access::Overseer,
    db::{Columns, Tx},
    runs::Usage,
};

const DIMENSIONS: [&str; 5] = ["day", "tenant", "user", "server", "model"];
const FOLD_BATCH: i64 = 20_000;

/// The totals of one group. A field that it is not grouped by is null.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct UsageTotal {
    /// The day, in UTC.
    pub day: Option<NaiveDate>,
    /// The tenant.
    pub tenant: Option<String>,
    /// The end user.
    pub user: Option<String>,
    /// The server of the calls.
    pub server: Option<String>,
    /// The `provider/model` of the tokens.
    pub model: Option<String>,
    /// The tool calls that have ended.
    pub calls: i64,
    /// Those of them that did not succeed.
    pub failed_calls: i64,
    /// All tokens read, cached ones included.
    pub input_tokens: i64,
    /// All tokens written, reasoning included.
    pub output_tokens: i64,
    /// The sum of the two.
    pub total_tokens: i64,
    /// The part of the input that came from the provider's cache.
    pub cached_input_tokens: i64,
    /// The part of the total that is an estimate, because the provider gave no count.
    pub estimated_tokens: i64,
}

/// Which usage is meant, and how to group it.
#[derive(Debug, Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct UsageFilter {
    /// Some of `day`, `tenant`, `user`, `server` and `model`, with commas between. By default all of them.
    pub group_by: Option<String>,
    /// Only that of this tenant.
    pub tenant: Option<String>,
    /// Only that of this end user.
    pub user: Option<String>,
    /// Only the calls to this server.
    pub server: Option<String>,
    /// Only the tokens of this model.
    pub model: Option<String>,
    /// Only that of this day and later.
    pub since: Option<NaiveDate>,
    /// Only that of before this day.
    pub until: Option<NaiveDate>,
}

impl UsageFilter {
    fn dimensions(&self) -> Result<Vec<&str>> {
        let Some(listed) = &self.group_by else { return Ok(DIMENSIONS.into()) };
        let listed: Vec<_> = listed.split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
        if listed.iter().all(|name| DIMENSIONS.contains(name)) {
            return Ok(listed);
        }
        Err(Error::invalid(format!("`group_by` takes some of {}", DIMENSIONS.join(", "))))
    }
}

fn read(row: &PgRow) -> Result<UsageTotal> {
    let (input_tokens, output_tokens): (i64, _) = (row.try_get("input_tokens")?, row.try_get("output_tokens")?);
    Ok(UsageTotal {
        day: row.try_get("day")?,
        tenant: row.unless_empty("tenant")?,
        user: row.user()?,
        server: row.unless_empty("server")?,
        model: row.unless_empty("model")?,
        calls: row.try_get("calls")?,
        failed_calls: row.try_get("failed_calls")?,
        input_tokens,
        output_tokens,
        total_tokens: input_tokens.saturating_add(output_tokens),
        cached_input_tokens: row.try_get("cached_input_tokens")?,
        estimated_tokens: row.try_get("estimated_tokens")?,
    })
}

impl Gateway {
    /// Lists totals, the latest day first.
    ///
    /// # Errors
    /// The caller lacks `manage`, or the filter is not valid.
    pub async fn list_usage(
        &self,
        overseer: &Overseer,
        filter: &UsageFilter,
        paging: &Paging,
    ) -> Result<Page<UsageTotal>> {
        let (dimensions, start) = (filter.dimensions()?, paging.position()?);
        self.calls.log.flush().await;
        let query = sqlx::query(
            "SELECT CASE WHEN 'day' = ANY($1) THEN day END AS day,
                    CASE WHEN 'tenant' = ANY($1) THEN name ELSE '' END AS tenant,
                    CASE WHEN 'user' = ANY($1) THEN end_user ELSE '' END AS end_user,
                    CASE WHEN 'server' = ANY($1) THEN server ELSE '' END AS server,
                    CASE WHEN 'model' = ANY($1) THEN model ELSE '' END AS model,
                    sum(calls)::bigint AS calls, sum(failed_calls)::bigint AS failed_calls,
                    sum(input_tokens)::bigint AS input_tokens, sum(output_tokens)::bigint AS output_tokens,
                    sum(cached_input_tokens)::bigint AS cached_input_tokens,
                    sum(estimated_tokens)::bigint AS estimated_tokens
             FROM usage JOIN tenants USING (tenant_id)
             WHERE ($2::text IS NULL OR end_user = $2) AND ($3::text IS NULL OR server = $3)
               AND ($4::text IS NULL OR model = $4) AND ($5::date IS NULL OR day >= $5) AND ($6::date IS NULL OR day < $6)
               AND ($7::text IS NULL OR name = $7)
             GROUP BY 1, 2, 3, 4, 5 ORDER BY 1 DESC, 2, 3, 4, 5 OFFSET $8 LIMIT $9",
        );
        let query =
            query.persistent(false).bind(dimensions).bind(&filter.user).bind(&filter.server).bind(&filter.model);
        let query = query.bind(filter.since).bind(filter.until).bind(&filter.tenant);
        let query = query.bind(start as i64).bind(paging.fetch()?);
        let rows = query.fetch_all(&mut *self.begin_overseeing(overseer).await?).await?;
        let totals = rows.iter().map(read).collect::<Result<Vec<_>>>()?;
        paging.page(totals, |_| (start + rows.len() - 1).to_string())
    }
}

/// Counts tokens of the run `id` for its tenant and user.
pub(crate) async fn add_tokens(tx: &mut Tx, id: &str, model: &str, usage: Usage) -> Result<()> {
    let insert = sqlx::query(
        "INSERT INTO usage (tenant_id, end_user, model, input_tokens, output_tokens, cached_input_tokens, estimated_tokens)
         SELECT tenant_id, end_user, $2, $3, $4, $5, $6 FROM runs WHERE id = $1",
    );
    // A provider's count is a stranger's number, and must not overflow the sum.
    let counts = [usage.input_tokens, usage.output_tokens, usage.cached_input_tokens, usage.estimated_tokens]
        .map(|it| it.min(1 << 40).cast_signed());
    counts.into_iter().fold(insert.bind(id).bind(model), |insert, count| insert.bind(count)).execute(&mut **tx).await?;
    Ok(())
}

/// Adds the rows that work has appended to their days' totals. One node does it at a time.
pub(crate) async fn fold(gateway: &Gateway) -> Result<()> {
    loop {
        let mut tx = gateway.db.begin_system().await?;
        let lock = sqlx::query_scalar::<_, bool>("SELECT pg_try_advisory_xact_lock(hashtextextended('usage', 0))");
        let fold = sqlx::query(
            "WITH taken AS (
                 DELETE FROM usage WHERE ctid = ANY(ARRAY(SELECT ctid FROM usage WHERE NOT is_total LIMIT $1)) RETURNING *)
             INSERT INTO usage AS old
             SELECT tenant_id, day, end_user, server, model, sum(calls), sum(failed_calls), sum(input_tokens),
                    sum(output_tokens), sum(cached_input_tokens), true, sum(estimated_tokens)
             FROM taken GROUP BY 1, 2, 3, 4, 5
             ON CONFLICT (tenant_id, day, end_user, server, model) WHERE is_total DO UPDATE
             SET calls = old.calls + excluded.calls, failed_calls = old.failed_calls + excluded.failed_calls,
                 input_tokens = old.input_tokens + excluded.input_tokens,
                 output_tokens = old.output_tokens + excluded.output_tokens,
                 cached_input_tokens = old.cached_input_tokens + excluded.cached_input_tokens,
                 estimated_tokens = old.estimated_tokens + excluded.estimated_tokens",
        );
        if !lock.fetch_one(&mut *tx).await? {
            return Ok(());
        }
        fold.bind(FOLD_BATCH).execute(&mut *tx).await?;
        // Under load there are always a few new rows, and those can wait for the next time.
        let backlog = sqlx::query_scalar("SELECT EXISTS (SELECT FROM usage WHERE NOT is_total OFFSET $1)");
        let is_behind: bool = backlog.bind(FOLD_BATCH).fetch_one(&mut *tx).await?;
        tx.commit().await?;
        if !is_behind {
            return Ok(());
        }
    }
}
